"""Reading transformers' mask predicates. Windows and packing are announced nowhere else: they arrive as closures."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import masking_utils

Predicate = Callable[..., Any]
_DYNAMO_READS_CLOSURES = torch.__version__ >= "2.14"


class Pattern(NamedTuple):
    """How far a query sees on either side, and which document each token belongs to. None sets no limit."""

    left: int | None = None
    right: int | None = None
    documents: torch.Tensor | None = None  # [B, S]


def pattern_of(predicate: Predicate, packed: bool = False) -> Pattern | None:
    """The pattern that equals a predicate, if there is one. `packed` says that documents already confine it."""
    if predicate is masking_utils.causal_mask_function:
        return Pattern(right=0)
    if predicate is masking_utils.bidirectional_mask_function:
        return Pattern()
    if torch.compiler.is_compiling() and not _DYNAMO_READS_CLOSURES:
        return None
    maker, captured = _origin(predicate)
    if maker == "sliding_window_overlay" and captured["sliding_window"] > 0:
        return Pattern(left=captured["sliding_window"] - 1)  # the size counts the query's own position
    if maker == "sliding_window_bidirectional_overlay" and captured["sliding_window"] >= 0:
        return Pattern(captured["sliding_window"], captured["sliding_window"])
    if maker == "packed_sequence_mask_function":
        return Pattern(documents=captured["packed_sequence_mask"])
    if maker == "remap_positions_for_packed_sequence" and packed:  # within a document, it moves no distance
        return pattern_of(captured["mask_function"])
    return _intersection(captured["mask_functions"]) if maker == "and_masks" else None


def _origin(predicate: Predicate) -> tuple[str | None, dict[str, Any]]:
    """The function of transformers' that made a predicate, and the arguments that it was given."""
    code, cells = getattr(predicate, "__code__", None), getattr(predicate, "__closure__", None)
    if code is None or not cells or predicate.__module__ != masking_utils.__name__:
        return None, {}
    captured = {name: cell.cell_contents for name, cell in zip(code.co_freevars, cells, strict=True)}
    return predicate.__qualname__.partition(".")[0], captured


def _intersection(predicates: tuple[Predicate, ...]) -> Pattern | None:
    whole = Pattern()
    for predicate in reversed(predicates):  # packing comes last
        part = pattern_of(predicate, packed=whole.documents is not None)
        if part is None or (part.documents is not None and whole.documents is not None):
            return None
        documents = whole.documents if part.documents is None else part.documents
        whole = Pattern(_nearer(whole.left, part.left), _nearer(whole.right, part.right), documents)
    return whole


def _nearer(a: int | None, b: int | None) -> int | None:
    return b if a is None else a if b is None else min(a, b)
