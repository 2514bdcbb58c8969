"""`octile.rotate` and its torch operator."""

from typing import Any

import torch

from octile.operands import checks
from octile.operands.cache_call import Rotation
from octile.operands.rotary import Rotary
from octile.ops import rotary_arguments as arguments
from octile.ops.backends import check_backend, choose_memory_bound, run_kernels
from octile.ops.library import define_forward_only
from octile.ops.replay import replayed
from octile.reference import rotary as reference
from octile.runtime.plan import short_name
from octile.runtime.trace import record


@replayed
def rotate(x: torch.Tensor, rotary: Rotary, *, backend: str | None = None) -> torch.Tensor:
    """Apply a rotary position embedding. `PagedCache.write` does the same to q and k on its way.

    Args:
        x: `[tokens, heads, dim]`, a float tensor with any strides.
        rotary: It turns the first r values of each head. The others are copied.
        backend: `"hopper"`, `"portable"` or `"reference"`; by default the fastest that can run.

    Returns:
        A new tensor of x's shape and dtype.

    >>> quarter_turn = Rotary(cos=torch.zeros(1, 1), sin=torch.ones(1, 1))
    >>> rotate(torch.tensor([[[1.0, 2.0, 3.0]]]), quarter_turn).tolist()
    [[[-2.0, 1.0, 3.0]]]
    """
    checks.check_type("x", x, torch.Tensor, "a tensor")
    check_backend(backend)
    return _rotate_new(x, backend, *arguments.rotary_arguments(rotary, optional=False))


def _describe(x: torch.Tensor, backend: str | None, *rotary: Any) -> torch.Tensor:
    rotation = Rotation(*rotary)
    arguments.check_heads("x", x)
    arguments.check_rotation(rotation, "x", x)
    checks.check_same_device({"x": x, **arguments.rotation_tensors(rotation)})
    return x.new_empty(x.shape)


def _run(x: torch.Tensor, backend: str | None, *rotary: Any) -> torch.Tensor:
    out, rotation = _describe(x, backend, *rotary), Rotation(*rotary)
    if checks.checks_values(x.device):
        arguments.check_positions(rotation)
    choice = choose_memory_bound(backend, x.device, (x.dtype, rotation.cos.dtype, rotation.sin.dtype))
    if out.numel() == 0:
        return out
    if choice.gpu is None:
        reference.rotate(x, out, rotation)
        record(f"rotate_reference_{short_name(x.dtype)}", choice.backend, None, choice.reason)
        return out

    from octile.kernels.portable.cache import plan  # only now, because it needs Triton

    run_kernels([plan.prepare_rotate(x, out, rotation, choice.gpu)], x.device, choice)
    return out


_rotate_new = define_forward_only(
    f"rotate(Tensor x, str? backend, {arguments.ROTARY_SCHEMA}) -> Tensor", _run, _describe
)
