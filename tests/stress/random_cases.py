"""Seeded random cases of every operation match the oracles, in poisoned outputs between guards."""

import os

import pytest
from stress import attention_cases, cache_cases, expert_cases, matrix_cases, sparse_cases
from stress.families import CASES_EACH
from support.machine import GPU_BACKENDS

SEED = os.environ.get("STRESS_SEED", "0")
_MODULES = attention_cases, matrix_cases, cache_cases, expert_cases, sparse_cases
FAMILIES = [family for module in _MODULES for family in module.FAMILIES]
VARIANTS = [variant for family in FAMILIES for variant in family.variants(SEED)]

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600, method="thread")]


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: variant.name)
def test_variant(variant, record_property):
    failures = variant.failures(variant.backend if variant.backend in GPU_BACKENDS else "portable", SEED)
    record_property("cases", (CASES_EACH, len(failures)))
    if failures:
        summary = f"{len(failures)} of {CASES_EACH} cases of {variant.traits} are wrong"
        pytest.fail("\n".join([summary, *failures[:3]]), pytrace=False)
