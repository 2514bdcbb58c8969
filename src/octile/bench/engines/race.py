"""Run engines through their workloads: started side by side, and then measured strictly in turn."""

import contextlib
import functools
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from octile.bench.engines.process import Engine, EngineError
from octile.bench.engines.setups import Setup
from octile.bench.engines.workloads import Workload

LARGEST_PAGE = 128  # a cached prefix is found in whole pages

# The first start fills vLLM's compile cache. The first to read that cache compiles the Triton kernels of vLLM's sampler
# again, for every engine, which took 18 s with vLLM 0.26.
_UNTIMED_STARTS = 2
_CHECKED_TOKENS = 8
_CHECK_TURN, _PROFILE_TURN = "check", "profile"


@dataclass
class Record:
    """What one engine did on one workload."""

    logprobs: list[float] = field(default_factory=list)
    rounds: list[dict[str, Any]] = field(default_factory=list)  # as `Worker.answer` returns them
    kernels: dict[str, float] = field(default_factory=dict)


def waves(setups: Iterable[Setup], free_bytes: int) -> list[list[Setup]]:
    """Cut `setups` into runs that fit on the card together. One that fits nowhere still gets its chance, alone."""
    runs: list[list[Setup]] = []
    for setup in setups:
        if not runs or sum(each.gpu_bytes for each in (*runs[-1], setup)) > free_bytes:
            runs.append([])
        runs[-1].append(setup)
    return runs


class Race:
    """Collects figures. Its methods yield a line of progress whenever there are more, so that they can be saved."""

    def __init__(self, log: Path, free_bytes: int, rounds: int, pack: Path | None = None) -> None:
        self.records: dict[tuple[Setup, Workload], Record] = defaultdict(Record)
        self.start_seconds: dict[Setup, float] = {}
        self.failures: dict[Setup, str] = {}
        self.withdrawn: set[Setup] = set()  # failed, or left without a rival
        self.version: str | None = None  # vLLM's
        self.pack = pack
        self._log, self._free_bytes, self._rounds = log, free_bytes, rounds
        self._starts: Counter[Setup] = Counter()

    def serve(self, jobs: Mapping[Setup, Sequence[Workload]]) -> Iterator[str]:
        """Check, time and profile each engine on its workloads."""
        for planned in waves(jobs, self._free_bytes):
            if not (wave := [setup for setup in planned if setup not in self.withdrawn]):
                continue
            with contextlib.ExitStack() as stack:
                yield f"Starting {'; '.join(map(str, wave))}"
                engines = [stack.enter_context(self._spawn(setup)) for setup in wave]
                self._in_turn(engines, self._await_start)
                yield "Started"
                workloads = dict.fromkeys(workload for setup in wave for workload in jobs[setup])
                takers = {each: [engine for engine in engines if each in jobs[engine.setup]] for each in workloads}
                for workload in workloads:
                    self._in_turn(takers[workload], functools.partial(self._check, workload))
                    for turn in range(self._rounds):
                        self._in_turn(takers[workload], functools.partial(self._time, workload, turn))
                        yield f"Timed {workload.name}, round {turn + 1} of {self._rounds}"
                # Last, since launches stay slower after a profile. In reverse, while the prefixes are still cached.
                for workload in reversed(workloads):
                    self._in_turn(takers[workload], functools.partial(self._profile, workload))
                    yield f"Profiled {workload.name}"

    def time_starts(self, setups: Sequence[Setup]) -> Iterator[str]:
        """Time each engine alone, from a new process to its first answer, after the starts that fill the caches."""
        for earlier in range(_UNTIMED_STARTS):
            yield from self.serve({setup: () for setup in setups if self._starts[setup] <= earlier})
        for setup in setups:
            if setup not in self.withdrawn:
                start = time.perf_counter()
                with self._spawn(setup, strict=True) as engine:
                    self._in_turn([engine], self._await_start)
                    seconds = time.perf_counter() - start
                if setup not in self.withdrawn:
                    self.start_seconds[setup] = seconds
                yield f"Started {setup}, alone"

    def _spawn(self, setup: Setup, strict: bool = False) -> Engine:
        """`strict` makes a pack's missing kernel an error, or the disk cache would hide it."""
        variables = {}
        if self.pack and setup.on_octile:
            variables = {"OCTILE_KERNELS": str(self.pack), **({"OCTILE_STRICT": "1"} if strict else {})}
        return Engine(setup, self._log, variables)

    def _in_turn(self, engines: Iterable[Engine], job: Callable[[Engine], None]) -> None:
        """An engine that fails is ended, and the others go on."""
        for engine in engines:
            if engine.setup not in self.withdrawn:
                try:
                    job(engine)
                except EngineError as error:
                    self.failures[engine.setup] = str(error)
                    self.withdrawn.add(engine.setup)
                    engine.close()

    def _await_start(self, engine: Engine) -> None:
        self.version = engine.result()
        self._starts[engine.setup] += 1

    def _check(self, workload: Workload, engine: Engine) -> None:
        """This pass has the timed ones' prompt lengths, so it is their warm-up too."""
        forced = list(range(workload.requests))
        answer = _run(engine, workload, _CHECK_TURN, "answer", min(_CHECKED_TOKENS, workload.new_tokens), forced)
        self.records[engine.setup, workload].logprobs = answer["logprobs"]

    def _time(self, workload: Workload, turn: int, engine: Engine) -> None:
        answer = _run(engine, workload, str(turn), "answer", workload.new_tokens)
        self.records[engine.setup, workload].rounds.append(answer)

    def _profile(self, workload: Workload, engine: Engine) -> None:
        answer = _run(engine, workload, _PROFILE_TURN, "profile", workload.new_tokens)
        self.records[engine.setup, workload].kernels = answer["kernels"]


def _run(engine: Engine, workload: Workload, turn: str, method: str, new_tokens: int, *more: Any) -> dict[str, Any]:
    """Send one turn of the workload, and require that the engine did just that work."""
    vocabulary = engine.setup.model.vocabulary
    prefixes = workload.prefixes(vocabulary)
    if any(prefixes):  # before every turn, so that the cache evicts the last turn's tokens and not a prefix
        engine.call("answer", prefixes, 1)
    answer: dict[str, Any] = engine.call(method, workload.prompts(vocabulary, turn), new_tokens, *more)
    for prefix, cached, generated in zip(prefixes, answer["cached"], answer["generated"], strict=True):
        if not len(prefix) - LARGEST_PAGE < cached <= len(prefix):
            raise EngineError(f"a request of {workload.name} found {cached} tokens cached, and not {len(prefix)}")
        if generated != new_tokens:
            raise EngineError(f"a request of {workload.name} generated {generated} tokens, and not {new_tokens}")
    return answer
