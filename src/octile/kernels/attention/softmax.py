"""Online softmax, in base 2 because `exp2` is the exponential that the hardware has.

Scores come with a `factor`, usually the softmax scale times log₂e, that turns them into base-2 logits. It is positive,
so it keeps their order, and is folded into the FMA before `exp2`. The row maximum is then rounded separately from the
scores, which is ruinous for logits as large as a bias can make them. So a `factor` of None stands for natural logits,
from which `row_max` is subtracted first, and exactly.
"""

import math

import triton
import triton.language as tl

LAZY_RESCALE = tl.constexpr(4)  # a RESCALE_THRESHOLD. `p` then reaches 2⁴ or e⁴, which fp16 holds with ease
_LN_2 = tl.constexpr(math.log(2))
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    """eˣ. `tl.exp` would spend three more instructions on results too small to matter."""
    return tl.exp2(x * _LOG2_E)


@triton.jit
def as_column(x: tl.tensor) -> tl.tensor:
    """A value for each row, or one for all, in a shape that broadcasts over a block."""
    return x[:, None] if len(x.shape) else x


@triton.jit
def finite_max(row_max: tl.tensor) -> tl.tensor:
    """What to subtract from a row's logits. `row_max` is −inf until the row has seen a key, and −inf − −inf is NaN."""
    return tl.where(row_max == -float("inf"), 0.0, row_max)


@triton.jit
def rescale_factor(logit: tl.tensor, row_max: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """exp(logit − row_max), in base 2 unless `factor` is None."""
    return _exp(logit - finite_max(row_max)) if factor is None else tl.exp2(logit - finite_max(row_max))


@triton.jit
def exponents_from(s: tl.tensor, row_max: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """The base-2 exponents of `p`, for a finite `row_max`."""
    if factor is None:
        return (s - row_max[:, None]) * _LOG2_E
    else:
        return s * as_column(tl.cast(factor, tl.float32)) - row_max[:, None]


@triton.jit
def softmax_step(
    s: tl.tensor,
    block_max: tl.tensor,
    factor: tl.tensor,
    max_offset: tl.tensor,
    row_max: tl.tensor,
    RESCALE_THRESHOLD: tl.constexpr,
) -> tl.tuple:
    """One step of online softmax. Returns the base-2 exponents of `p`, `acc_scale` and the new `row_max`.

    Any `row_max` gives the same result in the end. With `max_offset` it lies that far below the largest logit. With
    RESCALE_THRESHOLD it stays put until a logit passes it by that much, so that most steps have an `acc_scale` of 1.
    """
    logit = block_max if factor is None else block_max * factor
    if max_offset is not None:
        logit -= max_offset
    new_max = (
        tl.where(logit > row_max + RESCALE_THRESHOLD, logit, row_max)
        if RESCALE_THRESHOLD > 0
        else tl.maximum(row_max, logit)
    )
    return exponents_from(s, finite_max(new_max), factor), rescale_factor(row_max, new_max, factor), new_max


@triton.jit
def normalizer(row_sum: tl.tensor) -> tl.tensor:
    """1 / row_sum, or 0 for a row that saw no key."""
    return tl.where(row_sum == 0, 0.0, 1.0 / row_sum)


@triton.jit
def natural(row_max: tl.tensor, factor: tl.tensor) -> tl.tensor:
    return row_max if factor is None else row_max * _LN_2


@triton.jit
def log_sum_exp(row_max: tl.tensor, row_sum: tl.tensor) -> tl.tensor:
    """The LSE in natural units, from a `row_max` in natural units."""
    return row_max + tl.log2(row_sum) * _LN_2


@triton.jit
def in_softmax_units(lse: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """The inverse of `natural`."""
    return lse if factor is None else lse * _LOG2_E


@triton.jit
def final_exponents(s: tl.tensor, lse: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """The base-2 exponents of the normalized `p`, from an LSE that is `in_softmax_units`."""
    return (s - lse) * _LOG2_E if factor is None else s * factor - lse


@triton.jit
def softmax_derivative(p: tl.tensor, d_p: tl.tensor, delta: tl.tensor) -> tl.tensor:
    """The scores' gradient. `delta` is the row's sum of `p · d_p`."""
    return p * (d_p - delta)


@triton.jit
def sink_share(sink: tl.tensor, lse: tl.tensor) -> tl.tensor:
    """A sink's probability. Times −delta it is the sink's gradient, because it has no value."""
    return _exp(sink - lse)


@triton.jit
def add_sink(row_max: tl.tensor, row_sum: tl.tensor, sink: tl.tensor) -> tl.tuple:
    """Add an attention sink: one more logit, which has no value. Returns the new `row_sum` and the LSE.

    The sink comes last so that, however large, it cannot make the real probabilities underflow.
    """
    new_max = finite_max(tl.maximum(row_max, sink))
    lse = log_sum_exp(new_max, row_sum * _exp(row_max - new_max) + _exp(sink - new_max))
    return tl.where(row_sum == 0, 0.0, row_sum + _exp(sink - row_max)), lse
