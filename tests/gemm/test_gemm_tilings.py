"""Every tiling that Hopper's cost model may choose gives the right result, whole and with its last wave cut."""

import pytest
import torch
from support.gemm import check_gemm, run_guarded
from support.gemm_tilings import CASES, force
from support.machine import needs_hopper
from support.tolerance import assert_same_bits

import octile

pytestmark = [pytest.mark.gpu, needs_hopper]


@pytest.mark.parametrize(("recipe", "tiling"), CASES)
def test_a_wave_and_most_of_another_with_tails(monkeypatch, recipe, tiling):
    sizes = force(monkeypatch, tiling, torch.cuda.get_device_properties(0).multi_processor_count)
    arguments = recipe.arguments(*sizes)
    result, call = check_gemm("hopper", **arguments)
    assert ("splitk" in call.name, call.config[:2]) == (True, tiling[:2])
    assert_same_bits(run_guarded("hopper", **arguments)[0], result)


@pytest.mark.parametrize("sizes", [(200, 10_240, 8192), (128, 4096, 14_336), (16, 10_240, 8192)], ids=str)
def test_sums_of_integers_are_exact_under_the_models_own_choice(device, sizes):
    m, n, k = sizes
    a, b = (torch.randint(-2, 3, (rows, k), device=device).bfloat16() for rows in (m, n))
    with octile.trace() as calls:
        octile.gemm(a, b.T, out_dtype=torch.float32)
    assert "splitk" in calls[0].name
    expected = a.double() @ b.double().T
    assert all(torch.equal(octile.gemm(a, b.T, out_dtype=torch.float32).double(), expected) for _ in range(20))
