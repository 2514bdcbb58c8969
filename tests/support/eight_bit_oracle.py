"""What attention on 8-bit operands must give: the oracle's result on their real values, and how far off it may be."""

from functools import partial
from typing import NamedTuple

import torch

import octile
from support.gemm_oracle import real_values
from support.oracle import as_bhsd, naive_attention, per_row
from support.quant_attention import token_rows
from support.quant_oracle import E4M3, E5M2, assert_between, assert_quantized, encode
from support.tolerance import HARDWARE_TANH, ROUNDING, assert_lse_close, row_slack

# Errors of a logit, relative to the largest that the norms of q and k allow.
FP8_SUM = 2**-12  # fp8 tensor cores keep about 14 bits of a sum
DEQUANTIZED = 2**-9  # Q or K was rounded to 16 bits
# The root mean square error of a unit normal head that `compute` quantizes.
COMPUTE_NOISE = {torch.int8: 0.0065, E4M3: 0.027}
FP32_SOFTMAX = 2**-14  # the relative error of a probability
FP16_PROBABILITY = 2**-24  # the smallest that 8-bit values are multiplied by, beside a largest of 1


class Expected(NamedTuple):
    out: torch.Tensor
    slack: torch.Tensor  # like out
    lse: torch.Tensor
    logit_slack: float
    in_sequence: torch.Tensor
    record: torch.Tensor | None
    layout: str
    softcap: float | None


def integer_sum(probabilities, v, *, probs_scale, doubt):
    """TensorRT's product, and how far it moves if each probability within `doubt` of a boundary rounds the other way.

    V's scale is the same for every key, so this is the sum of integers, scaled.
    """
    low, units, high = ((probabilities / probs_scale * f).round().clamp(max=127) for f in (1 - doubt, 1, 1 + doubt))
    return units @ v * probs_scale, (high - low + 2**-20 * units) @ v.abs() * probs_scale


def is_quantized(operand):
    return isinstance(operand, octile.Quantized)


def largest(x):
    return x.abs().max().item() if x.numel() else 0.0


def largest_logit(q, k, scale):
    if not (q.numel() and k.numel()):
        return 0.0
    return abs(q.shape[-1] ** -0.5 if scale is None else scale) * (q.norm(dim=-1).max() * k.norm(dim=-1).max()).item()


def logit_rounding(q, k, backend, variant):
    if is_quantized(k) and ((variant and variant.query) or (backend == "hopper" and not is_quantized(q))):
        return DEQUANTIZED
    return FP8_SUM if backend != "reference" and q.dtype in (E4M3, E5M2) else 0


def hook_rounding(exact, q, k, v, **options):
    """How far each row, and any LSE, moves if Q is rounded to bf16 around its hook, with K rounded or not.

    Plain PyTorch does not calibrate this, since in a row that one key rules its other errors may cancel it.
    """
    moved = [naive_attention(q.bfloat16(), keys, v, **options) for keys in (k, k.bfloat16())]
    of_rows = torch.maximum(*((each.out - exact.out).abs().amax(-1, keepdim=True) for each in moved))
    return of_rows, max(largest((each.lse - exact.lse).nan_to_num(0)) for each in moved)


def compute_slack(q, k, compute, *, layout="bshd", scale=None, softcap=None, variant=None, **_):
    """Five standard deviations of the noisiest logit."""
    k = as_bhsd(k, layout)
    if not (softcap or (variant and variant.score)):
        k = k - k.mean(2, keepdim=True)
    return 5 * COMPUTE_NOISE[compute] * (2 / q.shape[-1]) ** 0.5 * largest_logit(q, k, scale)


def expect(q, k, v, backend, out_dtype, *, compute=None, hadamard=False, probs_scale=None, **options):
    """Kernels count as bf16 ones, if any operand has 8 bits. `out_dtype` is None for an output that is quantized.

    `hadamard` changes only the rounding.
    """
    layout, softcap, variant = options.get("layout", "bshd"), options.get("softcap"), options.get("variant")
    real = [real_values(x) for x in (q, k, v)]
    out_dtype = out_dtype if out_dtype in ROUNDING else torch.float32
    logit_slack = logit_rounding(q, k, backend, variant) * largest_logit(*real[:2], options.get("scale"))

    if probs_scale and v.dtype == torch.int8:
        doubt = FP32_SOFTMAX + 2 * (logit_slack + HARDWARE_TANH * (softcap or 0) * real[0].is_cuda)
        kept = 1 - options["dropout"].p if "dropout" in options else 1  # its gain comes after the rounding
        exact = naive_attention(
            *real, weigh=partial(integer_sum, probs_scale=probs_scale / kept, doubt=doubt), **options
        )
        smallest = torch.finfo(out_dtype).smallest_normal
        slack = exact.spread + ROUNDING[out_dtype] * (exact.out.abs() + exact.spread).clamp(min=smallest)
    elif compute:
        exact, logit_slack = naive_attention(*real, **options), compute_slack(*real[:2], compute, **options)
        slack = row_slack(out_dtype, exact.out, exact.out.to(q.dtype), exact.spread)
        slack = (slack + logit_slack * exact.spread.amax(-1))[..., None]
    else:
        inputs, plain_dtype = (real, torch.bfloat16) if is_quantized(k) else ((q, k, v), q.dtype)
        exact, plain = (naive_attention(*inputs, dtype, **options) for dtype in (torch.float64, plain_dtype))
        slack = row_slack(out_dtype, exact.out, plain.out, exact.spread)[..., None]
        if is_quantized(q) and variant and variant.query:
            of_rows, of_lse = hook_rounding(exact, *real, **options)
            slack, logit_slack = slack + of_rows, max(logit_slack, 1.01 * of_lse)
        if is_quantized(v) and "dropout" in options:  # which may leave a row only its faintest keys
            slack = slack + FP16_PROBABILITY * largest(real[2])
        if probs_scale:
            slack = slack + 1.25 * torch.finfo(v.dtype).eps * exact.spread.amax(-1, keepdim=True)  # six deviations
    slack = slack.expand_as(exact.out).masked_fill(per_row(exact.lse, layout).isneginf()[..., None], 0)
    return Expected(exact.out, slack, exact.lse, logit_slack, exact.in_sequence, exact.record, layout, softcap)


def assert_expected(result, expected, quant=None, two_passes=False):
    out, lse = result
    if quant:
        values, slack = (token_rows(x, expected.layout) for x in (expected.out, expected.slack))
        rows = per_row(expected.in_sequence)[..., 0]
        assert_quantized(out, values, slack, quant, two_passes, rows)
        assert not out.data.float()[~rows].any()
    else:
        assert out.shape == expected.out.shape
        bounds = expected.out - expected.slack, expected.out + expected.slack
        assert_between("values", out.double(), *(encode(x, out.dtype) if out.itemsize == 1 else x for x in bounds))
    assert_lse_close(lse, expected.lse, expected.softcap, expected.logit_slack)


def relative_error(out, exact):
    return ((out.double() - exact).norm() / exact.norm()).item()
