"""The calls that load every kernel which a linear layer can need, for any number of tokens."""

from functools import cache, partial
from typing import Any, NamedTuple

import torch

from octile import Quantized, Quantized4
from octile.checkpoints.scheme import Scheme
from octile.compat.vllm import linear_ops, weight_only_ops
from octile.compat.vllm.warm_up import warm_up
from octile.runtime.gpu import Gpu, installed

# GEMM's cost model rounds the number of tokens up to a height that divides those of all the tiles on offer.
_SHORTEST_TILE = 16
_SHORTEST_HOPPER_TILE = 64  # up to this many tokens, Hopper has shorter ones too
_TMA_BYTES = 16
_MMA_TOKENS = 8  # the narrowest side of any tensor-core instruction, so every tile's count of tokens is a multiple

_empty = partial(torch.empty, device="meta")


class LayerShape(NamedTuple):
    """All that decides the kernels of a layer with 8-bit weights and inputs."""

    scheme: Scheme
    weight: torch.Size
    weight_scale: torch.Size
    dtype: torch.dtype  # of its input and output
    has_bias: bool
    follows_norm: bool  # perhaps; only the compiler's pass can tell, and it does not run for a cached graph

    def rehearse(self, tokens: int) -> None:
        """Make on meta tensors each call that the layer may make for so many tokens. This is for a dry run."""
        static_scale = _empty((), dtype=torch.float32) if self.scheme.static_input else None
        quant = self.scheme.dtype, static_scale, self.scheme.input_group
        x = _empty(tokens, self.weight[-1], dtype=self.dtype)
        if tokens == 1:  # a row kernel does not depend on the number of rows
            linear_ops.quantize(x, *quant)
            for residual in (None, x) if self.follows_norm else ():
                linear_ops.norm_quantize(x, residual, x[0], 0.0, *quant)
        codes, scale = linear_ops.QUANTIZE(x, *quant)  # on the meta device, the operator only makes its results

        weight, weight_scale = _empty(self.weight, dtype=codes.dtype), _empty(self.weight_scale, dtype=torch.float32)
        operands = codes, scale if static_scale is None else static_scale, weight, weight_scale, self.dtype
        bias = _empty(self.weight[0], dtype=self.dtype) if self.has_bias else None
        linear_ops.gemm(*operands, bias, self.scheme.input_group)
        if linear_ops.is_interleaved(weight):
            linear_ops.gemm_swiglu_quantize(*operands, static_scale)

    def token_counts(self, most: int, gpu: Gpu) -> list[int]:
        """Return counts that between them take every kernel that any count up to `most` takes."""
        is_hopper = gpu.arch == 90 and self.weight[0] % _TMA_BYTES == self.weight[-1] % _TMA_BYTES == 0
        step = _SHORTEST_HOPPER_TILE if is_hopper else _SHORTEST_TILE
        counts = 1, *range(_SHORTEST_TILE, step, _SHORTEST_TILE), *range(step, most, step)
        return [*(count for count in counts if count < most), most]


class _TensorShape(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    def on_meta(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")


class WeightOnlyShape(NamedTuple):
    """All that decides the kernels of a layer with 16-bit inputs."""

    weight: torch.Size
    fields: tuple[Any, ...]  # the weight's, with a `_TensorShape` for each tensor
    dtype: torch.dtype  # of its input and output
    has_bias: bool
    may_gate: bool

    @classmethod
    def of(
        cls, weight: Quantized | Quantized4, dtype: torch.dtype, has_bias: bool, may_gate: bool
    ) -> "WeightOnlyShape":
        return cls(weight.shape, tuple(map(_hashable, weight_only_ops.fields_of(weight))), dtype, has_bias, may_gate)

    def rehearse(self, tokens: int) -> None:
        """Make on meta tensors each call that the layer may make for so many tokens. This is for a dry run."""
        fields = [field.on_meta() if isinstance(field, _TensorShape) else field for field in self.fields]
        x = _empty(tokens, self.weight[1], dtype=self.dtype)
        bias = _empty(self.weight[0], dtype=self.dtype) if self.has_bias else None
        weight_only_ops.weight_only(x, bias, self.may_gate, *fields)
        if self.may_gate:
            weight_only_ops.weight_only_swiglu(x, bias, *fields)

    def token_counts(self, most: int, gpu: Gpu) -> list[int]:
        """Return a count for each number of tokens that a tile can be padded to, whichever tiles GEMM has."""
        return [*range(1, min(_MMA_TOKENS, most)), *range(_MMA_TOKENS, most, _MMA_TOKENS), most]


def _hashable(field: Any) -> Any:
    if isinstance(field, torch.Tensor):
        return _TensorShape(field.shape, field.stride(), field.dtype)
    return tuple(field) if isinstance(field, list) else field


@cache  # a model has few distinct shapes
def warm_up_layer(shape: LayerShape | WeightOnlyShape, most_tokens: int, device: torch.device) -> None:
    if (gpu := installed(device)) is not None:
        warm_up(lambda: list(map(shape.rehearse, shape.token_counts(most_tokens, gpu))), device)
