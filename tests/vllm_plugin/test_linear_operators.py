"""The operators of linear layers and experts are planned as a whole. They run on a stand-in for NVIDIA's driver."""

from functools import partial

import pytest
import torch
from support.fake_driver import FakeDriver
from support.machine import HAS_GPU
from torch.utils._pytree import tree_leaves
from vllm_plugin.test_experts_warm_up import layer

from octile import Quantized, Quantized4
from octile.compat.vllm import experts_ops, linear_ops, weight_only_ops
from octile.ops.core import plan_cache
from octile.runtime.trace import trace

pytestmark = pytest.mark.skipif(HAS_GPU, reason="these are for a process that runs no kernels")
E4M3, BF16, SIZE = torch.float8_e4m3fn, torch.bfloat16, 512
STATIC = torch.ones(())


def floats(*shape):
    return torch.zeros(shape, dtype=BF16)


def product(tokens, *rows, scale=None):
    codes, weight = torch.empty(tokens, SIZE, dtype=E4M3), torch.empty(*rows, SIZE, dtype=E4M3)
    return codes, torch.ones(tokens, 1) if scale is None else scale, weight, torch.ones(*rows, 1), BF16


def in_blocks(tokens):
    codes, _, weight, *_ = product(tokens, SIZE)
    return codes, torch.ones(tokens, 4), weight, torch.ones(4, 4), BF16, None, 128


def int4():
    codes = torch.zeros(SIZE, SIZE // 2, dtype=torch.uint8)
    return weight_only_ops.fields_of(Quantized4(codes, floats(SIZE, 4), format="int4"))


def int8():
    return weight_only_ops.fields_of(Quantized(torch.zeros(SIZE, SIZE, dtype=torch.int8), floats(SIZE, 1)))


def experts(format, ranks, tokens):
    described = layer((8, 2, SIZE, 256), format, ranks).arguments
    held = [
        torch.empty_strided(x.shape, x.strides, dtype=x.dtype).zero_() if hasattr(x, "strides") else x
        for x in described
    ]
    return experts_ops.EXPERTS(floats(tokens, SIZE), torch.zeros(tokens, 2).int(), torch.ones(tokens, 2), *held)


CALLS = {
    "quantize": lambda n: linear_ops.QUANTIZE(floats(n, SIZE), E4M3, None, 128),
    "static quantize": lambda n: linear_ops.QUANTIZE(floats(n, SIZE), E4M3, STATIC, None),
    "norm": lambda n: linear_ops.NORM_QUANTIZE(floats(n, SIZE), None, floats(SIZE), 1e-5, E4M3, None, None),
    "residual": lambda n: linear_ops.NORM_QUANTIZE(
        floats(n, SIZE), floats(n, SIZE), floats(SIZE), 0.1, E4M3, STATIC, None
    ),
    "gemm": lambda n: linear_ops.GEMM(*product(n, SIZE), floats(SIZE), None),
    "blocks": lambda n: linear_ops.GEMM(*in_blocks(n)),
    "interleaved": lambda n: linear_ops.GEMM(*product(n, SIZE, 2), None, None),
    "swiglu": lambda n: linear_ops.GEMM_SWIGLU_QUANTIZE(*product(n, SIZE, 2), None),
    "static swiglu": lambda n: linear_ops.GEMM_SWIGLU_QUANTIZE(*product(n, SIZE, 2, scale=STATIC), STATIC),
    "int4": lambda n: weight_only_ops.WEIGHT_ONLY(floats(n, SIZE), None, False, *int4()),
    "int8 swiglu": lambda n: weight_only_ops.WEIGHT_ONLY_SWIGLU(floats(n, SIZE), floats(SIZE), *int8()),
    **{f"{name} experts": partial(experts, name, 1) for name in ("bf16", "channels", "static", "int4")},
    **{f"a rank's {name} experts": partial(experts, name, 2) for name in ("blocks", "mxfp4")},
}


@pytest.fixture
def fake(monkeypatch):
    FakeDriver.forget()
    yield FakeDriver(monkeypatch)
    FakeDriver.forget()


@pytest.mark.parametrize("name", CALLS)
def test_an_operators_plan_launches_and_returns_what_its_function_does(name, fake):
    def outcome(tokens):
        results, launches = fake.watch(lambda: CALLS[name](tokens))
        tensors = [(x.dtype, x.shape, x.is_contiguous()) for x in tree_leaves(results)]
        return tensors, [(launch.kernel, launch.programs, launch.numbers) for launch in launches]

    for tokens in (1, 7, 8, 200, 300, 301):
        with trace():  # which uses no plans
            expected = outcome(tokens)
        assert outcome(tokens) == expected
    assert [function.__module__.rpartition(".")[0] for function, *_ in plan_cache.cache.first_plans] == [
        "octile.compat.vllm"
    ]


def test_an_interleaved_weight_gives_its_columns_in_the_checkpoints_order():
    codes, weight = torch.randint(-9, 9, (3, 32), dtype=torch.int8), torch.randint(-9, 9, (16, 32), dtype=torch.int8)
    scale, weight_scale = torch.rand(3, 1), torch.rand(16, 1)
    interleaved = (torch.stack(x.chunk(2), 1) for x in (weight, weight_scale))
    y = linear_ops.GEMM(codes, scale, *interleaved, BF16, None, None)
    assert y.is_contiguous()
    assert torch.equal(y, linear_ops.GEMM(codes, scale, weight, weight_scale, BF16, None, None))
