"""The calls of `attention` that are replayed whatever their number of keys."""

from typing import Any

import torch

from octile.ops.replay.growth import Growth

_TOKEN_AXES = {"bshd": 1, "bhsd": 2}
_FEW_QUERIES = 16
# With these options, a few queries have a grid and scratch memory that owe nothing to the keys.
_OPTIONS = frozenset(
    (
        *("layout", "q_seqs", "k_seqs", "scale", "causal", "window", "align"),
        *("bias", "alibi", "softcap", "sinks", "splits", "out_dtype", "return_lse", "backend"),
    )
)


def growing_keys(args: tuple[Any, ...], keywords: dict[str, Any]) -> Growth | None:
    """The arguments have not been checked yet, and anything doubtful is left to the checks."""
    layout, bias = keywords.get("layout", "bshd"), keywords.get("bias")
    if len(args) != 3 or type(layout) is not str or layout not in _TOKEN_AXES:
        return None
    if not all(type(x) is torch.Tensor and x.ndim == 4 for x in args):
        return None
    (q, k, v), axis = args, _TOKEN_AXES[layout]
    length = k.shape[axis]
    if not q.shape[axis] <= _FEW_QUERIES < length == v.shape[axis] or bias is k or bias is v:
        return None
    if not _OPTIONS.issuperset([name for name, value in keywords.items() if value is not None]):
        return None
    axes = {id(k): axis, id(v): axis}
    if isinstance(bias, torch.Tensor) and bias.shape[-1:] == (length,):
        axes[id(bias)] = -1
    return Growth(length, axes)
