"""How a network calls one of its GEMMs, or one layer's experts."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from octile import Gated, Quant, Quantized, Quantized4, gemm, moe, quantize
from octile.checkpoints.reader import Matrix
from octile.checkpoints.scheme import BLOCK
from octile.models._smoothing import ChannelMaxima

Activation = torch.Tensor | Quantized


@dataclass(eq=False)
class Projection:
    """`quant` is how it wants its input, so that the operation before it can write that form directly."""

    weight: torch.Tensor | Quantized | Quantized4  # [K, N]
    bias: torch.Tensor | None
    quant: Quant | None
    dtype: torch.dtype
    input_order: torch.Tensor | None = None
    swiglu: Gated | str = "swiglu"  # the activation for its order of gates and ups
    observer: ChannelMaxima | None = None

    @staticmethod
    def of(matrix: Matrix, dtype: torch.dtype) -> "Projection":
        swiglu: Gated | str = "swiglu" if matrix.interleaved else Gated()
        return Projection(matrix.weight.T, matrix.bias, matrix.inputs, dtype, matrix.input_order, swiglu)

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
            x = _as_input(
                x if self.input_order is None else x.index_select(-1, self.input_order), self.weight, self.quant
            )
        if epilogue.get("quant") is None:
            epilogue.setdefault("out_dtype", self.dtype)
        return gemm(x, self.weight, bias=self.bias, **epilogue)

    def activated(self, x: Activation, activation: Gated | str, reader: "Projection") -> Any:
        """The result after an activation, in the form that `reader` wants.

        A dynamic scale is left to `quantize`, and the activation with it. There it hides under the memory's traffic,
        where in an 8-bit GEMM's epilogue it would keep the tensor cores waiting.
        """
        if reader.quant is None or reader.static_quant is not None:
            return self(x, activation=activation, quant=reader.quant)
        return quantize(self(x), reader.quant, activation=activation)


class Mixture(NamedTuple):
    """The experts of one layer. `gate_up.inputs` is how they want their input."""

    gate_up: Matrix
    down: Matrix
    activation: Gated

    def __call__(self, x: Activation, experts: torch.Tensor, weights: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        gate_up, down, hidden = self.gate_up, self.down, self.down.inputs
        if hidden is not None and hidden.scale is None:  # a scale for a whole row would span the first GEMM's tiles
            hidden = Quant(hidden.dtype, group=BLOCK)
        first, second = (
            each.mT if isinstance(each, torch.Tensor) else each.T for each in (gate_up.weight, down.weight)
        )
        return moe(
            _as_input(x, first, gate_up.inputs) if isinstance(x, torch.Tensor) else x,
            first,
            second,
            experts,
            weights,
            activation=replace(self.activation, interleaved=gate_up.interleaved),
            gate_up_bias=gate_up.bias,
            down_bias=down.bias,
            inputs=hidden,
            out_dtype=dtype,
        )


def _as_input(x: torch.Tensor, weight: torch.Tensor | Quantized | Quantized4, quant: Quant | None) -> Activation:
    """A weight that is quantized alone can meet only 16 bits."""
    if quant is not None:
        return quantize(x, quant)
    return x.bfloat16() if x.dtype == torch.float32 and not isinstance(weight, torch.Tensor) else x


def in_floats(projection: Projection) -> torch.Tensor:
    """Return its `[K, N]` weight, for inputs that are neither reordered nor smoothed."""
    weight, order, quant = projection.weight, projection.input_order, projection.quant
    floats = weight if isinstance(weight, torch.Tensor) else weight.dequantize()
    floats = floats if quant is None or quant.smooth is None else floats * quant.smooth[:, None]
    return (floats if order is None else floats[order.argsort()]).to(projection.dtype)


def joined_heads(attended: Activation) -> Activation:
    """Attention's result as `[tokens, heads * dim]`. A quantized one has its heads joined already."""
    if isinstance(attended, torch.Tensor):
        attended = attended.flatten(-2)
    return attended.flatten(0, 1) if attended.ndim == 3 else attended
