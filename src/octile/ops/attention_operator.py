"""The torch operators behind `octile.attention`: they check the tensors and hand them to a back end."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from octile.operands import checks
from octile.operands.calls import MAX_HEAD_DIM, MAX_ROWS, AttentionCall
from octile.operands.sequences import Sequences
from octile.ops.attention_features import FEATURES_SCHEMA, Features, gathered_features
from octile.ops.backends import choose_backend, run_kernels
from octile.ops.layouts import as_bhs, as_bhsd, lse_shape, token_rows_as_bhsd, token_rows_shape
from octile.ops.library import define, define_forward_only
from octile.ops.overlap import check_writable
from octile.ops.quant_arguments import QUANT_SCHEMA, QuantArguments
from octile.ops.sequence_checks import check_sequence_shapes, check_sequence_values, count_packed
from octile.reference import attention as reference
from octile.reference.quant import fill_zero_scales
from octile.runtime.plan import short_name
from octile.runtime.trace import record

_MAX_TILES = 2**30  # kernels number them in int32
_LEAST_TILE_ROWS = 32
_FP32_MAX = torch.finfo(torch.float32).max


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
    backend: str | None
    quant: QuantArguments
    features: Features | None

    def tensors(self) -> dict[str, torch.Tensor | None]:
        names = ("q", "k", "v", "q_seqs.starts", "q_seqs.lengths", "k_seqs.starts", "k_seqs.lengths")
        named = dict(zip(names, self[:7], strict=True))
        return named if self.features is None else named | self.features.tensors()


_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? q_starts, Tensor? q_lengths, Tensor? k_starts, Tensor? k_lengths, "
    f"str layout, float? scale, SymInt left, SymInt right, bool bottom_right, str? backend, {QUANT_SCHEMA}"
)
_QUANT_START = _Arguments._fields.index("quant")
_OWN_START = _QUANT_START + len(QuantArguments._fields)


def _gathered(flat: Sequence[Any], own: int) -> tuple[_Arguments, Sequence[Any]]:
    """What both operators take, and the `own` arguments of one, which lie between `_SCHEMA`'s and the features."""
    quant, features = QuantArguments(*flat[_QUANT_START:_OWN_START]), gathered_features(flat[_OWN_START + own :])
    return _Arguments._make((*flat[:_QUANT_START], quant, features)), flat[_OWN_START : _OWN_START + own]


def output_shape(q: torch.Tensor, v: torch.Tensor, layout: str, quant: QuantArguments) -> tuple[int, ...]:
    shape = (*q.shape[:-1], v.shape[-1])
    return shape if quant.dtype is None else token_rows_shape(shape, layout)


def _check_operands(args: _Arguments) -> None:
    checks.check_dtype("q", args.q.dtype, checks.FLOATS)
    for name, tensor in (("k", args.k), ("v", args.v)):
        if tensor.dtype != args.q.dtype:
            raise TypeError(f"{name} is {tensor.dtype} but q is {args.q.dtype}; they must have one dtype")
        if tensor.ndim != args.q.ndim:
            raise ValueError(f"{name} is {tensor.ndim}-D but q is {args.q.ndim}-D; all must be batched, or all packed")
    checks.check_shape("v", args.v, (*args.k.shape[:-1], args.v.shape[-1]))
    if args.k.shape[-1] != args.q.shape[-1]:
        raise ValueError(f"k's head size is {args.k.shape[-1]} but q's is {args.q.shape[-1]}; they must be equal")
    if args.scale is not None and not abs(args.scale) <= _FP32_MAX / 2:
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


def _checked_call(
    args: _Arguments, out: torch.Tensor, out_scale: torch.Tensor | None, lse: torch.Tensor | None
) -> AttentionCall:
    """Check all that needs no values."""
    _check_operands(args)
    checks.check_same_device({**args.tensors(), "out": out, "lse_out": lse})
    checks.check_dtype("out", out.dtype, checks.FLOATS if args.quant.dtype is None else (args.quant.dtype,))
    checks.check_shape("out", out, output_shape(args.q, args.v, args.layout, args.quant))
    args.quant.check(out.shape, out, out_scale)
    if lse is not None:
        checks.check_dtype("lse_out", lse.dtype, (torch.float32,))
        checks.check_shape("lse_out", lse, lse_shape(args.q, args.layout))
    q, k, v = (as_bhsd(tensor, args.layout) for tensor in (args.q, args.k, args.v))
    _check_sizes(q, k, v)
    quant = args.quant.quantizing(out_scale, out.shape[-1])
    out = as_bhsd(out, args.layout) if quant is None else token_rows_as_bhsd(out, q.shape[1], v.shape[3])

    packed = args.q.ndim == 3
    q_seqs, k_seqs = Sequences(args.q_starts, args.q_lengths), Sequences(args.k_starts, args.k_lengths)
    sequences = count_packed("q_seqs", q_seqs) if packed else q.shape[0]
    check_sequence_shapes("q_seqs", q_seqs, sequences, packed)
    check_sequence_shapes("k_seqs", k_seqs, sequences, packed)

    scale = q.shape[3] ** -0.5 if args.scale is None else args.scale
    left, right = (bound if 0 <= bound < MAX_ROWS else None for bound in (args.left, args.right))
    lse = None if lse is None else as_bhs(lse)
    call = AttentionCall(
        q, k, v, out, lse, q_seqs, k_seqs, packed, sequences, scale, left, right, args.bottom_right, quant
    )
    return call if args.features is None else args.features.added_to(call)


def _objection(call: AttentionCall, backend: str) -> str | None:
    if torch.float64 in (call.q.dtype, call.out.dtype):
        return "only the reference takes fp64"
    if backend == "hopper":
        from octile.kernels.hopper.attention.plan import objection

        return objection(call)
    return None


def _run(args: _Arguments, call: AttentionCall, fill_padding: bool) -> None:
    _check_tile_count(call)
    args.quant.check_format(call.q.device, args.backend)
    if checks.checks_values(call.q.device):
        check_sequence_values(call)
    choice = choose_backend(args.backend, call.q.device, lambda candidate: _objection(call, candidate))
    if call.out.numel() == 0:
        fill_zero_scales(call.quant)
        return
    fill_padding &= call.has_padding
    if choice.gpu is None:
        reference.check_twins(call)
        if fill_padding:
            reference.fill_padding(call)
        reference.attention(call)
        record(f"attention_reference_{short_name(call.q.dtype)}", choice.backend, None, choice.reason)
        return

    from octile.kernels import launches  # only now, because it needs Triton

    run_kernels(launches.for_attention(call, choice.backend, choice.gpu, fill_padding), call.q.device, choice)


def _prepare_new(*arguments: Any) -> tuple[_Arguments, AttentionCall, tuple[torch.Tensor, ...]]:
    args, (out_dtype, return_lse) = _gathered(arguments, own=2)
    if out_dtype is not None:
        checks.check_dtype("out_dtype", out_dtype, checks.FLOATS)
    out = args.q.new_empty(output_shape(args.q, args.v, args.layout, args.quant), dtype=out_dtype or args.quant.dtype)
    scale = args.quant.new_scale(out, out.shape)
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
    f"attention({_SCHEMA}, ScalarType? out_dtype, bool return_lse, {FEATURES_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    _run_new,
    lambda *arguments: _prepare_new(*arguments)[2],
)
attention_into = define(
    f"attention.out({_SCHEMA}, Tensor(a!) out, Tensor(b!)? out_scale, Tensor(c!)? lse, {FEATURES_SCHEMA}, "
    "Tensor(d!)? record=None) -> ()",
    _run_into,
    _describe_into,
)
