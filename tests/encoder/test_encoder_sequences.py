"""Lengths, padding and hints, and the form of the encoder kernel that they pick."""

import random

import pytest
import torch
from support.attention import back_to_back, sequences
from support.eight_bit import with_garbage
from support.eight_bit_oracle import assert_expected
from support.encoder import E4M3_BY_HEAD, FP16, HINTS, TENSORRT, expect_packed, hinted
from support.machine import DEVICE, slow_case
from support.streams import capture
from support.tolerance import assert_same_bits

import octile

each_form = pytest.mark.parametrize("form", HINTS)
common_encoders = pytest.mark.parametrize("encoder", [FP16, TENSORRT], ids=["fp16", "TensorRT"])


@each_form
@common_encoders
@pytest.mark.parametrize(
    "lengths",
    [[0, 1, 2, 15, 16, 33, 63, 64, 0], [65, 127, 128, 129], slow_case([385, 512]), slow_case([513, 3])],
    ids=str,
)
def test_any_length_whatever_the_hint(backend, encoder, form, lengths):
    encoder.check(encoder.fused(sum(lengths), heads=1), hinted(back_to_back(lengths), HINTS[form]), backend)


@pytest.mark.parametrize("max_length", [None, slow_case(1), slow_case(100_000)])
def test_absent_or_absurd_hint(backend, max_length):
    """The mean length says nothing of the one long sequence."""
    lengths = [2, 0, 530, *[1] * 9]
    FP16.check(FP16.fused(sum(lengths), heads=1), hinted(back_to_back(lengths), max_length), backend)


@common_encoders
@pytest.mark.parametrize(("tokens", "lengths"), [(0, []), (0, [0, 0]), (5, [0, 0])], ids=str)
def test_nothing_to_attend_to(backend, encoder, tokens, lengths):
    encoder.check(encoder.fused(tokens), hinted(back_to_back(lengths), HINTS["looped"]), backend)


@pytest.mark.parametrize(
    ("encoder", "form"),
    [(FP16, "unrolled"), (E4M3_BY_HEAD._replace(layout="interleaved", per="token"), "looped")],
    ids=["fp16", "e4m3 interleaved"],
)
@pytest.mark.parametrize("into", [False, True], ids=["new", "into"])
def test_garbage_between_the_sequences(backend, encoder, form, into):
    starts, lengths = [3, 140, 150, 150, 200], [130, 9, 0, 33]
    fused, kept = encoder.fused(210), torch.zeros(210, 3, 2, 1, dtype=torch.bool, device=DEVICE)
    for start, length in zip(starts, lengths, strict=False):
        kept[start : start + length] = True
    seqs = hinted(sequences(starts, lengths), HINTS[form])
    encoder.check(with_garbage(fused, kept), seqs, backend, into=into, clean=fused)


@each_form
def test_garbage_in_neighbouring_sequences(backend, form):
    fused, seqs = FP16.fused(129), hinted(back_to_back([9, 70, 50]), HINTS[form])
    clean, _ = octile.packed_attention(fused, seqs, return_lse=True, backend=backend)
    fused[:9] = fused[79:] = torch.nan
    out, _ = octile.packed_attention(fused, seqs, return_lse=True, backend=backend)
    assert_same_bits(out[9:79], clean[9:79])


@pytest.mark.parametrize(("tokens", "form"), [(64, "looped"), (300, "unrolled")])
def test_no_sequences_means_one(backend, tokens, form):
    call = FP16.check(FP16.fused(tokens), None, backend)
    assert backend == "reference" or (call.name.startswith("encoder_") and form in call.name)


@pytest.mark.parametrize(("max_length", "is_encoder"), [(None, True), (512, True), (513, False)])
def test_long_sequences_go_to_the_general_kernel(backend, max_length, is_encoder):
    call = FP16.check(FP16.fused(520, heads=1), hinted(back_to_back([65] * 8), max_length), backend)
    assert backend == "reference" or call.name.startswith("encoder_") == is_encoder


@common_encoders
def test_large_batch_is_looped(gpu_backend, encoder):
    rng, heads = random.Random(0), 64
    lengths = [512, *(rng.randint(0, 100) for _ in range(torch.cuda.get_device_properties(0).multi_processor_count))]
    call = encoder.check(encoder.fused(sum(lengths), heads=heads), hinted(back_to_back(lengths), 512), gpu_backend)
    assert "looped" in call.name


def test_more_sequences_than_a_grid_axis_holds(gpu_backend):
    """A sequence of one token gives its value."""
    fused, seqs = FP16.fused(70_000), hinted(back_to_back([1] * 70_000), HINTS["looped"])
    out, _ = octile.packed_attention(fused, seqs, return_lse=True, backend=gpu_backend)
    torch.testing.assert_close(out, fused[:, 2])


@each_form
def test_graph_reads_new_lengths(gpu_backend, form):
    fused, seqs = FP16.fused(1000), hinted(back_to_back([1, 1, 1, 1]), HINTS[form])
    graph, result = capture(lambda: octile.packed_attention(fused, seqs, return_lse=True, backend=gpu_backend))
    for lengths in ([250] * 4, [1000, 0, 0, 0], [0, 3, 130, 1], [0] * 4, [129, 257, 1, 513]):
        seqs.starts.copy_(back_to_back(lengths).starts)
        fused.normal_()
        for tensor in result:
            tensor.fill_(torch.nan)
        graph.replay()
        assert_expected(result, expect_packed(fused, seqs, gpu_backend, torch.half))
