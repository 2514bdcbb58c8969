"""The stress suite is fit to run: checked on small draws, and on plans for a GPU that need not be here."""

import random
import re
import sys
from collections import Counter
from functools import partial

import pytest
import torch
from compile.offline import SM_90, launches_of
from stress import expert_cases, launches, random_cases, sanitizers, soak, stray
from stress.families import CASES_EACH
from support.machine import BACKENDS

import octile
from octile.runtime.compile.sources import import_kernels

VARIANTS = {variant.name: variant for variant in random_cases.VARIANTS}


def test_there_are_50000_cases_and_both_back_ends_have_many():
    assert len(VARIANTS) * CASES_EACH >= 50_000
    assert min(Counter(variant.backend for variant in VARIANTS.values()).values()) >= 50


@pytest.mark.skipif(BACKENDS != ("reference",), reason="where there is a GPU, `make stress` runs them all")
@pytest.mark.parametrize("family", random_cases.FAMILIES, ids=lambda family: family.check.__name__)
def test_a_case_of_each_family(family):
    assert next(family.variants("smoke")).failures("reference", "smoke", cases=1) == []


@pytest.mark.parametrize("family", expert_cases.DRAWS, ids=lambda name: name)
def test_hopper_takes_the_experts_that_are_drawn_for_it(family):
    operation, draw = expert_cases.DRAWS[family]
    for name, variant in VARIANTS.items():
        if name.startswith(f"{family}-hopper"):
            keywords = draw(random.Random(name), variant.traits)[0]
            answer = octile.support(operation, **keywords, backend="hopper", arch="sm_90")
            assert answer, f"{variant.traits}: {answer.reason}"


def test_a_wrong_result_names_a_seed_that_repeats_it(monkeypatch):
    seen, variant, rotate = [], VARIANTS["rotate-portable-0"], octile.rotate

    def wrong_rotate(x, rotary, **options):
        seen.append(x)
        return rotate(x, rotary, **options).flip(0)

    monkeypatch.setattr(octile, "rotate", wrong_rotate)
    _, second = variant.failures("reference", "7", cases=2)
    with pytest.raises(AssertionError):
        variant.run("reference", re.match("seed '(.*?)'", second)[1])
    assert torch.equal(seen[2], seen[1])


def planned(name, size):
    calls = launches.FAMILIES[name](size=size, bad=size == 1)
    return [launch.kernel for call in calls for launch in launches_of(call, SM_90) if launch.programs]


def test_the_families_launch_every_kernel_and_the_sanitizer_watches_each():
    import_kernels()
    modules = [module for name, module in sys.modules.items() if name.startswith("octile.kernels.")]
    functions = {value for module in modules for name, value in vars(module).items() if name.endswith("_kernel")}
    kernels = {function for function in functions if getattr(function, "arg_names", [])[-1:] == ["config"]}
    plans = [plan for name in launches.FAMILIES for plan in planned(name, size=1)]
    assert {plan.function for plan in plans} == kernels
    assert all(re.search(sanitizers.OUR_KERNELS, kernel.__name__) for kernel in (*kernels, stray.stray_kernel))
    assert {plan.name.partition("_")[0] for plan in plans if plan.cooperative} == {"gemm", "grouped", "moe", "layer"}


def test_each_operation_of_the_soak_takes_its_least_and_its_greatest_size():
    for operation in soak.operations(32):
        for size in (1, 32):
            with octile.trace() as calls:
                operation(partial(int, size))
            assert calls
