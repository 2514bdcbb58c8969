"""Score mods: all that a call does to `s`, for every attention kernel of both back ends.

    s = Q·K ─► Q's and K's scales ─► softmax scale, soft cap ─► bias ─► ALiBi ─► hooks ─► masks ─► online softmax
    row_sum ─► sinks ─► dropout's and V's factors ─► the output's divisor

The softmax scale and Q's and K's scales are folded into the FMA before `exp2`, unless a mod needs real scores first.

To add an option of `ScoreOptions`, give `ScoreMods` a field of the same name, fill it in `score_mods_of`, and use it in
`before_window`. Nothing is folded for an option until it is listed in a call of `ScoreOptions.only`, so it sees
natural logits.

The backward kernels compute the scores again with the same functions. A mod that adds to `s` or hides a score needs no
more. One that changes `s` in any other way has its derivative beside it, as `apply_scaling` does.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.attention.arguments import AttentionArgs, Hooks
from octile.kernels.attention.bias import ByScore, as_fp32, by_score
from octile.kernels.attention.dropout import Dropout, Stream, dropout_of, stream_of
from octile.kernels.attention.kv_blocks import Lists, lists_of
from octile.kernels.attention.mask import (
    Block,
    Window,
    in_window,
    mask_by_key,
    mask_out,
    needs_mask,
    split_keys,
    transposed,
)
from octile.kernels.attention.scales import Scale, key_and_value_scales, of_kv_head, of_rows, scale_of, varies
from octile.kernels.attention.scheduler import Tile
from octile.kernels.attention.softmax import add_sink, as_column, exponents_from, log_sum_exp, natural, softmax_step
from octile.kernels.common.types import Bool, Constexpr, Float32, Function, Int32, Long, Maybe, Pointer, Stride, Tensor
from octile.runtime.arguments import Const, Int64
from octile.runtime.gpu import Gpu

_LOG2_E = math.log2(math.e)
_FOLDED = 1e-12, 1e12  # factors that may wait for the softmax, because a term divided by one stays well inside fp32
_FP32_MAX = torch.finfo(torch.float32).max
_SERIES_LIMIT = tl.constexpr(0.2)  # under it, five terms of tanh's series are as good as fp32


class Scaling(NamedTuple):
    """The softmax scale and the soft cap: a score is `cap · tanh(first · q·k)`. Whatever is None compiles out."""

    first: Maybe[Float32]
    cap: Maybe[Float32]
    last: Maybe[Float32]  # the softmax's `factor`
    tanh: Maybe[Function]


@triton.jit
def _hardware_tanh(x: tl.tensor) -> tl.tensor:
    """tanh in one instruction, which is at least as precise as a 16-bit score."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


@triton.jit
def _precise_tanh(x: tl.tensor) -> tl.tensor:
    """tanh to fp32's precision.

    The formula cancels near 0, where a large cap puts every score, so a series serves there.
    """
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(tl.abs(x) < _SERIES_LIMIT, series, 1 - 2 / (tl.exp(2 * x) + 1))


def scaling_of(args: AttentionArgs, gpu: Gpu) -> Scaling:
    factor = args.scores.softcap or args.scale
    unbounded = args.hooks.score is not None or not args.scores.only("softcap", "mask", "alibi", "sinks", "tree")
    last = None if unbounded or not _FOLDED[0] < factor < _FOLDED[1] else factor * _LOG2_E
    if args.scores.softcap is None:
        return Scaling(None if last else args.scale, None, last, None)
    first = min(max(args.scale / args.scores.softcap, -_FP32_MAX), _FP32_MAX)
    tanh = _hardware_tanh if gpu.platform == "cuda" and args.q.itemsize <= 2 else _precise_tanh
    return Scaling(first, None if last else args.scores.softcap, last, Const(tanh))


def scores_per_logit(scaling: Scaling) -> float:
    """What to multiply a natural logit by before adding it to `s`, which the softmax has yet to scale."""
    return 1.0 if scaling.last is None else _LOG2_E / scaling.last


@triton.jit
def apply_scaling(s: tl.tensor, scaling: Scaling) -> tl.tensor:
    if scaling.first is not None:
        s *= scaling.first
    if scaling.tanh is not None:
        s = scaling.tanh(s)
    if scaling.cap is not None:
        s *= scaling.cap
    return s


