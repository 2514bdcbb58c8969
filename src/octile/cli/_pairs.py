"""Read scored sentence pairs, as the STS benchmark has them and as spreadsheets save them."""

import csv
import io
import itertools
import re
from pathlib import Path

from octile.cli._terminal import warn

_Row = tuple[int, list[str]]  # line number, cells

_SCORE = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")


def read_pairs(path: Path) -> list[tuple[str, str]]:
    """Return the sentences of a file whose rows are: sentence, sentence, score.

    Commas, semicolons or tabs divide the cells. Empty rows, and headings above the first pair, are skipped.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
        readings = [_rows(text, delimiter) for delimiter in ",;\t"]
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except (UnicodeDecodeError, csv.Error) as error:
        raise ValueError(f"{path} is not a UTF-8 CSV file ({error}); save it as one") from error
    rows = max(readings, key=lambda rows: sum(map(_is_pair, rows)))
    headings = list(itertools.takewhile(_is_heading, rows))
    rows = rows[len(headings) :]
    if not rows:
        raise ValueError(f"{path} has no row of the form: sentence, sentence, score")
    for line, cells in itertools.filterfalse(_is_pair, rows):
        raise ValueError(f"{path}, line {line}: expected sentence, sentence, score, but found {cells}")
    for line, cells in headings:  # one of them may be a pair that lost its score
        warn(f"{path}, line {line}: taking {cells} for a heading")
    return [(first, second) for _, (first, second, *_) in rows]


def _rows(text: str, delimiter: str) -> list[_Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    return [(line, cells) for line, cells in rows if any(cells)]


def _is_pair(row: _Row) -> bool:
    _, cells = row
    return len(cells) >= 3 and _SCORE.fullmatch(cells[2]) is not None and not any(cells[3:])


def _is_heading(row: _Row) -> bool:
    _, cells = row
    return not any(_SCORE.fullmatch(cell) for cell in cells[1:])
