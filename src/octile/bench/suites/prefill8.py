"""The prefill8 suite: the prefill shapes of dim 128 on 8-bit tensor cores, against FlashAttention-3 and cuDNN."""

import dataclasses
import functools
from collections.abc import Callable

import torch

from octile import Quantized, attention
from octile.bench.harness.attention import (
    Inputs,
    OptionalPeers,
    Shape,
    dequantized_error,
    in_octile,
    random_inputs,
    sampled_error,
)
from octile.bench.harness.numerics import Scaling
from octile.bench.harness.suite import Case, Check, Contender, Group, Suite, Trial, bound
from octile.bench.peers.attention import in_cudnn
from octile.bench.peers.vllm import FA3, FA3_FP8_PER_HEAD, FA3_FP8_PER_TENSOR
from octile.bench.suites.prefill import batches

# Each tolerance bounds the relative error of the worst sampled row. Losing 128 of 16k keys would give about 0.5.
_INT8_TOLERANCE = 0.06  # rounding Q and K to int8 gives a typical row 0.013, and the worst 0.04
_FP8_TOLERANCE = 0.07  # e4m3 probabilities give a typical row 0.025, and the worst 0.04
_COMPUTE_FP8_TOLERANCE = 0.15  # rounding Q, K and V as well gives a typical row 0.05, and the worst 0.1


@dataclasses.dataclass(frozen=True)
class _Mode:
    """A way to run attention in 8 bits."""

    ours: Callable[[Inputs], tuple[Contender, Check]]
    operand_bytes: int  # of one value
    tolerance: float
    flash_attention: OptionalPeers  # on operands as wide as ours


def _quantized(scaling: Scaling, tolerance: float) -> _Mode:
    def ours(inputs: Inputs) -> tuple[Contender, Check]:
        # Random heads have much the same amax, so a kernel that took another head's scale would pass the check.
        heads, device = inputs.shape.heads, inputs.q.device
        headroom = torch.linspace(1, 2, heads, device=device)[:, None] if scaling.per == "head" else 1.0
        q, k, v = (scaling.quantize(tensor, headroom) for tensor in (inputs.q, inputs.k, inputs.v))
        error = functools.partial(dequantized_error, inputs, (q, k, v))
        return functools.partial(attention, q, k, v, causal=inputs.shape.causal), error

    return _Mode(
        ours, scaling.dtype.itemsize, tolerance, FA3_FP8_PER_HEAD if scaling.per == "head" else FA3_FP8_PER_TENSOR
    )


def _unscaled(inputs: Inputs) -> tuple[Contender, Check]:
    """Normal values cast as they are, as FlashAttention-3's own benchmark has them."""
    q, k, v = (Quantized(tensor.to(torch.float8_e4m3fn), 1.0) for tensor in (inputs.q, inputs.k, inputs.v))
    error = functools.partial(dequantized_error, inputs, (q, k, v))
    return functools.partial(attention, q, k, v, causal=inputs.shape.causal), error


def _on_the_fly(dtype: torch.dtype, tolerance: float) -> _Mode:
    def ours(inputs: Inputs) -> tuple[Contender, Check]:
        return functools.partial(in_octile, inputs, compute=dtype), functools.partial(sampled_error, inputs)

    return _Mode(ours, torch.bfloat16.itemsize, tolerance, FA3)


def _case(shape: Shape, mode: _Mode) -> Case:
    def prepare(device: torch.device) -> Trial:
        inputs = random_inputs(shape, device)
        ours, error = mode.ours(inputs)
        peers = {"cuDNN bf16": functools.partial(in_cudnn, inputs)}
        peer_errors = dict.fromkeys(peers, functools.partial(sampled_error, inputs))
        return Trial(ours, peers, error, peer_errors, optional_peers=bound(mode.flash_attention, inputs))

    input_bytes = shape.input_bytes * mode.operand_bytes // shape.dtype.itemsize
    return Case(str(shape), shape.operations, input_bytes, mode.tolerance, prepare)


def _group(name: str, title: str, mode: _Mode) -> Group:
    return Group(name, title, "TFLOP/s", [_case(shape, mode) for shape in _SHAPES])


_SHAPES = [shape for shape in batches(4_096, 16_384) if shape.dim == 128]

_FP8_PER_TENSOR = _quantized(Scaling(torch.float8_e4m3fn, "tensor"), _FP8_TOLERANCE)
_FP8_PER_HEAD = _quantized(Scaling(torch.float8_e4m3fn, "head"), _FP8_TOLERANCE)
_FP8_UNSCALED = dataclasses.replace(_FP8_PER_TENSOR, ours=_unscaled)
_INT8_PER_TOKEN = _quantized(Scaling(torch.int8, "token"), _INT8_TOLERANCE)
_COMPUTE_INT8 = _on_the_fly(torch.int8, _INT8_TOLERANCE)
_COMPUTE_FP8 = _on_the_fly(torch.float8_e4m3fn, _COMPUTE_FP8_TOLERANCE)

SUITE = Suite(
    "prefill8",
    "Race 8-bit attention over long sequences against vLLM's FlashAttention-3, and cuDNN in bf16.",
    [
        _group("fp8-tensor", "Row-major e4m3 Q, K and V, scaled per tensor", _FP8_PER_TENSOR),
        _group("fp8-head", "Row-major e4m3 Q, K and V, scaled per head", _FP8_PER_HEAD),
        _group("fp8-unscaled", "Row-major e4m3 Q, K and V, with scales of 1", _FP8_UNSCALED),
        _group("compute-int8", "bf16 Q, K and V, quantized to int8 on the fly", _COMPUTE_INT8),
        _group("int8", "Row-major int8 Q, K and V, scaled per token", _INT8_PER_TOKEN),
        _group("compute-fp8", "bf16 Q, K and V, quantized to e4m3 on the fly", _COMPUTE_FP8),
    ],
)
