"""Attention's kernels compile for each GPU, and the Hopper main loop comes out as it was written."""

import dataclasses
import random

import pytest
import torch
from offline import SM_90, assert_fast_loops, compile_call, compile_launch, count, each_gpu, launches_of, source_of
from support.machine import thorough_case

import octile

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

LONG, SHORT = 4096, 512
STARTS = torch.tensor([0, 0, LONG])
FEATURES = {
    "plain": {},
    "causal": {"causal": True},
    "everything": {
        "window": (100, 7),
        "return_lse": True,
        "scale": -0.1,
        "q_seqs": octile.Sequences(STARTS[1:], torch.tensor([9], dtype=torch.int32)),
    },
    "wide window": {"window": (2000, 7)},
    "softcap": {"causal": True, "softcap": 30.0},
    "bias": {"bias": torch.empty(LONG, LONG, dtype=torch.bfloat16)},
    "dropout": {"dropout": octile.Dropout(0.1, seed=1), "alibi": torch.ones(2), "sinks": torch.ones(2)},
    "int8": {"compute": torch.int8, "return_lse": True},
}


@triton.jit
def _by_distance(s, b, h, i, j, table):
    return s + tl.load(table + tl.abs(i - j) % 7)


def attention(backend, dtype, dim, features, length=LONG, **options):
    q = torch.empty(length, 2, dim, dtype=dtype)
    q = q if features == "everything" else q[None]
    q = octile.Quantized(q, torch.ones(2, 1)) if q.itemsize == 1 else q
    return lambda: octile.attention(q, q, q, backend=backend, **FEATURES[features], **options)


@each_gpu
@pytest.mark.parametrize(
    ("dtype", "dim", "features"),
    [
        (torch.bfloat16, 128, "causal"),
        (torch.float16, 64, "everything"),
        thorough_case(torch.float16, 256, "plain"),
        (torch.float32, 30, "causal"),
        thorough_case(torch.bfloat16, 512, "softcap"),
    ],
    ids=str,
)
def test_portable(gpu, dtype, dim, features):
    binaries = compile_call(attention("portable", dtype, dim, features), gpu)
    assert [binary.entry for binary in binaries][-1] == "attention_kernel"


@each_gpu
def test_merge(gpu):
    outs, lses = torch.zeros(3, 1, 9, 2, 72, dtype=torch.float16), torch.zeros(3, 1, 2, 9)
    (binary,) = compile_call(lambda: octile.merge_attention(outs, lses), gpu)
    assert binary.entry == "merge_kernel"


@pytest.mark.parametrize(
    ("dtype", "dim", "features", "options"),
    [
        thorough_case(torch.bfloat16, 256, "plain", {}),
        thorough_case(torch.bfloat16, 128, "softcap", {}),
        (torch.bfloat16, 128, "bias", {}),
        thorough_case(torch.bfloat16, 128, "int8", {}),
        thorough_case(torch.float8_e4m3fn, 128, "plain", {"probs_scale": 1 / 256}),
        thorough_case(torch.float8_e4m3fn, 64, "causal", {}),
        (torch.float8_e4m3fn, 128, "causal", {}),
        (torch.bfloat16, 128, "causal", {}),
        thorough_case(torch.float16, 128, "everything", {"out_dtype": torch.float32}),
        thorough_case(torch.bfloat16, 96, "causal", {}),
        (torch.bfloat16, 64, "causal", {}),
        thorough_case(torch.bfloat16, 64, "causal", {"length": SHORT}),
        thorough_case(torch.float16, 64, "everything", {}),
        thorough_case(torch.float16, 64, "wide window", {}),
        thorough_case(torch.float16, 32, "plain", {}),
        thorough_case(torch.bfloat16, 128, "causal", {"quant": octile.Quant(torch.int8, group=128)}),
    ],
    ids=str,
)
def test_hopper_main_loop(dtype, dim, features, options):
    binary = compile_call(attention("hopper", dtype, dim, features, **options), SM_90)[-1]
    # A narrow window and fp8 probabilities take only exact steps.
    speculates = features != "everything" and "probs_scale" not in options
    three_consumers = dim <= 64 and "length" not in options and speculates
    for loop in assert_fast_loops(binary):
        waits = [index for index, text in enumerate(loop) if "WARPGROUP.DEPBAR" in text]
        under = loop[waits[0] : waits[-1]]
        if speculates:
            assert count(loop, "SHFL") == 0, "a speculative step finds maxima"
            assert count(loop, r"BAR\.RED") == 1
            assert count(loop, r"BAR\.SYNC") <= 1 + 3 * (features == "bias"), "it has barriers beyond the ping-pong's"
        else:
            assert count(under, "FMNMX") >= 0.9 * count(loop, "FMNMX") > 0, "the maxima are not found under P·V"
        if three_consumers:  # ptxas starts the first few early
            assert count(under, "MUFU.EX2") <= 12, "the wait for P·V breaks up the exponentials"
        elif features != "everything":  # there ptxas moves them below the wait, and forcing them back is no faster
            assert count(under, "MUFU.EX2") >= 0.75 * count(loop, "MUFU.EX2") > 0, "the softmax does not run under P·V"


