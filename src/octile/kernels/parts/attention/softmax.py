"""Online softmax, in base 2 because that is the exponential that the hardware has.

Scores come with a `factor` that makes base-2 logits of them. It is positive, so it keeps their order, and can ride in
the exponent's multiply-add for free. That rounds the peak on its own, which is ruinous for logits as large as a bias
can make them. So a factor of None stands for natural logits, whose peak is subtracted first, and exactly.
"""

import math

import triton
import triton.language as tl

_LN_2 = tl.constexpr(math.log(2))
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    """`tl.exp` would spend three more instructions on results too small to matter."""
    return tl.exp2(x * _LOG2_E)


@triton.jit
def as_column(x: tl.tensor) -> tl.tensor:
    """A value for each row, or one for all, in a shape that broadcasts over a block."""
    return x[:, None] if len(x.shape) else x


@triton.jit
def finite_peak(peak: tl.tensor) -> tl.tensor:
    """What to subtract from a row's logits. Until it has seen a key its peak is −inf, and −inf − −inf is NaN."""
    return tl.where(peak == -float("inf"), 0.0, peak)


@triton.jit
def relative_weight(logit: tl.tensor, peak: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """`factor` only tells the logits' base."""
    return _exp(logit - finite_peak(peak)) if factor is None else tl.exp2(logit - finite_peak(peak))


@triton.jit
def softmax_step(
    scores: tl.tensor, largest: tl.tensor, factor: tl.tensor, lift: tl.tensor, peak: tl.tensor, SLACK: tl.constexpr
) -> tl.tuple:
    """The base-2 exponents of this block's weights, what earlier blocks' weights shrink by, and each row's new peak.

    Any peak gives the same result in the end. With `lift` it lies that far below the largest logit. With SLACK it stays
    put until a logit passes it by that much, so that most steps shrink nothing.
    """
    logit = largest if factor is None else largest * factor
    if lift is not None:
        logit -= lift
    new_peak = tl.where(logit > peak + SLACK, logit, peak) if SLACK else tl.maximum(peak, logit)
    offset = finite_peak(new_peak)[:, None]
    if factor is None:
        exponents = (scores - offset) * _LOG2_E
    else:
        exponents = scores * as_column(tl.cast(factor, tl.float32)) - offset
    return exponents, relative_weight(peak, new_peak, factor), new_peak


@triton.jit
def normalizer(total: tl.tensor) -> tl.tensor:
    """A row that saw no key gives 0."""
    return tl.where(total == 0, 0.0, 1.0 / total)


@triton.jit
def natural(peak: tl.tensor, factor: tl.tensor) -> tl.tensor:
    return peak if factor is None else peak * _LN_2


@triton.jit
def log_sum_exp(peak: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`peak` is a natural logit."""
    return peak + tl.log2(total) * _LN_2


@triton.jit
def add_sink(peak: tl.tensor, total: tl.tensor, sink: tl.tensor) -> tl.tuple:
    """The total and the log-sum-exp with one more logit, which has no value.

    It comes last so that, however large, it cannot make the real weights underflow.
    """
    new_peak = finite_peak(tl.maximum(peak, sink))
    lse = log_sum_exp(new_peak, total * _exp(peak - new_peak) + _exp(sink - new_peak))
    return tl.where(total == 0, 0.0, total + _exp(sink - peak)), lse