@triton.jit
def scaling_derivative(d_scores: tl.tensor, s: tl.tensor, scaling: Scaling) -> tl.tensor:
    """From the scores' gradient to that of `s`, but for the softmax scale, which multiplies dQ and dK at the end."""
    if scaling.tanh is not None:
        tanh = scaling.tanh(s * scaling.first)  # the compiler shares it with `apply_scaling`
        d_scores *= 1 - tanh * tanh
    return d_scores


# --- A number for each head, or for each head of each sequence: ALiBi's slopes, and the sinks.


class ByHead(NamedTuple):
    pointer: Pointer  # [sequences, heads], any float
    sequence: Stride
    head: Stride
    factor: Float32  # multiplies each value as it is loaded


def by_head(tensor: torch.Tensor | None, factor: float = 1.0) -> ByHead | tuple[()]:
    """Describe a `[sequences, heads]` or `[heads]` tensor."""
    if tensor is None:
        return ()
    return ByHead(tensor, Int64(tensor.stride(0) if tensor.ndim == 2 else 0), Int64(tensor.stride(-1)), factor)


@triton.jit
def load_by_head(values: ByHead, sequence: tl.tensor, head: tl.tensor) -> tl.tensor:
    pointer = values.pointer + sequence.to(tl.int64) * values.sequence + head.to(tl.int64) * values.head
    return tl.load(pointer).to(tl.float32) * values.factor


# --- A tree of drafts. A sequence's last keys are its drafts, one for each query, so draft j is key `shift + j`.

_DRAFTS_AT_ONCE = tl.constexpr(8)  # each takes a register for each of a thread's rows while it is loaded


class Tree(NamedTuple):
    pointer: Pointer  # [batch, rows, drafts] uint8
    batch: Stride
    row: Stride
    draft: Stride
    drafts: Int32
    packed: Constexpr[bool]  # rows count from Q's first, not from the sequence's


def tree_of(args: AttentionArgs) -> Tree | tuple[()]:
    if (tree := args.scores.tree) is None:
        return ()
    batch, row, draft = map(Int64, tree.stride())
    return Tree(tree.view(torch.uint8), batch, row, draft, tree.shape[2], Const(args.packed))


@triton.jit
def _apply_tree(s: tl.tensor, tree: Tree, tile: Tile, block: Block) -> tl.tensor:
    """Hide the drafts that each row's query does not see. A draft for which the tree has no column is hidden too.

    A load for each score would need more registers than the main loop has left. So a few drafts at a time become the
    bits of one word for each row.
    """
    queries = block.row + block.rows
    rows = tile.q_start + queries if tree.packed else queries
    starts = tree.pointer + tile.batch.to(tl.int64) * tree.batch + rows.to(tl.int64) * tree.row
    readable = tl.where((queries >= 0) & (queries < tile.row_end), tree.drafts, 0)
    of_register, of_thread = split_keys(block)
    end = tl.minimum(block.key + block.columns.numel, tile.key_end) - tile.shift
    for first in range(tl.maximum(block.key - tile.shift, 0), end, _DRAFTS_AT_ONCE):
        hidden = 0 * queries
        for i in tl.static_range(_DRAFTS_AT_ONCE):
            seen = tl.load(starts + tl.cast(first + i, tl.int64) * tree.draft, first + i < readable, 0)
            hidden |= (seen == 0).to(tl.int32) << i
        # Every other key, earlier ones included, is given the bit after the last, which is clear.
        bits = tl.minimum((of_register + (of_thread - tile.shift - first)).to(tl.uint32), _DRAFTS_AT_ONCE)
        s = mask_out(s, (hidden >> bits.to(tl.int32)) & 1 == 0)
    return s


# --- A user's hooks. They only ever see positions inside their sequence, so they may index by them unmasked.


class Variant(NamedTuple):
    tensors: tuple[Pointer | Long, ...]  # passed to every hook
    query: Maybe[Function]
    score: Maybe[Function]
    mask: Maybe[Function]


def variant_of(hooks: Hooks) -> Variant:
    tensors = tuple(x if isinstance(x, torch.Tensor) else Int64(x) for x in hooks.tensors)
    return Variant(tensors, *(hook and Const(hook.kernel) for hook in (hooks.query, hooks.score, hooks.mask)))


@triton.jit
def _queries(tile: Tile, rows: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum(rows, tile.row_end - 1), 0)


