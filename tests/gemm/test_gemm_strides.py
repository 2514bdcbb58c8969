"""Row-major and column-major matrices, views and misalignment."""

import itertools

import pytest
import torch
from support.gemm import assert_gemm, check_gemm
from support.gemm_recipes import FIXED_FP16, FIXED_INT8, RAGGED
from support.guards import Guarded
from support.machine import HAS_GPU
from support.tensors import misaligned, stored_as
from support.tolerance import assert_same_bits

import octile

EVERY_ORDER = ["".join(orders) for orders in itertools.product("rc", repeat=4)]
# Each order of a and b with each order of out. Swapping the operands turns the last four into the first four.
FEW_ORDERS = ["rcrr", "rrrr", "ccrr", "crcr", "rccc", "cccc", "rrcc", "crrc"]


@pytest.mark.parametrize("orders", FEW_ORDERS if HAS_GPU else EVERY_ORDER)
def test_orders_of_a_b_c_and_out(backend, orders):
    check_gemm(backend, **FIXED_FP16.but(orders=orders).arguments(*(RAGGED if HAS_GPU else (130, 50, 70))))


def test_column_major_out_is_not_a_copy(gpu_backend):
    keywords = FIXED_FP16.but(orders="rccc").keywords(*RAGGED)
    out = torch.empty_like(keywords["c"])
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    octile.gemm(**keywords, out=out, backend=gpu_backend)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
    assert_gemm(out, **keywords)


@pytest.mark.parametrize("recipe", [FIXED_FP16, FIXED_INT8], ids=["fp16", "int8"])
def test_misaligned_starts_and_rows(general_backend, recipe):
    arguments = recipe.arguments(68, 67, 577)
    aligned, _ = check_gemm(general_backend, **arguments)
    arguments |= {"a": misaligned(arguments["a"], 1), "b": misaligned(arguments["b"].T, 2).T}
    out = Guarded((3 + 68 * 67,), recipe.out, lambda buffer: buffer[3:].view(68, 67))
    assert_same_bits(check_gemm(general_backend, **arguments, out=out)[0], aligned)


def test_no_unit_stride(general_backend):
    arguments = FIXED_FP16.arguments(70, 2 * 50, 2 * 90)
    views = {"a": arguments["a"][:, ::2], "b": arguments["b"][::2, ::2], "c": arguments["c"][:, 1::2]}
    check_gemm(general_backend, **arguments | views, out=Guarded((70, 50, 3), torch.half, lambda out: out[..., 1]))


def test_no_result_depends_on_an_earlier_calls_strides(backend):
    """The views share their address and shape, so only the strides tell a cached descriptor from the right one."""
    arguments = FIXED_FP16.but(batch=(2,)).arguments(72, 40, 64)
    buffer = torch.randn_like(arguments["a"].repeat(3, 1, 1)).flatten()
    for strides in [(72 * 64, 64, 1), (72 * 192, 192, 1), (64, 128, 1), (0, 64, 1), (72 * 64, 1, 72), (72 * 64, 64, 1)]:
        check_gemm(backend, **arguments | {"a": buffer.as_strided((2, 72, 64), strides)})


def test_repeated_rows_and_columns(general_backend):
    arguments = FIXED_FP16.arguments(70, 50, 90)
    repeated = {"a": arguments["a"][:1].expand(70, 90), "b": arguments["b"][:, :1].expand(90, 50)}
    check_gemm(general_backend, **arguments | repeated)


def test_batch_axes_that_do_not_flatten(backend):
    arguments = FIXED_FP16.but(batch=(2, 3)).arguments(20, 32, 48)
    arguments |= {"a": stored_as(arguments["a"], (0, 2, 1, 3)), "b": stored_as(arguments["b"], (1, 3, 0, 2))}
    check_gemm(backend, **arguments, out=Guarded((2, 20, 3, 32), torch.half, lambda out: out.transpose(1, 2)))
