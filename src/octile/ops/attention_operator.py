"""The torch operators behind `octile.attention`: they check the tensors and hand them to a back end."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from octile.operands import checks
from octile.operands.calls import MAX_HEAD_DIM, MAX_ROWS, MAX_SCALE, AttentionCall, Panels
from octile.operands.quantized import EIGHT_BIT, FP8, FP8_FNUZ
from octile.operands.sequences import Sequences
from octile.ops.attention_features import FEATURES_SCHEMA, Features, gathered_features
from octile.ops.backends import choose_backend, run_kernels
from octile.ops.eight_bit_arguments import EIGHT_BIT_SCHEMA, EightBitArguments, check_mix
from octile.ops.formats import check_format
from octile.ops.layouts import INTERLEAVED, as_bhs, as_bhsd, lse_shape, token_rows_as_bhsd, token_rows_shape
from octile.ops.library import define, define_forward_only
from octile.ops.overlap import check_writable
from octile.ops.quant_arguments import QUANT_SCHEMA, QuantArguments
from octile.ops.saturation import saturating_cast
from octile.ops.sequence_checks import (
    as_one_sequence,
    check_sequence_shapes,
    check_sequence_values,
    count_packed,
    sequence_names,
)
from octile.reference import attention as reference
from octile.reference.quant import fill_zero_scales
from octile.runtime.plan import short_name
from octile.runtime.trace import record

_MAX_TILES = 2**30  # kernels number them in int32
_LEAST_TILE_ROWS = 32
_OUTPUTS = (*checks.FLOATS, *FP8, *FP8_FNUZ)
_NO_EIGHT_BIT = EightBitArguments()


class _Arguments(NamedTuple):
    """What both operators take."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    q_starts: torch.Tensor | None
    q_lengths: torch.Tensor | None
    k_starts: torch.Tensor | None
    k_lengths: torch.Tensor | None
    layout: str
    scale: float | None
    left: int
    right: int
    bottom_right: bool
    max_length: int | None
    encoder: bool
    backend: str | None
    quant: QuantArguments
    eight_bit: EightBitArguments
    features: Features | None

    def tensors(self) -> dict[str, torch.Tensor | None]:
        named: dict[str, torch.Tensor | None]
        if self.encoder:
            named = {"qkv": self.q, "qkv's k": self.k, "qkv's v": self.v}
            named |= {"seqs.starts": self.q_starts, "seqs.lengths": self.q_lengths}
        else:
            names = ("q", "k", "v", "q_seqs.starts", "q_seqs.lengths", "k_seqs.starts", "k_seqs.lengths")
            named = dict(zip(names, self[:7], strict=True))
        if self.eight_bit is not _NO_EIGHT_BIT:
            named |= {f"qkv's {name}" if self.encoder else name: x for name, x in self.eight_bit.tensors().items()}
        return named if self.features is None else named | self.features.tensors()


_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? q_starts, Tensor? q_lengths, Tensor? k_starts, Tensor? k_lengths, "
    "str layout, float? scale, SymInt left, SymInt right, bool bottom_right, SymInt? max_length, bool encoder, "
    f"str? backend, {QUANT_SCHEMA}"
)
_OPTIONAL_SCHEMA = f"{EIGHT_BIT_SCHEMA}, {FEATURES_SCHEMA}"
_QUANT_START = _Arguments._fields.index("quant")
_OWN_START = _QUANT_START + len(QuantArguments._fields)


def _gathered(flat: Sequence[Any], own: int) -> tuple[_Arguments, Sequence[Any]]:
    """What both operators take, and the `own` arguments of one, which lie between `_SCHEMA`'s and the optional ones."""
    quant, optional = QuantArguments(*flat[_QUANT_START:_OWN_START]), flat[_OWN_START + own :]
    eight_bit = EightBitArguments(*optional[: len(_NO_EIGHT_BIT)]) if optional else _NO_EIGHT_BIT
    features = gathered_features(optional[len(_NO_EIGHT_BIT) :])
    return _Arguments._make((*flat[:_QUANT_START], quant, eight_bit, features)), flat[_OWN_START : _OWN_START + own]


