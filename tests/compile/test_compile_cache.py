"""The cache kernel compiles for each GPU, and on Hopper it moves whole vectors."""

import pytest
import torch
from offline import SM_90, compile_call, count, each_gpu, instructions, launches_of, source_of

import octile


def rotary(tokens, pairs, **options):
    return octile.Rotary(*torch.zeros(2, 100, pairs), torch.zeros(tokens, dtype=torch.int64), **options)


def write(dtype, tokens=3, page_size=16, dim=128, pairs=64, interleaved=False, **options):
    cache = octile.PagedCache.empty(4, page_size, 2, dim, dtype=dtype, **options)
    q, k, v = torch.zeros(tokens, 12, dim, dtype=torch.bfloat16).split((8, 2, 2), 1)
    turning = {"rotary": rotary(tokens, pairs, interleaved=interleaved), "q": q} if pairs else {}
    return lambda: cache.write(k, v, torch.arange(tokens), **turning)


CALLS = {
    "a plain copy": write(torch.bfloat16, pairs=0),
    "scales by token, in panels": write(torch.int8, dim=80, pairs=12, k_layout="phdsx", v_layout="phds"),
    "static scales": write(torch.int8, interleaved=True, k_scale=torch.ones(2, 128), v_scale=0.5),
    "hadamard": write(torch.int8, dim=96, pairs=12, hadamard=True),
    "rotate": lambda: octile.rotate(torch.zeros(3, 2, 77, dtype=torch.float16), rotary(3, 5)),
    "rotate with a norm": lambda: octile.rotate(torch.zeros(3, 2, 77), rotary(3, 5), norm_weight=torch.zeros(77)),
}


@each_gpu
@pytest.mark.parametrize("name", CALLS)
def test_compiles(gpu, name):
    compile_call(CALLS[name], gpu)


@pytest.mark.parametrize(
    ("call", "stores"),
    [
        pytest.param(write(torch.bfloat16), {"128": 6, "64": 0}, id="bf16"),
        pytest.param(write(torch.int8, k_layout="phdsx"), {"128": 2, "64": 4}, id="int8"),
        pytest.param(write(torch.float8_e4m3fn, interleaved=True), {"128": 2, "64": 4}, id="e4m3"),
        pytest.param(write(torch.int8, hadamard=True), {"128": 2, "64": 4}, id="hadamard"),
    ],
)
def test_heads_move_in_vectors(call, stores):
    (binary,) = compile_call(call, SM_90)
    code = instructions(binary).values()
    assert count(code, r"(LDG|STG)\.E\.[US](8|16)|\b(STL|LDL)") == 0
    assert {bits: count(code, rf"STG\.E\.{bits}") for bits in stores} == stores


def test_token_counts_and_page_sizes_share_one_kernel():
    calls = [write(torch.int8, tokens, page_size) for tokens, page_size in ((1, 1), (16, 16), (21, 7))]
    assert len({source_of(launch, SM_90).key() for call in calls for launch in launches_of(call, SM_90)}) == 1
