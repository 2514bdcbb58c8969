"""`octile bench vllm`: whole engines, stock against Octile."""

import dataclasses
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich import box
from rich.table import Column, Table

from octile.bench.engines.matches import Match, play
from octile.bench.engines.race import Race
from octile.bench.harness.files import check_writable
from octile.bench.harness.measure import WrongResultError, require
from octile.bench.harness.report import OURS, GroupResult, Measurement, describe_run, write_report
from octile.bench.harness.suite import select
from octile.bench.suites.vllm import MATCHES
from octile.cli import _bench
from octile.cli._kernels import open_pack
from octile.cli._terminal import fail, printable, stdout

_NAME = "vllm"
_NAME_WIDTH = 100
_TIMES = {"first_token_ms": "first token\nms", "submit_ms": "submitting\nms", "kernel_ms": "kernels\nms"}


def vllm(
    groups: Annotated[list[str] | None, _bench.group_option(match.name for match in MATCHES)] = None,
    path: Annotated[
        Path, typer.Option("--json", help="Where to write the figures. The engines' log goes beside it, as .log.")
    ] = Path(f"octile-{_NAME}.json"),
    pack: Annotated[
        Path | None, typer.Option("--pack", metavar="PACK", help="A pack of the model's kernels, for Octile's engines.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="How often each workload is timed.")] = 3,
    kernels: Annotated[int, typer.Option(min=0, help="How many of each engine's largest kernels to print.")] = 5,
) -> None:
    """Race whole vLLM engines, stock against Octile: tokens a second, first token, kernel time and start-up."""
    log = path.with_name(f"{path.name.removesuffix('.json')}.log")
    try:
        matches = select(_NAME, MATCHES, groups or [])
        check_writable(path)
        check_writable(log)
    except ValueError as error:
        fail(error)
    pack = open_pack(pack).path if pack else None
    if find_spec("vllm") is None:
        fail("vLLM is not installed, and this benchmark needs it: install Octile with its `vllm` extra")
    device = _bench._gpu()
    log.write_bytes(b"")
    race, start, report = Race(log, _free_bytes(device), rounds, pack), time.perf_counter(), None
    for progress in play(matches, race):
        stdout.print(f"{time.perf_counter() - start:4.0f} s  {progress}", soft_wrap=True)
        if passed := [group for group, fault in _judged(matches, race) if not fault]:
            report = describe_run(_NAME, device, passed)
            report = dataclasses.replace(report, versions=report.versions | {"vllm": str(race.version)})
            write_report(report, path)  # now, so that a later failure does not lose these figures
    faults = [f"{setup} failed: {reason}" for setup, reason in race.failures.items()]
    for group, fault in _judged(matches, race):
        _print_group(group, kernels)
        faults += [f"{fault}; so the report leaves it out"] if fault else []
    if report:
        _bench.print_footer(report, path)
    if faults:
        fail("\n".join([*faults, f"The engines' output is in {log}"]))


def _free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0]


def _judged(matches: Sequence[Match], race: Race) -> list[tuple[GroupResult, WrongResultError | None]]:
    """Return each group that has figures, with the reason if its two engines disagree."""
    judged: list[tuple[GroupResult, WrongResultError | None]] = []
    for match in matches:
        if group := match.result(race):
            try:
                for name, error in group.measurements[0].errors.items():
                    require(name, match.name, error, match.tolerance)
                judged.append((group, None))
            except WrongResultError as fault:
                judged.append((group, fault))
    return judged


def _print_group(group: GroupResult, kernels: int) -> None:
    (row,) = group.measurements
    stdout.print(f"\n{group.name}: {group.title}", style="bold", soft_wrap=True)
    headers = ["seconds", *([group.unit, *_TIMES.values()] if row.details else [])]
    table = Table(row.case, *(Column(header, justify="right") for header in headers), box=box.SIMPLE_HEAD)
    for name, microseconds in row.microseconds.items():
        figures = [row.rate(name, group.unit), *map(row.details[name].get, _TIMES)] if row.details else []
        table.add_row(name, f"{microseconds / 1e6:.3f}", *("–" if each is None else f"{each:.0f}" for each in figures))
    stdout.print(table)
    agreement = f"; log-probabilities differ by {row.errors[OURS]:.3f} of their spread" if row.errors else ""
    stdout.print(f"Stock's time over ours: {row.ratio:.3f}{agreement}", soft_wrap=True)
    _print_kernels(row, kernels)


def _print_kernels(row: Measurement, count: int) -> None:
    for name, details in row.details.items():
        if largest := list(details["kernels"].items())[:count]:
            stdout.print(f"The largest kernels of {name}, in ms:")
            for kernel, milliseconds in largest:
                stdout.print(f"{milliseconds:8.1f}  {printable(kernel[:_NAME_WIDTH])}", soft_wrap=True)
