"""A latent cache on the device: where its rows lie, and which of them `indices` names.

Hopper's latent kernel also reads a separate K and V with heads of 512, each as such a cache with several heads.

Nothing here creates a tensor, so a Gluon kernel can call it too.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.attention.epilogue import results_of
from octile.kernels.attention.mask import Window, diagonal_shift, end_key, first_key
from octile.kernels.attention.paged_kv import PageTable, pages_of, rows_in, table_of
from octile.kernels.attention.scheduler import Tile, query_spans, scheduler_params, window_of, with_keys
from octile.kernels.attention.score_mods import ScoreMods, score_mods_of
from octile.kernels.attention.split_kv import gqa_tiling
from octile.kernels.common.sequences import Spans, span_of, spans_of
from octile.kernels.common.strided import Strided, is_aligned, row_pointers, strided
from octile.kernels.common.types import Constexpr, Float32, Maybe, Tensor
from octile.operands.sequences import Sequences
from octile.runtime.arguments import Const
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch
from octile.runtime.plans.slots import fixed


class Selection(NamedTuple):
    """`indices`, and all that decides which of them name a key. The scheduler's own parameters then describe lists."""

    indices: Strided  # [batch, 1, rows, n] int32 or int64
    q_spans: Spans
    k_spans: Spans
    window: Window
    packed: Constexpr[bool]


class LatentKV(NamedTuple):
    """A row is `width` values of `kv`, times their scale if they are codes, and then those of `rope`."""

    kv: Strided  # [pages, KV heads, page size, width]
    rope: Maybe[Strided]  # [pages, 1, page size, dim - width]
    scales: Maybe[Strided]  # [pages, KV heads, page size, width / group], any float. A static one has strides of 0
    factor: Maybe[tuple[Float32]]  # a static scale that came as a number
    table: Maybe[PageTable]
    selection: Maybe[Selection]
    selects: Constexpr[bool]  # there is a selection, whose `len` Triton 3.6 cannot take because it may hold a None
    width: Constexpr[int]
    group: Constexpr[int]  # codes that share a scale; 0 if it is static or absent


class Operands(NamedTuple):
    q: Strided  # [batch, heads, rows, dim]
    cache: LatentKV
    v_cache: Maybe[LatentKV]  # if V is separate. Its rows lie in the same pages, at the same offsets


class Found(NamedTuple):
    """The rows of one step."""

    pages: Tensor  # [keys] int32 or int64
    offsets: Tensor  # [keys] int32
    present: Tensor  # [keys] bool: the row may be read. Any other counts as zeros
    visible: Tensor  # [keys] bool: the entry names a key. Without `indices`, it is before the tile's end


def _latent_kv_of(args: AttentionArgs) -> LatentKV:
    cache = args.latent
    assert cache is not None
    kv, rope = (None if x is None else strided(x[:, None], is_aligned(x)) for x in (cache.kv, cache.rope))
    scale, width, group = cache.scale, cache.kv.shape[2], 0
    if cache.group_scales is not None:
        scale, group = cache.group_scales[:, None], width // cache.group_scales.shape[2]
    elif isinstance(scale, torch.Tensor):
        scale = scale.as_strided((1,) * 4, (0,) * 4)
    scales, factor = (
        (strided(scale), ()) if isinstance(scale, torch.Tensor) else ((), () if scale is None else (scale,))
    )
    selection: Selection | tuple[()] = ()
    if args.indices is not None:
        spans = query_spans(args), spans_of(args.k_seqs, args.k)
        selection = Selection._make((strided(args.indices[:, None]), *spans, window_of(args), Const(args.packed)))
    constants = map(Const, (args.indices is not None, width, group))
    return LatentKV._make((kv, rope or (), scales, factor, table_of(args), selection, *constants))


def stored_rows(args: AttentionArgs) -> list[torch.Tensor]:
    """A separate K and V, each as `[batch or pages, heads, rows, dim]`."""
    return [args.k, args.v] if args.pages is None else [args.pages.k[:, :, 0], args.pages.v[:, :, 0]]


