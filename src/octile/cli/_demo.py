"""`octile demo`: a real model running on Octile's attention."""

from typing import Annotated

import torch
import typer
from rich import box
from rich.table import Column, Table

from octile.cli._embedder import DEFAULT_MODEL, Embedder, ModelOption
from octile.cli._terminal import fail, print_kernels, stdout

_SENTENCES = (
    "A cat is asleep on the sofa.",
    "Shares fell sharply after the announcement.",
    "How do I make my model run faster?",
    "The kitten dozed off on the couch.",
    "The news sent the stock market tumbling.",
    "Tips for speeding up neural network inference",
)
_PAIRS_SHOWN = 5


def demo(
    sentences: Annotated[list[str] | None, typer.Argument(help="Two or more sentences of your own.")] = None,
    model: ModelOption = DEFAULT_MODEL,
) -> None:
    """Embed a few sentences, and show which are most alike and which kernels ran."""
    sentences = sentences or list(_SENTENCES)
    if len(sentences) < 2:
        fail("there is only one sentence to compare; give two or more, each in quotes")
    embedder = Embedder(model)
    embeddings, kernels = embedder.with_octile(sentences)

    firsts, seconds = torch.triu_indices(len(sentences), len(sentences), offset=1)
    cosines = (embeddings @ embeddings.T)[firsts, seconds]
    table = Table("cosine", Column("most alike", overflow="fold"), Column(overflow="fold"), box=box.SIMPLE_HEAD)
    for pair in cosines.argsort(descending=True)[:_PAIRS_SHOWN]:
        table.add_row(f"{cosines[pair]:.3f}", sentences[firsts[pair]], sentences[seconds[pair]])
    stdout.print(embedder, soft_wrap=True)
    stdout.print(table)
    print_kernels(kernels)