@triton.jit
def hook_query(
    q: tl.tensor, variant: Variant, tile: Tile, rows: tl.tensor, columns: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """Apply a user's query hook, if there is one. `q` has the whole head, and zeros after it."""
    if variant.query is not None:  # noqa: SIM102  (the first is decided while compiling)
        if tile.row_end > 0:
            hooked = variant.query(q.to(tl.float32), tile.sequence, tile.head, _queries(tile, rows), *variant.tensors)
            q = tl.where(columns < DIM, hooked.to(q.dtype), q)
    return q


@triton.jit
def hook_scores(s: tl.tensor, variant: Variant, tile: Tile, block: Block) -> tl.tensor:
    if variant.score is not None or variant.mask is not None:  # noqa: SIM102
        if block.key < tile.key_end:
            i, j = _queries(tile, block.row + block.rows), tl.minimum(block.key + block.columns, tile.key_end - 1)
            if variant.score is not None:
                hooked = variant.score(s, tile.sequence, tile.head, i, j, *variant.tensors)
                s, _ = tl.broadcast(tl.cast(hooked, tl.float32), s)
            if variant.mask is not None:
                s = mask_out(s, variant.mask(tile.sequence, tile.head, i, j, *variant.tensors) != 0)
    return s


# --- All the mods together, in the order in which they apply.

_SMALLEST_FOLDED = tl.constexpr(1e-25)  # in place of a scale of 0, which would make NaN of a hidden score


class Factors(NamedTuple):
    """Where the scales are applied. Whatever is None compiles out."""

    max_offset: Maybe[Float32]  # the logit given to a row's largest score, so that 8-bit P uses its whole range
    divisor: Maybe[Float32]  # of the output
    scaled_rows: Constexpr[bool]  # Q's scale, or K's per-head scale, multiplies each row of `s`
    folded: Constexpr[bool]  # that scale's magnitude is folded into the FMA before `exp2`
    folded_page: Constexpr[bool]  # K's per-page scale is folded there too


class Hadamard(NamedTuple):
    """The head sizes of a cache that holds Hadamard-transformed heads. Q and the output are transformed to match."""

    dim: Constexpr[int]
    v_dim: Constexpr[int]


class ScoreMods(NamedTuple):
    """A call's score mods, as a kernel's argument. One that is off is `()`, and compiles out."""

    q_scale: Maybe[Scale]
    k_scale: Maybe[Scale]
    v_scale: Maybe[Scale]
    scaling: Scaling  # the softmax scale and the soft cap
    bias: Maybe[ByScore]
    alibi: Maybe[ByHead]
    variant: Maybe[Variant]
    tree: Maybe[Tree]
    lists: Maybe[Lists]  # of `blocks`, which the KV-block iterator applies
    lost_logits: Maybe[Scale]  # what subtracting K's mean took from each row's logits
    sinks: Maybe[ByHead]
    dropout: Maybe[Dropout]
    hadamard: Maybe[Hadamard]
    factors: Factors


class TileMods(NamedTuple):
    """What the score mods load or compute once for a tile."""

    row_scales: Float32 | Tensor  # [rows] fp32 if they differ by row
    any_negative: Bool  # some folded row scale is negative
    slope: Float32 | Tensor  # ALiBi's, [rows] fp32 with packed GQA
    stream: Maybe[Stream]


def score_mods_of(args: AttentionArgs, gpu: Gpu, fp8_unit: float | None) -> ScoreMods:
    """Build a call's score mods. `fp8_unit` is the value of one step of P, if the kernel rounds P to fp8."""
    if missing := set(args.scores._fields) - {"softcap", *ScoreMods._fields}:  # the soft cap is part of `scaling`
        raise NotImplementedError(f"ScoreMods has no field for the score options {sorted(missing)}")
    scaling, scales = scaling_of(args, gpu), args.scales
    scaled_rows = scales.q is not None or (scales.k is not None and not varies(scales.k, 2))
    folded = scaled_rows and scaling.first is None and args.scores.only("sinks", "tree") and args.hooks.mask is None
    max_offset = fp8_unit and -(math.log if scaling.last is None else math.log2)(fp8_unit)
    kept = 1 - args.dropout.p if args.dropout else 1.0
    divisor = kept / scales.v_factor if abs(scales.v_factor) >= torch.finfo(torch.float32).tiny else math.inf
    divides = args.dropout is not None or scales.v is not None or divisor != 1
    k_scale, v_scale = key_and_value_scales(args)
    return ScoreMods(
        scale_of(scales.q),
        k_scale,
        v_scale,
        scaling,
        by_score(args.scores.bias, args),
        by_head(args.scores.alibi, scores_per_logit(scaling)),
        variant_of(args.hooks),
        tree_of(args),
        lists_of(args),
        scale_of(args.lost_logits),
        by_head(args.scores.sinks),
        dropout_of(args),
        Hadamard(Const(args.q.shape[3]), Const(args.v.shape[3])) if args.hadamard_cache else (),
        Factors(
            max_offset, divisor if divides else None, *map(Const, (scaled_rows, folded, folded and args.pages_keys))
        ),
    )


def for_combine(mods: ScoreMods) -> ScoreMods:
    """The mods with all turned off that act before the softmax, so that fewer variants of the combine kernel exist."""
    kept = "v_scale", "scaling", "lost_logits", "sinks", "hadamard", "factors"
    return ScoreMods._make(mod if name in kept else () for name, mod in zip(mods._fields, mods, strict=True))


@triton.jit
def tile_mods_of(mods: ScoreMods, tile: Tile, rows: tl.tensor) -> TileMods:
    row_scales, any_negative = of_kv_head(mods.k_scale, tile), False
    if len(mods.q_scale) > 0:
        row_scales *= of_rows(mods.q_scale, tile, rows)
    if mods.factors.folded:
        any_negative = (tl.min(row_scales, 0) if len(row_scales.shape) else row_scales) < 0
    slope = load_by_head(mods.alibi, tile.sequence, tile.head) if len(mods.alibi) > 0 else 0.0
    return TileMods(row_scales, any_negative, slope, stream_of(mods.dropout, tile) if len(mods.dropout) > 0 else 0)


@triton.jit
def needs_window(mods: ScoreMods, window: Window, tile: Tile, tile_mods: TileMods, block: Block) -> tl.tensor:
    """Whether a block's scores need any more than `before_window`."""
    cut = needs_mask(window, block, tile.shift, tile.key_end)
    if len(mods.tree) > 0:
        cut |= block.key + block.columns.shape[1] > tile.shift
    return cut | tile_mods.any_negative


@triton.jit
def _apply_window(
    s: tl.tensor, mods: ScoreMods, window: Window, tile: Tile, tile_mods: TileMods, block: Block
) -> tl.tuple:
    """Apply the causal, window, length and tree masks. Returns `s` and each row's maximum.

    Most blocks need no mask, and a branch round it lets one loop serve all. A negative folded scale is as rare, and
    shares the branch. No instruction moves over a branch, so under a soft cap the maxima are computed before it, in the
    issue slots that the slow tanhs leave free, and again only if it is taken.
    """
    EAGER: tl.constexpr = mods.scaling.tanh is not None
    if EAGER:
        block_max = tl.max(s, 1)
    if needs_window(mods, window, tile, tile_mods, block):
        if mods.factors.folded:
            s *= as_column(tl.where(tile_mods.row_scales < 0, -1.0, 1.0))
        s = mask_out(s, in_window(window, block, tile.shift, tile.key_end))
        if len(mods.tree) > 0:
            s = _apply_tree(s, mods.tree, tile, block)
        if EAGER:
            block_max = tl.max(s, 1)
    return s, block_max if EAGER else tl.max(s, 1)


@triton.jit
def before_window(
    s: tl.tensor, key_scales: tl.tensor, bias: tl.tensor, mods: ScoreMods, tile: Tile, tile_mods: TileMods, block: Block
) -> tl.tensor:
    """Apply every mod but the causal, window, length and tree masks."""
    s = s.to(tl.float32)
    if not mods.factors.folded_page:
        s *= key_scales
    if mods.factors.scaled_rows and not mods.factors.folded:
        s *= as_column(tile_mods.row_scales)
    s = apply_scaling(s, mods.scaling)
    if len(mods.bias) > 0 and not mods.bias.is_mask:
        s += as_fp32(bias)
    if len(mods.alibi) > 0:
        of_register, of_thread = split_keys(block)
        ahead = of_register.to(tl.float32) + (of_thread - (block.row + tile.shift + block.rows)).to(tl.float32)
        s -= as_column(tile_mods.slope) * tl.abs(ahead)
    if block.columns.shape[1] > 1:  # a hook is promised rows along the first axis, so the caller turns any other block
        s = hook_scores(s, mods.variant, tile, block)
    if len(mods.bias) > 0 and mods.bias.is_mask:
        s = mask_out(s, bias != 0)
    return s


@triton.jit
def apply_score_mods(
    s: tl.tensor,
    key_scales: tl.tensor,
    bias: tl.tensor,
    mods: ScoreMods,
    window: Window,
    tile: Tile,
    tile_mods: TileMods,
    block: Block,
) -> tl.tuple:
    """Turn a block's Q·K into scores.

    Returns them and each row's maximum. The caller prefetches `key_scales` and `bias`.
    """
    s = before_window(s, key_scales, bias, mods, tile, tile_mods, block)
    return _apply_window(s, mods, window, tile, tile_mods, block)


@triton.jit
def scores_again(
    s: tl.tensor, bias: tl.tensor, mods: ScoreMods, window: Window, tile: Tile, tile_mods: TileMods, block: Block
) -> tl.tensor:
    """`apply_score_mods` for the backward pass, whose operands have no scales and whose blocks may be transposed.

    It masks every block. Across a branch Triton would not see that Q·K feeds the next product, and with `mma.sync` it
    would send each block from one to the other through shared memory.
    """
    s = before_window(s, 1.0, bias, mods, tile, tile_mods, block)
    if block.columns.shape[1] == 1:
        if mods.variant.mask is not None:
            s = hook_scores(s.T, mods.variant, tile, transposed(block)).T
        s = mask_by_key(s, window, block, tile.shift)
    else:
        s = mask_out(s, in_window(window, block, tile.shift, tile.key_end))
    return _apply_tree(s, mods.tree, tile, block) if len(mods.tree) > 0 else s


@triton.jit
def scores_by_key(
    s: tl.tensor, bias: tl.tensor, mods: ScoreMods, window: Window, tile: Tile, tile_mods: TileMods, block: Block
) -> tl.tensor:
    """`scores_again` with a branch round the masks, for a transposed block that goes into dQ too.

    So it also hides the keys past the tile's end. It applies no hook and no tree.
    """
    s = before_window(s, 1.0, bias, mods, tile, tile_mods, block)
    if needs_mask(window, block, tile.shift, tile.key_end):
        s = mask_out(mask_by_key(s, window, block, tile.shift), block.key + block.columns < tile.key_end)
    return s


@triton.jit
def _folded_factor(key_scales: tl.tensor, mods: ScoreMods, tile_mods: TileMods) -> tl.tensor:
    factor = mods.scaling.last * tl.abs(tile_mods.row_scales) * (key_scales if mods.factors.folded_page else 1.0)
    return tl.maximum(factor, _SMALLEST_FOLDED, tl.PropagateNan.ALL)


@triton.jit
def to_exponents(
    s: tl.tensor,
    block_max: tl.tensor,
    row_max: tl.tensor,
    key_scales: tl.tensor,
    mods: ScoreMods,
    tile_mods: TileMods,
    RESCALE_THRESHOLD: tl.constexpr = 0,
) -> tl.tuple:
    """`softmax_step`, with the softmax scale and the folded Q and K scales as its factor."""
    factor = _folded_factor(key_scales, mods, tile_mods) if mods.factors.folded else mods.scaling.last
    return softmax_step(s, block_max, factor, mods.factors.max_offset, row_max, RESCALE_THRESHOLD)


@triton.jit
def to_stale_exponents(
    s: tl.tensor, row_max: tl.tensor, key_scales: tl.tensor, mods: ScoreMods, tile_mods: TileMods
) -> tl.tensor:
    """The exponents that `to_exponents` gives if a finite `row_max` stays put."""
    factor = _folded_factor(key_scales, mods, tile_mods) if mods.factors.folded else mods.scaling.last
    return exponents_from(s, row_max, factor)


@triton.jit
def finalize(row_max: tl.tensor, row_sum: tl.tensor, mods: ScoreMods, tile: Tile, rows: tl.tensor) -> tl.tuple:
    """Return each row's final `row_sum`, with sinks, and its LSE. A row that saw no key has a sum of 0."""
    row_max = natural(row_max, mods.scaling.last)
    if len(mods.lost_logits) > 0:
        row_max += of_rows(mods.lost_logits, tile, rows)
    if len(mods.sinks) > 0:
        return add_sink(row_max, row_sum, load_by_head(mods.sinks, tile.sequence, tile.head))
    else:
        return row_sum, log_sum_exp(row_max, row_sum)


@triton.jit
def output_divisor(row_sum: tl.tensor, mods: ScoreMods, tile: Tile) -> tl.tensor:
    """What to divide `acc` by: `row_sum`, times dropout's and V's factors."""
    if mods.factors.divisor is not None:
        row_sum = tl.where(row_sum == 0, 0.0, row_sum * (mods.factors.divisor / of_kv_head(mods.v_scale, tile)))
    return row_sum
