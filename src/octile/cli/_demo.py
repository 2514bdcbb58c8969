"""`octile demo`: a real model running in int8."""

from typing import Annotated

import torch
import typer
from rich import box
from rich.table import Column, Table

from octile import trace
from octile.cli._models import (
    DEFAULT_ENCODER,
    EncoderOption,
    bits_in_words,
    check_finite,
    describe_run,
    eight_bit_default,
    model_command,
)
from octile.cli._terminal import fail, print_kernels, stdout
from octile.models import Encoder
from octile.models._source import Source

_SENTENCES = (
    "A cat is asleep on the sofa.",
    "Shares fell sharply after the announcement.",
    "How do I make my model run faster?",
    "The kitten dozed off on the couch.",
    "The news sent the stock market tumbling.",
    "Tips for speeding up neural network inference",
)
_PAIRS_SHOWN = 5


@model_command
def demo(
    sentences: Annotated[list[str] | None, typer.Argument(help="Two or more sentences of your own.")] = None,
    model: EncoderOption = DEFAULT_ENCODER,
) -> None:
    """Embed a few sentences in int8, and show which are most alike and which kernels ran."""
    sentences = sentences or list(_SENTENCES)
    if len(sentences) < 2:
        fail("there is only one sentence to compare; give two or more, each in quotes")
    source = Source(model)
    weights = eight_bit_default(source)
    encoder = Encoder.from_pretrained(source, weights=weights)
    with trace() as calls:
        embeddings = torch.nn.functional.normalize(encoder.encode(sentences)).cpu()
    check_finite(f"the embeddings from {model}", embeddings)

    firsts, seconds = torch.triu_indices(len(sentences), len(sentences), offset=1)
    cosines = (embeddings @ embeddings.T)[firsts, seconds]
    table = Table("cosine", Column("most alike", overflow="fold"), Column(overflow="fold"), box=box.SIMPLE_HEAD)
    for pair in cosines.argsort(descending=True)[:_PAIRS_SHOWN]:
        table.add_row(f"{cosines[pair]:.3f}", sentences[firsts[pair]], sentences[seconds[pair]])
    stdout.print(describe_run(model, weights or bits_in_words(source), encoder.device), soft_wrap=True)
    stdout.print(table)
    print_kernels(call.name for call in calls)
