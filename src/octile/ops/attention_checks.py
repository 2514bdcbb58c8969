"""From the arguments of attention's operators to a checked call. Nothing here reads a tensor's values."""

from collections.abc import Sequence

import torch

from octile.operands import checks
from octile.operands.calls import MAX_HEAD_DIM, MAX_ROWS, MAX_SCALE, AttentionCall, Pages, Panels
from octile.operands.page_layouts import extents_of
from octile.operands.quantized import EIGHT_BIT, FP8, FP8_FNUZ
from octile.operands.sequences import Sequences
from octile.ops.attention_arguments import NO_EIGHT_BIT, Arguments
from octile.ops.attention_operands import check_mix, check_paged_mix
from octile.ops.layouts import INTERLEAVED, as_bhs, as_bhsd, lse_shape, token_rows_as_bhsd, token_rows_shape
from octile.ops.paged_arguments import PagedArguments, stand_in
from octile.ops.quant_arguments import QuantArguments
from octile.ops.sequence_checks import as_one_sequence, check_sequence_shapes, count_packed, sequence_names

_OUTPUTS = (*checks.FLOATS, *FP8, *FP8_FNUZ)
_MAX_TILES = 2**30  # kernels number them in int32
_LEAST_TILE_ROWS = 32


def new_output(
    q: torch.Tensor,
    v: torch.Tensor,
    paged: PagedArguments | None,
    layout: str,
    quant: QuantArguments,
    out_dtype: torch.dtype | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and its scale, unfilled."""
    if out_dtype is not None:
        checks.check_dtype("out_dtype", out_dtype, _OUTPUTS)
    dtype = out_dtype or quant.dtype or (torch.bfloat16 if q.dtype in EIGHT_BIT else q.dtype)
    out = q.new_empty(_output_shape(q, v, paged, layout, quant), dtype=dtype)
    return out, quant.new_scale(out, _quantized_shape(out, layout))


def _output_shape(
    q: torch.Tensor, v: torch.Tensor, paged: PagedArguments | None, layout: str, quant: QuantArguments
) -> tuple[int, ...]:
    shape = (*q.shape[:-1], v.shape[-1] if paged is None else extents_of(v, paged.v_layout).dim)
    return shape if quant.dtype is None or layout == INTERLEAVED else token_rows_shape(shape, layout)


def _quantized_shape(out: torch.Tensor, layout: str) -> Sequence[int]:
    """That of the rows which a quantized output holds."""
    return token_rows_shape(out.shape, layout) if layout == INTERLEAVED else out.shape


def _check_operands(args: Arguments) -> None:
    if args.scale is not None and not abs(args.scale) <= MAX_SCALE:
        raise ValueError(f"scale must be a finite fp32 number, not {args.scale}")
    if args.paged is not None:
        check_paged_mix(*args.eight_bit.operands(args.q, args.k, args.v)[:2])
        return
    if args.eight_bit is not NO_EIGHT_BIT or not args.q.dtype == args.k.dtype == args.v.dtype in checks.FLOATS:
        check_mix(*args.eight_bit.operands(args.q, args.k, args.v))
    for name, tensor in (("k", args.k), ("v", args.v)):
        if tensor.ndim != args.q.ndim:
            raise ValueError(f"{name} is {tensor.ndim}-D but q is {args.q.ndim}-D; all must be batched, or all packed")
    checks.check_shape("v", args.v, (*args.k.shape[:-1], args.v.shape[-1]))
    if args.k.shape[-1] != args.q.shape[-1]:
        raise ValueError(f"k's head size is {args.k.shape[-1]} but q's is {args.q.shape[-1]}; they must be equal")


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


def _check_tile_count(q: torch.Tensor, sequences: int) -> None:
    """Symbolic sizes wait for run time, or every compiled graph would get a guard on their product."""
    batches, heads, rows, _ = q.shape
    tiles = heads * (batches * -(-rows // _LEAST_TILE_ROWS) + sequences)
    if isinstance(tiles, int) and tiles >= _MAX_TILES:
        raise ValueError(
            f"q has {heads} heads and {batches * rows} tokens in {sequences} sequences, which may take "
            f"{tiles} tiles, but must take fewer than {_MAX_TILES}; split the call"
        )


def _check_outputs(args: Arguments, out: torch.Tensor, scale: torch.Tensor | None, lse: torch.Tensor | None) -> None:
    checks.check_same_device({args.names.operands[0]: args.q, "out": out, "lse_out": lse})
    checks.check_dtype("out", out.dtype, _OUTPUTS if args.quant.dtype is None else (args.quant.dtype,))
    checks.check_shape("out", out, _output_shape(args.q, args.v, args.paged, args.layout, args.quant))
    if args.layout == INTERLEAVED and args.quant.group is not None:
        raise ValueError(f"quant.group is {args.quant.group}, but must be None with layout='interleaved'")
    args.quant.check(_quantized_shape(out, args.layout), out, scale)
    if lse is not None:
        checks.check_dtype("lse_out", lse.dtype, (torch.float32,))
        checks.check_shape("lse_out", lse, lse_shape(args.q, args.layout))


def _checked_sequences(args: Arguments, packed: bool, batches: int) -> tuple[Sequences, Sequences, int]:
    q_seqs, k_seqs = Sequences(args.q_starts, args.q_lengths), Sequences(args.k_starts, args.k_lengths)
    if args.encoder and args.q_starts is None and args.q_lengths is None:
        return q_seqs, k_seqs, batches
    q_name, k_name = sequence_names(args.encoder)
    count = count_packed(q_name, q_seqs) if packed else batches
    check_sequence_shapes(q_name, q_seqs, count, packed)
    if args.paged is None:
        check_sequence_shapes(k_name, k_seqs, count, packed)
    return q_seqs, k_seqs, count


def _keys_and_values(
    args: Arguments, q: torch.Tensor, sequences: int
) -> tuple[torch.Tensor, torch.Tensor, Pages | None]:
    if args.paged is None:
        return as_bhsd(args.k, args.layout), as_bhsd(args.v, args.layout), None
    args.paged.check(q, args.k, args.k_lengths, sequences)
    pages = args.paged.pages(args.k, args.v, args.eight_bit.k_scale, args.eight_bit.v_scale)
    return stand_in(pages.k, pages.table), stand_in(pages.v, pages.table), pages


def checked_inputs(args: Arguments) -> AttentionCall:
    """Check every limit, before there is an output. q stands in for that until `with_outputs`."""
    _check_operands(args)
    checks.check_same_device(args.tensors())
    q, packed = as_bhsd(args.q, args.layout), args.q.ndim == 3 or args.layout == INTERLEAVED
    q_seqs, k_seqs, sequences = _checked_sequences(args, packed, q.shape[0])
    k, v, pages = _keys_and_values(args, q, sequences)
    _check_sizes(q, k, v)
    _check_tile_count(q, sequences)
    panels = Panels(args.q, args.k, args.v, args.q) if args.layout == INTERLEAVED else None

    scale = q.shape[3] ** -0.5 if args.scale is None else args.scale
    left, right = (bound if 0 <= bound < MAX_ROWS else None for bound in (args.left, args.right))
    problem = q, k, v, q, None, q_seqs, k_seqs, packed, sequences, scale, left, right, args.bottom_right, None
    splits = None if args.splits is None else min(args.splits, MAX_ROWS)
    call = AttentionCall(
        *problem, encoder=args.encoder, max_length=args.max_length, panels=panels, pages=pages, splits=splits
    )
    if args.features is not None:
        call = args.features.added_to(call)
    if args.eight_bit is not NO_EIGHT_BIT:
        call = args.eight_bit.added_to(call, args.layout, args.q.ndim)
    return as_one_sequence(call) if packed and q_seqs.starts is None else call


def with_outputs(
    call: AttentionCall, args: Arguments, out: torch.Tensor, scale: torch.Tensor | None, lse: torch.Tensor | None
) -> AttentionCall:
    _check_outputs(args, out, scale, lse)
    heads, dim = call.q.shape[1], call.v.shape[3]
    panels = None if call.panels is None else call.panels._replace(out=out)
    quant = args.quant.quantizing(scale, heads * dim)
    out = as_bhsd(out, args.layout) if quant is None or panels else token_rows_as_bhsd(out, heads, dim)
    return call._replace(out=out, lse=None if lse is None else as_bhs(lse), quant=quant, panels=panels)
