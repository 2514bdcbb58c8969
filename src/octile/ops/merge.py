"""`octile.merge_attention`: from Python's arguments to the torch operator's."""

from collections.abc import Sequence
from typing import Any, overload

import torch

from octile.operands import checks
from octile.operands.quant import Quant
from octile.operands.quantized import Quantized
from octile.ops.backends import check_backend
from octile.ops.layouts import check_layout, check_rank
from octile.ops.library import guard_written
from octile.ops.merge_operator import merge_into, merge_new, new_lse
from octile.ops.quant_results import new_result, out_tensors, quant_arguments, written_result
from octile.ops.replay import replayed

_Parts = Sequence[torch.Tensor] | torch.Tensor


@overload
def merge_attention(
    outs: _Parts, lses: _Parts, *, quant: None = ..., **options: Any
) -> tuple[torch.Tensor, torch.Tensor]: ...
@overload
def merge_attention(outs: _Parts, lses: _Parts, *, quant: Quant, **options: Any) -> tuple[Quantized, torch.Tensor]: ...
@replayed  # type: ignore[misc]
def merge_attention(
    outs: Sequence[torch.Tensor] | torch.Tensor,
    lses: Sequence[torch.Tensor] | torch.Tensor,
    *,
    layout: str = "bshd",
    sinks: torch.Tensor | None = None,
    quant: Quant | None = None,
    out: torch.Tensor | Quantized | None = None,
    backend: str | None = None,
) -> tuple[torch.Tensor | Quantized, torch.Tensor]:
    """Join the results of the same queries over disjoint sets of keys, as if one call had seen them all.

    Args:
        outs: The parts' outputs, as a list or stacked along a first axis. Each is 4-D or packed, as `attention`
            returns it.
        lses: Their log-sum-exps. Where one is −inf, that part's output is ignored.
        layout: The axis order of 4-D outputs.
        sinks: As for `attention`, and counted once. The parts should have been computed without them.
        quant: As for `attention`: the output, and `out`, are then a `Quantized` with one row for each token.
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
    check_layout(layout)
    check_backend(backend)
    checks.check_type("sinks", sinks, torch.Tensor, "a tensor", optional=True)
    check_rank("outs[0]", outs[0])
    quant_args = quant_arguments(quant, outs[0].device, out)
    arguments, inputs = (outs, lses, sinks, layout, backend, *quant_args), (*outs, *lses, sinks)
    if out is None:
        values, scale, lse = merge_new(*arguments)
        return new_result(values, scale, quant_args, *inputs), lse
    lse = new_lse(outs, layout)
    merge_into(*arguments, *out_tensors(out, quant_args), lse)
    guard_written(lse, *inputs)
    return written_result(out, quant, quant_args, *inputs), lse


def _parts(name: str, parts: Any) -> list[torch.Tensor]:
    checks.check_type(name, parts, (list, tuple, torch.Tensor), "a list of tensors, or a stack of them")
    if len(parts) == 0:
        raise ValueError(f"{name} is empty, but must hold at least one part")
    for index, part in enumerate(parts):
        checks.check_type(f"{name}[{index}]", part, torch.Tensor, "a tensor")
    return list(parts)
