"""`octile eval`: what quantizing costs a model, on your own data."""

from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from octile.cli._models import (
    DEFAULT_DECODER,
    DEFAULT_ENCODER,
    CalibrationOption,
    DecoderOption,
    DeviceOption,
    EncoderOption,
    KvOption,
    PairsArgument,
    WeightBits,
    bits_in_words,
    check_finite,
    describe_run,
    eight_bit_default,
    load_decoder,
    load_encoder,
    loading_options,
    model_command,
)
from octile.cli._pairs import Pair, read_pairs
from octile.cli._terminal import stdout
from octile.cli._texts import TextStart
from octile.models._model import chosen_device
from octile.models._source import Source
from octile.models._tokens import prefix_for

app = typer.Typer(help="Measure a quantized model beside the unquantized one.", no_args_is_help=True)

_Weights = Annotated[
    WeightBits | None, typer.Option("--weights", help="By default int8, or as a quantized model is stored.")
]
_Baseline = Annotated[str | None, typer.Option("--baseline", help="The unquantized model, if --model is quantized.")]
_BaselineDevice = Annotated[
    str | None, typer.Option("--baseline-device", help="Run the unquantized model elsewhere; cpu gives fp32.")
]


@app.command()
@model_command
def spearman(
    pairs: PairsArgument,
    model: EncoderOption = DEFAULT_ENCODER,
    weights: _Weights = None,
    calibration: CalibrationOption = None,
    device: DeviceOption = None,
    baseline: _Baseline = None,
    baseline_device: _BaselineDevice = None,
) -> None:
    """Correlate a file's scores with an encoder's cosines, or with a reranker's logits."""
    rows = read_pairs(pairs)
    scores = torch.tensor([row.score for row in rows], dtype=torch.float64)
    if len(scores.unique()) < 2:
        raise ValueError(f"every score in {pairs} is {rows[0].score:g}, so there is no order to compare with")
    asked = loading_options(calibration, device, weights=weights)
    embeddings = []
    for source, options in _runs(Source(model), asked, baseline, baseline_device):
        encoder = load_encoder(source, **options)
        similarities, vectors = _similarities(encoder, rows)
        check_finite(f"the similarities from {source.name}", similarities)
        if len(similarities.unique()) < 2:
            raise ValueError(f"{source.name} finds every pair equally similar, so there is no order to compare with")
        embeddings.append(vectors)
        _print(f"Spearman {100 * rank_correlation(similarities, scores):.2f}", source, options, encoder)
    ours, plain = embeddings
    if ours is not None and plain is not None and ours.shape == plain.shape:
        cosines = torch.cosine_similarity(ours, plain)
        stdout.print(f"Cosine between their embeddings: mean {cosines.mean():.4f}, lowest {cosines.min():.4f}")
    stdout.print(f"{len(rows):,} pairs")


@app.command()
@model_command
def perplexity(
    text: Annotated[Path, typer.Argument(help="A UTF-8 file.")],
    model: DecoderOption = DEFAULT_DECODER,
    window: Annotated[int, typer.Option(min=2, help="How many tokens run together.")] = 512,
    windows: Annotated[int, typer.Option(min=1, help="How many windows to take from the start, at most.")] = 8,
    weights: _Weights = None,
    kv: KvOption = None,
    calibration: CalibrationOption = None,
    device: DeviceOption = None,
    baseline: _Baseline = None,
    baseline_device: _BaselineDevice = None,
) -> None:
    """Measure a language model's perplexity on the start of a text."""
    start = TextStart(text)
    asked = loading_options(calibration, device, weights=weights, kv=kv)
    measured, figures = Source(model), []
    for source, options in _runs(measured, asked, baseline, baseline_device):
        decoder = load_decoder(source, **options)
        content = prefix_for(decoder.tokenizer, start, window * windows).rstrip()
        figures.append(decoder.perplexity(content, window=window, windows=windows))
        check_finite(f"the perplexity of {source.name}", figures[-1])
        _print(f"Perplexity {figures[-1]:.2f}", source, options, decoder)
        del decoder  # the GPU need not hold both
    stdout.print(f"Change in {bits_in_words(measured, asked['weights'])}: {figures[0] / figures[1] - 1:+.2%}")


def _runs(
    model: Source, options: dict[str, Any], baseline: str | None, baseline_device: str | None
) -> list[tuple[Source, dict[str, Any]]]:
    """Each model, and how to load it: quantized, and then unquantized."""
    plain = Source.of(baseline or model)
    if plain.quantization:
        raise ValueError(f"{plain.name} is quantized; name the unquantized model with --baseline")
    weights = options["weights"] or eight_bit_default(model)
    plain_device = chosen_device(baseline_device or options["device"])
    return [(model, options | {"weights": weights}), (plain, {"device": plain_device})]


def _print(figure: str, source: Source, options: dict[str, Any], model: Any) -> None:
    precision = (options["weights"] or bits_in_words(source)) if "weights" in options else model.dtype
    notes = ", calibrated" if options.get("calibration") else ""
    notes += f", with the cache in {options['kv']}" if options.get("kv") else ""
    stdout.print(f"{figure}: {describe_run(source.name, precision, model.device)}{notes}", soft_wrap=True)


def _similarities(encoder: Any, rows: list[Pair]) -> tuple[torch.Tensor, torch.Tensor | None]:
    """One for each pair; and the embeddings, unless the model is a reranker."""
    if encoder._is_reranker:
        logits = encoder.score([(row.first, row.second) for row in rows]).cpu()
        if logits.ndim > 1:
            raise ValueError(f"the model gives {logits.shape[1]} logits for a pair, and a ranking takes one")
        return logits, None
    embeddings = encoder.encode([text for row in rows for text in (row.first, row.second)]).cpu()
    return torch.cosine_similarity(embeddings[0::2], embeddings[1::2]), embeddings


def rank_correlation(a: torch.Tensor, b: torch.Tensor) -> float:
    """Spearman's coefficient. Equal values share the mean of their ranks."""

    def ranks(values: torch.Tensor) -> torch.Tensor:
        _, kinds, counts = values.unique(return_inverse=True, return_counts=True)
        return (counts.cumsum(0) - counts.double() / 2)[kinds].where(values.isfinite(), torch.nan)

    return torch.corrcoef(torch.stack([ranks(a), ranks(b)]))[0, 1].item()