def _separate_kv_of(args: AttentionArgs) -> list[LatentKV]:
    """Only scales by token are here. The score mods apply the static ones."""
    by_token = (None, None) if args.pages is None else (args.pages.k_scale, args.pages.v_scale)
    caches = []
    for rows, scale in zip(stored_rows(args), by_token, strict=True):
        scales, width = strided(scale) or (), rows.shape[3]
        constants = map(Const, (False, width, 0 if scale is None else width))
        caches.append(LatentKV._make((strided(rows, True), (), scales, (), table_of(args), (), *constants)))
    return caches


def operands_of(args: AttentionArgs) -> Operands:
    caches = _separate_kv_of(args) if args.latent is None else (_latent_kv_of(args), ())
    return Operands._make((strided(args.q, is_aligned(args.q)), *caches))


def mods_of(args: AttentionArgs, gpu: Gpu) -> ScoreMods:
    """The score mods of rows that have been dequantized as they were read."""
    pages = args.pages and args.pages._replace(k_scale=None, v_scale=None)
    return score_mods_of(args._replace(pages=pages), gpu, None)


def prefill_launch(args: AttentionArgs, kernel: Kernel, gpu: Gpu) -> Launch:
    """The launch of either back end's prefill kernel, with a program for each tile."""
    tiling, kv_heads = gqa_tiling(args, kernel.config.block_m), fixed(args.k.shape[1])
    params = scheduler_params(as_scheduled(args)._replace(q=args.q[:, :kv_heads]), gpu, 1 << tiling.token_bits)
    arguments = operands_of(args), results_of(args), params, tiling, args.q.shape[1] // kv_heads, mods_of(args, gpu)
    return Launch(kernel, params.items * tiling.head_tiles, arguments)


def as_scheduled(args: AttentionArgs) -> AttentionArgs:
    """The call as a scheduler should see it. With `indices`, every query's keys are the n entries of its list."""
    if args.indices is None:
        return args
    k, v = (x.as_strided((1, 1, args.indices.shape[2], x.shape[3]), (0,) * 4) for x in (args.k, args.v))
    return args._replace(k=k, v=v, k_seqs=Sequences(), left=None, right=None)


@triton.jit
def static_scale_of(cache: LatentKV) -> tl.tensor:
    """The scale that all codes share, or 1 if there is none."""
    if len(cache.scales) > 0 and not cache.group:
        return tl.load(cache.scales.pointer).to(tl.float32)
    else:
        return cache.factor[0] if len(cache.factor) > 0 else tl.cast(1, tl.float32)


@triton.jit
def by_positions(cache: LatentKV, tile: Tile) -> Tile:
    """With `indices`, a tile's keys are entries of its one token's list. This has the positions that the token sees."""
    if not cache.selects:
        return tile
    else:
        q_length = span_of(cache.selection.q_spans, tile.sequence, cache.selection.packed)[1]
        k_length = span_of(cache.selection.k_spans, tile.sequence, cache.selection.packed)[1]
        diagonal = tile.row + diagonal_shift(cache.selection.window, q_length, k_length)
        first = tl.maximum(first_key(cache.selection.window, diagonal), 0)
        return with_keys(tile, first, end_key(cache.selection.window, diagonal, k_length))


@triton.jit
def find_rows(cache: LatentKV, tile: Tile, seen: Tile, cursors: tl.tensor) -> Found:
    """Look up the rows at some of a tile's keys, or entries of its list. `seen` is the tile `by_positions`."""
    return rows_at(cache, seen, *find_pages(cache, tile, seen, cursors))


@triton.jit
def find_pages(cache: LatentKV, tile: Tile, seen: Tile, cursors: tl.tensor) -> tl.tuple:
    """The first half of `find_rows`, which a kernel can start a step early. `rows_at` waits for its last load."""
    keys, visible = cursors, cursors < tile.key_end
    if cache.selects:
        entries = row_pointers(cache.selection.indices, tile.batch, 0, tile.q_start + tile.row)
        named = tl.load(entries + cursors.to(tl.int64) * cache.selection.indices.column, visible, -1)
        visible = (named >= seen.key) & (named < seen.key_end)
        keys = tl.where(visible, named, seen.key_end).to(tl.int32)
    return keys, pages_of(cache.table, seen, keys), visible


@triton.jit
def rows_at(cache: LatentKV, seen: Tile, keys: tl.tensor, pages: tl.tensor, visible: tl.tensor) -> Found:
    offsets, present = rows_in(cache.table, seen, keys, pages)
    return Found(pages, offsets, present, visible)
