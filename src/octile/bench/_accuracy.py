"""What each 8-bit mode costs in accuracy, on a real model's Q, K and V."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from octile import attention
from octile.bench._capture import Capture
from octile.bench._scaling import TENSORRT_PROBS_SCALE, Granularity, Scaling

_DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "int8": torch.int8}


@dataclass(frozen=True)
class Mode:
    """How Q, K and V are stored, None meaning bf16, and the options of `attention`. The output is always bf16."""

    name: str
    scalings: tuple[Scaling | None, Scaling | None, Scaling | None] = (None, None, None)
    options: Mapping[str, Any] = field(default_factory=dict)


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
            q, k, v = (
                tensor if scaling is None else scaling.quantize(tensor)
                for tensor, scaling in zip(layer, mode.scalings, strict=True)
            )
            yield attention(q, k, v, scale=scale, causal=True, **mode.options)
