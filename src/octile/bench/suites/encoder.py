"""The encoder suite: `packed_attention` on BERT-base's heads, over many short sequences.

The smallest case takes some 400 sets of buffers to outgrow the L2 cache. It gets them all, so that no contender reads
from the cache. Preparing a trial is therefore a few small kernels, and the reference runs only when a check asks.
"""

import dataclasses
import functools
import random
from collections.abc import Callable
from typing import Any

import torch

from octile import Quant, Quantized, Sequences, deinterleave, interleave, packed_attention
from octile.bench.harness.attention import TOLERANCE, Inputs, Shape, random_inputs
from octile.bench.harness.numerics import TENSORRT_PROBS_SCALE, Scaling, error_beyond_rounding, row_error
from octile.bench.harness.suite import Case, Check, Contender, Group, Suite, Trial, bound
from octile.bench.peers.attention import in_cudnn, in_varlen
from octile.bench.peers.vllm import FA3

_INT8 = Scaling(torch.int8, "tensor")
_OUT_SCALE = 4 / 127  # an output is a mean of 32 or more rows of V, and stays below 4


@dataclasses.dataclass(frozen=True)
class _Batch:
    """Sequences packed in one tensor: `[T, 3, H, D]`, unless a call names another layout."""

    qkv: torch.Tensor | Quantized
    seqs: Sequences

    def attend(self, **options: Any) -> Any:
        return packed_attention(self.qkv, self.seqs, **options)

    def expected(self, **options: Any) -> torch.Tensor:
        out: torch.Tensor = self.attend(**options, out_dtype=torch.float32, backend="reference")
        return out

    def error(self, out: torch.Tensor) -> float:
        return row_error(out, self.expected()).item()

    def int8_error(self, quant: Quant, out: Quantized, **options: Any) -> float:
        expected = self.expected(**options).flatten(1)
        return error_beyond_rounding(out, torch.arange(len(expected), device=expected.device), expected, quant)


def _shape(sequences: int, longest: int) -> Shape:
    """Return lengths that are uniform from a quarter of `longest` to the whole, which one of them is."""
    generator = random.Random(0)
    lengths = [longest, *generator.choices(range(longest // 4, longest + 1), k=sequences - 1)]
    generator.shuffle(lengths)
    return Shape(tuple(lengths), heads=12, kv_heads=12, dim=64, causal=False, dtype=torch.float16)


def _packed_inputs(shape: Shape, device: torch.device) -> Inputs:
    """Return `[T, H, D]` tensors, even for a single sequence."""
    inputs = random_inputs(shape, device)
    q, k, v = (tensor.flatten(end_dim=-3) for tensor in (inputs.q, inputs.k, inputs.v))
    return dataclasses.replace(inputs, q=q, k=k, v=v)


def _fused(inputs: Inputs) -> _Batch:
    qkv = torch.stack([inputs.q, inputs.k, inputs.v], dim=1)
    return _Batch(qkv, Sequences(inputs.starts, max_length=max(inputs.shape.lengths)))


def _padded_cudnn(inputs: Inputs, packed_error: Check) -> tuple[Contender, Check]:
    """Return cuDNN on padded inputs, and its check. Padding, making the mask and unpadding are not timed."""
    shape = inputs.shape
    kept = torch.arange(max(shape.lengths), device=inputs.q.device) < inputs.starts.diff()[:, None]
    q, k, v = (
        tensor.new_zeros(*kept.shape, shape.heads, shape.dim).masked_scatter_(kept[..., None, None], tensor)
        for tensor in (inputs.q, inputs.k, inputs.v)
    )
    mask = None  # equal lengths need none, and cuDNN is faster without
    if shape.packed:  # additive, since SDPA would convert a bool mask on every call
        mask = q.new_zeros(kept.shape).masked_fill_(~kept, torch.finfo(shape.dtype).min)[:, None, None]
    call = functools.partial(in_cudnn, dataclasses.replace(inputs, q=q, k=k, v=v), attn_mask=mask)
    return call, lambda out: packed_error(out[kept])


def _sixteen_bit_trial(inputs: Inputs) -> Trial:
    batch = _fused(inputs)
    cudnn, cudnn_error = _padded_cudnn(inputs, batch.error)
    peers: dict[str, Contender] = {"varlen_attn": functools.partial(in_varlen, inputs), "padded cuDNN": cudnn}
    return Trial(batch.attend, peers, batch.error, {"padded cuDNN": cudnn_error}, optional_peers=bound(FA3, inputs))


def _int8_in_and_out(codes: Quantized, seqs: Sequences, quant: Quant) -> tuple[Contender, Check]:
    batch = _Batch(codes, seqs)
    return functools.partial(batch.attend, quant=quant), functools.partial(batch.int8_error, quant)


def _like_tensorrt(codes: Quantized, seqs: Sequences, quant: Quant) -> tuple[Contender, Check]:
    """Return our call with TensorRT's layout and int8 P, and its check.

    The reference rounds P too, because at these lengths steps of 1/127 are far from the exact result.
    """
    panels = Quantized(interleave(codes.data.flatten(1)).unflatten(0, (3, codes.shape[2], -1)), codes.scale)

    def error(out: Quantized) -> float:
        rows = Quantized(deinterleave(out.data.flatten(end_dim=1)), out.scale)
        return _Batch(codes, seqs).int8_error(quant, rows, probs_scale=TENSORRT_PROBS_SCALE)

    attend = _Batch(panels, seqs).attend
    return functools.partial(attend, layout="interleaved", probs_scale=TENSORRT_PROBS_SCALE, quant=quant), error


def _int8_trial(ours: Callable[[Quantized, Sequences, Quant], tuple[Contender, Check]], inputs: Inputs) -> Trial:
    batch = _fused(inputs)
    assert isinstance(batch.qkv, torch.Tensor)
    quant = Quant(torch.int8, scale=torch.full((), _OUT_SCALE, device=inputs.q.device))
    call, error = ours(_INT8.quantize(batch.qkv), batch.seqs, quant)
    return Trial(call, {"octile fp16": batch.attend}, error, {"octile fp16": batch.error})


@dataclasses.dataclass(frozen=True)
class _Race:
    """Who is raced on a shape, and the type of the narrowest inputs, which need the most sets of buffers."""

    trial: Callable[[Inputs], Trial]
    dtype: torch.dtype


def _case(shape: Shape, race: _Race) -> Case:
    input_bytes = shape.input_bytes * race.dtype.itemsize // shape.dtype.itemsize
    return Case(
        str(shape), shape.operations, input_bytes, TOLERANCE, lambda device: race.trial(_packed_inputs(shape, device))
    )


def _group(name: str, title: str, race: _Race) -> Group:
    return Group(name, title, "TFLOP/s", [_case(shape, race) for shape in SHAPES])


SHAPES = [_shape(1, 128), _shape(32, 128), _shape(128, 384)]

_SIXTEEN_BIT = _Race(_sixteen_bit_trial, torch.float16)
_INT8_IN_AND_OUT = _Race(functools.partial(_int8_trial, _int8_in_and_out), torch.int8)
_TENSORRT = _Race(functools.partial(_int8_trial, _like_tensorrt), torch.int8)

SUITE = Suite(
    "encoder",
    "Race packed_attention against FlashAttention-3, varlen_attn and padded cuDNN, and its int8 against its fp16.",
    [
        _group("16-bit", "fp16", _SIXTEEN_BIT),
        _group("int8", "int8 in and out, against our own fp16", _INT8_IN_AND_OUT),
        _group("tensorrt", "TensorRT's interleaved layout and int8 probabilities, against our own fp16", _TENSORRT),
    ],
)
