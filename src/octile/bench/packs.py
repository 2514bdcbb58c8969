"""Holding packs to the reference's results, to the speed of freshly compiled kernels, and to a quick first call."""

import inspect
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from octile import Quantized, trace
from octile.bench import _first_call
from octile.bench.harness import timing
from octile.bench.harness.measure import require
from octile.bench.harness.suite import Case, Contender, Suite, Trial
from octile.runtime.calls import PublicCall
from octile.runtime.gpu import Gpu
from octile.runtime.offline import dry_run
from octile.runtime.packs.loaded import LoadedPacks
from octile.runtime.packs.pack import Pack
from octile.runtime.trace import sample_of

FIRST_CALLS = _first_call.CALLS

_HASTE = 4
_MOST_BUFFER_SETS = 4  # all contenders share them, so the race is fair even if some stay in the L2 cache


class Origin:
    """Where kernels come from: one pack in strict mode, or else the installed Triton."""

    def __init__(self, pack: Pack | None = None) -> None:
        self.name = str(pack.path) if pack else "compiled"
        self._packs = LoadedPacks((pack,), strict=True) if pack else LoadedPacks()
        self._table: dict[Any, Any] = {}

    @contextmanager
    def in_use(self, strict: bool = True) -> Iterator[None]:
        """Unless `strict`, what the pack lacks is compiled, and forgotten afterwards."""
        from octile.runtime.launch import registry  # only now, because it needs Triton

        loaded, table = (self._packs, self._table) if strict else (LoadedPacks(self._packs.packs), self._table.copy())
        with registry.isolated(loaded, table), trace(), torch.no_grad():
            yield

    def run(self, call: Contender) -> Any:
        with self.in_use():
            return call()

    def require(self, name: str, error: float, tolerance: float) -> None:
        require(self.name, name, error, tolerance)


def calls_of_suites(suites: Iterable[Suite], gpu: Gpu) -> list[PublicCall]:
    """Octile's own side of every case, found by a dry run."""
    with dry_run(gpu), trace() as calls:
        for case in (case for suite in suites for group in suite.groups for case in group.cases):
            case.prepare_ours(torch.device("meta")).ours()
    return [call for call, _ in sample_of(calls)]


def compare(case: Case, compiled: Origin, origins: Sequence[Origin], device: torch.device) -> list[float]:
    """Check each origin's result, and return its speed as a share of the compiled kernels'."""
    torch.manual_seed(0)
    sets = 1 if case.on_host else min(timing.buffer_sets(case.input_bytes, device), _MOST_BUFFER_SETS)
    trials = [compiled.run(partial(case.prepare_ours, device)) for _ in range(sets)]
    _check_trial(case, trials[0], origins)
    contenders = {each.name: [partial(each.run, trial.ours) for trial in trials] for each in (compiled, *origins)}
    microseconds = timing.race(contenders, _HASTE)
    return [microseconds[compiled.name] / microseconds[origin.name] for origin in origins]


def _check_trial(case: Case, trial: Trial, origins: Sequence[Origin]) -> None:
    """The reference is slow, so a result that is bit for bit one that has passed is spared it."""
    passed: list[list[torch.Tensor]] = []  # held, so that no result lands in memory which holds a right one
    for origin in origins:
        result = origin.run(trial.ours)
        tensors = list(_tensors(result))
        if not (tensors and any(all(map(_is_equal_copy, tensors, other)) for other in passed)):
            with origin.in_use(strict=False):  # a check may have kernels of its own
                origin.require(case.name, trial.error(result), case.tolerance)
        passed.append(tensors)


def _tensors(result: Any) -> Iterator[torch.Tensor]:
    if isinstance(result, torch.Tensor):
        yield result
    elif isinstance(result, (tuple, Quantized)):
        for part in result if isinstance(result, tuple) else (result.data, result.scale):
            yield from _tensors(part)


def _is_equal_copy(a: torch.Tensor, b: torch.Tensor) -> bool:
    comparable = (x.view(torch.uint8) if x.itemsize == 1 else x for x in (a, b))  # PyTorch cannot compare fp8
    return a.data_ptr() != b.data_ptr() and torch.equal(*comparable)


def time_start(pack: Path, call: str) -> dict[str, float] | None:
    """Return the seconds that each step took, or None if the pack lacks the call's kernels."""
    with tempfile.TemporaryDirectory() as empty:
        places = dict.fromkeys(("OCTILE_CACHE", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "PATH"), empty)
        environment = os.environ | places | {"OCTILE_KERNELS": "", "CC": os.path.join(empty, "cc")}
        command = sys.executable, "-c", inspect.getsource(_first_call), str(pack), call
        child = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if child.returncode:
            raise RuntimeError(f"the new process failed:\n{child.stderr}")
        if compiled := [
            file.name for pattern in ("*.kernel", "*.cubin", "*.so") for file in Path(empty).rglob(pattern)
        ]:
            raise RuntimeError(f"the new process compiled {', '.join(compiled)}")
    sys.stderr.write(child.stderr)  # its warnings say why a kernel was missed
    seconds: dict[str, float] | None = json.loads(child.stdout.splitlines()[-1])
    return seconds
