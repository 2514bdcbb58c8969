"""A weight in 8 or 4 bits and its bias, as a module: how they are rounded, moved and saved."""

import inspect
import traceback
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import nn

from octile import Quant, Quantized, Quantized4, quantize
from octile.checkpoints.scheme import FORMATS
from octile.models._smoothing import Format
from octile.models._weight4 import Weight4
from octile.operands import formats4
from octile.operands.checks import check_choice

FormatName = Format | Literal["int4", "mxfp4", "nvfp4"]
FORMAT_NAMES = (*FORMATS, *formats4.FORMATS)

_REBUILDING_PACKAGES = ("transformers", "diffusers", "huggingface_hub")  # they build a model from its config to load it


class QuantizedLayer(nn.Module):
    """Holds a copy of a float weight, `[N, K]` or a stack `[E, N, K]`, with the options that `Linear` describes."""

    codes: torch.Tensor
    scale: torch.Tensor
    bias: torch.Tensor | None
    smooth: torch.Tensor | None
    weight4: Weight4
    bits = 8  # also in the pickles that were made before there was a choice

    @torch.no_grad()
    def __init__(
        self,
        floats: torch.Tensor,
        bias: torch.Tensor | None,
        weights: FormatName | Quantized4,
        group: int | None,
        smooth: torch.Tensor | None = None,
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = floats.shape[-2:]
        self.bits = checked_bits(weights, group, "smooth", smooth)
        if isinstance(weights, Quantized4) or self.bits == 4:
            self.weight4 = Weight4(_in_4_bits(floats, weights, group), floats.device)
        else:
            self._keep_in_8_bits(floats, FORMATS[weights], smooth)
        self.register_buffer("bias", None if bias is None else bias.to(torch.float32, copy=True))

    def _keep_in_8_bits(self, floats: torch.Tensor, dtype: torch.dtype, smooth: torch.Tensor | None) -> None:
        if smooth is not None:
            if smooth.shape != (self.in_features,) or not (smooth.isfinite() & (smooth > 0)).all():
                raise ValueError(f"smooth must hold {self.in_features} finite positive factors, one for each input")
            smooth = smooth.to(floats.device, torch.float32, copy=True)
        quant = Quant(dtype, smooth=None if smooth is None else 1 / smooth)

        def rounded(matrix: torch.Tensor) -> tuple[Any, ...]:
            weight = quantize(matrix, quant)
            return weight.data, weight.scale

        codes, scale = _by_matrix(rounded, floats)
        self.register_buffer("codes", codes)
        self.register_buffer("scale", scale)
        self.register_buffer("smooth", smooth)

    @property
    def weight(self) -> Quantized | Quantized4:
        """`[..., out_features, in_features]`, after smoothing."""
        return self.weight4.value if self.bits == 4 else Quantized(self.codes, self.scale)

    def float_input(self, x: torch.Tensor) -> torch.Tensor:
        """x in a dtype that the weight can meet: 4 bits need one of 16."""
        return x.bfloat16() if self.bits == 4 and x.dtype == torch.float32 else x

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return sizes if self.bits == 4 else f"{sizes}, dtype={self.codes.dtype}"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Refuse `save_pretrained`, whose checkpoint would load with a random float layer in this one's place.

        A layer does not know which model holds it, and `save_pretrained` has no hook, so only the stack can tell.
        """
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if frame.f_code.co_name == "save_pretrained" and package in _REBUILDING_PACKAGES:
                kind = "Linear" if self.weight.ndim == 2 else "stack of experts"
                raise ValueError(
                    f"{prefix.removesuffix('.')} is a quantized {kind} from swap_linears, which {package} could not "
                    "load again; call save_pretrained before swap_linears, or keep the swapped model with torch.save"
                )
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """Follow a module to another device, but not to another dtype: `half()` would expand fp8 codes."""

        def move(tensor: torch.Tensor) -> torch.Tensor:
            changed = fn(tensor)
            return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

        return super()._apply(move, recurse)


def checked_bits(weights: FormatName | Quantized4, group: int | None, smoothing_name: str, smoothing: Any) -> int:
    is_named = not isinstance(weights, Quantized4)
    if is_named:
        check_choice("weights", weights, FORMAT_NAMES)
    bits = 8 if weights in FORMATS else 4
    if group is not None and not (is_named and bits == 4):
        raise ValueError(f"group is for the name of a 4-bit format, but weights is {weights!r}")
    if smoothing is not None and bits == 4:
        raise ValueError(f"{smoothing_name} is for 8-bit inputs, but weights is {weights!r}, which keeps them in 16")
    return bits


def _in_4_bits(floats: torch.Tensor, weights: str | Quantized4, group: int | None) -> Quantized4:
    if isinstance(weights, str):
        parts = _by_matrix(lambda matrix: Quantized4.from_float(matrix, weights, group=group).unpack(), floats)
        return Quantized4(*parts[:2], format=weights, global_scale=parts[3])
    if weights.transposed or weights.shape != floats.shape:
        raise ValueError(f"weights must have the layer's shape {list(floats.shape)} and be no .T, but is {weights!r}")
    return weights


def _by_matrix(rounded: Callable[[torch.Tensor], tuple[Any, ...]], floats: torch.Tensor) -> tuple[Any, ...]:
    """Round a stack one matrix at a time, because rounding may take several fp32 copies of what it is given."""
    if floats.ndim == 2:
        return rounded(floats)
    return tuple(None if parts[0] is None else torch.stack(parts) for parts in zip(*map(rounded, floats), strict=True))
