"""The calls that load every kernel which a linear layer can need, for any number of tokens."""

from typing import Any, NamedTuple

import torch

from octile import Quantized, Quantized4
from octile.checkpoints.scheme import Scheme
from octile.compat.vllm import linear_ops, weight_only_ops
from octile.compat.vllm.warm_up import described, placeholders
from octile.runtime.sweep import placeholder

_TOKEN_UNIT = 16  # GEMM chooses alike for all counts above 1 that round up to the same multiple of this


class LayerShape(NamedTuple):
    """All that decides the kernels of a layer with 8-bit weights and inputs."""

    scheme: Scheme
    weight: torch.Size
    weight_scale: torch.Size
    dtype: torch.dtype  # of its input and output
    has_bias: bool
    follows_norm: bool  # perhaps; only the compiler's pass can tell, and it does not run for a cached graph

    @property
    def token_unit(self) -> int:
        return _TOKEN_UNIT

    def rehearse(self, tokens: int) -> None:
        """Make on meta tensors each call that the layer may make for so many tokens. This is for a dry run."""
        static_scale = placeholder((), torch.float32) if self.scheme.static_input else None
        quant = self.scheme.dtype, static_scale, self.scheme.input_group
        x = placeholder((tokens, self.weight[-1]), self.dtype)
        if tokens == 1:  # a row kernel does not depend on the number of rows
            linear_ops.quantize(x, *quant)
            for residual in (None, x) if self.follows_norm else ():
                linear_ops.norm_quantize(x, residual, x[0], 0.0, *quant)
        codes, scale = linear_ops.fake_quantize(x, *quant)

        weight, weight_scale = placeholder(self.weight, codes.dtype), placeholder(self.weight_scale, torch.float32)
        operands = codes, scale if static_scale is None else static_scale, weight, weight_scale, self.dtype
        bias = placeholder(self.weight[:1], self.dtype) if self.has_bias else None
        linear_ops.gemm(*operands, bias, self.scheme.input_group)
        if linear_ops.is_interleaved(weight):
            linear_ops.gemm_swiglu_quantize(*operands, static_scale)


class WeightOnlyShape(NamedTuple):
    """All that decides the kernels of a layer with 16-bit inputs."""

    weight: torch.Size
    fields: tuple[Any, ...]  # the weight's, as `described` gives them
    dtype: torch.dtype  # of its input and output
    has_bias: bool
    may_gate: bool

    @classmethod
    def of(
        cls, weight: Quantized | Quantized4, dtype: torch.dtype, has_bias: bool, may_gate: bool
    ) -> "WeightOnlyShape":
        return cls(weight.shape, described(weight_only_ops.fields_of(weight)), dtype, has_bias, may_gate)

    @property
    def token_unit(self) -> int:
        return _TOKEN_UNIT

    def rehearse(self, tokens: int) -> None:
        """Make on meta tensors each call that the layer may make for so many tokens. This is for a dry run."""
        fields = placeholders(self.fields)
        x = placeholder((tokens, self.weight[1]), self.dtype)
        bias = placeholder(self.weight[:1], self.dtype) if self.has_bias else None
        weight_only_ops.weight_only(x, bias, self.may_gate, *fields)
        if self.may_gate:
            weight_only_ops.weight_only_swiglu(x, bias, *fields)
