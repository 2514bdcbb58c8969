"""Checks of the values in attention's `Sequences` and page tables."""

import torch

from octile.kernels.attention.arguments import AttentionArgs, Pages
from octile.operands.sequences import spans
from octile.ops.attention.sparsity import named_keys
from octile.ops.core.indices import check_spans


def check_sequence_values(args: AttentionArgs) -> None:
    """This waits for the device."""
    q_name, k_name = ("seqs", "seqs") if args.encoder else ("q_seqs", "k_seqs")
    check_spans(q_name, args.q_seqs, args.sequences, args.q.shape[2], args.packed)
    if args.pages is None:
        check_spans(k_name, args.k_seqs, args.sequences, args.k.shape[2], args.packed)
    else:
        _check_page_values(args, args.pages)
    record = None if args.dropout is None else args.dropout.record
    for name, scores in (("bias", args.scores.bias), ("dropout.record", record)):
        if args.free_columns and scores is not None:
            k_spans = spans(args.k_seqs, args.sequences, args.k.shape[2], args.packed_keys)
            _check_columns(name, scores, [keys for _, keys, _ in k_spans])
    if args.packed and args.scores.tree is not None:
        q_spans = spans(args.q_seqs, args.sequences, args.q.shape[2], True)
        _check_drafts(args.scores.tree, [queries * (queries > args.skip_short) for _, queries, _ in q_spans])


def as_one_sequence(args: AttentionArgs) -> AttentionArgs:
    """A packed call without starts, as a batch of one. That needs no index tensors, and so no kernel to fill them."""
    keys, bias, dropout = args.k.shape[2], args.scores.bias, args.dropout
    if bias is not None:
        _check_columns("bias", bias, [keys])
        bias = bias[..., :keys]
    if dropout is not None and dropout.record is not None:
        _check_columns("dropout.record", dropout.record, [keys])
        dropout = dropout._replace(record=dropout.record[..., :keys])
    if args.scores.tree is not None:
        _check_drafts(args.scores.tree, [args.q.shape[2]])
    return args._replace(packed=False, scores=args.scores._replace(bias=bias), dropout=dropout)


def _check_columns(name: str, scores: torch.Tensor, key_counts: list[int]) -> None:
    for index, keys in enumerate(key_counts):
        if keys > scores.shape[3]:
            raise ValueError(
                f"{name} has {scores.shape[3]} columns but sequence {index} has {keys} keys; "
                "it needs a column for each key of the longest sequence"
            )


def _check_drafts(tree: torch.Tensor, query_counts: list[int]) -> None:
    for index, queries in enumerate(query_counts):
        if queries > tree.shape[2]:
            raise ValueError(
                f"tree has {tree.shape[2]} columns but sequence {index} has {queries} queries; "
                "it needs a column for each query of the longest sequence"
            )


def _check_page_values(args: AttentionArgs, pages: Pages) -> None:
    """Check the lengths, and the ids of the pages that are read. This waits for the device."""
    count, _, _, page_size, _ = pages.k.shape
    table, most = pages.table.cpu(), args.k.shape[2]
    q_spans = spans(args.q_seqs, args.sequences, args.q.shape[2], args.packed)
    k_spans = spans(args.k_seqs, args.sequences, most, False)
    for index, ((q_start, queries, _), (_, keys, _)) in enumerate(zip(q_spans, k_spans, strict=True)):
        if not 0 <= keys <= most:
            raise ValueError(
                f"lengths[{index}] is {keys}, but must be from 0 to {most}: "
                f"page_table has {table.shape[1]} columns, for pages of {page_size}"
            )
        first = 0 if args.left is None or not args.bottom_right else max(keys - queries - args.left, 0)
        if queries <= args.skip_short:
            continue
        if args.indices is None:
            entries = torch.arange(first // page_size, -(-keys // page_size), device="cpu")
        else:
            named = named_keys(args, index, q_start, range(queries), keys, (keys - queries) * args.bottom_right)
            entries = (named[named >= 0] // page_size).unique().cpu()
        ids = table[index, entries].long()
        if bad := ((ids < 0) | (ids >= count)).nonzero().flatten().tolist():
            raise ValueError(
                f"page_table[{index}, {int(entries[bad[0]])}] is {int(ids[bad[0]])}, but must be from 0 to "
                f"{count - 1}: the cache has {count} pages, and sequence {index} has {keys} keys"
            )
