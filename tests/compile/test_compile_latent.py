"""The kernels of a latent cache compile for GPUs that are not here, and fit their shared memory."""

from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from offline import (
    SM_80,
    SM_90,
    assert_fast_loops,
    compile_call,
    compile_launch,
    count,
    each_gpu,
    instructions,
    launches_of,
    main_loops,
)
from support.attention import batched_qkv
from support.latent import FORMATS, VLLM, Format
from support.machine import thorough_case
from support.paged import filled
from support.paged_stores import Store
from support.rotary import random_rotary
from support.tensors import indices, randn

import octile
from octile.runtime.gpu import NAMED

INT8 = FORMATS["int8 in groups"]


def attention(form, heads, queries, entries=0, **options):
    named = {"indices": indices([[[0] * entries] * queries])} if entries else {}
    arguments = form.random_q(1, queries, heads=heads), form.poisoned(2, 16)[0], indices([[0, 1]]), indices([9])
    return partial(octile.paged_attention, *arguments, causal=True, return_lse=True, **named, **options)


def write(form):
    options = {"rotary": random_rotary(3, 64, interleaved=True), "q": form.random_q(3)}
    return partial(form.poisoned(2, 16)[0].write, randn(3, form.dim), indices([0, 1, 2]), **options)


WIDEST = Format(torch.int8, 640, rope=128, scales=4)
CALLS = {
    "sparse decode in int8": attention(INT8, 16, 1, 9),
    "write in int8": write(INT8),
}
MORE_CALLS = {
    "decode": attention(Format(), 128, 1),
    "sparse prefill in int8": attention(INT8, 64, 400, 9),
    "prefill": attention(
        Format(torch.bfloat16, 512), 16, 40, sinks=randn(16), window=(9, 0), quant=octile.Quant(torch.int8)
    ),
    "sparse decode": attention(FORMATS["int8 with rope in the value"], 8, 1, 9),
    "fp32": attention(Format(torch.float32, 640), 16, 40),
    "widest, with a bias": attention(
        WIDEST, 32, 40, bias=randn(40, 32, dtype=torch.float64), dropout=octile.Dropout(0.1, 1)
    ),
    "odd sizes": attention(FORMATS["odd sizes"], 3, 2),
    "write with a static scale": write(FORMATS["int8 by tensor with rope"]),
    "write in 16 bits": write(Format()),
    "write of odd sizes": write(FORMATS["odd sizes"]),
}


@each_gpu
@pytest.mark.parametrize("name", [*CALLS, *map(thorough_case, MORE_CALLS)])
def test_it_compiles_and_fits(name, gpu):
    assert compile_call((CALLS | MORE_CALLS)[name], gpu)


@pytest.mark.thorough
@pytest.mark.parametrize("arch", ["sm_80", "sm_100", "sm_120"])
def test_the_widest_rows_fit_other_gpus(arch):
    assert compile_call(MORE_CALLS["widest, with a bias"], NAMED[arch])


@pytest.mark.thorough
def test_rows_of_656_bytes_on_hopper():
    assert compile_call(attention(VLLM, 16, 1), SM_90)
    assert compile_call(write(VLLM), SM_90)


BF16 = Format(torch.bfloat16)
ON_HOPPER = {
    "decode": attention(BF16, 128, 1),
    "sparse prefill": attention(BF16, 128, 400, 2048),
    "decode in e4m3": attention(VLLM, 128, 1),
    "sparse prefill into codes": attention(VLLM, 64, 400, 99, quant=octile.Quant(torch.int8, group=512)),
}


@pytest.mark.parametrize("name", [name if name == "decode" else thorough_case(name) for name in ON_HOPPER])
def test_hopper_main_loops(name):
    (launch,) = (each for each in launches_of(ON_HOPPER[name], SM_90) if "latent" in each.kernel.name)
    binary = compile_launch(launch, SM_90)
    assert sorted(count(loop, "GMMA") for loop in assert_fast_loops(binary)) == [4, 40]  # the follower's, the leader's
    code = instructions(binary).values()
    assert count(code, r"LDGSTS\.") == count(code, r"LDGSTS.*\.128") > 0
    assert count(code, r"LDG\.E\.128") == 32 * ("bf16xe4m3" in launch.kernel.name)  # two blocks' 16-byte vectors


@pytest.mark.parametrize("form", [VLLM, thorough_case(INT8), thorough_case(FORMATS["e4m3 by number"])])
def test_two_ctas_of_the_skinny_kernel_share_an_sm(form):
    (launch,) = (each for each in launches_of(attention(form, 16, 1, 99), SM_90) if "latent" in each.kernel.name)
    binary = compile_launch(launch, SM_90)
    (loop,) = main_loops(binary)
    assert (count(loop, "GMMA"), count(loop, r"\b(STL|LDL)")) == (68, 0)
    assert 2 * (binary.shared_bytes + 1024) <= SM_90.shared_bytes + 1024  # the driver keeps 1 KiB for each CTA


