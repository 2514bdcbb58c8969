"""Online softmax, in base 2 because that is the exponential that the hardware has."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

_LN_2 = tl.constexpr(math.log(2))
_SMALLEST_FOLDED = 1e-30


class Scoring(NamedTuple):
    """The factors that turn q·k into a base-2 logit."""

    early: Any  # applied before the mask; None if there is nothing to apply
    late: Any  # positive, so it keeps the order of the scores and can ride in the exponent's FMA for free


def scoring_of(scale: float) -> Scoring:
    factor = scale * math.log2(math.e)
    return Scoring(None, factor) if factor > _SMALLEST_FOLDED else Scoring(factor, 1.0)


@triton.jit
def apply_terms(scores: tl.tensor, scoring: Scoring) -> tl.tensor:
    """Everything that comes between q·k and the mask."""
    if scoring.early is not None:
        scores *= scoring.early
    return scores


@triton.jit
def finite_peak(peak: tl.tensor) -> tl.tensor:
    """What to subtract from a row's logits. Until it has seen a key its peak is −inf, and −inf − −inf is NaN."""
    return tl.where(peak == -float("inf"), 0.0, peak)


@triton.jit
def softmax_step(scores: tl.tensor, scoring: Scoring, peak: tl.tensor) -> tl.tuple:
    """This block's weights, the factor by which earlier blocks' weights shrink, and each row's new peak logit."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scoring.late)
    offset = finite_peak(new_peak)
    return tl.exp2(scores * scoring.late - offset[:, None]), tl.exp2(peak - offset), new_peak


@triton.jit
def normalizer(total: tl.tensor) -> tl.tensor:
    """A row that saw no key gives 0."""
    return tl.where(total == 0, 0.0, 1.0 / total)


@triton.jit
def log_sum_exp(peak: tl.tensor, total: tl.tensor) -> tl.tensor:
    return (peak + tl.log2(total)) * _LN_2
