"""Stock vLLM against Octile on one job, and the figures that a report keeps of it."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from octile.bench.engines.race import Race, Record
from octile.bench.engines.setups import Setup
from octile.bench.engines.workloads import Workload
from octile.bench.harness.report import OURS, GroupResult, Measurement

STOCK = "stock vLLM"

_KEPT_KERNELS = 40


@dataclass(frozen=True)
class Match:
    """One group of the suite. Without a workload, it is the engines' start-up that is timed."""

    name: str
    title: str
    stock: Setup
    ours: Setup
    tolerance: float
    workload: Workload | None

    @property
    def sides(self) -> dict[str, Setup]:
        return {OURS: self.ours, STOCK: self.stock}

    def result(self, race: Race) -> GroupResult | None:
        """Return the figures so far, if both sides have any. They have not been held to the tolerance."""
        if self.workload is None:
            if not all(setup in race.start_seconds for setup in self.sides.values()):
                return None
            times = {name: 1e6 * race.start_seconds[setup] for name, setup in self.sides.items()}
            case = "start-up, with a pack" if race.pack else "start-up, from the disk cache"
            return GroupResult(self.name, self.title, "µs", [Measurement(case, 1, [], times, {})])
        records = {name: race.records[setup, self.workload] for name, setup in self.sides.items()}
        if not all(record.rounds for record in records.values()):
            return None
        row = Measurement(
            str(self.workload),
            self.workload.requests * self.workload.new_tokens,
            list(records[OURS].kernels)[:_KEPT_KERNELS],
            {name: 1e6 * _median(record, "seconds") for name, record in records.items()},
            {OURS: disagreement(records[OURS].logprobs, records[STOCK].logprobs)},
            details={name: _details(record) for name, record in records.items()},
        )
        return GroupResult(self.name, self.title, "tokens/s", [row])


def play(matches: Sequence[Match], race: Race) -> Iterator[str]:
    """Run what `matches` need, and yield the race's progress. An engine that several of them share runs once."""
    jobs: dict[Setup, list[Workload]] = {}
    starts: dict[Setup, None] = {}
    for match in matches:
        for setup in (match.stock, match.ours):
            if match.workload is None:
                starts[setup] = None
            else:
                jobs.setdefault(setup, []).append(match.workload)
    for progress in itertools.chain(race.serve(jobs), race.time_starts(list(starts))):
        whole = [match for match in matches if race.failures.keys().isdisjoint(match.sides.values())]
        race.withdrawn |= {*jobs, *starts} - {setup for match in whole for setup in match.sides.values()}
        yield progress


def disagreement(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """Return the RMS difference of log-probabilities, over the spread of theirs. Unrelated models give about 1.4."""
    if not all(map(math.isfinite, (*ours, *theirs))) or not (spread := statistics.pstdev(theirs)):
        return math.inf
    return math.dist(ours, theirs) / math.sqrt(len(theirs)) / spread


def _median(record: Record, figure: str) -> float:
    return float(statistics.median(answer[figure] for answer in record.rounds))


def _details(record: Record) -> dict[str, Any]:
    waits = [answer["first_token"] for answer in record.rounds]
    return {
        "round_ms": [1e3 * answer["seconds"] for answer in record.rounds],
        "submit_ms": 1e3 * _median(record, "submitted"),
        "first_token_ms": 1e3 * statistics.median(map(statistics.fmean, waits)),
        "kernel_ms": sum(record.kernels.values()) or None,  # until it has been profiled
        "kernels": dict(list(record.kernels.items())[:_KEPT_KERNELS]),
    }
