"""Read scored sentence pairs, as the STS benchmark has them and as spreadsheets save them."""

import csv
import io
import itertools
import re
from pathlib import Path
from typing import NamedTuple

from octile.cli._terminal import warn
from octile.cli._texts import read_text

_Row = tuple[int, list[str]]  # line number, cells

_SCORE = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_SUMMARY = re.compile(r"((grand )?total|sum|average|mean|count):?", re.IGNORECASE)


class Pair(NamedTuple):
    first: str
    second: str
    score: float


def read_pairs(path: Path) -> list[Pair]:
    """Return the pairs of a file whose rows are: sentence, sentence, score.

    Commas, semicolons or tabs divide the cells. Empty rows, headings above the pairs and totals below are skipped.
    """
    text = read_text(path, "; save it as a UTF-8 CSV file")
    try:
        readings = [_rows(text, delimiter) for delimiter in ",;\t"]
    except csv.Error as error:
        raise ValueError(f"{path} is not a CSV file: {error}") from error
    rows = max(readings, key=lambda rows: sum(map(_is_pair, rows)))
    headings = list(itertools.takewhile(_is_heading, rows))
    rows = rows[len(headings) :]
    while rows and _is_summary(rows[-1]):
        line, cells = rows.pop()
        warn(f"{path}, line {line}: taking {cells} for a total")
    if not rows:
        raise ValueError(f"{path} has no row of the form: sentence, sentence, score")
    for line, cells in itertools.filterfalse(_is_pair, rows):
        raise ValueError(f"{path}, line {line}: expected sentence, sentence, score, but found {cells}")
    for line, cells in headings:  # one of them may be a pair that lost its score
        warn(f"{path}, line {line}: taking {cells} for a heading")
    _check_decimal_marks(path, rows)
    return [Pair(first, second, float(score.replace(",", "."))) for _, (first, second, score, *_) in rows]


def _check_decimal_marks(path: Path, rows: list[_Row]) -> None:
    """Where scores have both marks, one of them may divide thousands."""
    points, commas = ([(line, cells[2]) for line, cells in rows if mark in cells[2]] for mark in ".,")
    if points and commas:
        line, score = min(commas, points, key=len)[0]
        raise ValueError(f"{path}, line {line}: the score {score} has another decimal mark than others; use only one")


def _rows(text: str, delimiter: str) -> list[_Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    return [(line, cells) for line, cells in rows if any(cells)]


def _is_pair(row: _Row) -> bool:
    _, cells = row
    return len(cells) >= 3 and _SCORE.fullmatch(cells[2]) is not None and not any(cells[3:])


def _is_summary(row: _Row) -> bool:
    _, cells = row
    return _is_pair(row) and _SUMMARY.fullmatch(cells[0] + cells[1]) is not None


def _is_heading(row: _Row) -> bool:
    _, cells = row
    return not any(_SCORE.fullmatch(cell) for cell in cells[1:])
