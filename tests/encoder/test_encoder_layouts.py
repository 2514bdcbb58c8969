"""`packed_attention` in each layout and dtype, and with attention's options."""

import pytest
import torch
from support.attention import back_to_back, sequences
from support.eight_bit import INT8
from support.encoder import E4M3_BY_HEAD, FP16, HINTS, INT8_BY_TOKEN, TENSORRT, Encoder, hinted, in_layout
from support.features import random_bias, random_sinks, random_slopes
from support.guards import amid_poison
from support.hooks import random_variant
from support.machine import INTERPRETED
from support.quant import PER_ROW
from support.quant_oracle import E5M2
from support.tensors import misaligned

import octile

LENGTHS = [0, 1, 70, 17] if INTERPRETED else [0, 1, 63, 64, 0, 65, 130, 17]
# Each with the form of the kernel that it is tried in. The sequences' tests try the commonest in both.
ENCODERS = {
    "fp16 th3d": (Encoder("th3d"), "unrolled"),
    "bf16 of 32": (Encoder(dtype=torch.bfloat16, dim=32), "looped"),
    "bf16 interleaved": (Encoder("interleaved", torch.bfloat16), "unrolled"),
    "int8 by token": (INT8_BY_TOKEN, "looped"),
    "int8 th3d with int8 probabilities": (Encoder("th3d", INT8, "head", 32, None, 1 / 127, torch.float32), "unrolled"),
    "int8 interleaved by row": (Encoder("interleaved", INT8, "row", form=PER_ROW), "unrolled"),
    "e4m3": (E4M3_BY_HEAD, "unrolled"),
    "e5m2 interleaved of 96": (Encoder("interleaved", E5M2, "token", 96, out_dtype=torch.half), "looped"),
    "fp16 of 128": (Encoder(dim=128), "unrolled"),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_layout_and_dtype(backend, name):
    encoder, form = ENCODERS[name]
    fused, seqs = encoder.fused(sum(LENGTHS), heads=3), hinted(back_to_back(LENGTHS), HINTS[form])
    call = encoder.check(fused, seqs, backend)
    assert backend == "reference" or call.name.startswith("encoder_") == (name != "fp16 of 128")


def test_batched(backend):
    fused = FP16.fused(3, 70)
    FP16.check(fused, None, backend)
    for into in (False, True):
        FP16.check(fused, sequences([0, 9, 70], [70, 30, 0]), backend, into=into)


def test_odd_misaligned_heads(general_backend):
    encoder = Encoder(dim=21)
    encoder.check(misaligned(encoder.fused(90), 1), back_to_back([20, 70]), general_backend, into=True)


def test_view_of_a_wider_buffer(backend):
    wide = amid_poison(FP16.fused(90, heads=5))
    wide[:, :, :1] = wide[:, :, 3:] = torch.nan
    FP16.check(wide[:, :, 1:3], hinted(back_to_back([20, 70]), HINTS["looped"]), backend)


def test_score_terms_and_dropout(backend):
    options = {
        "bias": random_bias(2, sum(LENGTHS), max(LENGTHS)),
        "alibi": random_slopes(len(LENGTHS), 2),
        "softcap": 3.0,
    }
    options |= {"sinks": random_sinks(2), "dropout": octile.Dropout(0.3, 7), "window": (40, 9), "scale": 0.1}
    seqs = hinted(back_to_back(LENGTHS), HINTS["looped"])
    FP16.check(FP16.fused(sum(LENGTHS)), seqs, backend, into=True, skip_short=1, **options)


def test_mask_and_hooks_on_8_bits(backend):
    options = {
        "bias": random_bias(1, sum(LENGTHS), max(LENGTHS), dtype=torch.bool),
        "variant": random_variant(len(LENGTHS)),
    }
    seqs = hinted(back_to_back(LENGTHS), HINTS["unrolled"])
    E4M3_BY_HEAD.check(E4M3_BY_HEAD.fused(sum(LENGTHS)), seqs, backend, causal=True, **options)


def test_query_hook_on_interleaved_codes(backend):
    encoder = Encoder("interleaved", INT8, "token", 32 if backend == "hopper" else 64, out_dtype=torch.half)
    variant = random_variant(len(LENGTHS), ["query"])
    encoder.check(encoder.fused(sum(LENGTHS)), back_to_back(LENGTHS), backend, variant=variant)


def test_compute(backend):
    FP16.check(FP16.fused(sum(LENGTHS)), hinted(back_to_back(LENGTHS), HINTS["unrolled"]), backend, compute=INT8)


@pytest.mark.parametrize("encoder", [FP16, Encoder("th3d"), TENSORRT], ids=["t3hd", "th3d", "interleaved"])
def test_input_is_read_in_place(gpu_backend, encoder):
    """The call allocates its results, and less than one of Q, K and V besides."""
    qkv = in_layout(encoder.fused(4096, heads=8), encoder.layout)
    seqs, options = hinted(back_to_back([512] * 8), HINTS["unrolled"]), encoder.options(8)
    octile.packed_attention(qkv, seqs, return_lse=True, backend=gpu_backend, **options)
    before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
    out, lse = octile.packed_attention(qkv, seqs, return_lse=True, backend=gpu_backend, **options)
    allocated = torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before
    assert allocated - out.data.nbytes - lse.nbytes < qkv.data.nbytes // 6