def new_output(
    q: torch.Tensor, v: torch.Tensor, layout: str, quant: QuantArguments, out_dtype: torch.dtype | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and its scale, unfilled."""
    if out_dtype is not None:
        checks.check_dtype("out_dtype", out_dtype, _OUTPUTS)
    dtype = out_dtype or quant.dtype or (torch.bfloat16 if q.dtype in EIGHT_BIT else q.dtype)
    out = q.new_empty(_output_shape(q, v, layout, quant), dtype=dtype)
    return out, quant.new_scale(out, _quantized_shape(out, layout))


def _output_shape(q: torch.Tensor, v: torch.Tensor, layout: str, quant: QuantArguments) -> tuple[int, ...]:
    shape = (*q.shape[:-1], v.shape[-1])
    return shape if quant.dtype is None or layout == INTERLEAVED else token_rows_shape(shape, layout)


def _quantized_shape(out: torch.Tensor, layout: str) -> Sequence[int]:
    """That of the rows which a quantized output holds."""
    return token_rows_shape(out.shape, layout) if layout == INTERLEAVED else out.shape


def _check_operands(args: _Arguments) -> None:
    if args.eight_bit is not _NO_EIGHT_BIT or not args.q.dtype == args.k.dtype == args.v.dtype in checks.FLOATS:
        check_mix(*args.eight_bit.operands(args.q, args.k, args.v))
    for name, tensor in (("k", args.k), ("v", args.v)):
        if tensor.ndim != args.q.ndim:
            raise ValueError(f"{name} is {tensor.ndim}-D but q is {args.q.ndim}-D; all must be batched, or all packed")
    checks.check_shape("v", args.v, (*args.k.shape[:-1], args.v.shape[-1]))
    if args.k.shape[-1] != args.q.shape[-1]:
        raise ValueError(f"k's head size is {args.k.shape[-1]} but q's is {args.q.shape[-1]}; they must be equal")
    if args.scale is not None and not abs(args.scale) <= MAX_SCALE:
        raise ValueError(f"scale must be a finite fp32 number, not {args.scale}")


def _check_sizes(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    for axis, counted in enumerate(("batch entries", "heads")):
        ours, theirs = q.shape[axis], k.shape[axis]
        if ours != theirs and (theirs == 0 or ours % theirs):
            raise ValueError(f"k and v have {theirs} {counted}, which must divide q's {ours}")
    for name, tensor in (("q", q), ("v", v)):
        if not 1 <= tensor.shape[3] <= MAX_HEAD_DIM:
            raise ValueError(f"{name}'s head size is {tensor.shape[3]}, but must be from 1 to {MAX_HEAD_DIM}")
    for name, tensor in (("q", q), ("k", k)):
        if tensor.shape[2] > MAX_ROWS:
            raise ValueError(f"{name} has {tensor.shape[2]} tokens, but may have at most {MAX_ROWS}")


def _check_tile_count(call: AttentionCall) -> None:
    """For run time only: on symbolic sizes, it would put a guard on their product into every compiled graph."""
    batches, heads, rows, _ = call.q.shape
    tiles = heads * (batches * -(-rows // _LEAST_TILE_ROWS) + call.sequences)
    if tiles >= _MAX_TILES:
        raise ValueError(
            f"q has {heads} heads and {batches * rows} tokens in {call.sequences} sequences, which may take "
            f"{tiles} tiles, but must take fewer than {_MAX_TILES}; split the call"
        )


def _check_outputs(args: _Arguments, out: torch.Tensor, scale: torch.Tensor | None, lse: torch.Tensor | None) -> None:
    checks.check_same_device({**args.tensors(), "out": out, "lse_out": lse})
    checks.check_dtype("out", out.dtype, _OUTPUTS if args.quant.dtype is None else (args.quant.dtype,))
    checks.check_shape("out", out, _output_shape(args.q, args.v, args.layout, args.quant))
    if args.layout == INTERLEAVED and args.quant.group is not None:
        raise ValueError(f"quant.group is {args.quant.group}, but must be None with layout='interleaved'")
    args.quant.check(_quantized_shape(out, args.layout), out, scale)
    if lse is not None:
        checks.check_dtype("lse_out", lse.dtype, (torch.float32,))
        checks.check_shape("lse_out", lse, lse_shape(args.q, args.layout))


def _checked_sequences(args: _Arguments, packed: bool, batches: int) -> tuple[Sequences, Sequences, int]:
    q_seqs, k_seqs = Sequences(args.q_starts, args.q_lengths), Sequences(args.k_starts, args.k_lengths)
    if args.encoder and args.q_starts is None and args.q_lengths is None:
        return q_seqs, k_seqs, batches
    q_name, k_name = sequence_names(args.encoder)
    count = count_packed(q_name, q_seqs) if packed else batches
    check_sequence_shapes(q_name, q_seqs, count, packed)
    check_sequence_shapes(k_name, k_seqs, count, packed)
    return q_seqs, k_seqs, count


def _checked_call(
    args: _Arguments, out: torch.Tensor, out_scale: torch.Tensor | None, lse: torch.Tensor | None
) -> AttentionCall:
    """Check all that needs no values."""
    _check_operands(args)
    _check_outputs(args, out, out_scale, lse)
    q, k, v = (as_bhsd(tensor, args.layout) for tensor in (args.q, args.k, args.v))
    _check_sizes(q, k, v)
    panels = Panels(args.q, args.k, args.v, out) if args.layout == INTERLEAVED else None
    quant = args.quant.quantizing(out_scale, q.shape[1] * v.shape[3])
    out = as_bhsd(out, args.layout) if quant is None or panels else token_rows_as_bhsd(out, q.shape[1], v.shape[3])
    packed = args.q.ndim == 3 or panels is not None
    q_seqs, k_seqs, sequences = _checked_sequences(args, packed, q.shape[0])

    scale = q.shape[3] ** -0.5 if args.scale is None else args.scale
    left, right = (bound if 0 <= bound < MAX_ROWS else None for bound in (args.left, args.right))
    lse = None if lse is None else as_bhs(lse)
    problem = q, k, v, out, lse, q_seqs, k_seqs, packed, sequences, scale, left, right, args.bottom_right, quant
    call = AttentionCall(*problem, encoder=args.encoder, max_length=args.max_length, panels=panels)
    if args.features is not None:
        call = args.features.added_to(call)
    if args.eight_bit is not _NO_EIGHT_BIT:
        call = args.eight_bit.added_to(call, args.layout, args.q.ndim)
    return as_one_sequence(call) if packed and q_seqs.starts is None else call


def _objection(call: AttentionCall, backend: str) -> str | None:
    if torch.float64 in (call.q.dtype, call.v.dtype, call.out.dtype):
        return "only the reference takes fp64"

    from octile.kernels import launches  # only now, because it needs Triton

    return launches.attention_objection(call, backend)


def _check_formats(args: _Arguments, call: AttentionCall) -> None:
    device = call.q.device
    check_format("out" if args.quant.dtype is None else "quant.dtype", call.out.dtype, device, args.backend)
    if args.eight_bit is not _NO_EIGHT_BIT:
        for name, dtype in (("q", call.q.dtype), ("k", call.k.dtype), ("v", call.v.dtype)):
            check_format("qkv" if call.encoder else name, dtype, device, args.backend)
        check_format("compute", call.compute, device, args.backend)


def _run(args: _Arguments, call: AttentionCall, fill_padding: bool) -> None:
    _check_tile_count(call)
    _check_formats(args, call)
    if call.quant is None and call.out.dtype in EIGHT_BIT:
        call = call._replace(quant=saturating_cast(call.out.device))
    if checks.checks_values(call.q.device):
        check_sequence_values(call)
    choice = choose_backend(args.backend, call.q.device, lambda candidate: _objection(call, candidate))
    if call.out.numel() == 0:
        fill_zero_scales(call.quant)
        return
    fill_padding &= call.has_padding
    if choice.gpu is None:
        reference.check_twins(call)
        reference.attention(call, fill_padding)
        record(f"attention_reference_{short_name(call.q.dtype)}", choice.backend, None, choice.reason)
        return

    from octile.kernels import launches  # only now, because it needs Triton

    run_kernels(launches.for_attention(call, choice.backend, choice.gpu, fill_padding), call.q.device, choice)


def _prepare_new(*arguments: Any) -> tuple[_Arguments, AttentionCall, tuple[torch.Tensor, ...]]:
    args, (out_dtype, return_lse) = _gathered(arguments, own=2)
    out, scale = new_output(args.q, args.v, args.layout, args.quant, out_dtype)
    lse = args.q.new_empty(lse_shape(args.q, args.layout) if return_lse else (0,), dtype=torch.float32)
    return args, _checked_call(args, out, scale, lse if return_lse else None), (out, scale, lse)


def _run_new(*arguments: Any) -> tuple[torch.Tensor, ...]:
    args, call, results = _prepare_new(*arguments)
    _run(args, call, fill_padding=True)
    return results


def _describe_into(*arguments: Any) -> None:
    args, outputs = _gathered(arguments, own=3)
    _checked_call(args, *outputs)


def _run_into(*arguments: Any) -> None:
    args, (out, scale, lse) = _gathered(arguments, own=3)
    call = _checked_call(args, out, scale, lse)
    inputs = args.tensors()
    record = inputs.pop("dropout.record", None)
    args.quant.check_writable(out, scale, inputs)
    others = {**inputs, **args.quant.tensors(), "out": out, "out.scale": scale}
    if lse is not None:
        check_writable("lse_out", lse, others)
    if record is not None:
        check_writable("dropout.record", record, {**others, "lse_out": lse})
    _run(args, call, fill_padding=False)


attention_new = define_forward_only(
    f"attention({_SCHEMA}, ScalarType? out_dtype, bool return_lse, {_OPTIONAL_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    _run_new,
    lambda *arguments: _prepare_new(*arguments)[2],
)
attention_into = define(
    f"attention.out({_SCHEMA}, Tensor(a!) out, Tensor(b!)? out_scale, Tensor(c!)? lse, {_OPTIONAL_SCHEMA}, "
    "Tensor(d!)? record=None) -> ()",
    _run_into,
    _describe_into,
)
