"""Which back end runs a GEMM, and what trace() says of it."""

import pytest
import torch
from support.gemm import check_gemm, run_guarded
from support.gemm_recipes import FIXED_FP16, FIXED_INT8, GENERAL_RECIPES, RAGGED, RECIPES
from support.guards import Guarded
from support.machine import BACKENDS, INTERPRETED, needs_hopper
from support.tensors import misaligned

import octile

not_interpreted = pytest.mark.skipif(INTERPRETED, reason="the interpreter lets kernels run on the CPU")
SMALL = (70, 90, 135)


def test_trace_records_each_call_once(backend):
    with octile.trace() as calls:
        for recipe in (FIXED_FP16, FIXED_FP16.but(split_k=2), FIXED_INT8):
            run_guarded(backend, **recipe.arguments(70, 96, 144))
    assert [call.backend for call in calls] == [backend] * 3
    assert all("gemm" in call.name and call.reason for call in calls)
    assert backend == "reference" or len({call.name for call in calls}) == 3


@not_interpreted
def test_default_is_the_fastest():
    _, call = run_guarded(None, **RECIPES["bf16"].arguments(*RAGGED))
    assert call.backend == BACKENDS[-1]
    assert "skinny" not in call.name


@not_interpreted
@pytest.mark.parametrize("name", ["portable", "hopper"])
def test_kernels_refuse_cpu_tensors(name):
    with pytest.raises(ValueError, match=rf"{name}.*cpu"):
        octile.gemm(torch.ones(16, 16).half(), torch.ones(16, 16).half(), backend=name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp16 device scalars", "int8", "e4m3 blocks", "interleaved to int8"])
def test_reference_on_a_gpu(name):
    check_gemm("reference", **RECIPES[name].arguments(*RAGGED))


def with_misaligned_a():
    arguments = FIXED_FP16.arguments(70, 90, 128)
    return arguments | {"a": misaligned(arguments["a"], 1)}


BEYOND_HOPPER = {
    **{name: lambda recipe=recipe: recipe.arguments(*SMALL) for name, recipe in GENERAL_RECIPES.items()},
    "K of zero": lambda: FIXED_FP16.arguments(130, 40, 0),
    "misaligned start": with_misaligned_a,
    "misaligned rows of out": lambda: FIXED_FP16.arguments(*SMALL) | {"out": Guarded(SMALL[:2], torch.half)},
}


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("case", BEYOND_HOPPER)
def test_what_hopper_refuses_goes_to_portable_for_the_same_reason(case):
    arguments = BEYOND_HOPPER[case]()
    with pytest.raises(ValueError, match="hopper") as refusal:
        run_guarded("hopper", **arguments)
    _, call = check_gemm(None, **arguments)
    assert call.backend == "portable"
    assert str(refusal.value).partition(": ")[2] in call.reason
