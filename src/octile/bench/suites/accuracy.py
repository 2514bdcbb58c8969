"""What each 8-bit mode of attention costs in accuracy, on Q, K and V that were captured from a language model.

A capture is kept in a safetensors file. safetensors is imported late, because it is optional.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from octile import PagedCache, attention, paged_attention
from octile.bench.harness.numerics import TENSORRT_PROBS_SCALE, Granularity, Scaling
from octile.runtime.files import write_whole

CAPTURE_DTYPE = torch.bfloat16

_DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "int8": torch.int8}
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


@dataclass(frozen=True)
class Mode:
    """How Q, K and V are stored, None meaning bf16, and the options of `attention`. The output is always bf16.

    With `cache`, the options of `PagedCache.empty`, K and V are written to a cache that `paged_attention` reads.
    """

    name: str
    scalings: tuple[Scaling | None, Scaling | None, Scaling | None] = (None, None, None)
    options: Mapping[str, Any] = field(default_factory=dict)
    cache: Mapping[str, Any] | None = None


def _all_three(name: str, per: Granularity) -> Mode:
    scaling = Scaling(_DTYPES[name], per)
    return Mode(f"{name} Q, K, V per {per}", (scaling, scaling, scaling))


def _two_of_three(name: str) -> list[Mode]:
    per_token, per_channel = Scaling(_DTYPES[name], "token"), Scaling(_DTYPES[name], "channel")
    return [
        Mode(f"{name} Q, K per token", (per_token, per_token, None)),
        Mode(f"{name} K, V per token", (None, per_token, per_token)),
        Mode(f"{name} K per token, V per channel", (None, per_token, per_channel)),
    ]


_GRANULARITIES: tuple[Granularity, ...] = ("tensor", "head", "token")

MODES = (
    Mode("bf16"),
    *(_all_three(name, per) for name in _DTYPES for per in _GRANULARITIES),
    *_two_of_three("e4m3"),
    *_two_of_three("int8"),
    *(Mode(f"compute={name}", options={"compute": _DTYPES[name]}) for name in ("int8", "e4m3")),
    *(
        Mode(f"compute={name}, hadamard", options={"compute": _DTYPES[name], "hadamard": True})
        for name in ("int8", "e4m3")
    ),
    *(
        Mode(f"{name} cache" + ", hadamard" * hadamard, cache={"dtype": _DTYPES[name], "hadamard": hadamard})
        for name in ("int8", "e4m3")
        for hadamard in (False, True)
    ),
    Mode(
        "int8 per tensor, probs_scale=1/127",
        _all_three("int8", "tensor").scalings,
        {"probs_scale": TENSORRT_PROBS_SCALE},
    ),
)


class Comparison:
    """A capture on one device, beside its causal attention in fp32.

    Every layer has the same shapes and strides, so a mode compiles once.
    """

    def __init__(self, capture: Capture, device: torch.device) -> None:
        operands = (tensor.to(device).split(1) for tensor in (capture.q, capture.k, capture.v))
        self._operands = list(zip(*operands, strict=True))
        self._scales = capture.scales.tolist()
        self._expected = [
            attention(*(tensor.float() for tensor in layer), scale=scale, causal=True, backend="reference")
            for layer, scale in zip(self._operands, self._scales, strict=True)
        ]

    def errors(self, mode: Mode) -> torch.Tensor:
        """Return each layer's `‖out − expected‖ / ‖expected‖`, on the device's default back end."""
        pairs = zip(self._outputs(mode), self._expected, strict=True)
        return torch.stack([(out - expected).norm() / expected.norm() for out, expected in pairs]).cpu()

    def _outputs(self, mode: Mode) -> Iterator[torch.Tensor]:
        for layer, scale in zip(self._operands, self._scales, strict=True):
            if mode.cache is not None:
                yield _through_cache(layer[0], layer[1], layer[2], scale=scale, cache_options=mode.cache)
                continue
            q, k, v = (
                tensor if scaling is None else scaling.quantize(tensor)
                for tensor, scaling in zip(layer, mode.scalings, strict=True)
            )
            yield attention(q, k, v, scale=scale, causal=True, **mode.options)


def _through_cache(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *, scale: float, cache_options: Mapping[str, Any]
) -> torch.Tensor:
    """Causal attention of one sequence over a cache whose pages hold one token each."""
    _, tokens, heads, dim = k.shape
    cache = PagedCache.empty(tokens, 1, heads, dim, v_dim=v.shape[3], device=k.device, **cache_options)
    slots = torch.arange(tokens, device=k.device)
    cache.write(k[0], v[0], slots)
    return paged_attention(q, cache, slots[None], slots[-1:] + 1, scale=scale, causal=True)
