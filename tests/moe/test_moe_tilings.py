"""Every tiling that Hopper's grouped GEMM may choose gives the right result, in thin waves and in full ones."""

import pytest
import torch
from support.machine import needs_hopper
from support.moe import checked_moe
from support.moe_tilings import CASES, experts_of, force
from support.tolerance import assert_same_bits

import octile

pytestmark = [pytest.mark.gpu, needs_hopper]


@pytest.mark.parametrize(("name", "tiling"), CASES)
def test_few_tiles_and_several_waves(monkeypatch, name, tiling):
    force(monkeypatch, tiling)
    arguments = experts_of(name, tokens=300, count=24)
    experts = arguments["experts"]
    skewed = torch.where(torch.rand_like(arguments["weights"]) < 0.4, 5, experts)
    few = torch.where(experts == 7, experts, -1)
    for chosen in (skewed, few, 0 * few - 1):
        result = checked_moe(arguments | {"experts": chosen}, "hopper")
        assert_same_bits(octile.moe(**arguments | {"experts": chosen}, backend="hopper"), result)
