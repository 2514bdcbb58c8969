"""What encoders and decoders share: the way from a checkpoint to a quantized network, and back to a folder."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch

from octile.checkpoints import compressed_tensors
from octile.checkpoints.description import check_site
from octile.checkpoints.reader import Weights, check_finite
from octile.checkpoints.scheme import FORMATS
from octile.checkpoints.sites import ExpertsSite, Site
from octile.models._progress import tracked
from octile.models._projection import Projection
from octile.models._quantizing import WeightFormat, check_format, describe, format_to_round_to, quantize_sites
from octile.models._smoothing import ChannelMaxima
from octile.models._source import Source, check_new_folder, load_tokenizer, loading, write_folder
from octile.models._tokens import Tokens, batches, checked_texts

Device = torch.device | str | int | None

_CALIBRATION_BATCH_TOKENS = 4_096


def chosen_device(device: Device) -> torch.device:
    """By default the current GPU, if there is one."""
    try:
        return torch.empty(
            0, device=("cuda" if torch.cuda.is_available() else "cpu") if device is None else device
        ).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use the device {device!r}: {error}") from error


def sixteen_bits(config: Any) -> torch.dtype:
    """The dtype on a GPU of a model whose values may need bf16's range."""
    return torch.float16 if config.dtype == torch.float16 else torch.bfloat16


class Model(ABC):
    """A loaded model.

    Attributes:
        device: Where it runs.
        dtype: Of whatever is not quantized: fp32 on the CPU, and 16 bits on a GPU.
        tokenizer: transformers' tokenizer.
    """

    _MODEL_TYPES: ClassVar[tuple[str, ...]]

    @torch.no_grad()
    def __init__(
        self,
        name: str | os.PathLike[str],
        weights: WeightFormat | None,
        calibration: Iterable[str] | None,
        device: Device,
    ) -> None:
        check_format(weights)
        texts = None if calibration is None else calibration_texts(calibration, weights)
        self.device = chosen_device(device)
        self._source = source = Source.of(name)
        source.check(self._MODEL_TYPES)
        weights = format_to_round_to(source, weights, calibrates=texts is not None)
        with loading(source.name):
            self._configure()
            for site in self._sites():
                check_site(source.quantization, site)
            description = weights and describe(weights, self._sites(), self._float_layers(), source.model_type)
        self.tokenizer = load_tokenizer(source.name, source.commit)
        self.dtype = torch.float32 if self.device.type == "cpu" else self._gpu_dtype()
        with loading(source.name):
            self._files = source.small_files()
            self._weights = Weights(source.read_tensors(), self.device, self.dtype, source.quantization)
            check_finite(self._weights.tensors)
            compressed_tensors.check_tensors(self._weights.tensors, source.quantization)
            self._see_tensors()
        if description:
            maxima = {} if texts is None else self._calibrate(texts)
            quantize_sites(self._weights, self._sites(), description, maxima)
        self._network = self._build()

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write the model and its tokenizer to a new or empty folder. A failure leaves nothing behind.

        Quantized weights are stored as they are: in the format that they came in, or else in compressed-tensors'.
        """
        check_new_folder(Path(folder))
        quantization = self._weights.quantization
        settings = self._source.settings | ({"quantization_config": quantization} if quantization else {})
        files = self._files | {"config.json": json.dumps(settings, indent=2).encode() + b"\n"}
        write_folder(Path(folder), files, self._weights.for_saving())

    def _calibrate(self, texts: list[str]) -> dict[Site, torch.Tensor]:
        """Run the texts through the float network, and return the maxima of each GEMM's input."""
        network = self._build()
        projections: dict[Site, Projection] = network.projections
        observers = {site: ChannelMaxima() for site in projections if site.smoothed}
        for site, observer in observers.items():
            projections[site].observer = observer
        for batch in tracked(batches(self._tokenize(texts), _CALIBRATION_BATCH_TOKENS), "Calibrating"):
            self._read(network, batch)
        maxima = {site: observer.values for site, observer in observers.items() if observer.values is not None}
        for site, values in maxima.items():
            if not values.isfinite().all():
                raise ValueError(f"during calibration in {self.dtype}, the input of {site.names[0]} was not finite")
        return maxima

    @abstractmethod
    def _configure(self) -> None:
        """Read the source's small files, and refuse what cannot be run."""

    @abstractmethod
    def _gpu_dtype(self) -> torch.dtype: ...

    @abstractmethod
    def _see_tensors(self) -> None:
        """Refuse tensors that the config does not account for."""

    @abstractmethod
    def _sites(self) -> Sequence[Site | ExpertsSite]:
        """The GEMMs that are quantized."""

    @abstractmethod
    def _float_layers(self) -> Sequence[str]:
        """The other linear layers, as compressed-tensors matches names."""

    @abstractmethod
    def _build(self) -> Any:
        """A network on the weights as they are now."""

    @abstractmethod
    def _tokenize(self, texts: list[str]) -> list[Tokens]: ...

    @abstractmethod
    def _read(self, network: Any, batch: list[Tokens]) -> torch.Tensor:
        """Run a network's layers over a batch, and return each token's vector."""


def calibration_texts(calibration: Iterable[str], weights: WeightFormat | None) -> list[str]:
    texts = [text for text in checked_texts("calibration", calibration) if text.strip()]
    if weights not in FORMATS:
        raise ValueError("calibration serves only weights and inputs in 8 bits; give weights as 'int8' or 'fp8'")
    if not texts:
        raise ValueError("calibration holds no text; give some, or None")
    return texts
