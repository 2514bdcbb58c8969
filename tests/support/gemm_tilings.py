"""Each of the Hopper GEMM's tilings with operands that take it, and a way to make `gemm` choose it."""

import pytest
import torch

import octile
from support.gemm_recipes import E4M3, Recipe, four_bit, same, scaled
from support.machine import thorough_case

pytest.importorskip("triton.experimental.gluon")

from octile.kernels.gemm.scheduler import Slicing, count_blocks
from octile.kernels.gemm.sm90 import plan, tilings
from octile.kernels.gemm.sm90.speed import candidate_of
from octile.kernels.gemm.sm90.tilings import Tiling

_BF16 = same(torch.bfloat16, bias=True)
_GATED = _BF16.but(scalars="value", activation=octile.Gated())
_INT8 = scaled(torch.int8, "vector", "vector")
_BLOCKS = scaled(E4M3, (1, 128), (128, 128))
_INT4 = four_bit("int4 64", torch.bfloat16)
_W8 = Recipe(torch.half, torch.int8, torch.half, b_scale="vector")
_EVERYDAY = {
    *(("bf16", 128, 176), ("bf16", 256, 160), ("int8", 128, 144), ("blocks", 128, 144), ("blocks", 128, 16)),
    *(("int4", 64, 128), ("int4", 128, 16)),
}


def _cases(name, recipe, some):
    for each in some:
        label = f"{name} {'x'.join(map(str, map(int, each)))}"
        case = pytest.param if (name, *each[:2]) in _EVERYDAY else thorough_case
        yield case(recipe, each, id=label)


CASES = [
    *_cases("bf16", _BF16, tilings.NAMED_TILINGS + tilings._FITTED + tilings._MULTICAST),
    *_cases("gated", _GATED, [*tilings._FITTED[::3], *tilings._MULTICAST, Tiling(128, 224, 2)]),
    *_cases("int8", _INT8, tilings._FITTED[::2] + tilings._MULTICAST),
    *_cases("blocks", _BLOCKS, [*tilings._FOR_PROMOTION, Tiling(128, 192, 2), Tiling(128, 256, 2)]),
    *_cases("blocks", _BLOCKS, [tilings._TWO_TO_AN_SM]),
    *_cases("int4", _INT4, tilings._FOR_CONVERSION),
    *_cases("int4", _INT4, [*tilings._SKINNY, tilings._TWO_TO_AN_SM]),
    *_cases("int8 weights", _W8, tilings._FOR_CONVERSION[::3]),
]


def force(monkeypatch, tiling, sms):
    """Make Hopper's planner take a tiling, and cut the last wave with a lead and tails. Returns sizes that have one."""
    tall, programs = tiling.block_m * tiling.cluster, sms * tiling.ctas_per_sm // tiling.cluster
    tokens, columns = (tiling.block_n, tall) if tiling.swapped else (tall, tiling.block_n)

    def choose(problem, sizes, _, gpu):
        config = tilings.configure(problem, tiling, gpu)
        assert not isinstance(config, str), config
        candidate = candidate_of(problem, config)
        m_tiles, n_tiles, steps = count_blocks(sizes, candidate.tile)
        kernel = plan.kernel_for(problem, candidate, config, False, True)
        return kernel, Slicing(m_tiles * n_tiles // programs * programs, 1, lead=1, tail=max(steps // 4, 1))

    monkeypatch.setattr(plan, "choose", choose)
    return 2 * tokens - 3, programs * 7 // 8 * columns - 32, 960
