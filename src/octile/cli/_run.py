"""`octile generate` and `octile quantize`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from octile.cli._models import (
    DEFAULT_DECODER,
    WEIGHTS_HELP,
    CalibrationOption,
    DecoderOption,
    DeviceOption,
    KvOption,
    WeightBits,
    WeightsOption,
    load_decoder,
    loading_options,
    model_command,
)
from octile.cli._terminal import printable, stdout, working
from octile.models import Decoder, Encoder
from octile.models._continuation import Continuation
from octile.models._sampling import check_sampling
from octile.models._source import Source, check_new_folder

_LAYOUT = "\n\t\xa0\u200c\u200d"  # unprintable characters that belong in a text: spaces and joiners


@model_command
def generate(
    prompts: Annotated[list[str], typer.Argument(help="One or more prompts, each in quotes.")],
    model: DecoderOption = DEFAULT_DECODER,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest continuation.")] = 64,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(min=1, help="Draw from only this many of the likeliest tokens.")] = None,
    top_p: Annotated[float, typer.Option(help="Draw from the fewest tokens that hold this probability.")] = 1.0,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes the draws repeatable.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="End before this string. It may be repeated.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send each prompt as a message, in the chat template.")] = False,
    messages: Annotated[bool, typer.Option("--messages", help="Each prompt is a JSON list of messages.")] = False,
    token_ids: Annotated[bool, typer.Option("--token-ids", help="Each prompt is token ids, as in 1,2,3.")] = False,
    weights: WeightsOption = None,
    kv: KvOption = None,
    calibration: CalibrationOption = None,
    device: DeviceOption = None,
) -> None:
    """Continue each prompt with a language model, and print the text as it comes."""
    if chat + messages + token_ids > 1:
        raise ValueError("--chat, --messages and --token-ids each say what a prompt is; give only one")
    parsed = list(map(_messages if messages else _token_ids if token_ids else str, prompts))
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    check_sampling(temperature, top_k, top_p, seed)
    decoder = load_decoder(model, **loading_options(calibration, device, weights=weights, kv=kv))
    try:
        request = decoder._request(parsed, max_new_tokens, sampling, stop or (), chat)
    except TypeError as error:  # in what the user typed
        raise ValueError(str(error)) from error
    openings = [""] * len(prompts) if chat or messages or token_ids else prompts
    decoder._complete(request, _Printer(openings, request.continuations))
    print()


def _messages(prompt: str) -> list[Any]:
    try:
        messages = json.loads(prompt)
    except ValueError as error:
        raise ValueError(f"with --messages, each prompt must be JSON: {error}") from error
    if not isinstance(messages, list) or not messages or not isinstance(messages[0], dict):
        raise ValueError('with --messages, each prompt must be a list such as [{"role": "user", "content": "Hi"}]')
    return messages


def _token_ids(prompt: str) -> list[int]:
    try:
        return [int(token) for token in prompt.strip().strip("[]").replace(",", " ").split()]
    except ValueError as error:
        raise ValueError(f"with --token-ids, each prompt must be whole numbers, as in 1,2,3, not {prompt!r}") from error


class _Printer:
    """Prints the continuations in their order: the first that has not ended as it grows, and later ones in turn."""

    def __init__(self, openings: list[str], continuations: list[Continuation]) -> None:
        self._openings = [openings[0], *(f"\n\n{opening}" for opening in openings[1:])]
        self._continuations, self._index = continuations, 0

    def __call__(self) -> None:
        for continuation in self._continuations[self._index :]:
            print(printable(self._openings[self._index] + continuation.take(), allowed=_LAYOUT), end="")
            self._openings[self._index] = ""
            if not continuation.ended:
                return
            self._index += 1


@model_command
def quantize(
    model: Annotated[str, typer.Argument(help="An encoder or a language model: its Hugging Face name, or a folder.")],
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    weights: Annotated[WeightBits, typer.Option(help=WEIGHTS_HELP)] = WeightBits.int8,
    calibration: CalibrationOption = None,
    device: DeviceOption = None,
) -> None:
    """Save a model in 8 or 4 bits, in a format that transformers and vLLM load."""
    options = loading_options(calibration, device, weights=weights)
    check_new_folder(folder)
    source = Source(model)
    source.check([*Encoder._MODEL_TYPES, *Decoder._MODEL_TYPES])
    kind = Encoder if source.model_type in Encoder._MODEL_TYPES else Decoder
    quantized = kind.from_pretrained(source, **options)
    with working("Saving"):
        quantized.save_pretrained(folder)
    megabytes = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6
    stdout.print(f"Wrote {model} in {weights.value} to {folder} ({megabytes:,.1f} MB)", soft_wrap=True)
