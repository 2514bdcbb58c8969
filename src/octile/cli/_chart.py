"""`octile bench chart`: pick groups out of reports, and draw them."""

from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from octile.bench.harness.files import check_writable
from octile.bench.harness.report import GroupResult, Report, read_report
from octile.cli._terminal import fail, printable, stdout, warn
from octile.runtime.files import write_whole

_Reports = dict[Path, Report]


class _Pick(NamedTuple):
    """One `--group`. An empty title or peer is taken from the report."""

    name: str
    title: str = ""
    peer: str = ""


def chart(
    paths: Annotated[list[Path], typer.Argument(metavar="REPORT.json...", help="Reports of `octile bench SUITE`.")],
    out: Annotated[Path, typer.Option("--out", "-o", metavar="FILE.svg", help="Where to write the chart.")],
    groups: Annotated[
        list[str] | None,
        typer.Option(
            "--group",
            "-g",
            metavar="SUITE/GROUP|TITLE|PEER",
            help="Draw this group; may be repeated, in the bars' order. The title and the peer's name are optional.",
        ),
    ] = None,
) -> None:
    """Draw reports as a bar chart, with one bar for each group: the peer's time over Octile's."""
    try:
        from octile.bench.harness.chart import Bar, draw
    except ModuleNotFoundError as error:
        fail(f"this command needs Octile's `chart` extra: pip install matplotlib ({error})")
    try:
        if out.suffix.lower() != ".svg":
            raise ValueError(f"the chart is an SVG file, so --out must end in .svg, and {out} does not")
        check_writable(out)
        reports = {path: read_report(path) for path in paths}
        card = _only_card(reports)
        bars = []
        for pick in map(_pick_of, groups) if groups else map(_Pick, _names_in(reports)):
            group = _find(pick.name, reports)
            if not group.peers:
                raise ValueError(f"the group {group.name!r} was run without a peer, so it has no ratio to draw")
            for absence in group.absences:
                warn(absence)
            bars.append(Bar(printable(pick.title or group.title), printable(_label(pick, group)), group.mean_ratio))
        if not bars:
            raise ValueError("the reports have no groups to draw")
    except ValueError as error:
        fail(error)
    write_whole(out, draw(bars, printable(card)))
    stdout.print(f"Wrote {out}", soft_wrap=True)


def _pick_of(option: str) -> _Pick:
    return _Pick(*(part.strip() for part in option.split("|", maxsplit=2)))


def _only_card(reports: _Reports) -> str:
    paths = {report.card: path for path, report in reports.items()}
    if len(paths) > 1:
        cards = ", and ".join(f"{path} is from {card}" for card, path in paths.items())
        raise ValueError(f"a chart shows one card, but {cards}")
    return next(iter(paths))


def _groups_in(reports: _Reports) -> list[tuple[str, Path, GroupResult]]:
    return [(f"{each.suite}/{group.name}", path, group) for path, each in reports.items() for group in each.groups]


def _names_in(reports: _Reports) -> list[str]:
    return list(dict.fromkeys(name for name, _, _ in _groups_in(reports)))


def _find(wanted: str, reports: _Reports) -> GroupResult:
    found = [(path, group) for name, path, group in _groups_in(reports) if name == wanted]
    if not found:
        raise ValueError(f"the reports have no group {wanted!r}; choose from {', '.join(_names_in(reports))}")
    if len(found) > 1:
        raise ValueError(f"{wanted} is in both {found[0][0]} and {found[1][0]}; give only one of them")
    return found[0][1]


def _label(pick: _Pick, group: GroupResult) -> str:
    """Return what the bar is against. The user's words might name a peer that was absent, so then the report speaks."""
    if not group.absences:
        return pick.peer or _fastest_of(group.peers)
    return _fastest_of([name for name in group.peers if all(name in row.microseconds for row in group.measurements)])


def _fastest_of(peers: list[str]) -> str:
    *others, last = peers
    return f"the {'faster' if len(others) == 1 else 'fastest'} of {', '.join(others)} and {last}" if others else last
