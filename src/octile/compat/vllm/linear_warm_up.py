"""The calls that load every kernel which a linear layer can need, for any number of tokens."""

from functools import cache, partial
from typing import NamedTuple

import torch

from octile.checkpoints.scheme import Scheme
from octile.compat.vllm import linear_ops
from octile.compat.vllm.warm_up import warm_up
from octile.runtime.gpu import Gpu, installed

# GEMM's cost model rounds the number of tokens up to a height that divides those of all the tiles on offer.
_SHORTEST_TILE = 16
_SHORTEST_HOPPER_TILE = 64  # up to this many tokens, Hopper has shorter ones too
_TMA_BYTES = 16

_empty = partial(torch.empty, device="meta")


class LayerShape(NamedTuple):
    """All of a layer that decides its kernels."""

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


@cache  # a model has few distinct shapes
def warm_up_layer(shape: LayerShape, most_tokens: int, device: torch.device) -> None:
    if (gpu := installed(device)) is not None:
        warm_up(lambda: list(map(shape.rehearse, shape.token_counts(most_tokens, gpu))), device)
