"""The axis orders of attention's tensors."""

from collections.abc import Sequence
from typing import Annotated

import torch

from octile.operands.checks import one_of

INTERLEAVED = "interleaved"  # `[heads, dim / 32, tokens, 32]`, which only `packed_attention` takes
check_layout = one_of("bshd", "bhsd")
Layout = Annotated[str, check_layout]


def check_rank(name: str, tensor: torch.Tensor) -> None:
    if tensor.ndim not in (3, 4):
        raise ValueError(
            f"{name} must be batched (4-D) or packed ([tokens, heads, dim]), but has shape {list(tensor.shape)}"
        )


def as_bhsd(tensor: torch.Tensor, layout: str) -> torch.Tensor:
    """View a tensor as `[batch, heads, rows, dim]`. No such view holds an interleaved one, which gets a stand-in."""
    if tensor.ndim == 3:
        return tensor.transpose(0, 1).unsqueeze(0)
    if layout == INTERLEAVED:
        heads, panels, tokens, width = tensor.shape
        return tensor[:, 0, :, :1].expand(heads, tokens, panels * width)[None]
    return tensor.transpose(1, 2) if layout == "bshd" else tensor


def bhsd_strides(strides: Sequence[int], layout: str) -> list[int]:
    """Strides in the order of `as_bhsd`."""
    if len(strides) == 3:
        return [0, strides[1], strides[0], strides[2]]
    if layout == INTERLEAVED:
        return [0, strides[0], strides[2], 0]
    return [strides[0], strides[2], strides[1], strides[3]] if layout == "bshd" else list(strides)


def token_rows_shape(shape: Sequence[int], layout: str) -> tuple[int, ...]:
    """The shape of an output with each token's heads side by side in one row, which is how it is quantized."""
    if layout == INTERLEAVED:
        return shape[2], shape[0] * shape[1] * shape[3]
    if len(shape) == 4 and layout == "bhsd":
        return shape[0], shape[2], shape[1] * shape[3]
    return (*shape[:-2], shape[-2] * shape[-1])


def token_rows_as_bhsd(rows: torch.Tensor, heads: int, dim: int) -> torch.Tensor:
    return as_bhsd(rows.unflatten(-1, (heads, dim)), "bshd")


def as_bhs(lse: torch.Tensor) -> torch.Tensor:
    """View an LSE as `[batch, heads, rows]`."""
    return lse.unsqueeze(0) if lse.ndim == 2 else lse


def sum_by_head(rows: torch.Tensor, sinks: torch.Tensor) -> torch.Tensor:
    """The sinks' gradient, from a term for each row in the shape of an LSE."""
    return as_bhs(rows).sum((0, 2)).to(sinks.dtype)


def lse_shape(out: torch.Tensor, layout: str) -> tuple[int, ...]:
    if out.ndim == 3:
        return out.shape[1], out.shape[0]
    if layout == INTERLEAVED:
        return out.shape[0], out.shape[2]
    return (out.shape[0], out.shape[2], out.shape[1]) if layout == "bshd" else tuple(out.shape[:3])
