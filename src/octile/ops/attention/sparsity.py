"""`indices` and `blocks`, which list the keys that a query sees: their checks, and what their values mean."""

import torch

from octile.kernels.attention.arguments import AttentionArgs, BlockLists
from octile.operands import checks
from octile.operands.blocks import Blocks
from octile.operands.limits import MAX_ROWS
from octile.operands.scale_grid import count_blocks
from octile.operands.sequences import spans
from octile.ops.core.indices import check_indices
from octile.runtime.plans.slots import fixed

_WITH_INDICES = "softcap", "sinks"  # the score options that do not depend on where a key is


def checked_indices(indices: torch.Tensor, args: AttentionArgs) -> torch.Tensor:
    """`[batch, rows, n]`. `args` has its score options, hooks and dropout already."""
    conflicts = ["bias" if flag == "mask" else flag for flag in args.scores.flags if flag not in _WITH_INDICES]
    conflicts += ["variant"] * any(args.hooks[:3]) + ["dropout"] * (args.dropout is not None)
    if conflicts:
        raise ValueError(f"indices conflicts with {conflicts[0]}, which needs keys that are consecutive; give only one")
    checks.check_dtype("indices", indices.dtype, checks.INDICES)
    batches, _, rows, _ = args.q.shape
    queries, described = ((rows,), "tokens") if args.packed else ((batches, rows), "B, Sq")
    if tuple(indices.shape[:-1]) != queries:
        sizes = ", ".join(map(str, queries))
        raise ValueError(f"indices must have shape [{described}, n] = [{sizes}, n], not {list(indices.shape)}")
    if indices.shape[-1] > MAX_ROWS:
        raise ValueError(f"indices has {indices.shape[-1]} entries for each query, but may have at most {MAX_ROWS}")
    return indices[None] if args.packed else indices


def checked_blocks(blocks: Blocks, args: AttentionArgs) -> BlockLists:
    """The lists have checked themselves. A packed call's longest sequence is known only from values."""
    (batches, heads, query_blocks, entries), size = blocks.indices.shape, fixed(blocks.size)
    shape = args.sequences, args.q.shape[1], query_blocks if args.packed else count_blocks(args.q.shape[2], size)
    if (batches != 1 and batches != shape[0]) or (heads != 1 and heads != shape[1]) or query_blocks != shape[2]:
        raise ValueError(
            f"blocks.indices must be [B or 1, H or 1, query blocks, n] = [{shape[0]} or 1, {shape[1]} or 1, "
            f"{shape[2]}, n] for blocks of {size}, but has shape {list(blocks.indices.shape)}"
        )
    if entries * size > MAX_ROWS:
        raise ValueError(f"blocks.indices has lists of {entries} blocks, but one may span at most {MAX_ROWS} keys")
    counts = None if blocks.counts is None else blocks.counts.expand(shape)
    return BlockLists(blocks.indices.expand(*shape, entries), counts, size)


def named_keys(args: AttentionArgs, sequence: int, q_start: int, queries: range, keys: int, shift: int) -> torch.Tensor:
    """The indices of some queries of a sequence, `[queries, n]`, with −1 for each that names no visible key."""
    assert args.indices is not None
    named = args.indices[0 if args.packed else sequence, q_start + queries.start : q_start + queries.stop].long()
    ahead = named - torch.arange(queries.start + shift, queries.stop + shift, device=named.device)[:, None]
    visible = (named >= 0) & (named < keys)
    if args.left is not None:
        visible &= ahead >= -args.left
    if args.right is not None:
        visible &= ahead <= args.right
    return named.where(visible, -1)


def listed_blocks(lists: BlockLists, sequence: int, first: int, count: int = 1) -> torch.Tensor:
    """The lists of `count` query blocks of a sequence, `[heads, count, n]`, with −1 past each list's count.

    A query block that has no list gets an empty one, since on a GPU nothing has checked.
    """
    indices = lists.indices[sequence, :, first : first + count].long()
    if indices.shape[1] < count:
        return indices.new_empty(len(indices), count, 0)
    if lists.counts is None:
        return indices
    entries = torch.arange(indices.shape[2], device=indices.device)
    return indices.where(entries < lists.counts[sequence, :, first : first + count, None], -1)


def check_list_values(args: AttentionArgs) -> None:
    """Check the lists of the queries that are computed. This waits for the device."""
    q_spans = spans(args.q_seqs, args.sequences, args.q.shape[2], args.packed)
    k_spans = spans(args.k_seqs, args.sequences, args.k.shape[2], args.packed_keys)
    if (lists := args.blocks) is not None and lists.counts is not None:
        entries = lists.indices.shape[3]
        check_indices("blocks.counts", lists.counts, range(entries + 1), f"a list has {entries} entries")
    for sequence, ((q_start, queries, _), (_, keys, _)) in enumerate(zip(q_spans, k_spans, strict=True)):
        if queries <= args.skip_short:
            continue
        if lists is not None:
            _check_blocks_of(lists, sequence, queries, keys)
        elif repeat := _first_repeat(
            named_keys(args, sequence, q_start, range(queries), keys, (keys - queries) * args.bottom_right)
        ):
            query, key = repeat
            raise ValueError(
                f"indices names key {key} twice for query {query} of sequence {sequence}; pad a list with -1"
            )


def _check_blocks_of(lists: BlockLists, sequence: int, queries: int, keys: int) -> None:
    if (needed := count_blocks(queries, lists.size)) > lists.indices.shape[2]:
        raise ValueError(
            f"blocks.indices has {lists.indices.shape[2]} query blocks but sequence {sequence} has {needed}; "
            "it needs a list for each block of the longest sequence"
        )
    listed = listed_blocks(lists, sequence, 0, needed)
    if repeat := _first_repeat(listed.where(listed < count_blocks(keys, lists.size), -1)):
        head, query_block, block = repeat
        raise ValueError(
            f"blocks.indices names block {block} twice for query block {query_block} of head {head} and sequence "
            f"{sequence}; pad a list with -1, or give blocks.counts"
        )


def _first_repeat(lists: torch.Tensor) -> list[int]:
    """The place of the first list that has some entry twice, and then that entry. Negative ones may repeat."""
    ordered = lists.sort().values
    places = ((ordered[..., 1:] == ordered[..., :-1]) & (ordered[..., 1:] >= 0)).nonzero()[:1].tolist()
    return [*places[0][:-1], int(ordered[tuple(places[0])])] if places else []
