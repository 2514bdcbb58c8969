"""`octile.rotate`, and the operations behind `PagedCache.write` and `LatentCache.write`."""

from typing import Any

import torch

from octile.operands.latent_tensors import LatentTensors
from octile.operands.page_layouts import STATIC
from octile.operands.paged_tensors import PagedTensors
from octile.operands.rotary import Rotary
from octile.ops.cache.call import LatentWriteCall, RotateCall, WriteCall
from octile.ops.cache.plan import prepare_latent_write, prepare_rotate, prepare_write
from octile.ops.core.gradients import tie_written
from octile.ops.core.operation import Operation
from octile.ops.core.plan_cache import planned

_ROTATE = Operation("rotate", RotateCall, prepare_rotate, results=1)
_WRITE = Operation("write_cache", WriteCall, prepare_write, results=0)
_WRITE_LATENT = Operation("write_latent", LatentWriteCall, prepare_latent_write, results=0)


@planned
def rotate(
    x: torch.Tensor,
    rotary: Rotary,
    *,
    norm_weight: torch.Tensor | None = None,
    norm_eps: float = 1e-6,
    backend: str | None = None,
) -> torch.Tensor:
    """Apply a rotary position embedding. `PagedCache.write` does the same to q and k on its way.

    Args:
        x: `[tokens, heads, dim]`, a float tensor with any strides.
        rotary: It turns the first r values of each head. The others are copied.
        norm_weight: `[dim]`. With it each head first passes through `rms_norm` (QK-norm), and is rounded only once.
        norm_eps: That norm's `eps`.
        backend: `"hopper"`, `"portable"` or `"reference"`; by default the fastest that can run.

    Returns:
        A new tensor of x's shape and dtype.

    >>> quarter_turn = Rotary(cos=torch.zeros(1, 1), sin=torch.ones(1, 1))
    >>> rotate(torch.tensor([[[1.0, 2.0, 3.0]]]), quarter_turn).tolist()
    [[[-2.0, 1.0, 3.0]]]
    """
    return _ROTATE({"x": x, "rotary": rotary, "norm_weight": norm_weight, "norm_eps": norm_eps, "backend": backend})[0]


def write(cache: PagedTensors, **others: Any) -> None:
    static_scales = ("cache.k_scale", "cache.v_scale") if cache.scale_layout == STATIC else ()
    _write(_WRITE, static_scales, cache=cache, **others)


def write_latent(cache: LatentTensors, **others: Any) -> None:
    _write(_WRITE_LATENT, ("cache.scale",) if cache.group_scales is None else (), cache=cache, **others)


def _write(
    operation: Operation[Any],
    read_only: tuple[str, ...],
    *,
    q: torch.Tensor | None,
    rotary: Rotary | None,
    **others: Any,
) -> None:
    """A cache holds values and no history, so only q joins autograd's graph."""
    operation({**others, "q": q, "rotary": rotary}, read_only)
    if q is not None and rotary is not None:
        tie_written("a cache's write", [q], (rotary.cos, rotary.sin))
