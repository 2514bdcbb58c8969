"""`octile bench pack` and `octile bench start`: what a pack gives, on a GPU."""

import statistics
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich import box
from rich.table import Column, Table

from octile.bench import _SUITES
from octile.bench.harness.suite import Suite
from octile.bench.packs import FIRST_CALLS, Origin, compare, time_start
from octile.cli import _bench, _calls
from octile.cli._kernels import open_pack, summary
from octile.cli._terminal import fail, stdout, with_progress, working
from octile.operands.checks import check_choice
from octile.runtime.offline import gpu_of
from octile.runtime.packs.pack import Pack
from octile.runtime.packs.presets import PRESETS

_LEAST_SPEED = 0.97
_SUITE_NAMES = tuple(suite.name for suite in _SUITES)
_ONLY = "May be repeated. Given either option, only what is named runs."

_Speeds = list[tuple[str, list[float]]]  # each case's name, and each pack's share of the compiled kernels' speed


def pack(
    paths: Annotated[list[Path], typer.Argument(metavar="PACK...", help="Built with the presets all and benchmarks.")],
    presets: Annotated[
        list[str] | None, typer.Option("--preset", metavar="NAME", help=f"{', '.join(PRESETS)}. {_ONLY}")
    ] = None,
    suites: Annotated[
        list[str] | None, typer.Option("--suite", metavar="NAME", help=f"{', '.join(_SUITE_NAMES)}. {_ONLY}")
    ] = None,
) -> None:
    """Check packs in strict mode, and race them against the kernels that the installed Triton compiles."""
    if not presets and not suites:
        presets, suites = list(PRESETS), list(_SUITE_NAMES)
    packs = list({each.path: each for each in map(open_pack, paths)}.values())
    try:
        for option, names, known in (("--preset", presets, tuple(PRESETS)), ("--suite", suites, _SUITE_NAMES)):
            for name in names or ():
                check_choice(option, name, known)
    except ValueError as error:
        fail(error)
    device = _bench._gpu()
    for number, each in enumerate(packs, 1):
        stdout.print(f"Pack {number} is {summary(each, list(map(each.state, each.entries.values())))}", soft_wrap=True)
    faults = _check_presets(presets or [], packs, device)
    faults += _race_suites([suite for suite in _SUITES if suite.name in (suites or ())], packs, device)
    if faults:
        fail("\n".join(faults))
    stdout.print("All checks passed.")


def _check_presets(names: list[str], packs: list[Pack], device: torch.device) -> list[str]:
    from octile.runtime.packs.requests import Requests  # only now, because it needs Triton

    faults, origins, gpu = [], list(map(Origin, packs)), gpu_of(device)
    assert gpu is not None
    for name in names:
        requests = Requests(_calls.plan)
        with working(f"Planning {name}"):
            planned = [example for example in _calls.preset(name, gpu) if requests.add(example.call, gpu)]
        failed = 0
        for example in with_progress(planned, name):
            try:
                for origin in origins:
                    error = origin.run(partial(_calls.relative_error, example.call, device))
                    origin.require(example.name, error, example.tolerance)
            except RuntimeError as fault:  # a wrong result, or a missing kernel
                faults.append(str(fault))
                failed += 1
        kernels = len(requests.by_key)
        stdout.print(
            f"{name}: {len(planned) - failed} of {len(planned)} calls pass, which launch all {kernels} kernels"
        )
    return faults


def _race_suites(suites: list[Suite], packs: list[Pack], device: torch.device) -> list[str]:
    faults, compiled, origins = [], Origin(), list(map(Origin, packs))
    everything: _Speeds = []
    for suite in suites:
        speeds: _Speeds = []
        cases = [(f"{group.name}: {case.name}", case) for group in suite.groups for case in group.cases]
        for name, case in with_progress(cases, suite.name):
            try:
                speeds.append((name, compare(case, compiled, origins, device)))
            except RuntimeError as error:
                faults.append(str(error))
        _print_speeds(suite.name, speeds)
        everything += speeds
    for each, mean in zip(packs, _print_speeds("all suites", everything), strict=False):
        if mean < _LEAST_SPEED:
            faults.append(f"{each.path} keeps {mean:.1%} of the speed, and must keep {_LEAST_SPEED:.0%}")
    return faults


def _print_speeds(title: str, speeds: _Speeds) -> list[float]:
    """Print each pack's geometric mean and worst case, and return the means."""
    means, names = [], [name for name, _ in speeds]
    for number, shares in enumerate(zip(*(shares for _, shares in speeds), strict=True), 1):
        means.append(statistics.geometric_mean(shares))
        worst, case = min(zip(shares, names, strict=True))
        stdout.print(
            f"{title}, pack {number}: {means[-1]:.1%} of the speed in {len(shares)} cases; worst {worst:.1%} ({case})",
            soft_wrap=True,
        )
    return means


def start(path: Annotated[Path, typer.Argument(metavar="PACK", help="Built with a preset.")]) -> None:
    """Time the first call of a new process that has a pack, empty caches and no C compiler, once CUDA is up."""
    folder = open_pack(path).path
    _bench._gpu()
    try:
        timed = {call: time_start(folder, call) for call in with_progress(FIRST_CALLS, "Starting")}
    except RuntimeError as error:
        fail(error)
    if not (found := {call: seconds for call, seconds in timed.items() if seconds}):
        fail(f"{path} has the kernels of none of the calls that are timed; build it with --preset encoder or decoder")
    steps = next(iter(found.values()))
    table = Table("seconds", *(Column(step, justify="right") for step in steps), box=box.SIMPLE_HEAD)
    for call, seconds in timed.items():
        table.add_row(call, *([f"{each:.4f}" for each in seconds.values()] if seconds else ["not in the pack"]))
    stdout.print(table)
