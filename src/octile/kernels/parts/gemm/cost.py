"""The cost model that chooses a tiling and a split of K. Times are in processor cycles, and need only rank them."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from octile.kernels.parts.gemm.problem import Problem, Sizes
from octile.kernels.parts.gemm.tiles import Slicing, count_blocks
from octile.runtime.gpu import Gpu

# Fitted to timings of every Hopper tiling on layers of a few hundred to a few thousand rows.
_PORT = 79  # bytes that one processor can load each cycle
_CROWDING = 1 / 200  # cycles that a processor loses for each byte of its share of the L2 traffic
_MEMORY = 18  # bytes each cycle: a processor's share of the memory's bandwidth
_EPILOGUE = 1 / 50  # cycles for each element of a tile, and again for each feature
_ACTIVATION = 1 / 3  # more for each element, if the activation is costly and one group of warps does it all
_ENCODING = 1 / 5  # and likewise, to find maxima and encode against them
_MEETING = 4900  # cycles for programs to hand each other something through memory
_PARKED = 1 / 5  # cycles for each element of each slice of a tile
_WORTH_SLICING = 1.015  # a smaller gain is within the model's error, and would cost a compilation and memory
_SLICES = (2, 3, 4, 6, 8, 12, 16)


class Candidate(NamedTuple):
    """A tiling that a back end offers. The tile is in the caller's orientation."""

    tile: tuple[int, int, int]
    warps: int
    rate: float  # multiply-adds that a processor does each cycle in the main loop
    hides_epilogue: bool = False  # under the next tile's main loop
    rows_meet: bool = False  # all tiles of a row must run at once, to share its maximum


class Estimate(NamedTuple):
    cycles: float
    candidate: Candidate
    slicing: Slicing
    processors: int  # that take part


def cheapest(candidates: Iterable[Candidate], problem: Problem, sizes: Sizes, gpu: Gpu) -> Estimate:
    estimates = (
        _estimate(candidate, slicing, problem, sizes, gpu)
        for candidate in candidates
        for slicing in _slicings(candidate, problem, sizes, gpu)
    )
    return min(estimates, key=lambda estimate: estimate.cycles)


def second_pass_cycles(problem: Problem, sizes: Sizes, gpu: Gpu) -> float:
    """To read 16-bit results back and write their codes."""
    values = sizes.batch * sizes.m * sizes.n // problem.sums_per_result
    return _MEETING + 3 * values / gpu.processors / _MEMORY


def _slicings(candidate: Candidate, problem: Problem, sizes: Sizes, gpu: Gpu) -> Iterator[Slicing]:
    """No slice is ever empty."""
    m_tiles, n_tiles, steps = count_blocks(sizes, candidate.tile)
    tiles = sizes.batch * m_tiles * n_tiles
    if problem.split_k and min(problem.split_k, steps) > 1:
        yield Slicing(0, min(problem.split_k, steps))
        return
    yield Slicing(tiles, 1)
    if not problem.split_k and not candidate.rows_meet and tiles % gpu.processors:
        yield from (Slicing(tiles - tiles % gpu.processors, slices) for slices in _SLICES if slices <= steps)


def _epilogue(candidate: Candidate, problem: Problem) -> float:
    elements = candidate.tile[0] * candidate.tile[1]
    activation = problem.costly_activation * elements * _ACTIVATION
    quantizing = (problem.group is not None) * elements * _ENCODING + candidate.rows_meet * _MEETING / 2
    if not candidate.hides_epilogue:  # two groups of warps share the work, and one's wait is the other's turn
        activation, quantizing = activation * 0.4, quantizing / 4
    return elements * _EPILOGUE * (1 + len(problem.features)) + activation + quantizing


def _estimate(candidate: Candidate, slicing: Slicing, problem: Problem, sizes: Sizes, gpu: Gpu) -> Estimate:
    block_m, block_n, block_k = candidate.tile
    m_tiles, n_tiles, steps = count_blocks(sizes, candidate.tile)
    tiles = sizes.batch * m_tiles * n_tiles
    processors = gpu.processors // n_tiles * n_tiles if candidate.rows_meet else gpu.processors
    if processors == 0:
        return Estimate(math.inf, candidate, slicing, processors)

    # A wave that is nearly empty takes as long as a full one.
    whole_waves = -(-slicing.whole_tiles // processors)
    sliced_waves = -(-(tiles - slicing.whole_tiles) * slicing.slices // processors)
    step_bytes = (block_m * problem.a_dtype.itemsize + block_n * problem.b_dtype.itemsize) * block_k
    step = max(block_m * block_n * block_k / candidate.rate, step_bytes / _PORT)
    arithmetic = (whole_waves * steps + sliced_waves * -(-steps // slicing.slices)) * step

    a_bytes, b_bytes = sizes.m * sizes.k * problem.a_dtype.itemsize, sizes.n * sizes.k * problem.b_dtype.itemsize
    if candidate.rows_meet and b_bytes > gpu.l2_bytes / 2:  # every wave spans all of b
        b_bytes *= -(-m_tiles * n_tiles // processors)
    memory = sizes.batch * (a_bytes + b_bytes) / gpu.processors / _MEMORY
    main_loops = max(arithmetic, memory) + min(arithmetic, memory) / 8  # they never overlap perfectly
    crowding = tiles * steps * step_bytes / gpu.processors * _CROWDING

    epilogue = _epilogue(candidate, problem)
    showing = max(epilogue - steps * step, 0) / 2 if candidate.hides_epilogue else epilogue
    epilogues = epilogue + (whole_waves + sliced_waves - 1) * showing
    joins = sliced_waves * (_MEETING + slicing.slices * block_m * block_n * _PARKED)
    doubt = 1 if slicing.slices == 1 else _WORTH_SLICING
    return Estimate((main_loops + crowding + epilogues + joins) * doubt, candidate, slicing, processors)
