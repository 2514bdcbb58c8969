"""What the commands that run a model share: their options, the optional import, and how they report."""

import sys
import warnings
from collections.abc import Callable
from enum import Enum
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, ParamSpec, TypeVar

import torch
import typer

from octile.checkpoints.description import all_schemes
from octile.checkpoints.scheme import FORMATS
from octile.cli._terminal import fail, fail_without_extra, note, warn, with_progress
from octile.cli._texts import read_lines
from octile.models import Decoder, Encoder
from octile.models._fallbacks import AnyDecoder, AnyEncoder
from octile.models._model import calibration_texts, chosen_device
from octile.models._progress import showing_progress
from octile.models._smoothing import Format
from octile.models._source import Source, loading

_Arguments = ParamSpec("_Arguments")
_Fallback = TypeVar("_Fallback", AnyDecoder, AnyEncoder)

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Bits(str, Enum):
    int8 = "int8"
    fp8 = "fp8"


class WeightBits(str, Enum):
    int8 = "int8"
    fp8 = "fp8"
    int4 = "int4"
    mxfp4 = "mxfp4"


WEIGHTS_HELP = "8 bits are for the layers' weights and inputs, and 4 for their weights alone."

PairsArgument = Annotated[Path, typer.Argument(help="A UTF-8 CSV file whose rows are: sentence, sentence, score.")]
EncoderOption = Annotated[str, typer.Option("--model", help="A text encoder: its Hugging Face name, or a folder.")]
DecoderOption = Annotated[str, typer.Option("--model", help="A language model: its Hugging Face name, or a folder.")]
WeightsOption = Annotated[WeightBits | None, typer.Option("--weights", help=WEIGHTS_HELP)]
KvOption = Annotated[Bits | None, typer.Option("--kv", help="Keep the cache in 8 bits.")]
CalibrationOption = Annotated[
    Path | None, typer.Option("--calibration", help="Texts for SmoothQuant: a UTF-8 file with one on each line.")
]
DeviceOption = Annotated[str | None, typer.Option("--device", help="Such as cpu or cuda:1; by default a GPU, if any.")]


def model_command(command: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    """Show a model's progress, its warnings and its refusals as every command's are."""

    @wraps(command)
    def run(*args: _Arguments.args, **keywords: _Arguments.kwargs) -> None:
        try:
            with warnings.catch_warnings(), showing_progress(with_progress):
                warnings.showwarning = lambda message, *_, **__: warn(str(message))
                import_transformers()
                command(*args, **keywords)
        except ValueError as error:
            fail(error)
        except ImportError as error:
            fail_without_extra(error)
        except torch.OutOfMemoryError as error:
            fail(error)

    return run


def loading_options(
    calibration: Path | None, device: str | None, **formats: Bits | WeightBits | None
) -> dict[str, Any]:
    """The keywords of `from_pretrained`."""
    texts = None if calibration is None else list(read_lines(calibration))
    return {"calibration": texts, "device": device} | {name: bits and bits.value for name, bits in formats.items()}


def load_decoder(name: str | Source, **options: Any) -> Decoder | AnyDecoder:
    """`Decoder.from_pretrained`, or its like on transformers' own model for any other family."""
    if (source := _source(name, **options)).model_type in Decoder._MODEL_TYPES:
        return Decoder.from_pretrained(source, **options)
    return _fall_back(AnyDecoder, source, **options)


def load_encoder(name: str | Source, **options: Any) -> Encoder | AnyEncoder:
    """`Encoder.from_pretrained`, or its like on transformers' own model for any other family."""
    if (source := _source(name, **options)).model_type in Encoder._MODEL_TYPES:
        return Encoder.from_pretrained(source, **options)
    return _fall_back(AnyEncoder, source, **options)


def _source(name: str | Source, calibration: list[str] | None = None, weights: Any = None, **_: Any) -> Source:
    """Options that suit no model are refused before the hub is asked."""
    if calibration is not None:
        calibration_texts(calibration, weights)
    return Source.of(name)


def _fall_back(kind: type[_Fallback], source: Source, device: Any, weights: Any = None, **fused_only: Any) -> _Fallback:
    for option, value in fused_only.items():
        if value is not None:
            raise ValueError(f"--{option} needs Octile's fused layers, which {source.model_type} models do not have")
    model = kind(source, weights, device)
    note(f"Octile has no fused layers for {source.model_type}, so transformers' model runs, through octile.models.load")
    return model


def eight_bit_default(source: Source) -> Format | None:
    """The `weights` for a command whose point is 8 bits."""
    return None if source.quantization else "int8"


def bits_in_words(source: Source, weights: str | None = None) -> str:
    """The width of a model's weights: as they are asked for, as they are stored, or else by default."""
    stored = all_schemes(source.quantization) if source.quantization and not weights else []
    formats = [scheme.format for scheme in stored] or [weights or "int8"]
    return " and ".join(sorted({"8" if format in FORMATS else "4" for format in formats})) + " bits"


def default_device() -> torch.device:
    return chosen_device(None)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"


def describe_run(model: str, precision: torch.dtype | str, device: torch.device) -> str:
    return f"{model} in {str(precision).removeprefix('torch.')} on {device_name(device)}"


def import_transformers() -> Any:
    """Import it late: it is optional, and takes seconds that the other commands should not pay."""
    import transformers

    from octile.compat.transformers import register

    register()
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    return transformers


def load_pretrained(auto_class: Any, name: str, **options: Any) -> Any:
    """Load one of transformers' own models, or its configuration."""
    with loading(name):
        loaded = auto_class.from_pretrained(name, trust_remote_code=False, **options)
        if isinstance(loaded, torch.nn.Module):
            for tensor_name, tensor in loaded.named_parameters():
                check_finite(tensor_name, tensor)
    return loaded


def check_finite(name: str, values: torch.Tensor | float) -> None:
    """Finite weights can still overflow, so a command checks each result before it prints or writes it."""
    if not torch.as_tensor(values).isfinite().all():
        raise ValueError(f"there is a NaN or an infinity in {name}")
