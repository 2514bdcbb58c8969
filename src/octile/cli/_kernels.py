"""`octile kernels`: list a pack."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.table import Column, Table

from octile.cli._terminal import fail, printable, stdout
from octile.runtime.packs.pack import Pack, read_pack


def kernels(pack: Annotated[Path, typer.Argument(help="A folder that `octile build` wrote.")]) -> None:
    """List a pack's kernels, and check each. The status is 1 if any is stale or damaged."""
    opened = open_pack(pack)
    numbers = (Column(header, justify="right") for header in ("threads", "shared"))
    table = Table(Column("name", overflow="fold"), "arch", *numbers, "key", "state", box=box.SIMPLE_HEAD)
    states = []
    for entry in opened.entries.values():
        states.append(opened.state(entry))
        cells = entry.name, entry.arch, entry.threads, entry.shared_bytes, entry.key[:8], states[-1]
        table.add_row(*(printable(str(cell)) for cell in cells))
    stdout.print(table)
    stdout.print(summary(opened, states), soft_wrap=True)
    if {*states} - {"ok"}:
        fail("stale and damaged kernels are never launched; build the pack again with `octile build --from-pack`")


def open_pack(path: Path) -> Pack:
    try:
        return read_pack(path)
    except ValueError as error:
        fail(error)


def summary(pack: Pack, states: list[str]) -> str:
    entries = pack.entries.values()
    archs, releases = (", ".join(sorted({getattr(entry, field) for entry in entries})) for field in ("arch", "triton"))
    counts = ", ".join(f"{count} {state}" for state, count in Counter(states).items())
    return printable(
        f"{pack.path}: {counts}, for {archs}, built by Triton {releases}" if states else f"{pack.path}: empty"
    )
