"""`octile embed`: from lines of text to JSON or a NumPy file, a batch at a time, so that memory stays flat."""

import itertools
import json
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, BinaryIO

import numpy as np
import typer

from octile.bench.harness.files import check_writable
from octile.cli._models import (
    DEFAULT_ENCODER,
    CalibrationOption,
    DeviceOption,
    EncoderOption,
    WeightsOption,
    check_finite,
    load_encoder,
    loading_options,
    model_command,
)
from octile.cli._terminal import stdout
from octile.cli._texts import read_lines
from octile.models import Encoder
from octile.models._fallbacks import AnyEncoder
from octile.runtime.files import whole_file

_BATCH_LINES = 8_192


@model_command
def embed(
    texts: Annotated[str, typer.Argument(help="A UTF-8 file with one text on each line, or - for standard input.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write a NumPy .npy file instead.")] = None,
    model: EncoderOption = DEFAULT_ENCODER,
    weights: WeightsOption = None,
    calibration: CalibrationOption = None,
    device: DeviceOption = None,
) -> None:
    """Embed each line of a file, and print each embedding as a JSON array."""
    path = None if texts == "-" else Path(texts)
    lines = read_lines(path)
    batches = iter(lambda: list(itertools.islice(lines, _BATCH_LINES)), [])
    first = next(batches)  # a bad file is refused now, before the model is loaded
    options = loading_options(calibration, device, weights=weights)
    if output is not None:
        check_writable(output)
        inputs = [each for each in (path or Path("/dev/stdin"), calibration) if each and each.exists()]
        if output.exists() and any(map(output.samefile, inputs)):
            raise ValueError(f"--output would overwrite the texts in {output}")
    embeddings = _embeddings(load_encoder(model, **options), itertools.chain([first], batches))
    if output is None:
        for row in embeddings:
            print(json.dumps([float(str(value)) for value in row]))  # the shortest digits that give this fp32 back
    else:
        with whole_file(output) as file:
            count, width = _write_npy(file, embeddings)
        stdout.print(f"Wrote {count:,} × {width} values to {output}", soft_wrap=True)


def _embeddings(encoder: Encoder | AnyEncoder, batches: Iterable[list[str]]) -> Iterator[np.ndarray]:
    """Yield each line's embedding, once its whole batch is known to be finite."""
    numbers = itertools.count(1)
    for batch in batches:
        with warnings.catch_warnings():  # Python would otherwise hide a warning that an earlier batch gave too
            rows = encoder.encode(batch).cpu()
        for row, number in zip(rows, numbers, strict=False):
            check_finite(f"the embedding of line {number}", row)
        yield from rows.numpy()


def _write_npy(file: BinaryIO, rows: Iterator[np.ndarray]) -> tuple[int, int]:
    """Return the shape. The header is written again at the end, and NumPy pads it to one size for any row count."""
    first = next(rows)
    header = np.lib.format.header_data_from_array_1_0(first[None])
    np.lib.format.write_array_header_1_0(file, header)
    count = sum(file.write(row.tobytes()) for row in itertools.chain([first], rows)) // first.nbytes
    file.seek(0)
    np.lib.format.write_array_header_1_0(file, {**header, "shape": (count, len(first))})
    return count, len(first)
