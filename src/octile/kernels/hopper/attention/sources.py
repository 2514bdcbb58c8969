"""Bringing a call's K and V within reach of the Hopper kernels' loaders."""

from typing import Any

import torch

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.hopper.attention.loader import KeysAndValues, load_dense
from octile.kernels.hopper.attention.objections import why_wide_values
from octile.kernels.hopper.attention.paged import Cache, load_paged
from octile.kernels.hopper.attention.shared import Config
from octile.kernels.hopper.attention.tilings import chunks, query_chunks
from octile.kernels.hopper.attention.transposed import transposed
from octile.kernels.hopper.clipped import clipped, column_major
from octile.kernels.hopper.gather import Rows
from octile.kernels.parts.attention.lookup import in_pages, in_whole_vectors, table_of
from octile.kernels.parts.attention.problem import Problem, has_column_major_v
from octile.kernels.parts.attention.scales import key_and_value_scales, varies
from octile.kernels.parts.attention.tiles import Work
from octile.kernels.parts.attention.widen import widen
from octile.kernels.parts.strided import is_aligned, strided
from octile.runtime.arguments import Const, constants
from octile.runtime.kernel import Launch


def gathered(args: AttentionArgs, runs: bool = False) -> list[Rows]:
    """K and V, paged or not, for a loader that copies row by row or, with `runs`, also down the columns."""
    stored = (args.k, args.v) if args.pages is None else (args.pages.k, args.pages.v)
    runs &= args.pages is not None and args.left is None  # so that blocks begin with a run
    return [
        Rows(
            strided(x, is_aligned(x)) if args.pages is None else in_pages(x),
            Const(dim),
            Const(in_whole_vectors(x)),
            Const(runs and not in_whole_vectors(x) and in_whole_vectors(x.mT)),
        )
        for x, dim in zip(stored, (args.k.shape[3], args.v.shape[3]), strict=True)
    ]


def from_cache(args: AttentionArgs, problem: Problem) -> tuple[AttentionArgs, Cache]:
    """The call as the consumers see it, on 16-bit values, and the source that makes it so."""
    assert args.pages is not None
    k_scale, v_scale = key_and_value_scales(args)
    by_channel = varies(args.scales.k, 3)
    loaded = (
        k_scale if by_channel or args.pages.k_scale is not None else (),
        v_scale if args.pages.v_scale is not None else (),
    )
    widths = constants(query_chunks(problem)), constants(chunks(problem.v_dim))
    cache = Cache._make((*gathered(args), *loaded, table_of(args), *widths, Const(load_paged)))
    scales = args.scales._replace(k=None) if by_channel else args.scales
    return args._replace(scales=scales, pages=args.pages._replace(k_scale=None, v_scale=None)), cache


def in_reach(args: AttentionArgs) -> tuple[AttentionArgs, list[Launch], str]:
    """The same call on operands that wgmma and TMA take, the launches that make them, and a note for `trace()`."""
    launches, wide = [], args.q.dtype if args.q.itemsize > 1 else torch.bfloat16
    reasons = {"k": "q has 16 bits" if args.q.itemsize > 1 else None, "v": why_wide_values(args)}
    for name, why in (reasons if args.pages is None else {"q": reasons["v"]}).items():
        if why and getattr(args, name).itemsize == 1:
            args, launch = widen(args, name, wide, why)
            launches.append(launch)
    # A column's blocks must start on 16 bytes, and end only with the tensor.
    if args.v.itemsize > 1 and has_column_major_v(args) and not (args.sees_whole_keys and is_aligned(args.v.mT)):
        note = "v was copied: TMA reads it by columns only if they are aligned, with no k_seqs and no left window"
        return args._replace(v=args.v.new_empty(args.v.shape).copy_(args.v)), launches, note
    return args, launches, ""


def from_tensors(
    args: AttentionArgs, problem: Problem, config: Config, work: Work
) -> tuple[KeysAndValues, list[Launch], Any]:
    """The source, any launch that it needs first, and the tensors that it knows only by their addresses."""
    # TMA needs an address even where it will read nothing, and a tensor with no rows has none.
    k, v = (x if x.numel() else x.new_empty(1, 1, 1, 16) for x in (args.k, args.v))
    paging: Any = ()
    launches = []
    if config.promoted:
        v, paging, transposition = transposed(args, work)
        launches.append(transposition)
    keys = clipped(k, config.block_n, query_chunks(problem))
    values = (column_major if config.column_major_v else clipped)(v, config.block_n, chunks(problem.v_dim))
    return KeysAndValues(keys, values, paging, work.window, Const(load_dense)), launches, (k, v)