@pytest.mark.parametrize(
    ("sequences", "queries", "keys", "entries", "kernels"),
    [
        (900, 2, 4096, 0, ["decode"]),
        (2, 50, 4096, 0, ["decode"]),
        (2, 50, 64, 0, ["prefill"]),
        (20, 50, 4096, 0, ["prefill"]),
        (2, 50, 4096, 9, ["decode"]),
        (900, 1, 4096, 9, ["prefill"]),
    ],
)
def test_keys_are_split_if_whole_tiles_would_leave_sms_idle(sequences, queries, keys, entries, kernels):
    named = {"indices": indices([[[0] * entries] * queries] * sequences)} if entries else {}
    arguments = BF16.poisoned(2, 64)[0], indices([[0] * (keys // 64)] * sequences), indices([9] * sequences)
    call = partial(octile.paged_attention, BF16.random_q(sequences, queries, heads=16), *arguments, **named)
    assert [each.kernel.name.split("_")[1] for each in launches_of(call, SM_90) if not each.kernel.helper] == kernels


def wide(store, queries=1, **options):
    paged = filled(store._replace(dims=(512, 512)), [70])
    return partial(paged.run, paged.store.random_q(1, queries), **options)


WIDE = {
    "dense": partial(octile.attention, *batched_qkv(100, 100, dim=512), causal=True),
    "int8 pages": wide(Store(torch.int8, scales="hs")),
}


@pytest.mark.parametrize(("name", "reloads"), [("dense", 0), thorough_case("int8 pages", 8)])
def test_hopper_main_loops_with_heads_of_512(name, reloads):
    (launch,) = (each for each in launches_of(WIDE[name], SM_90) if "wide" in each.kernel.name)
    loops = assert_fast_loops(compile_launch(launch, SM_90), reloads)
    assert sorted(count(loop, "GMMA") for loop in loops) == [4, 36]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (wide(Store(hadamard=True)), "no hadamard"),
        (wide(Store(torch.int8, scales="channel")), "no scales by channel"),
        (wide(Store(layouts=("phdsx", "pshd"))), "no layout 'phdsx'"),
        (wide(Store(layouts=("pshd", "phds"))), "contiguous"),
        (partial(WIDE["dense"], compute=torch.int8), "no compute"),
        (partial(WIDE["dense"], blocks=octile.Blocks(indices([[[[0]]]]))), "no blocks"),
        (partial(octile.attention, *batched_qkv(9, 9, dim=512, v_dim=256)), "or 512 for both"),
    ],
)
def test_what_hopper_declines_with_heads_of_512(call, words):
    found = octile.support(call, arch="sm_90")
    assert found.backend == "portable"
    assert words in found.reason


@pytest.mark.parametrize(
    ("form", "words"),
    [
        (FORMATS["fp32"], "q is torch.float32"),
        (FORMATS["e5m2 by row"], "a row has 288 values"),
        (FORMATS["odd sizes"], "v_dim is 50"),
        (Format(torch.int8, rope=64, scales=16), "groups are no multiple of 64"),
    ],
)
def test_hopper_declines_by_name_and_the_portable_kernel_runs(form, words):
    found = octile.support(attention(form, 16, 1), arch="sm_90")
    assert found.backend == "portable"
    assert words in found.reason


@triton.jit
def _with_a_new_tensor(s, b, h, i, j):
    return s + tl.zeros(s.shape, tl.float32)


@pytest.mark.parametrize("call", [WIDE["dense"], attention(BF16, 16, 1)], ids=["heads of 512", "latent"])
def test_a_hook_that_needs_a_layout_runs_on_the_portable_kernel(call):
    found = octile.support(call, variant=octile.Variant(score=_with_a_new_tensor), arch="sm_90")
    assert found.backend == "portable"
    assert "tl.zeros" in found.reason


def test_the_parts_of_a_large_cache_of_656_byte_rows_do_not_count_as_overlapping():
    codes, scale, rope = torch.empty(100_000, 64, 656, dtype=torch.uint8, device="meta").split((512, 16, 128), 2)
    cache = octile.LatentCache(codes.view(VLLM.dtype), scale=scale.view(torch.float32), rope=rope.view(torch.bfloat16))
    found = octile.support(cache.write, randn(3, 576).to("meta"), indices([0, 1, 2]).to("meta"), arch="sm_90")
    assert found.backend == "portable", found.reason


def test_e4m3_is_refused_before_sm_89():
    for call in (attention(VLLM, 16, 1), write(VLLM)):
        with pytest.raises(ValueError, match=r"cache\.kv is torch\.float8_e4m3fn"):
            launches_of(call, SM_80)
