"""Make the fused tensor of `packed_attention`, call it, and hold the result against the oracle.

Tests build `[T, 3, H, D]`, and the helpers here turn that and the output into and out of the other layouts.
"""

from typing import NamedTuple

import torch

import octile
from support.attention import back_to_back, guarded_outputs
from support.eight_bit import INT8, check_given_outputs, check_new_outputs, default_out_dtype, quantized_like
from support.eight_bit_oracle import expect, is_quantized
from support.gemm_oracle import codes
from support.guards import Guarded
from support.machine import rounded_rightly_here
from support.quant import STATIC, Form
from support.quant_oracle import E4M3
from support.tensors import randn

# A hint that picks each form of the kernel for a few sequences, whatever their true lengths.
HINTS = {"looped": 64, "unrolled": 512}


def random_fused(*rows, heads=2, dim=64, dtype=torch.half, per=None):
    if per is None:
        return randn(*rows, 3, heads, dim, dtype=rounded_rightly_here(dtype))
    return quantized_like(randn(*rows, 3, heads, dim), dtype, per, "bs3hd")


def in_layout(fused, layout):
    """A copy of `[T, 3, H, D]`, or of its scale."""
    if is_quantized(fused):
        whole = not isinstance(fused.scale, torch.Tensor) or fused.scale.ndim == 0
        return octile.Quantized(in_layout(fused.data, layout), fused.scale if whole else in_layout(fused.scale, layout))
    if layout == "interleaved":
        return fused.unflatten(-1, (-1, min(32, fused.shape[-1]))).movedim(0, -2).contiguous()
    return fused.transpose(-3, -2).contiguous() if layout == "th3d" else fused


def from_interleaved(out):
    """`[H, D / 32, T, 32]` as the other layouts return it."""
    if is_quantized(out):
        return octile.Quantized(from_interleaved(out.data).flatten(1), out.scale)
    assert (out.ndim, out.shape[-1]) == (4, 32)
    return out.movedim(2, 0).flatten(2)


def hinted(seqs, max_length):
    return octile.Sequences(seqs.starts, seqs.lengths, max_length)


def expect_packed(fused, seqs, backend, dtype, **options):
    if seqs is None and fused.ndim == 4:
        seqs = back_to_back([fused.shape[0]])
    return expect(*fused.unbind(-3), backend, dtype, q_seqs=seqs, k_seqs=seqs, **options)


def check_packed(fused, seqs, backend, *, layout="t3hd", into=False, out_dtype=None, quant=None, clean=None, **options):
    """Returns the call's entry in `trace()`, unless it writes `into` guarded outputs."""
    qkv, dtype = in_layout(fused, layout), quant.dtype if quant else out_dtype or default_out_dtype(fused)
    expected = expect_packed(fused if clean is None else clean, seqs, backend, None if quant else dtype, **options)

    def call(**outputs):
        return octile.packed_attention(qkv, seqs, layout=layout, out_dtype=out_dtype, quant=quant, **options, **outputs)

    def call_interleaved(out=None, **outputs):
        if out is None:
            out, lse = call(**outputs)
            return from_interleaved(out), lse
        panels = Guarded(qkv.shape[1:], dtype)
        call(out=panels.tensor, **outputs)
        panels.assert_guards_intact()
        return out.copy_(from_interleaved(panels.tensor))

    function = call_interleaved if layout == "interleaved" else call
    if into:
        q = codes(fused).select(-3, 0)
        return check_given_outputs(function, expected, backend, guarded_outputs(q, q, dtype=dtype))
    return check_new_outputs(function, expected, backend, dtype, quant)[1]


class Encoder(NamedTuple):
    """One compilation on a GPU for each form of the kernel, and for each kind of `Sequences`."""

    layout: str = "t3hd"
    dtype: torch.dtype = torch.half
    per: str | None = None
    dim: int = 64
    form: Form | None = None
    probs_scale: float | None = None
    out_dtype: torch.dtype | None = None

    def fused(self, *rows, heads=2):
        return random_fused(*rows, heads=heads, dim=self.dim, dtype=self.dtype, per=self.per)

    def options(self, heads):
        quant = self.form and self.form.quant(heads * self.dim)
        return {"layout": self.layout, "quant": quant, "probs_scale": self.probs_scale, "out_dtype": self.out_dtype}

    def check(self, fused, seqs, backend, **options):
        return check_packed(fused, seqs, backend, **self.options(fused.shape[-2]) | options)


FP16 = Encoder()
TENSORRT = Encoder("interleaved", INT8, "number", form=STATIC, probs_scale=1 / 127)
INT8_BY_TOKEN = Encoder(dtype=INT8, per="token", form=Form(group=64))
E4M3_BY_HEAD = Encoder(dtype=E4M3, per="head")
