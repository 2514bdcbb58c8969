"""Q, K and V as a language model's attention received them, and the safetensors file that keeps them.

safetensors is imported late, because it is optional.
"""

from dataclasses import dataclass
from pathlib import Path

import torch

from octile.runtime.files import write_whole

CAPTURE_DTYPE = torch.bfloat16

_FORMAT = "octile-qkv"
_FORMAT_VERSION = "1"
_TENSORS = ("layers", "scales", "q", "k", "v")


@dataclass(frozen=True)
class Capture:
    """One text in some layers of `model`.

    Attributes:
        layers: `[L]`, each layer's number, from 0.
        scales: `[L]`, each layer's factor on q·k.
        q, k, v: `[L, S, H, D]`, after the rotary embedding. K and V may have fewer heads.
    """

    model: str
    layers: torch.Tensor
    scales: torch.Tensor
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor

    def __post_init__(self) -> None:
        for name, tensor in {"q": self.q, "k": self.k, "v": self.v}.items():
            if tensor.ndim != 4 or tensor.dtype != CAPTURE_DTYPE or not tensor.numel():
                raise ValueError(f"{name} is {tensor.dtype} {list(tensor.shape)}, not {CAPTURE_DTYPE} [L, S, H, D]")
            if not tensor.isfinite().all():
                raise ValueError(f"{name} holds a NaN or an infinity")
        layers, tokens, heads, dim = self.q.shape
        kv_heads = self.k.shape[2]
        if (
            not self.layers.shape == self.scales.shape == (layers,)
            or not self.k.shape[:3] == self.v.shape[:3] == (layers, tokens, kv_heads)
            or self.k.shape[3] != dim
            or heads % kv_heads
        ):
            shapes = ", ".join(f"{name} {list(getattr(self, name).shape)}" for name in _TENSORS)
            raise ValueError(f"the shapes do not fit together: {shapes}")

    def __str__(self) -> str:
        layers, tokens, heads, dim = self.q.shape
        return f"{self.model}: {tokens:,} tokens, {layers} layers, {heads}/{self.k.shape[2]} heads of {dim}"


def write_capture(capture: Capture, path: Path) -> None:
    """Write `capture` as safetensors. The file appears whole or not at all."""
    from safetensors.torch import save

    tensors = {name: getattr(capture, name).contiguous() for name in _TENSORS}
    write_whole(path, save(tensors, {"format": _FORMAT, "version": _FORMAT_VERSION, "model": capture.model}))


def read_capture(path: Path) -> Capture:
    """Read a file that `write_capture` wrote. Any other file, or another version of the format, raises ValueError."""
    from safetensors import SafetensorError, safe_open

    try:
        path.open("rb").close()  # safetensors' own errors do not say why a file cannot be opened
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != _FORMAT:
                raise ValueError("it holds other tensors")
            version = metadata.get("version")
            if version == _FORMAT_VERSION:
                return Capture(metadata.get("model", str(path)), *map(file.get_tensor, _TENSORS))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror or error}") from error
    except (SafetensorError, ValueError) as error:
        raise ValueError(f"{path} is not a file of `octile bench accuracy --save`: {error}") from error
    raise ValueError(f"{path} has format version {version}, and this Octile reads version {_FORMAT_VERSION}")
