"""`octile bench embeddings`: how closely a model on Octile agrees with the same model on transformers' attention."""

from pathlib import Path
from typing import Annotated

import typer

from octile.cli._embedder import DEFAULT_MODEL, Embedder, ModelOption
from octile.cli._pairs import read_pairs
from octile.cli._terminal import fail, print_kernels, stdout


def embeddings(
    pairs: Annotated[Path, typer.Argument(help="A UTF-8 CSV file whose rows are: sentence, sentence, score.")],
    model: ModelOption = DEFAULT_MODEL,
) -> None:
    """Compare Octile's embeddings of a file's sentences with transformers' own, in fp32."""
    try:
        sentences = [sentence for pair in read_pairs(pairs) for sentence in pair]
    except ValueError as error:
        fail(error)
    sentences.sort(key=len)  # so that a batch holds little padding
    embedder = Embedder(model)
    ours, kernels = embedder.with_octile(sentences)
    cosines = (ours * embedder.with_transformers(sentences)).sum(dim=1)
    stdout.print(embedder, soft_wrap=True)
    stdout.print(
        f"Cosine with transformers' own embeddings of {len(sentences):,} sentences: "
        f"lowest {cosines.min():.6f}, mean {cosines.mean():.6f}",
        soft_wrap=True,
    )
    print_kernels(kernels)
