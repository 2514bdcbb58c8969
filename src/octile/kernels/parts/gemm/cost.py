"""The cost model that chooses a tiling and a split of K. Times are in processor cycles, and need only rank them."""

from collections.abc import Sequence
from typing import NamedTuple

from octile.kernels.parts.gemm.problem import Problem, Sizes
from octile.kernels.parts.gemm.tiles import grid_of
from octile.runtime.gpu import Gpu

_FROM_L2 = 56  # bytes that one processor can pull each cycle
_FROM_MEMORY = 18  # and its share of the memory's bandwidth
_EPILOGUE = 1 / 20  # cycles for each element of a tile
_SPLIT = 3000  # to park a sum and to find out who is last
_PARKED = 1 / 6  # cycles for each parked element, to write it and to read it back
_SLICES = (1, 2, 3, 4, 6, 8, 12, 16)


class Candidate(NamedTuple):
    """A tiling that a back end offers. The tile is in the caller's orientation."""

    tile: tuple[int, int, int]
    warps: int
    rate: float  # multiply-adds that a processor does each cycle in the main loop
    hides_epilogue: bool = False  # under the next tile's main loop


def _cycles(candidate: Candidate, slices: int, problem: Problem, sizes: Sizes, gpu: Gpu) -> float:
    block_m, block_n, block_k = candidate.tile
    grid = grid_of(sizes, candidate.tile, slices)
    waves = -(-grid.units // gpu.processors)  # a wave that is nearly empty takes as long as a full one
    rows_a, rows_b = min(block_m, sizes.m), min(block_n, sizes.n)  # rows past the end cost arithmetic, but no traffic
    step_bytes = (rows_a * problem.a_dtype.itemsize + rows_b * problem.b_dtype.itemsize) * block_k
    step = max(block_m * block_n * block_k / candidate.rate, step_bytes / _FROM_L2)
    operand_bytes = sizes.batch * sizes.k * (sizes.m * problem.a_dtype.itemsize + sizes.n * problem.b_dtype.itemsize)
    main_loops = max(waves * -(-grid.steps // slices) * step, operand_bytes / gpu.processors / _FROM_MEMORY)
    epilogues = block_m * block_n * _EPILOGUE * (1 if candidate.hides_epilogue else waves)
    joins = 0 if slices == 1 else _SPLIT + block_m * block_n * _PARKED * (waves + slices) / 2
    return main_loops + epilogues + joins


def cheapest(candidates: Sequence[Candidate], problem: Problem, sizes: Sizes, gpu: Gpu) -> tuple[Candidate, int]:
    """The best candidate, and into how many slices to cut K. No slice is ever empty."""
    wanted = (problem.split_k,) if problem.split_k else _SLICES
    options = [(each, max(min(n, -(-sizes.k // each.tile[2])), 1)) for each in candidates for n in wanted]
    return min(options, key=lambda option: _cycles(*option, problem, sizes, gpu))
