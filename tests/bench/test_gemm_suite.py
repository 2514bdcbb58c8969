"""The gemm suite: its shapes, what its peers are given, and its check."""

import math
from dataclasses import replace

import pytest
import torch
from support.machine import needs_hopper

from octile import gemm
from octile.bench.harness import timing
from octile.bench.harness.gemm import Shape, matmul_case
from octile.bench.harness.measure import WrongResultError, measure
from octile.bench.peers.gemm import CUBLAS_BF16, INT_MM, OWN_INT4, SCALED_MM
from octile.bench.suites.gemm import _BF16, _FP8, _INT8, _INT8_WEIGHTS, _MXFP4, _NVFP4, SUITE

CPU = torch.device("cpu")
SHAPE = Shape(96, 256, 384)

PAIRINGS = {
    "bf16": (_BF16, CUBLAS_BF16),
    "fp8": (_FP8, SCALED_MM),
    "fp8 fast": (replace(_FP8, precision="fast"), SCALED_MM),
    "int8": (_INT8, INT_MM),
    "int8 against fp8": (replace(_INT8, fits_fp8=True), SCALED_MM),
    "blocks": (replace(_FP8, blocks=True), CUBLAS_BF16),
    "int8 weights": (_INT8_WEIGHTS, CUBLAS_BF16),
}
each_pairing = pytest.mark.parametrize(("recipe", "peers"), PAIRINGS.values(), ids=PAIRINGS)


def test_groups():
    sizes = {group.name: len({case.name for case in group.cases}) for group in SUITE.groups}
    large = {"bf16": 5, "sweep": 16, "fp8": 5, "fp8-fast": 5, "int8": 5, "blocks": 4}
    serving = "bf16", "blocks", "int8", "fp8-fast", "w8-few", "w8-many", "int4-few", "int4-many", "fp4"
    assert sizes == {**large, "skinny": 6, "skinny-bf16": 6, **{f"serving-{name}": 16 for name in serving}}


def test_work_is_operations_or_for_few_rows_bytes():
    work = {case.name: case.work for group in SUITE.groups for case in group.cases}
    assert work["8192×3072×768 int8"] == 2 * 8192 * 3072 * 768
    assert work["16×14336×4096 bf16×int8"] == 16 * 4096 * 2 + 14336 * 4096 + 16 * 14336 * 2


@pytest.mark.parametrize("group", SUITE.groups, ids=lambda group: group.name)
def test_every_contender_accepts_every_shape(group):
    for case in group.cases:
        trial = case.prepare(torch.device("meta"))
        ours = trial.ours()
        assert ours.dtype == torch.bfloat16
        assert trial.peers or trial.optional_peers
        assert all(peer().shape == ours.shape for peer in trial.peers.values())


@each_pairing
def test_contenders_agree_and_all_read_transposed_weights(raced, recipe, peers):
    if peers is SCALED_MM and torch.__version__ < "2.14":
        pytest.skip("an older _scaled_mm may take no row scales on the CPU")
    result = measure(matmul_case(SHAPE, recipe, peers), CPU)
    assert list(result.errors) == list(raced) == ["octile", *peers]
    assert max(result.errors.values()) < 0.005
    for first, _ in raced.values():
        assert [operand.data.stride() for operand in first.args] == [(SHAPE.k, 1), (1, SHAPE.k)]


@pytest.mark.usefixtures("raced")
@pytest.mark.parametrize("recipe", [_MXFP4, _NVFP4], ids=lambda recipe: recipe.name)
def test_fp4_races_our_own_int4(recipe):
    result = measure(matmul_case(SHAPE, recipe, CUBLAS_BF16, optional=OWN_INT4), CPU)
    assert list(result.errors) == ["octile", "cuBLAS bf16", "Octile int4"]
    assert max(result.errors.values()) < 0.005


@pytest.mark.parametrize("row", [0, -1])
@pytest.mark.parametrize("value", [0.0, math.nan])
def test_a_wrong_piece_of_one_row_stops_the_race(raced, row, value):
    def faulty(inputs):
        out = gemm(inputs.a, inputs.b)
        out[row, -8:] = value
        return lambda: out

    with pytest.raises(WrongResultError, match=f"faulty is wrong on {SHAPE} int8"):
        measure(matmul_case(SHAPE, _INT8, {"faulty": faulty}), CPU)
    assert not raced


@pytest.mark.gpu
@needs_hopper
@each_pairing
def test_gemm_contenders_replay_in_cuda_graphs(monkeypatch, recipe, peers):
    monkeypatch.setattr(timing, "_BURST_MILLISECONDS", 1)
    result = measure(matmul_case(Shape(512, 4096, 4096), recipe, peers), torch.device("cuda"))
    assert math.isfinite(result.ratio)
