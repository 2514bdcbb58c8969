"""Each Hopper kernel gives the same bits 1,000 times while a second stream competes for the GPU, and never hangs."""

import random

import pytest
import torch
from quant.test_quant_streams import self_checking
from stress.launches import FAMILIES
from support.machine import needs_hopper
from support.tensors import randn

REPEATS = 1000

# A signal cannot interrupt the wait for a deadlocked GPU.
pytestmark = [pytest.mark.gpu, needs_hopper, pytest.mark.timeout(180, method="thread")]


def rivals_of(produce):
    """They take all the processors, some of them, or the memory's bandwidth; the last is the same kernel again."""
    large, small, long = randn(4096, 4096), randn(640, 8192), randn(2**25)
    twin, mismatches = self_checking(produce)
    return [lambda: large @ large, lambda: small @ small.T, long.neg_, twin], mismatches


# The portable kernels for experts are here too, since a sort that depended on the order of its CTAs would show only so.
@pytest.mark.parametrize("family", [name for name in FAMILIES if name.endswith("hopper") or name.startswith("experts")])
def test_family(family):
    rng, wrong = random.Random(0), {}
    ours, theirs = torch.cuda.Stream(), torch.cuda.Stream()
    for number, produce in enumerate(FAMILIES[family](size=8, bad=False)):
        (call, mismatches), (rivals, twins_mismatches) = self_checking(produce), rivals_of(produce)
        torch.cuda.synchronize()
        for repeat in range(REPEATS):
            if repeat % 20 == 0:
                hold_back(ours, theirs)
            with torch.cuda.stream(theirs):
                rng.choice(rivals)()
            with torch.cuda.stream(ours):
                call()
        torch.cuda.synchronize()
        wrong[f"call {number}"] = (mismatches + twins_mismatches).item()
    assert wrong == dict.fromkeys(wrong, 0)


def hold_back(first, second):
    """The host is slower than these kernels. They compete only if both queues fill before either starts."""
    first.wait_stream(second)
    with torch.cuda.stream(first):
        torch.cuda._sleep(10_000_000)
    second.wait_stream(first)
