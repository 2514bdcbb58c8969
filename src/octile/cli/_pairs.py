"""Read scored sentence pairs, as the STS benchmark has them and as spreadsheets save them."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from octile.cli._terminal import warn
from octile.cli._texts import read_text

_Row = tuple[int, list[str]]  # line number, cells

_SCORE = re.compile(r"[-+]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][-+]?\d\d?)?")
_ROW_END = re.compile(rf'([,;\t]) *"?{_SCORE.pattern}"?[,;\t ]*\n')  # the group is the delimiter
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
    delimiters = Counter(_ROW_END.findall(text + "\n"))
    delimiter = max(",;\t", key=delimiters.__getitem__)
    rows = _tsv_rows(path, text) if delimiter == "\t" else list(_rows(path, text, delimiter, quote='"'))
    headings = list(itertools.takewhile(_is_heading, rows))
    rows, totals = rows[len(headings) :], []
    while rows and _is_summary(rows[-1]):
        totals.append(rows.pop())
    if not rows:
        raise ValueError(f"{path} has no row of the form: sentence, sentence, score")
    for line, cells in itertools.filterfalse(_is_pair, rows):
        raise ValueError(f"{path}, line {line}: expected sentence, sentence, score, but found {cells}")
    _check_decimal_marks(path, rows)
    for kind, skipped in {"heading": headings, "total": totals}.items():
        for line, cells in skipped:  # one of them may be a pair that lost its score
            warn(f"{path}, line {line}: taking {cells} for a {kind}")
    return [Pair(first, second, float(score.replace(",", "."))) for _, (first, second, score, *_) in rows]


def _check_decimal_marks(path: Path, rows: list[_Row]) -> None:
    """Where scores have both marks, one of them may divide thousands."""
    points, commas = ([(line, cells[2]) for line, cells in rows if mark in cells[2]] for mark in ".,")
    if points and commas:
        line, score = min(commas, points, key=len)[0]
        raise ValueError(f"{path}, line {line}: the score {score} has another decimal mark than others; use only one")


def _tsv_rows(path: Path, text: str) -> list[_Row]:
    """A spreadsheet quotes cells as in CSV, but in plain TSV a quote is a character like any other."""
    plain = list(_rows(path, text, "\t", quote=None))
    try:
        quoted = list(_rows(path, text, "\t", quote='"'))
    except ValueError:
        return plain
    return max(quoted, plain, key=lambda rows: sum(map(_is_pair, rows)))


def _rows(path: Path, text: str, delimiter: str, quote: str | None) -> Iterator[_Row]:
    """Yield the rows that are not empty, each with the line that it starts on."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(map(_ROW_END.search, cells)):  # a later stray quote closed this one, with rows between them
                raise csv.Error("a quoted cell runs on past a score and the line's end")
            if any(cells := [cell.strip() for cell in cells]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        advice = "a quote must enclose a whole cell, and one inside it must be doubled"
        raise ValueError(f"{path}, line {line}: cannot read this row ({error}); {advice}") from error


def _is_pair(row: _Row) -> bool:
    _, cells = row
    return len(cells) >= 3 and _SCORE.fullmatch(cells[2]) is not None and not any(cells[3:])


def _is_summary(row: _Row) -> bool:
    _, cells = row
    return _is_pair(row) and _SUMMARY.fullmatch(cells[0] + cells[1]) is not None


def _is_heading(row: _Row) -> bool:
    _, cells = row
    return not any(_SCORE.fullmatch(cell) for cell in cells[1:])
