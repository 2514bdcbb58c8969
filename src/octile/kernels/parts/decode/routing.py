"""Which of a call's sequences go to the decode kernel. The host decides by shapes and hints, never by lengths."""

from typing import NamedTuple

from octile.operands.calls import AttentionCall

FEW_QUERIES = 16
_FEW_KEYS = 64  # they are one step of any kernel, and not worth the decode kernel's second launch


class Route(NamedTuple):
    """With both, the device sends each sequence one way by its number of queries."""

    decodes: bool
    prefills: bool


def _hint(call: AttentionCall) -> int | None:
    return call.max_length if call.max_length is not None and call.max_length > 0 else None


def _longest(call: AttentionCall) -> int:
    """In queries, as far as the host can tell."""
    rows = call.q.shape[2]
    if not call.packed:
        return rows
    return min(_hint(call) or (1 if rows <= call.sequences else rows), rows)


def route_of(call: AttentionCall) -> Route:
    if call.splits is not None:
        return Route(call.splits > 1, call.splits == 1)
    few_keys = call.pages is None and call.k.shape[2] <= _FEW_KEYS * (call.sequences if call.packed else 1)
    if few_keys or call.encoder or call.compute is not None or call.probs_scale is not None:
        return Route(False, True)
    if _longest(call) <= FEW_QUERIES:
        return Route(True, False)
    return Route(call.packed and call.pages is not None, True)


def query_limit(call: AttentionCall) -> int:
    """The most that a sequence can have and go to the decode kernel, whatever the hint."""
    return FEW_QUERIES if route_of(call).prefills else call.q.shape[2]


def most_queries(call: AttentionCall) -> int:
    """What to size the decode kernel's tiles for. A sequence with more takes several."""
    if route_of(call).prefills:
        return 1
    return -(-call.q.shape[2] // max(call.sequences, 1)) if call.packed and not _hint(call) else _longest(call)
