"""The cost model that chooses a tiling and split-K for both back ends.

Times are in SM cycles, and need only rank them.
"""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from octile.kernels.gemm.problem import Problem, Sizes
from octile.kernels.gemm.scheduler import Slicing, count_blocks
from octile.runtime.gpu import Gpu
from octile.runtime.plans.slots import decide

# Fitted to timings of every Hopper tiling on layers of a few hundred to a few thousand rows.
_PORT = 79  # bytes that one SM can load each cycle
_CROWDING = 1 / 200  # cycles that an SM loses for each byte of its share of the L2 traffic
_MEMORY = 18  # bytes each cycle: an SM's share of the memory's bandwidth
_EPILOGUE = 1 / 50  # cycles for each element of a tile, and again for each feature
_ACTIVATION = 1 / 3  # more for each element, if the activation is costly and one group of warps does it all
_ENCODING = 1 / 5  # and likewise, to find maxima and encode against them
_EXCHANGE = 4900  # cycles for CTAs to hand each other something through memory
_PARTIALS = 1 / 5  # cycles for each element of each slice of a tile
_WORTH_SLICING = 1.015  # a smaller gain is within the model's error, and would cost a compilation and memory
_SLICES = (2, 3, 4, 6, 8, 12, 16)
_MOST_REMEMBERED = 1 << 14


class Candidate(NamedTuple):
    """A tiling that a back end offers. The tile is in the caller's orientation."""

    tile: tuple[int, int, int]
    warps: int
    rate: float  # multiply-adds that an SM does each cycle in the main loop
    hides_epilogue: bool = False  # under the next tile's main loop
    reduces_amax: bool = False  # all tiles of a row must run at once, to share its maximum


class Estimate(NamedTuple):
    cycles: float  # infinite if no candidate can run
    candidate: Candidate
    slices: int  # of K, for the tiles that are cut


class CostModel:
    """Ranks one problem's candidates. A server asks at every new M, so all that needs no sizes is worked out once."""

    def __init__(self, candidates: Iterable[Candidate], problem: Problem, gpu: Gpu) -> None:
        self._problem, self._gpu = problem, gpu
        self._value_bytes = [bits / 8 for bits in problem.bits]
        self._candidates = [(each, *each.tile, *self._costs(each), *each[-2:]) for each in candidates]
        self._row_unit = math.gcd(*(each.tile[0] for each, *_ in self._candidates))

    def _costs(self, candidate: Candidate) -> tuple[float, float, float]:
        """The cycles of a step, those that a step's loads cost every SM in L2, and those of an epilogue."""
        block_m, block_n, block_k = candidate.tile
        step_bytes = (block_m * self._value_bytes[0] + block_n * self._value_bytes[1]) * block_k
        step = max(block_m * block_n * block_k / candidate.rate, step_bytes / _PORT)
        return step, step_bytes / self._gpu.sms * _CROWDING, _epilogue(candidate, self._problem)

    def cheapest(self, batch: int, m: int, n: int, k: int) -> Estimate:
        """The best estimate.

        M is rounded up as far as every candidate would pad it, so that nearby sizes share an answer.
        """
        return _remembered(self, batch, m + -m % self._row_unit, n, k)

    def choose(self, sizes: Sizes) -> tuple[Candidate, Slicing]:
        """The cheapest candidate and its split-K. A launch plan holds for all sizes that lead to the same two."""
        candidate, slices = decide(self._choice, *sizes)
        m_tiles, n_tiles, _ = count_blocks(sizes, candidate.tile)
        tiles = sizes.batch * m_tiles * n_tiles
        whole_tiles = tiles if slices == 1 else 0 if self._problem.split_k else tiles - tiles % self._gpu.sms
        return candidate, Slicing(whole_tiles, slices)

    def _choice(self, batch: int, m: int, n: int, k: int) -> tuple[Candidate, int]:
        return self.cheapest(batch, m, n, k)[1:]

    def _search(self, batch: int, m: int, n: int, k: int) -> Estimate:
        all_sms, split_k = self._gpu.sms, self._problem.split_k
        a_bytes, b_bytes = m * k * self._value_bytes[0], n * k * self._value_bytes[1]
        best, found = math.inf, (self._candidates[0][0], 1)
        for candidate, block_m, block_n, block_k, step, crowding, epilogue, hidden, reduces_amax in self._candidates:
            m_tiles, n_tiles, steps = -(-m // block_m), -(-n // block_n), -(-k // block_k)
            tiles, sms, reads = batch * m_tiles * n_tiles, all_sms, 1
            if reduces_amax:
                if (sms := all_sms // n_tiles * n_tiles) == 0:
                    continue
                if b_bytes > self._gpu.l2_bytes / 2:  # every wave spans all of b
                    reads = -(-m_tiles * n_tiles // sms)
            memory = batch * (a_bytes + b_bytes * reads) / all_sms / _MEMORY
            always = tiles * steps * crowding + epilogue
            least = tiles * steps * step / sms
            least = always + (least + memory / 8 if least > memory else memory + least / 8)
            if least >= best:
                continue
            showing = max(epilogue - steps * step, 0) / 2 if hidden else epilogue
            # No slice is ever empty. Left to itself, the model cuts only the tiles of a last, thin wave.
            cut = tiles if split_k else 0 if reduces_amax else tiles % sms
            for slices in (min(split_k, max(steps, 1)),) if split_k else (1, *_SLICES) if cut else (1,):
                reduction = _EXCHANGE + slices * block_m * block_n * _PARTIALS
                if slices > 1 and (slices > steps or least + reduction >= best):
                    break
                # A wave that is nearly empty takes as long as a full one.
                whole_waves = -(-(tiles if slices == 1 else tiles - cut) // sms)
                sliced_waves = 0 if slices == 1 else -(-cut * slices // sms)
                arithmetic = (whole_waves * steps + sliced_waves * -(-steps // slices)) * step
                # The two never overlap perfectly.
                cycles = arithmetic + memory / 8 if arithmetic > memory else memory + arithmetic / 8
                cycles += always + (whole_waves + sliced_waves - 1) * showing + sliced_waves * reduction
                cycles *= 1 if slices == 1 else _WORTH_SLICING
                if cycles < best:
                    best, found = cycles, (candidate, slices)
        return Estimate(best, *found)


_remembered = lru_cache(maxsize=_MOST_REMEMBERED)(CostModel._search)


def second_pass_cycles(problem: Problem, sizes: Sizes, gpu: Gpu) -> float:
    """The cycles that the second quantization pass takes to read 16-bit results and write their codes."""
    values = sizes.batch * sizes.m * sizes.n // problem.sums_per_result
    return _EXCHANGE + 3 * values / gpu.sms / _MEMORY


def _epilogue(candidate: Candidate, problem: Problem) -> float:
    elements = candidate.tile[0] * candidate.tile[1]
    activation = problem.costly_activation * elements * _ACTIVATION
    quantizing = (problem.group is not None) * elements * _ENCODING + candidate.reduces_amax * _EXCHANGE / 2
    if not candidate.hides_epilogue:  # two groups of warps share the work, and one's wait is the other's turn
        activation, quantizing = activation * 0.4, quantizing / 4
    return elements * _EPILOGUE * (1 + len(problem.features)) + activation + quantizing
