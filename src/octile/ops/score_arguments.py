"""The built-in terms of attention's scores as torch operators take them, and their way from there to a back end."""

from typing import Any, NamedTuple

import torch

from octile.operands import checks
from octile.operands.calls import AttentionCall
from octile.ops.layouts import scores_as_bhsk

SCORE_SCHEMA = "Tensor? bias=None, Tensor? alibi=None, Tensor? sinks=None, float? softcap=None"
_FP32 = torch.finfo(torch.float32)


class ScoreArguments(NamedTuple):
    """The arguments of `SCORE_SCHEMA`."""

    bias: torch.Tensor | None = None
    alibi: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    softcap: float | None = None

    def tensors(self) -> dict[str, torch.Tensor | None]:
        return {"bias": self.bias, "alibi": self.alibi, "sinks": self.sinks}

    def added_to(self, call: AttentionCall) -> AttentionCall:
        heads = call.q.shape[1]
        check_sinks(self.sinks, heads)
        return call._replace(
            softcap=_checked_softcap(self.softcap),
            bias=None if self.bias is None else _expanded_bias(self.bias, call),
            alibi=None if self.alibi is None else _expanded_slopes(self.alibi, call.sequences, heads),
            sinks=self.sinks,
        )


def score_arguments(bias: Any, alibi: Any, sinks: Any, softcap: Any) -> ScoreArguments:
    for name, tensor in (("bias", bias), ("alibi", alibi), ("sinks", sinks)):
        checks.check_type(name, tensor, torch.Tensor, "a tensor", optional=True)
    checks.check_number("softcap", softcap, optional=True)
    return ScoreArguments(bias, alibi, sinks, softcap)


def check_sinks(sinks: torch.Tensor | None, heads: int) -> None:
    if sinks is not None:
        checks.check_dtype("sinks", sinks.dtype, checks.FLOATS)
        checks.check_shape("sinks", sinks, (heads,))


def _checked_softcap(softcap: float | None) -> float | None:
    if not softcap:
        return None
    if not _FP32.tiny <= softcap <= _FP32.max:
        raise ValueError(f"softcap must be None, 0 or from {_FP32.tiny:.3g} to {_FP32.max:.3g}, not {softcap}")
    return softcap


def _expanded_bias(bias: torch.Tensor, call: AttentionCall) -> torch.Tensor:
    checks.check_dtype("bias", bias.dtype, (torch.bool, *checks.FLOATS))
    shape = call.scores_shape(bias.shape[-1] if bias.ndim and bias.shape[-1] != 1 else None)
    checks.check_broadcasts("bias", bias.shape, shape, "[H, tokens, max Sk] =" if call.packed else "[B, H, Sq, Sk] =")
    return scores_as_bhsk(bias.expand(shape))


def _expanded_slopes(alibi: torch.Tensor, sequences: int, heads: int) -> torch.Tensor:
    checks.check_dtype("alibi", alibi.dtype, checks.FLOATS)
    if tuple(alibi.shape) != ((heads,) if alibi.ndim == 1 else (sequences, heads)):
        raise ValueError(
            f"alibi must have shape [H] = [{heads}] or [B, H] = [{sequences}, {heads}], not {list(alibi.shape)}"
        )
    return alibi.expand(sequences, heads)
