"""Block-sparse attention compiles for each GPU, and Hopper's main loop stays as fast as it was written."""

from functools import partial

import pytest
import torch
from offline import SM_90, assert_fast_loops, compile_call, each_gpu
from support.machine import thorough_case

import octile

LENGTH = 2048


def attention(dim=128, size=128, counted=True, dtype=torch.bfloat16, **options):
    q, lists = torch.empty(1, LENGTH, 2, dim, dtype=dtype), torch.zeros(1, 2, LENGTH // size, 4, dtype=torch.int32)
    q = octile.Quantized(q, 0.5) if q.itemsize == 1 else q
    blocks = octile.Blocks(lists, lists[..., 0] if counted else None, size)
    return partial(octile.attention, q, q, q, blocks=blocks, **options)


@pytest.mark.thorough
@each_gpu
@pytest.mark.parametrize(("dim", "size"), [(128, 64), (64, 128), (512, 128)])
def test_portable(gpu, dim, size):
    binaries = compile_call(attention(dim, size, window=(300, 0), backend="portable"), gpu)
    assert [binary.entry for binary in binaries] == ["tile_order_kernel", "attention_kernel"]


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        thorough_case({"dim": 64, "counted": False}),
        thorough_case({"dim": 256, "causal": True, "return_lse": True}),
        thorough_case({"window": (500, 0), "softcap": 30.0}),
        thorough_case({"bias": torch.empty(LENGTH, LENGTH, dtype=torch.bfloat16)}),
        thorough_case({"compute": torch.int8}),
        thorough_case({"dtype": torch.float8_e4m3fn}),
    ],
    ids=lambda options: "-".join(options),
)
def test_hopper_neither_spills_nor_serializes(options):
    binary = compile_call(attention(**options, backend="hopper"), SM_90)[-1]
    assert_fast_loops(binary, reloads=options.get("dim") == 256)


def test_hopper_declines_blocks_of_64_by_name():
    found = octile.support(attention(size=64), arch="sm_90")
    assert found.backend == "portable"
    assert "blocks.size is 64" in found.reason


def test_few_queries_do_not_take_a_kernel_that_knows_no_lists():
    q, k = (torch.empty(1, rows, 2, 128, dtype=torch.half) for rows in (1, 65536))
    for queries in (q, k[:, :100]):
        blocks = octile.Blocks(torch.zeros(1, 1, 1, 4, dtype=torch.int32))
        for arch in ("sm_80", "sm_90"):
            (name,) = octile.support(octile.attention, queries, k, k, blocks=blocks, arch=arch).kernels
            assert name.startswith("attention_")
            assert name.endswith("_blocks128")
