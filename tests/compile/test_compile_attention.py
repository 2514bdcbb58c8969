"""Attention's kernels compile for each GPU, and the Hopper main loop comes out as it was written."""

import dataclasses
import random

import pytest
import torch
from offline import SM_90, assert_fast_loops, compile_call, compile_launch, count, each_gpu, launches_of, source_of

import octile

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
}


def attention(backend, dtype, dim, features, length=LONG, **options):
    q = torch.empty(length, 2, dim, dtype=dtype)
    q = q if features == "everything" else q[None]
    return lambda: octile.attention(q, q, q, backend=backend, **FEATURES[features], **options)


@each_gpu
@pytest.mark.parametrize(
    ("dtype", "dim", "features"),
    [
        (torch.bfloat16, 128, "causal"),
        (torch.float16, 64, "everything"),
        (torch.float16, 256, "plain"),
        (torch.float32, 30, "causal"),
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
        (torch.bfloat16, 128, "plain", {}),
        (torch.bfloat16, 128, "causal", {}),
        (torch.float16, 128, "everything", {"out_dtype": torch.float32}),
        (torch.bfloat16, 96, "causal", {}),
        (torch.bfloat16, 64, "causal", {}),
        (torch.bfloat16, 64, "causal", {"length": SHORT}),
        (torch.float16, 64, "everything", {}),
        (torch.float16, 32, "plain", {}),
        (torch.bfloat16, 128, "causal", {"quant": octile.Quant(torch.int8, group=128)}),
    ],
    ids=str,
)
def test_hopper_main_loop(dtype, dim, features, options):
    binary = compile_call(attention("hopper", dtype, dim, features, **options), SM_90)[-1]
    for loop in assert_fast_loops(binary):
        waits = [index for index, text in enumerate(loop) if "WARPGROUP.DEPBAR" in text]
        overlapped = count(loop[waits[0] : waits[-1]], "MUFU.EX2")
        assert overlapped >= 0.9 * count(loop, "MUFU.EX2") > 0, "the softmax does not run under P·V"


def test_a_starved_main_loop_is_caught():
    (launch,) = launches_of(attention("hopper", torch.bfloat16, 128, "plain"), SM_90)
    starved = dataclasses.replace(launch.plan, config=launch.plan.config._replace(registers=152))
    with pytest.raises(AssertionError, match=r"spills|serialized"):
        assert_fast_loops(compile_launch(launch._replace(plan=starved), SM_90))


@pytest.mark.parametrize("backend", ["portable", "hopper"])
def test_sizes_and_strides_never_recompile(backend):
    draw = random.Random(0)
    keys = set()
    for length in [*range(1, 201), 2048, 5000]:
        batch, heads, key_length = draw.randint(1, 5), draw.choice([1, 2, 16]), draw.randint(1, 200)
        q = torch.empty(batch, length, heads, 64, dtype=torch.float16)
        k, v = torch.empty(batch, key_length, 2, 1, 64, dtype=torch.float16).unbind(2)
        (launch,) = launches_of(
            lambda: octile.attention(q, k, v, window=(length, length % 3), backend=backend),  # noqa: B023
            SM_90,
        )
        keys.add(source_of(launch, SM_90).key())
    assert len(keys) <= 2  # Hopper has tiles for short sequences and for long ones
