"""`octile bench SUITE`: one command for each suite."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich import box
from rich.table import Column, Table

from octile.bench import _SUITES
from octile.bench.harness.files import check_writable
from octile.bench.harness.measure import WrongResultError, measure
from octile.bench.harness.report import OURS, GroupResult, Report, describe_run, write_report
from octile.bench.harness.suite import Suite
from octile.cli._terminal import fail, fail_without_extra, print_kernels, stdout, warn, with_progress

_MOST_ROWS, _WORST_ROWS = 40, 10  # of a longer group, only the worst cases are printed

app = typer.Typer(help="Measure Octile against its peers.", no_args_is_help=True)


def group_option(names: Iterable[str]) -> Any:
    text = f"Run only this group; may be repeated, and * is a wildcard. One of: {', '.join(names)}."
    return typer.Option("--group", "-g", metavar="NAME", help=text)


def _add_command(suite: Suite) -> None:
    @app.command(suite.name, help=suite.summary)
    def command(
        groups: Annotated[list[str] | None, group_option(group.name for group in suite.groups)] = None,
        path: Annotated[Path, typer.Option("--json", help="Where to write the figures.")] = Path(
            f"octile-{suite.name}.json"
        ),
    ) -> None:
        _run(suite, groups or [], path)


def _run(suite: Suite, group_names: list[str], path: Path) -> None:
    try:
        groups = suite.select(group_names)
        check_writable(path)
    except ValueError as error:
        fail(error)
    device = _gpu()
    results = []
    for group in groups:
        if caveat := group.caveat():
            warn(caveat)
        try:
            measurements = [measure(case, device) for case in with_progress(group.cases, group.title)]
        except WrongResultError as error:
            fail(error)
        except ModuleNotFoundError as error:
            if not str(error.name).startswith("transformers"):
                raise
            fail_without_extra(error)
        results.append(GroupResult(group.name, group.title, group.unit, measurements))
        _print_group(results[-1])
        report = describe_run(suite.name, device, results)
        write_report(report, path)  # now, so that a later group's failure does not lose this one's figures
    print_footer(report, path)


def print_footer(report: Report, path: Path) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    stdout.print(f"{report.card}; {versions}\nWrote {path}", soft_wrap=True)


def _gpu() -> torch.device:
    if not torch.cuda.is_available():
        fail("this benchmark needs a GPU, and PyTorch finds none")
    return torch.device("cuda", torch.cuda.current_device())


def _print_group(group: GroupResult) -> None:
    rows, has_peers = group.measurements, bool(group.peers)
    stdout.print(f"{group.name}: {group.title}", style="bold")
    if abridged := len(rows) > _MOST_ROWS:
        rows = sorted(rows, key=lambda row: row.ratio if has_peers else -row.microseconds[OURS])[:_WORST_ROWS]
        which = "worst" if has_peers else "longest"
        stdout.print(f"The {len(rows)} {which} of {len(group.measurements)} cases. The report has all, with kernels.")
    in_time = group.unit == "µs"  # ours already has that column
    contenders = group.peers if in_time else [OURS, *group.peers]
    headers = [f"{OURS}\nµs", *(f"{name}\n{group.unit}" for name in contenders), *["ratio"] * has_peers]
    table = Table("case", *(Column(header, justify="right") for header in headers), box=box.SIMPLE_HEAD)
    for row in rows:
        rates = (
            f"{row.rate(name, group.unit):.{int(in_time)}f}" if name in row.microseconds else "–" for name in contenders
        )
        table.add_row(row.case, f"{row.microseconds[OURS]:.1f}", *rates, *([f"{row.ratio:.3f}"] if has_peers else []))
    stdout.print(table)
    if has_peers:
        stdout.print(
            f"Peer's time over ours: geometric mean {group.mean_ratio:.3f}, "
            f"worst {group.worst.ratio:.3f} ({group.worst.case})",
            soft_wrap=True,
        )
    for absence in group.absences:
        warn(absence)
    if not abridged:
        print_kernels(name for row in rows for name in row.kernels)
    stdout.line()


for _suite in _SUITES:
    _add_command(_suite)
