"""Which of a call's sequences go to the decode kernel. The host decides by shapes and hints, never by lengths."""

from typing import NamedTuple

from octile.kernels.attention.arguments import AttentionArgs
from octile.runtime.plans.slots import larger, smaller

FEW_QUERIES = 16
_FEW_KEYS = 64  # they are one step of any kernel, and not worth the decode kernel's second launch


class Route(NamedTuple):
    """With both, the device sends each sequence one way by its number of queries."""

    decodes: bool
    prefills: bool


def _hint(args: AttentionArgs) -> int | None:
    return args.max_length if args.max_length is not None and args.max_length > 0 else None


def _longest(args: AttentionArgs) -> int:
    """In queries, as far as the host can tell."""
    rows = args.q.shape[2]
    if not args.packed:
        return rows
    return smaller(_hint(args) or (1 if rows <= args.sequences else rows), rows)


def route_of(args: AttentionArgs) -> Route:
    if args.splits is not None:
        return Route(args.splits > 1, args.splits == 1)
    few_keys = args.pages is None and args.k.shape[2] <= _FEW_KEYS * (args.sequences if args.packed else 1)
    if few_keys or args.encoder or args.compute is not None or args.probs_scale is not None:
        return Route(False, True)
    if _longest(args) <= FEW_QUERIES:
        return Route(True, False)
    return Route(args.packed and args.pages is not None, True)


def query_limit(args: AttentionArgs) -> int:
    """The most that a sequence can have and go to the decode kernel, whatever the hint."""
    return FEW_QUERIES if route_of(args).prefills else args.q.shape[2]


def most_queries(args: AttentionArgs) -> int:
    """What to size the decode kernel's tiles for. A sequence with more takes several."""
    if route_of(args).prefills:
        return 1
    return -(-args.q.shape[2] // larger(args.sequences, 1)) if args.packed and not _hint(args) else _longest(args)
