"""`octile bench accuracy`: each 8-bit mode's error on a language model's real Q, K and V."""

from pathlib import Path
from typing import Annotated

import torch
import typer
from rich import box
from rich.table import Column, Table

from octile import trace
from octile.bench.harness.files import check_writable
from octile.bench.suites.accuracy import MODES, Capture, Comparison, read_capture, write_capture
from octile.cli._models import DEFAULT_DECODER, check_finite, default_device, device_name, model_command
from octile.cli._recorder import TOKENS, record
from octile.cli._terminal import fail, print_kernels, stdout, warn, with_progress
from octile.cli._texts import TextStart

_MODEL_HELP = f"A causal language model: its Hugging Face name, or a folder. By default {DEFAULT_DECODER}."


@model_command
def accuracy(
    text: Annotated[Path | None, typer.Argument(help=f"A UTF-8 file, whose first {TOKENS:,} tokens are read.")] = None,
    model: Annotated[str | None, typer.Option(help=_MODEL_HELP)] = None,
    every: Annotated[int | None, typer.Option(min=1, metavar="N", help="Take only every Nth layer.")] = None,
    save: Annotated[Path | None, typer.Option(help="Keep Q, K and V in this safetensors file.")] = None,
    load: Annotated[Path | None, typer.Option(help="Take Q, K and V from a saved file, in place of a text.")] = None,
) -> None:
    """Measure each 8-bit mode's error against fp32 attention, on a language model's real Q, K and V."""
    device = default_device()
    if load is not None:
        for name, value in {"a text": text, "--model": model, "--every": every, "--save": save}.items():
            if value is not None:
                fail(f"--load takes Q, K and V as they were saved, so it cannot go with {name}")
        capture = read_capture(load)
    elif text is not None:
        capture = _capture(text, model or DEFAULT_DECODER, every or 1, save, device)
    else:
        fail("give a text file, or --load and a file that --save wrote")
    _print_errors(capture, device)


def _capture(text: Path, model: str, layer_step: int, save: Path | None, device: torch.device) -> Capture:
    start = TextStart(text, "; a file that --save wrote goes after --load")
    if save is not None:
        check_writable(save)
        if save.exists() and save.samefile(text):
            raise ValueError(f"--save would overwrite the text {text}")
    capture = record(model, start, layer_step, device)
    if save is not None:
        write_capture(capture, save)
        stdout.print(f"Wrote {save}", soft_wrap=True)
    return capture


def _print_errors(capture: Capture, device: torch.device) -> None:
    comparison = Comparison(capture, device)
    figures = (Column(header, justify="right") for header in ("mean", "worst", "layer"))
    table = Table("mode", *figures, Column("back end", no_wrap=True), box=box.SIMPLE_HEAD)
    kernels: list[str] = []
    for mode in with_progress(MODES, "Comparing modes"):
        try:
            with trace() as calls:
                errors = comparison.errors(mode)
        except (ValueError, TypeError) as refusal:  # e4m3, for one, needs a newer GPU than the other modes do
            warn(f"skipping {mode.name}: {refusal}")
            continue
        check_finite(f"the relative errors of {mode.name}", errors)
        backends = ", ".join(dict.fromkeys(call.backend for call in calls))
        worst_layer = capture.layers[errors.argmax()].item()
        table.add_row(mode.name, f"{errors.mean():.2%}", f"{errors.max():.2%}", str(worst_layer), backends)
        kernels += (call.name for call in calls)
    stdout.print(f"{capture}, on {device_name(device)}", soft_wrap=True)
    stdout.print("Relative error of a layer's causal attention output, against fp32", style="bold")
    stdout.print(table)
    print_kernels(kernels)
