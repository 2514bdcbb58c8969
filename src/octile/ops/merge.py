"""`octile.merge_attention` and its torch operators."""

from collections.abc import Sequence
from typing import Any

import torch

from octile.operands import checks
from octile.operands.calls import MergeCall
from octile.ops.backends import check_backend, choose_backend, run_kernels
from octile.ops.layouts import as_bhs, as_bhsd, check_layout, check_rank, lse_shape
from octile.ops.library import define, define_forward_only, guard_written
from octile.ops.overlap import check_writable
from octile.reference import merge as reference
from octile.runtime.plan import short_name
from octile.runtime.trace import record

_Tensors = list[torch.Tensor]


def merge_attention(
    outs: Sequence[torch.Tensor] | torch.Tensor,
    lses: Sequence[torch.Tensor] | torch.Tensor,
    *,
    layout: str = "bshd",
    out: torch.Tensor | None = None,
    backend: str | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Join the results of the same queries over disjoint sets of keys, as if one call had seen them all.

    Args:
        outs: The parts' outputs, as a list or stacked along a first axis. Each is 4-D or packed, as `attention`
            returns it.
        lses: Their log-sum-exps. Where one is −inf, that part's output is ignored.
        layout: The axis order of 4-D outputs.
        out: Receives the output, and sets its dtype; by default the parts' dtype.
        backend: As for `attention`.

    Returns:
        `(output, lse)`.

    >>> from octile import attention
    >>> q, k, v = torch.randn(3, 1, 10, 2, 32)
    >>> outs, lses = zip(*(attention(q, k[:, s], v[:, s], return_lse=True) for s in (slice(4), slice(4, 10))))
    >>> torch.allclose(merge_attention(outs, lses)[0], attention(q, k, v), atol=1e-5)
    True
    """
    outs, lses = _parts("outs", outs), _parts("lses", lses)
    checks.check_type("out", out, torch.Tensor, "a tensor", optional=True)
    check_layout(layout)
    check_backend(backend)
    check_rank("outs[0]", outs[0])
    if out is None:
        return _merge_new(outs, lses, layout, backend)
    lse = _new_lse(outs, layout)
    _merge_into(outs, lses, layout, backend, out, lse)
    for written in (out, lse):
        guard_written(written, *outs, *lses)
    return out, lse


def _parts(name: str, parts: Any) -> _Tensors:
    checks.check_type(name, parts, (list, tuple, torch.Tensor), "a list of tensors, or a stack of them")
    if len(parts) == 0:
        raise ValueError(f"{name} is empty, but must hold at least one part")
    for index, part in enumerate(parts):
        checks.check_type(f"{name}[{index}]", part, torch.Tensor, "a tensor")
    return list(parts)


def _named(outs: _Tensors, lses: _Tensors) -> dict[str, torch.Tensor]:
    return {f"{name}[{i}]": part for name, parts in (("outs", outs), ("lses", lses)) for i, part in enumerate(parts)}


def _new_lse(outs: _Tensors, layout: str) -> torch.Tensor:
    return outs[0].new_empty(lse_shape(outs[0], layout), dtype=torch.float32)


def _check(
    outs: _Tensors, lses: _Tensors, layout: str, backend: str | None, out: torch.Tensor, lse: torch.Tensor
) -> None:
    if len(outs) != len(lses):
        raise ValueError(f"outs has {len(outs)} parts but lses has {len(lses)}; each output needs its LSE")
    checks.check_same_device({**_named(outs, lses), "out": out, "lse": lse})
    checks.check_dtype("outs[0]", outs[0].dtype, checks.FLOATS)
    checks.check_dtype("out", out.dtype, checks.FLOATS)
    checks.check_shape("out", out, outs[0].shape)
    for index, part in enumerate(outs):
        checks.check_dtype(f"outs[{index}]", part.dtype, (outs[0].dtype,))
        checks.check_shape(f"outs[{index}]", part, outs[0].shape)
    for name, part in {**_named([], lses), "lse": lse}.items():
        checks.check_dtype(name, part.dtype, (torch.float32,))
        checks.check_shape(name, part, lse_shape(out, layout))


def _run_into(
    outs: _Tensors, lses: _Tensors, layout: str, backend: str | None, out: torch.Tensor, lse: torch.Tensor
) -> None:
    _check(outs, lses, layout, backend, out, lse)
    check_writable("out", out, _named(outs, lses))
    _run(outs, lses, layout, backend, out, lse)


def _run(
    outs: _Tensors, lses: _Tensors, layout: str, backend: str | None, out: torch.Tensor, lse: torch.Tensor
) -> None:
    fp64 = torch.float64 in (outs[0].dtype, out.dtype)
    choice = choose_backend(backend, out.device, lambda _: "only the reference takes fp64" if fp64 else None)
    if lse.numel() == 0:
        return
    parts = tuple(as_bhsd(part, layout) for part in outs)
    call = MergeCall(parts, tuple(map(as_bhs, lses)), as_bhsd(out, layout), as_bhs(lse))
    if choice.gpu is None:
        reference.merge(call)
        record(f"merge_reference_{short_name(outs[0].dtype)}", choice.backend, None, choice.reason)
        return

    from octile.kernels import launches  # only now, because it needs Triton

    if choice.backend == "hopper":
        choice = choice._replace(backend="portable", reason="memory bounds a merge, so Hopper shares this kernel")
    run_kernels(launches.for_merge(call), out.device, choice)


def _new_results(outs: _Tensors, lses: _Tensors, layout: str, backend: str | None) -> tuple[torch.Tensor, torch.Tensor]:
    results = outs[0].new_empty(outs[0].shape), _new_lse(outs, layout)
    _check(outs, lses, layout, backend, *results)
    return results


def _run_new(outs: _Tensors, lses: _Tensors, layout: str, backend: str | None) -> tuple[torch.Tensor, torch.Tensor]:
    results = _new_results(outs, lses, layout, backend)
    _run(outs, lses, layout, backend, *results)
    return results


_SCHEMA = "Tensor[] outs, Tensor[] lses, str layout, str? backend"
_merge_new = define_forward_only(f"merge_attention({_SCHEMA}) -> (Tensor, Tensor)", _run_new, _new_results)
_merge_into = define(f"merge_attention.out({_SCHEMA}, Tensor(a!) out, Tensor(b!) lse) -> ()", _run_into, _check)