@pytest.mark.thorough
@each_gpu
def test_portable_with_every_term(gpu):
    q = octile.Quantized(torch.empty(LONG, 2, 128, dtype=torch.int8), torch.ones(LONG, 2, 1))
    variant = octile.Variant(score=_by_distance, tensors=(torch.ones(7),))
    options = FEATURES["everything"] | FEATURES["bias"] | FEATURES["dropout"] | {"softcap": 30.0, "variant": variant}
    binaries = compile_call(lambda: octile.attention(q, q, q, backend="portable", **options), gpu)
    assert binaries[-1].entry == "attention_kernel"


@pytest.mark.thorough
def test_hopper_takes_more_features_than_its_registers_hold():
    variant = octile.Variant(score=_by_distance, tensors=(torch.ones(7),))
    call = attention("hopper", torch.bfloat16, 256, "dropout", variant=variant, bias=torch.empty(LONG, LONG))
    assert [binary.entry for binary in compile_call(call, SM_90)] == ["attention_kernel"]


def test_dropout_draws_once_for_sixteen_scores():
    (binary,) = compile_call(attention("hopper", torch.bfloat16, 64, "dropout"), SM_90)
    for loop in assert_fast_loops(binary):
        assert count(loop, r"IMAD\.(WIDE|HI)") <= 20 * 64 // 16, "a draw is twenty products, and a thread has 64 scores"


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8], ids=str)
def test_hopper_encoder_leaves_room_for_five_programs(dtype):
    qkv = torch.empty(100, 128, 3, 12, 64, dtype=dtype)
    qkv = octile.Quantized(qkv, torch.ones(())) if dtype == torch.int8 else qkv
    seqs = octile.Sequences(lengths=torch.full((100,), 99))
    (binary,) = compile_call(lambda: octile.packed_attention(qkv, seqs), SM_90)
    assert binary.entry == "encoder_kernel"
    assert 5 * binary.shared_bytes <= SM_90.shared_bytes
    assert_fast_loops(binary)


@each_gpu
def test_interleaved_encoder(gpu):
    qkv = octile.Quantized(torch.empty(3, 2, 2, 99, 32, dtype=torch.int8), 0.1)
    options = {"layout": "interleaved", "probs_scale": 1 / 127, "quant": octile.Quant(torch.int8)}
    binaries = compile_call(lambda: octile.packed_attention(qkv, **options), gpu)
    assert [binary.entry for binary in binaries] == ["encoder_kernel", "rescale_rows_kernel"]


@pytest.mark.thorough
def test_a_starved_main_loop_is_caught():
    (launch,) = launches_of(attention("hopper", torch.bfloat16, 128, "plain"), SM_90)
    starved = dataclasses.replace(launch.kernel, config=launch.kernel.config._replace(registers=152))
    with pytest.raises(AssertionError, match=r"spills|serialized"):
        assert_fast_loops(compile_launch(launch._replace(kernel=starved), SM_90))


@pytest.mark.parametrize("backend", ["portable", "hopper"])
def test_sizes_and_strides_never_recompile(backend):
    draw = random.Random(0)
    keys = set()
    for length in [*range(1, 201), 2048, 5000]:
        batch, heads, key_length = draw.randint(1, 5), draw.choice([1, 2, 16]), draw.randint(1, 200)
        q = torch.empty(batch, length, heads, 64, dtype=torch.float16)
        k, v = torch.empty(batch, key_length, 2, 1, 64, dtype=torch.float16).unbind(2)
        launches = launches_of(
            lambda: octile.attention(q, k, v, window=(length, length % 3), backend=backend),  # noqa: B023
            SM_90,
        )
        keys.update(source_of(launch, SM_90).key() for launch in launches)
    assert len(keys) <= 7  # tiles for long sequences, short ones, drafts and decoding, and their helper kernels
