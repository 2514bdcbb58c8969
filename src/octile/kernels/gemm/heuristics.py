"""The cost model that chooses a tiling and split-K for both back ends.

Times are in SM cycles, and need only rank them.
"""

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from octile.kernels.gemm.problem import Problem, Sizes
from octile.kernels.gemm.scheduler import Slicing, count_blocks
from octile.runtime.gpu import Gpu
from octile.runtime.plans.slots import decide

# Fitted to timings of every Hopper tiling and split, on layers of 16 to 8,192 rows.
_PORT = 80  # bytes that one SM can load each cycle
_CROWDING = 1 / 204  # cycles that an SM loses for each byte of its share of the L2 traffic
MEMORY = 20.5  # bytes each cycle: an SM's share of the memory's bandwidth
PAIR_MEMORY = 46  # the most that a TPC's two SMs get together. CTAs go to different TPCs first
_SHARED_MISSES = 1.175  # memory is so much slower when several SMs wait for the same weights
_UNHIDDEN = 1 / 100  # of the shorter of the arithmetic and the memory's time
_EPILOGUE = 1 / 55  # cycles for each element of a tile, and again for each feature
_ACTIVATION = 1 / 3  # more for each element, if the activation is costly and one group of warps does it all
_ENCODING = 1 / 5  # and likewise, to find maxima and encode against them
_EXCHANGE = 4900  # cycles for CTAs to hand each other something through memory
REDUCTION, _LED_REDUCTION = 2650, 1450  # and for a tile's slices to meet, without a lead and with one
_PARTIAL = 1 / 17  # cycles for each element of each slice but the first
_PARTIAL_TRAFFIC = 0.38  # and more, times the share of the SMs that have a tile to add up
_WORTH_SLICING = 1.015  # a smaller gain is within the model's error, and would cost a compilation and memory
MOST_SLICES = 16
_MOST_REMEMBERED = 1 << 14


class Candidate(NamedTuple):
    """A tiling that a back end offers. The tile is a whole cluster's, in the caller's orientation."""

    tile: tuple[int, int, int]
    warps: int
    rate: float  # multiply-adds that an SM does each cycle in the main loop
    hides_epilogue: bool = False  # under the next tile's main loop
    reduces_amax: bool = False  # all tiles of a row must run at once, to share its maximum
    cluster: int = 1
    ctas_per_sm: int = 1
    overhead: float = 0  # cycles that the tiling adds to an epilogue
    lead: int = 0  # as in `Slicing`: the steps that it takes to store a slice's partials
    takes_tails: bool = False


class Estimate(NamedTuple):
    cycles: float  # infinite if no candidate can run
    candidate: Candidate
    slices: int  # of K, for the tiles that are cut
    lead: int = 0
    has_tail: bool = False


