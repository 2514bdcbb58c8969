"""`octile generate` and `octile quantize`."""

from pathlib import Path
from typing import Annotated

import typer

from octile.cli._models import (
    DEFAULT_DECODER,
    Bits,
    CalibrationOption,
    DecoderOption,
    DeviceOption,
    KvOption,
    WeightsOption,
    loading_options,
    model_command,
)
from octile.cli._terminal import printable, stdout, working
from octile.models import Decoder, Encoder
from octile.models._source import Source, check_new_folder

_LAYOUT = "\n\t\xa0\u200c\u200d"  # unprintable characters that belong in a text: spaces and joiners


@model_command
def generate(
    prompts: Annotated[list[str], typer.Argument(help="One or more prompts, each in quotes.")],
    model: DecoderOption = DEFAULT_DECODER,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest continuation.")] = 64,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 0.0,
    chat: Annotated[bool, typer.Option("--chat", help="Send each prompt as a message, in the chat template.")] = False,
    weights: WeightsOption = None,
    kv: KvOption = None,
    calibration: CalibrationOption = None,
    device: DeviceOption = None,
) -> None:
    """Continue each prompt with a language model."""
    decoder = Decoder.from_pretrained(model, **loading_options(calibration, device, weights=weights, kv=kv))
    texts = decoder.generate(prompts, max_new_tokens=max_new_tokens, temperature=temperature, chat=chat)
    shown = texts if chat else [prompt + text for prompt, text in zip(prompts, texts, strict=True)]
    print("\n\n".join(printable(text, allowed=_LAYOUT) for text in shown))


@model_command
def quantize(
    model: Annotated[str, typer.Argument(help="An encoder or a language model: its Hugging Face name, or a folder.")],
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    weights: Annotated[Bits, typer.Option(help="For the layers' weights and inputs.")] = Bits.int8,
    calibration: CalibrationOption = None,
    device: DeviceOption = None,
) -> None:
    """Save a model in 8 bits, in the compressed-tensors format."""
    options = loading_options(calibration, device, weights=weights)
    check_new_folder(folder)
    source = Source(model)
    source.check([*Encoder._MODEL_TYPES, *Decoder._MODEL_TYPES])
    kind = Encoder if source.model_type in Encoder._MODEL_TYPES else Decoder
    quantized = kind.from_pretrained(model, **options)
    with working("Saving"):
        quantized.save_pretrained(folder)
    megabytes = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6
    stdout.print(f"Wrote {model} in {weights.value} to {folder} ({megabytes:,.1f} MB)", soft_wrap=True)
