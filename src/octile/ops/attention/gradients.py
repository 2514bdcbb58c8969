"""Attention in autograd: which calls have gradients, and how those come from the backward operators' results."""

from collections.abc import Sequence
from typing import Any

import torch

from octile.operands.quantized import EIGHT_BIT, Quantized
from octile.operands.variant import Variant
from octile.ops.attention import backward
from octile.ops.attention.layouts import INTERLEAVED, sum_by_head
from octile.ops.core.gradients import Formula, Keywords, needs_gradients
from octile.ops.core.operation import Operation

_OPERANDS = "q", "k", "v", "qkv"
_Tensors = Sequence[torch.Tensor]


def _obstacle(keywords: Keywords) -> str | None:
    for name in _OPERANDS:
        if isinstance(keywords.get(name), Quantized):
            return f"attention on a Quantized {name}"
    for name in ("quant", "compute"):
        if keywords.get(name) is not None:
            return f"attention with {name}"
    if keywords.get("out_dtype") in EIGHT_BIT:
        return "attention with an out_dtype of 8 bits"
    variant = keywords.get("variant")
    for name in ("score", "query"):
        if isinstance(variant, Variant) and getattr(variant, name) is not None:
            return f"attention with variant.{name}"
    return None


def will_be_needed(keywords: Keywords) -> bool:
    """Whether autograd records a call that has gradients. Its arguments have not been checked yet."""
    if not needs_gradients([keywords.get(name) for name in (*_OPERANDS, "bias", "sinks", "alibi")]):
        return False
    return keywords.get("out") is None and keywords.get("lse_out") is None and _obstacle(keywords) is None


def _run(operation: Operation[Any], keywords: Keywords, results: _Tensors, gradients: Sequence[Any]) -> dict[str, Any]:
    """Call a backward operator. Returns the gradients of the options, and those of the operands under "operands"."""
    (out, _, lse), (d_out, _, d_lse) = results, gradients
    learned = [name for name in ("bias", "sinks") if name in keywords and keywords[name].requires_grad]
    arguments = {name: value for name, value in keywords.items() if name in operation.schema.defaults}
    arguments |= {"output": out, "lse": lse, "d_output": torch.zeros_like(out) if d_out is None else d_out}
    *operands, d_bias, d_sinks = operation(arguments | {"d_lse": d_lse} | {f"wants_{name}": True for name in learned})
    found: dict[str, Any] = {"operands": operands}
    if "bias" in learned:
        found["bias"] = d_bias.to(keywords["bias"].dtype)
    if "sinks" in learned:
        found["sinks"] = sum_by_head(d_sinks, keywords["sinks"])
    return found


def _of_dense(keywords: Keywords, results: _Tensors, gradients: Sequence[Any]) -> dict[str, Any]:
    found = _run(backward.DENSE, keywords, results, gradients)
    dq, dk, dv = found.pop("operands")
    if (batches := keywords["k"].shape[0]) != dk.shape[0]:  # several of q's entries read each
        dk, dv = (x.unflatten(0, (batches, x.shape[0] // batches)).sum(1).to(dq.dtype) for x in (dk, dv))
    return found | {"q": dq, "k": dk, "v": dv}


def _of_packed(keywords: Keywords, results: _Tensors, gradients: Sequence[Any]) -> dict[str, Any]:
    qkv, interleaved = keywords["qkv"], keywords.get("layout") == INTERLEAVED
    if interleaved:  # the backward kernels read whole heads
        keywords = {**keywords, "qkv": _by_token(qkv), "layout": "t3hd"}
        results = _by_token(results[0]), *results[1:]
        gradients = None if gradients[0] is None else _by_token(gradients[0]), *gradients[1:]
    found = _run(backward.PACKED, keywords, results, gradients)
    (d_qkv,) = found.pop("operands")
    return found | {"qkv": d_qkv.unflatten(-1, (qkv.shape[2], qkv.shape[4])).movedim(0, -2) if interleaved else d_qkv}


def _by_token(interleaved: torch.Tensor) -> torch.Tensor:
    """From `[..., H, D / 32, T, 32]` to `[T, ..., H, D]`."""
    return interleaved.movedim(-2, 0).flatten(-2)


def _obstacle_when_recorded(keywords: Keywords) -> str | None:
    """A graph that was traced with no gradients calls the operator as it did then."""
    has_lse = keywords.get("return_lse")
    return _obstacle(keywords) or (None if has_lse else "a call of attention that has kept no LSE")


DENSE, PACKED = Formula(_of_dense, _obstacle_when_recorded), Formula(_of_packed, _obstacle_when_recorded)
