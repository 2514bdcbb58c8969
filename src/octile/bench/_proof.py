"""Holding packs to the reference's results, and to the speed of the kernels that the installed Triton compiles."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from octile import Quantized, trace
from octile.bench._examples import Example
from octile.bench.harness import timing as _timing
from octile.bench.harness.measure import WrongResultError
from octile.bench.harness.suite import Case, Contender, Trial
from octile.runtime.launch import registry
from octile.runtime.packs.loaded import LoadedPacks
from octile.runtime.packs.pack import Pack

_HASTE = 4
_MOST_BUFFER_SETS = 4  # all contenders share them, so the race is fair even if some stay in the L2 cache


class Origin:
    """Where kernels come from: one pack in strict mode, or else the installed Triton."""

    def __init__(self, pack: Pack | None = None) -> None:
        self.name = str(pack.path) if pack else "compiled"
        self._shelf = LoadedPacks((pack,), strict=True) if pack else LoadedPacks()
        self._table: registry.Table = {}

    @contextmanager
    def in_use(self, strict: bool = True) -> Iterator[None]:
        """Unless `strict`, what the pack lacks is compiled, and forgotten afterwards."""
        loaded, table = (self._shelf, self._table) if strict else (LoadedPacks(self._shelf.packs), self._table.copy())
        with registry.isolated(loaded, table), trace(), torch.no_grad():
            yield

    def run(self, call: Contender) -> Any:
        with self.in_use():
            return call()


def check_example(example: Example, origins: Sequence[Origin], device: torch.device) -> None:
    for origin in origins:
        _require(origin, example.name, origin.run(partial(example.error, device)), example.tolerance)


def compare(case: Case, compiled: Origin, origins: Sequence[Origin], device: torch.device) -> list[float]:
    """Check each origin's result, and return its speed as a share of the compiled kernels'."""
    torch.manual_seed(0)
    sets = 1 if case.on_host else min(_timing.buffer_sets(case.input_bytes, device), _MOST_BUFFER_SETS)
    trials = [compiled.run(partial(case.prepare_ours, device)) for _ in range(sets)]
    _check_trial(case, trials[0], origins)
    contenders = {each.name: [partial(each.run, trial.ours) for trial in trials] for each in (compiled, *origins)}
    microseconds = _timing.race(contenders, _HASTE)
    return [microseconds[compiled.name] / microseconds[origin.name] for origin in origins]


def _check_trial(case: Case, trial: Trial, origins: Sequence[Origin]) -> None:
    """The reference is slow, so a result that is bit for bit one that has passed is spared it."""
    passed: list[list[torch.Tensor]] = []  # held, so that no result lands in memory which holds a right one
    for origin in origins:
        result = origin.run(trial.ours)
        tensors = list(_tensors(result))
        if not (tensors and any(all(map(_is_equal_copy, tensors, other)) for other in passed)):
            with origin.in_use(strict=False):  # a check may have kernels of its own
                _require(origin, case.name, trial.error(result), case.tolerance)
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


def _require(origin: Origin, name: str, error: float, tolerance: float) -> None:
    if not error <= tolerance:  # a NaN fails too
        raise WrongResultError(
            f"{origin.name} is wrong on {name}: its error is {error:.3g}, and at most {tolerance:g} would do"
        )
