"""`octile bench embeddings`: how closely a model on Octile agrees with the same model on transformers' attention."""

from octile.cli._embedder import Embedder
from octile.cli._models import DEFAULT_ENCODER, EncoderOption, PairsArgument, model_command
from octile.cli._pairs import read_pairs
from octile.cli._terminal import print_kernels, stdout


@model_command
def embeddings(pairs: PairsArgument, model: EncoderOption = DEFAULT_ENCODER) -> None:
    """Compare Octile's embeddings of a file's sentences with transformers' own, in fp32."""
    sentences = [sentence for pair in read_pairs(pairs) for sentence in (pair.first, pair.second)]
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
