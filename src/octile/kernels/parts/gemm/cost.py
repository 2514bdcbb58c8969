"""The cost model that chooses a tiling and a split of K. Times are in processor cycles, and need only rank them."""

from collections.abc import Sequence
from typing import NamedTuple

from octile.kernels.parts.gemm.problem import Problem, Sizes
from octile.kernels.parts.gemm.tiles import grid_of
from octile.runtime.gpu import Gpu

# Fitted to timings of every Hopper tiling on layers of a few hundred to a few thousand rows.
_PORT = 79  # bytes that one processor can load each cycle
_CROWDING = 1 / 320  # cycles that a processor loses for each byte of its share of the L2 traffic
_MEMORY = 18  # bytes each cycle: a processor's share of the memory's bandwidth
_EPILOGUE = 1 / 50  # cycles for each element of a tile, and again for each feature
_JOIN = 4900  # cycles to park a slice's sum and to find out who is last
_PARKED = 1 / 10  # and for each element of each slice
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
    steps = -(-grid.steps // slices)
    step_bytes = (block_m * problem.a_dtype.itemsize + block_n * problem.b_dtype.itemsize) * block_k
    step = max(block_m * block_n * block_k / candidate.rate, step_bytes / _PORT)
    operand_bytes = sizes.batch * sizes.k * (sizes.m * problem.a_dtype.itemsize + sizes.n * problem.b_dtype.itemsize)
    shorter, longer = sorted((waves * steps * step, operand_bytes / gpu.processors / _MEMORY))
    main_loops = longer + shorter / 8  # arithmetic and memory never overlap perfectly
    crowding = grid.units / gpu.processors * steps * step_bytes * _CROWDING
    exposed = 1 if candidate.hides_epilogue else waves
    epilogues = exposed * block_m * block_n * _EPILOGUE * (1 + len(problem.features))
    joins = 0 if slices == 1 else waves * (_JOIN + slices * block_m * block_n * _PARKED)
    return main_loops + crowding + epilogues + joins


def cheapest(candidates: Sequence[Candidate], problem: Problem, sizes: Sizes, gpu: Gpu) -> tuple[Candidate, int]:
    """The best candidate, and into how many slices to cut K. No slice is ever empty."""
    wanted = (problem.split_k,) if problem.split_k else _SLICES
    options = [(each, max(min(n, -(-sizes.k // each.tile[2])), 1)) for each in candidates for n in wanted]
    return min(options, key=lambda option: _cycles(*option, problem, sizes, gpu))
