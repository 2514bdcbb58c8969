"""The backward kernels compile for each GPU, and keep their main loops in registers."""

import pytest
import torch
from offline import SM_80, SM_90, assert_fast_loops, compile_call, count, each_gpu, main_loops
from support.gradients import backward_call
from support.hooks import random_variant
from support.machine import DEVICE, thorough_case

import octile
from octile.kernels.sm90.renames import RELEASE

LONG = 256  # no length is compiled in
SOME_SPILLS = 48  # loads and stores in a step, for the few variants that are known to have any


def features(name):
    def zeros(*shape, dtype=torch.float32):
        return torch.zeros(shape, dtype=dtype, device=DEVICE)

    learned = {"sinks": zeros(2), "wants_sinks": True, "wants_bias": True, "d_lse": zeros(1, 2, LONG)}
    blocks = octile.Blocks(
        zeros(1, 1, LONG // 64, 2, dtype=torch.int32), zeros(1, 1, LONG // 64, dtype=torch.int32), 64
    )
    seqs = octile.Sequences(zeros(3, dtype=torch.int32))
    return {
        "plain": {},
        "causal": {"causal": True},
        "packed": {"causal": True, "q_seqs": seqs, "k_seqs": seqs},
        "window": {"window": (100, 7)},
        "softcap": {"causal": True, "softcap": 30.0},
        "alibi": {"causal": True, "alibi": zeros(2)},
        "dropout": {"causal": True, "dropout": octile.Dropout(0.1, seed=1)},
        "bias": {"bias": zeros(LONG, LONG, dtype=torch.bfloat16)},
        "mask": {"bias": zeros(LONG, LONG, dtype=torch.bool)},
        "misaligned mask": {"bias": zeros(LONG, LONG + 1, dtype=torch.bool)[:, 1:]},
        "blocks": {"blocks": octile.Blocks(zeros(1, 1, LONG // 128, 2, dtype=torch.int32))},
        "deterministic": {"causal": True, "deterministic": True},
        "learned": {"bias": zeros(LONG, LONG), **learned},
        "learned by key": {"bias": zeros(LONG), "blocks": blocks, "dropout": octile.Dropout(0.1, seed=1), **learned},
        "learned by row": {"bias": zeros(LONG, 1), "tree": zeros(LONG, LONG, dtype=torch.bool), **learned},
        "hook": {"bias": zeros(LONG, LONG, dtype=torch.float64), "variant": random_variant(1, ("mask",)), **learned},
    }[name]


def binaries_of(gpu, dtype, dim, name, v_dim=None, backend="portable", kv_heads=2):
    rows = (LONG,) if name == "packed" else (1, LONG)
    shapes = (2, dim), (kv_heads, dim), (kv_heads, v_dim or dim)
    qkv = (torch.empty(*rows, *shape, dtype=dtype, device=DEVICE) for shape in shapes)
    binaries = compile_call(backward_call(*qkv, backend=backend, **features(name)), gpu)
    return {binary.entry: binary for binary in binaries}


@pytest.mark.parametrize("gpu", [SM_80, thorough_case(SM_90)], ids=lambda gpu: gpu.label)
@pytest.mark.parametrize("dim", [thorough_case(64), 128])
@pytest.mark.parametrize(
    "name",
    ["causal", *map(thorough_case, ("plain", "packed", "window", "softcap", "alibi", "dropout", "bias", "mask"))],
)
def test_the_main_loops_do_not_spill(gpu, dim, name):
    for binary in list(binaries_of(gpu, torch.bfloat16, dim, name).values())[-2:]:
        (loop,) = main_loops(binary, "MMA")
        is_over = (gpu, dim, name, binary.entry) == (SM_80, 128, "bias", "dkv_kernel")  # even at the shortest step
        is_over |= RELEASE > (3, 6) and name in ("window", "bias", "mask") and binary.entry == "dkv_kernel"
        assert count(loop, r"\b(STL|LDL)") <= SOME_SPILLS * is_over, f"{binary.entry} spills"
        assert gpu is SM_80 or count(loop, "WARPGROUP.DEPBAR") < count(loop, "GMMA"), "ptxas serialized the wgmmas"
        assert name in ("bias", "mask") or count(loop, r"\bSTS") == 0, (
            f"{binary.entry} sends a block through shared memory"
        )


@each_gpu
@pytest.mark.parametrize(
    ("dtype", "dim", "v_dim", "name"),
    [
        (torch.float16, 40, 40, "learned by key"),
        thorough_case(torch.float16, 64, 64, "learned by row"),
        thorough_case(torch.bfloat16, 128, 128, "learned"),
        thorough_case(torch.float16, 128, 128, "hook"),
        thorough_case(torch.bfloat16, 192, 128, "causal"),
        thorough_case(torch.float16, 256, 256, "learned"),
        thorough_case(torch.bfloat16, 512, 512, "learned"),
        thorough_case(torch.float32, 30, 30, "causal"),
        thorough_case(torch.float32, 256, 256, "learned"),
    ],
    ids=str,
)
def test_each_kernel_fits(gpu, dtype, dim, v_dim, name):
    entries = binaries_of(gpu, dtype, dim, name, v_dim, kv_heads=1)
    assert {"dq_kernel", "dkv_kernel", "sum_kernel"} <= set(entries)
    assert ("bias_kernel" in entries) == ("wants_bias" in features(name))


@pytest.mark.parametrize(
    ("dim", "v_dim", "name"),
    [
        (128, 128, "causal"),
        *(thorough_case(64, 64, name) for name in ("plain", "causal", "dropout", "bias")),
        *(thorough_case(128, 128, name) for name in ("packed", "window", "bias", "mask", "misaligned mask", "blocks")),
        thorough_case(128, 128, "deterministic"),
        thorough_case(128, 128, "dropout"),
        thorough_case(192, 64, "plain"),
        thorough_case(192, 128, "causal"),
        thorough_case(256, 256, "causal"),
    ],
)
def test_hopper_main_loops(dim, v_dim, name):
    binary = binaries_of(SM_90, torch.bfloat16, dim, name, v_dim, "hopper")["backward_kernel"]
    is_over = RELEASE >= (3, 9) and dim == 128 and name in ("bias", "mask", "misaligned mask", "dropout")
    loops = main_loops(binary) if is_over else assert_fast_loops(binary, reloads=2)
    assert len(loops) == 2
    for loop in loops:
        assert count(loop, r"\b(STL|LDL)") <= SOME_SPILLS
        assert name != "dropout" or count(loop, "IMAD.WIDE|IMAD.HI") <= 40, "a thread makes more than two draws"
        assert count(loop, r"\bSTS(\.U16|\.U8)? ") == 0, "a block goes to shared memory in narrow stores"


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("dim", "v_dim", "name"),
    [(8, 8, "softcap"), (40, 200, "alibi"), (96, 96, "hook"), (192, 64, "learned"), (256, 256, "learned")],
)
def test_hopper_kernels_fit(dim, v_dim, name):
    entries = binaries_of(SM_90, torch.float16, dim, name, v_dim, "hopper", kv_heads=1)
    assert {"first_pass_kernel", "backward_kernel", "sum_kernel"} <= set(entries)


def test_more_padded_rows_than_int32_numbers_are_refused():
    q = torch.empty(8, 1, 64, dtype=torch.bfloat16, device=DEVICE)
    seqs = octile.Sequences(torch.zeros(2**24 + 1, dtype=torch.int32, device=DEVICE))
    with pytest.raises(NotImplementedError, match=r"16,777,216 sequences .* split the call"):
        compile_call(backward_call(q, q, q, q_seqs=seqs, k_seqs=seqs), SM_90)