def count_programs(cluster: int, ctas_per_sm: int, gpu: Gpu) -> int:
    """How many tiles run at once."""
    return max(gpu.sms * ctas_per_sm // cluster, 1)


def _tail(steps: int, cut: int, programs: int, slices: int, lead: int) -> int:
    """The length at which a spare program's tails, with a store after each, end when the first slices do."""
    each, store = -(-cut // (programs - cut * slices)), max(lead, 1)
    return (steps + store * (slices - 1 - each * slices)) // (each * slices + 1)


def _slicings(candidate: Candidate, steps: int, cut: int, programs: int) -> Iterator[tuple[int, int, int]]:
    """The slices, lead and tail with which the `cut` tiles of a last wave still make one wave. No slice is empty."""
    most, lead = min(programs // cut, MOST_SLICES, steps // 2), candidate.lead
    for slices in dict.fromkeys((most, (most + 1) // 2, most // 4)):
        if slices > 1:
            yield slices, lead if steps - lead >= slices else 0, 0
    if candidate.takes_tails and 0 < most < 4 and cut * most < programs:
        tail = _tail(steps, cut, programs, most, lead)
        if tail > 1 and steps - lead - tail >= most:
            yield most, lead, tail


def _thin_wave(filled: float) -> float:
    """The memory's time for a wave that fills a share of the SMs, over its time for a full one."""
    return max(filled, MEMORY / PAIR_MEMORY * (1 if filled <= 0.5 else 2))


class CostModel:
    """Ranks one problem's candidates. A server asks at every new M, so all that needs no sizes is worked out once."""

    def __init__(self, candidates: Iterable[Candidate], problem: Problem, gpu: Gpu) -> None:
        self._problem, self._gpu = problem, gpu
        self._value_bytes = [bits / 8 for bits in problem.bits]
        self._candidates = [
            (each, *each.tile, count_programs(each.cluster, each.ctas_per_sm, gpu), *self._costs(each))
            for each in candidates
        ]
        self._row_unit = math.gcd(*(each.tile[0] for each, *_ in self._candidates))

    def _costs(self, candidate: Candidate) -> tuple[float, float, float]:
        """The cycles of a step, those that a step's loads cost every SM in L2, and those of an epilogue."""
        block_m, block_n, block_k = candidate.tile
        step_bytes = (block_m * self._value_bytes[0] + block_n * self._value_bytes[1]) * block_k
        received = step_bytes if candidate.cluster == 1 else step_bytes - block_m * block_k * self._value_bytes[0] / 2
        step = max(block_m * block_n * block_k / candidate.cluster / candidate.rate, received / _PORT)
        return step * candidate.ctas_per_sm, step_bytes / self._gpu.sms * _CROWDING, _epilogue(candidate, self._problem)

    def cheapest(self, batch: int, m: int, n: int, k: int) -> Estimate:
        """The best estimate.

        M is rounded up as far as every candidate would pad it, so that nearby sizes share an answer.
        """
        return _remembered(self, batch, m + -m % self._row_unit, n, k)

    def choose(self, sizes: Sizes) -> tuple[Candidate, Slicing]:
        """The cheapest candidate and its split-K. A launch plan holds for all sizes that lead to the same choice."""
        candidate, slices, lead, has_tail = decide(self._choice, *sizes)
        m_tiles, n_tiles, steps = count_blocks(sizes, candidate.tile)
        tiles = sizes.batch * m_tiles * n_tiles
        programs = count_programs(candidate.cluster, candidate.ctas_per_sm, self._gpu)
        cut = 0 if slices == 1 and not has_tail else tiles if self._problem.split_k else tiles % programs
        tail = _tail(steps, cut, programs, slices, lead) if has_tail else 0
        return candidate, Slicing(tiles - cut, slices, lead, tail)

    def _choice(self, batch: int, m: int, n: int, k: int) -> tuple[Candidate, int, int, bool]:
        return self.cheapest(batch, m, n, k)[1:]

    def _search(self, batch: int, m: int, n: int, k: int) -> Estimate:
        sms, split_k = self._gpu.sms, self._problem.split_k
        a_bytes, b_bytes = m * k * self._value_bytes[0], n * k * self._value_bytes[1]
        best = Estimate(math.inf, self._candidates[0][0], 1)
        for candidate, block_m, block_n, block_k, programs, step, crowding, epilogue in self._candidates:
            m_tiles, n_tiles, steps = -(-m // block_m), -(-n // block_n), max(-(-k // block_k), 1)
            tiles, reads = max(batch * m_tiles * n_tiles, 1), 1
            if candidate.reduces_amax:
                if (programs := programs // n_tiles * n_tiles) == 0:
                    continue
                if b_bytes > self._gpu.l2_bytes / 2:  # every wave spans all of b
                    reads = -(-m_tiles * n_tiles // programs)
            total_bytes, always = batch * (a_bytes + b_bytes * reads), tiles * steps * crowding + epilogue
            if always + max(tiles * steps * step / programs, total_bytes / sms / MEMORY) >= best.cycles:
                continue
            full_step = total_bytes / (tiles * steps) * programs / sms / MEMORY  # of the memory, in a full wave
            full_step *= _SHARED_MISSES if m_tiles > 1 else 1
            showing = max(epilogue - steps * step, 0) / 2 if candidate.hides_epilogue else epilogue
            # Left to itself, the model cuts only the tiles of a last, thin wave.
            cut = tiles if split_k else 0 if candidate.reduces_amax else tiles % programs
            partial = block_m * block_n * (_PARTIAL / candidate.cluster + _PARTIAL_TRAFFIC * min(cut / sms, 1))
            offered = _slicings(candidate, steps, cut, programs) if cut and not split_k else ()
            for slices, lead, tail in (min(split_k or 1, steps), 0, 0), *offered:
                others = slices + (tail > 0) - 1
                # A wave that is nearly empty takes as long as a full one.
                whole_waves = -(-(tiles - cut if others else tiles) // programs)
                sliced_waves = -(-cut * slices // programs) if others else 0
                last_steps = lead + -(-(steps - lead - tail) // slices)
                last_programs = programs if tail else ((cut * slices if others else tiles) - 1) % programs + 1
                path = whole_waves * steps + sliced_waves * last_steps
                arithmetic = path * step
                memory = (path - last_steps + last_steps * _thin_wave(last_programs / programs)) * full_step
                cycles = max(arithmetic, memory) + min(arithmetic, memory) * _UNHIDDEN + always
                cycles += (whole_waves + sliced_waves - 1) * showing
                cycles += sliced_waves * ((_LED_REDUCTION if lead else REDUCTION) + others * partial)
                if (cycles := cycles * (_WORTH_SLICING if others else 1)) < best.cycles:
                    best = Estimate(cycles, candidate, slices, lead, tail > 0)
        return best


_remembered = lru_cache(maxsize=_MOST_REMEMBERED)(CostModel._search)


def second_pass_cycles(problem: Problem, sizes: Sizes, gpu: Gpu) -> float:
    """The cycles that the second quantization pass takes to read 16-bit results and write their codes."""
    values = sizes.batch * sizes.m * sizes.n // problem.sums_per_result
    return _EXCHANGE + 3 * values / gpu.sms / MEMORY


def _epilogue(candidate: Candidate, problem: Problem) -> float:
    elements = candidate.tile[0] * candidate.tile[1] / candidate.cluster
    activation = problem.costly_activation * elements * _ACTIVATION
    quantizing = (problem.group is not None) * elements * _ENCODING + candidate.reduces_amax * _EXCHANGE / 2
    if not candidate.hides_epilogue:  # two groups of warps share the work, and one's wait is the other's turn
        activation, quantizing = activation * 0.4, quantizing / 4
    return elements * _EPILOGUE * (1 + len(problem.features)) + activation + quantizing + candidate.overhead
