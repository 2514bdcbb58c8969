"""One GEMM of a network: where its weights lie in a checkpoint, and how it is called."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from octile import Quant, Quantized, gemm, quantize
from octile.models._smoothing import ChannelMaxima

Activation = torch.Tensor | Quantized


class Site(NamedTuple):
    """Linear layers of a checkpoint that read the same input, and so run as one GEMM."""

    names: tuple[str, ...]
    outputs: tuple[int, ...]
    inputs: int
    bias: bool = True
    interleaved: bool = False  # their rows alternate, as SwiGLU takes them
    source: str | None = None  # the module whose outputs can absorb this input's smoothing factors
    shared_heads: tuple[int, int] = (1, 1)  # how many heads in a row read one head of `source`, and a head's size


@dataclass(eq=False)
class Projection:
    """`quant` is how it wants its input, so that the operation before it can write that form directly."""

    weight: Activation  # [K, N]
    bias: torch.Tensor | None
    quant: Quant | None
    dtype: torch.dtype
    observer: ChannelMaxima | None = None

    @property
    def static_quant(self) -> Quant | None:
        """`quant`, for an operation whose programs each hold only part of a row.

        A dynamic scale would take it two passes, and `quantize` after a 16-bit result is the faster second pass.
        """
        return self.quant if self.quant is not None and self.quant.scale is not None else None

    def __call__(self, x: Activation, **epilogue: Any) -> Any:
        if isinstance(x, torch.Tensor):
            if self.observer is not None:
                self.observer.observe(x)
            if self.quant is not None:
                x = quantize(x, self.quant)
        if epilogue.get("quant") is None:
            epilogue.setdefault("out_dtype", self.dtype)
        return gemm(x, self.weight, bias=self.bias, **epilogue)

    def activated(self, x: Activation, activation: str, reader: "Projection") -> Any:
        """The result after an activation, in the form that `reader` wants.

        A dynamic scale is left to `quantize`, and the activation with it. There it hides under the memory's traffic,
        where in an 8-bit GEMM's epilogue it would keep the tensor cores waiting.
        """
        if reader.quant is None or reader.static_quant is not None:
            return self(x, activation=activation, quant=reader.quant)
        return quantize(self(x), reader.quant, activation=activation)


def joined_heads(attended: Activation) -> Activation:
    """Attention's result as `[tokens, heads * dim]`. A quantized one has its heads joined already."""
    if isinstance(attended, torch.Tensor):
        attended = attended.flatten(-2)
    return attended.flatten(0, 1) if attended.ndim == 3 else attended
