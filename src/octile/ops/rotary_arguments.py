"""A `Rotary` as torch operators take it, and the checks of the heads that it turns."""

from typing import Any

import torch

from octile.operands import checks
from octile.operands.cache_call import Rotation
from octile.operands.calls import MAX_HEAD_DIM
from octile.operands.rotary import Rotary

ROTARY_SCHEMA = "Tensor? cos, Tensor? sin, Tensor? positions, bool interleaved"
_MAX_HEADS = 2**29  # of all tokens together. The kernel numbers those of three tensors in int32


def rotary_arguments(rotary: Any, optional: bool) -> tuple[Any, ...]:
    checks.check_type("rotary", rotary, Rotary, "an octile.Rotary", optional)
    return (
        (None, None, None, False) if rotary is None else (rotary.cos, rotary.sin, rotary.positions, rotary.interleaved)
    )


def rotation_tensors(rotation: Rotation | None) -> dict[str, torch.Tensor | None]:
    if rotation is None:
        return {}
    return {"rotary.cos": rotation.cos, "rotary.sin": rotation.sin, "rotary.positions": rotation.positions}


def check_heads(name: str, x: torch.Tensor) -> None:
    checks.check_dtype(name, x.dtype, checks.FLOATS)
    if x.ndim != 3:
        raise ValueError(f"{name} must be [tokens, heads, dim], but has shape {list(x.shape)}")
    if not 1 <= x.shape[2] <= MAX_HEAD_DIM:
        raise ValueError(f"{name}'s head size is {x.shape[2]}, but must be from 1 to {MAX_HEAD_DIM}")
    check_head_count(name, x)


def check_head_count(name: str, x: torch.Tensor) -> None:
    """Symbolic sizes wait for run time, or every compiled graph would get a guard on their product."""
    heads = x.shape[0] * x.shape[1]
    if isinstance(heads, int) and heads > _MAX_HEADS:
        raise ValueError(
            f"{name} has {x.shape[0]} tokens of {x.shape[1]} heads, but may have {_MAX_HEADS} heads in all"
        )


def check_rotation(rotation: Rotation, name: str, x: torch.Tensor) -> None:
    """Check all that needs no values."""
    tokens, _, dim = x.shape
    if rotation.width > dim:
        raise ValueError(
            f"rotary.cos has {rotation.cos.shape[1]} columns, one for each pair, but {name}'s head size is {dim}; "
            f"it may have at most {dim // 2}"
        )
    if rotation.positions is not None:
        checks.check_shape("rotary.positions", rotation.positions, (tokens,))
    elif tokens > rotation.cos.shape[0]:
        raise ValueError(
            f"rotary.cos has {rotation.cos.shape[0]} rows but {name} has {tokens} tokens; "
            "give it a row for each, or give rotary.positions"
        )


def check_positions(rotation: Rotation | None) -> None:
    """This waits for the device."""
    if rotation is not None and rotation.positions is not None:
        rows = len(rotation.cos)
        check_indices("rotary.positions", rotation.positions, range(rows), f"rotary.cos has {rows} rows")


def check_indices(name: str, indices: torch.Tensor, allowed: range, why: str) -> None:
    """This waits for the device."""
    wide = indices.long()
    if bad := ((wide < allowed.start) | (wide >= allowed.stop)).nonzero().flatten().tolist():
        raise ValueError(
            f"{name}[{bad[0]}] is {int(wide[bad[0]])}, but must be from {allowed.start} to {allowed.stop - 1}: {why}"
        )
