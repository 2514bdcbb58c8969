"""The cost model that chooses a persistent grouped GEMM's tiling, from the costs of a dense one's steps.

The host knows only how many rows there are in all. So it counts the tiles that a random routing would have on average,
and takes the last wave to be half full.
"""

import math
from functools import cached_property, lru_cache
from operator import itemgetter
from statistics import NormalDist

from octile.kernels.gemm.heuristics import (
    MEMORY,
    MOST_SLICES,
    PAIR_MEMORY,
    REDUCTION,
    Candidate,
    CostModel,
    count_programs,
)
from octile.kernels.gemm.sm90.tilings import SKINNY_TOKENS
from octile.kernels.moe.scheduler import Cutting

_SLICE_BYTES = 128 << 10  # of weights; a smaller slice saves less than its reduction costs
# Fitted to timings of every tiling, on the layers of six models with even and with skewed routing.
_SKEW = 0.2  # the spread of the groups' shares of the rows, over their mean
_CROWDING = 2  # times a dense GEMM's, since more of the loads miss L2
_NEARLY_ONE = 1.01  # row tiles for each busy group
_SHOWING = 0.1  # of the shorter of the arithmetic and the memory's time
_SIGNIFICANT_BITS = 4  # of the number of rows, so that nearby sizes share an answer
_MOST_REMEMBERED = 1 << 12


class GroupedCostModel(CostModel):
    @cached_property
    def _by_height(self) -> list[tuple[Candidate, int, int, int, int, float, float, float]]:
        return sorted(self._candidates, key=itemgetter(1))

    def can_run(self, n: int) -> bool:
        return any(self._programs(candidate, n) for candidate, *_ in self._candidates)

    def cutting(self, candidate: Candidate, k: int) -> Cutting | tuple[()]:
        """When the device should cut a last wave's tiles along K. Only skinny tiles have partials that cost little.

        One SM can take all of its TPC's bandwidth. So unless conversion is the limit, two slices gain nothing.
        """
        height, width, depth = candidate.tile
        most_slices = min(int(width * k * self._value_bytes[1]) // _SLICE_BYTES, k // depth, MOST_SLICES)
        if height > SKINNY_TOKENS or candidate.reduces_amax or most_slices < 2:
            return ()
        programs = count_programs(1, candidate.ctas_per_sm, self._gpu)
        return Cutting(programs // (2 if self._problem.weight_only else 3), most_slices)

    def cheapest_for_groups(self, groups: int, rows: int, n: int, k: int, longest: int) -> Candidate:
        """The best tiling for about so many rows in all, of which no group has more than `longest`."""
        unit = 1 << max(rows.bit_length() - _SIGNIFICANT_BITS, 0)
        return _remembered(self, groups, max(rows + -rows % unit, 1), n, k, 1 << max(longest - 1, 0).bit_length())

    def _programs(self, candidate: Candidate, n: int) -> int:
        programs, across = count_programs(1, candidate.ctas_per_sm, self._gpu), -(-n // candidate.tile[1])
        return programs // across * across if candidate.reduces_amax else programs

    def _search_for_groups(self, groups: int, rows: int, n: int, k: int, longest: int) -> Candidate:
        busy, estimates = rows if longest == 1 else groups * (1 - (1 - 1 / groups) ** rows), {}
        streaming = (busy * n * self._value_bytes[1] + rows * self._value_bytes[0]) * k / self._gpu.sms / MEMORY
        enough = math.inf
        for candidate, height, width, depth, _, step, crowding, epilogue in self._by_height:
            if not (programs := self._programs(candidate, n)) or height > enough:
                continue
            row_tiles = busy + groups * _further_tiles(rows / groups, height, longest)
            if height <= SKINNY_TOKENS and row_tiles < busy * _NEARLY_ONE:
                enough = height  # a taller tile would only have more empty rows
            tiles, steps, slices = row_tiles * -(-n // width), -(-k // depth), 1
            if (cutting := self.cutting(candidate, k)) and tiles <= cutting.most_tiles:
                slices = min(math.floor(programs / tiles), cutting.most_slices)
            filled = tiles * slices / programs
            waves = filled + 0.5 if filled > 1 else 1
            showing = max(epilogue - steps * step, 0) / 2 if candidate.hides_epilogue else epilogue
            arithmetic = waves * steps * step / slices + (waves - 1) * showing
            memory = streaming * max(MEMORY / PAIR_MEMORY / filled, 1)
            cycles = max(arithmetic, memory) + min(arithmetic, memory) * _SHOWING + tiles * steps * crowding * _CROWDING
            estimates[candidate] = cycles + epilogue + REDUCTION * (slices > 1)
        return min(estimates, key=estimates.__getitem__)


def _further_tiles(mean: float, height: int, longest: int) -> float:
    """How many row tiles after its first a group has on average, if lengths have a normal distribution."""
    lengths = NormalDist(mean, math.sqrt(mean + (_SKEW * mean) ** 2))
    if lengths.stdev > height:  # then a last tile is half full
        return max(mean / height - 0.5, 0)
    return sum(1 - lengths.cdf(rows + 0.5) for rows in range(height, min(longest, int(mean) + 4 * height), height))


_remembered = lru_cache(maxsize=_MOST_REMEMBERED)(GroupedCostModel._search_for_groups)
