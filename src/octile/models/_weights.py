"""A checkpoint's tensors, under their stored names. A network is built from them, and holds no copy of its own."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from octile import Quant, Quantized
from octile.checkpoints.compressed_tensors import scheme_of
from octile.checkpoints.scheme import BLOCK, FORMATS, Scheme
from octile.models._projection import Projection, Site

_CHECKED_AT_ONCE = 1 << 20  # values, which are copied to fp32


class Weights:
    """Each tensor is checked, and moves to the device, when it is first asked for.

    Attributes:
        quantization: The `quantization_config` that describes the tensors; empty if they are all floats.
    """

    def __init__(
        self,
        tensors: dict[str, torch.Tensor],
        device: torch.device,
        dtype: torch.dtype,
        quantization: dict[str, Any] | None = None,
    ) -> None:
        self.tensors, self.device, self.dtype = tensors, device, dtype
        self.quantization = quantization or {}
        self._stored_dtypes = {name: tensor.dtype for name, tensor in tensors.items()}

    def stored(self, name: str, *shape: int) -> torch.Tensor:
        """A tensor as it is, wherever it is."""
        if name not in self.tensors:
            raise ValueError(f"the checkpoint has no tensor {name}")
        tensor = self.tensors[name]
        if shape and tensor.shape != shape:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        return tensor

    def check_finite(self) -> None:
        """Quantizing would turn NaN or infinity into ordinary codes, or pass it on to every result."""
        for name, tensor in self.tensors.items():
            if tensor.is_floating_point() and not _is_finite(tensor):
                raise ValueError(f"{name} holds NaN or infinity")

    def check_layers(self, count: int, layer_name: Callable[[int], str]) -> None:
        """Nothing else would notice layers that are left over."""

        def has_layer(index: int) -> bool:
            return any(name.startswith(f"{layer_name(index)}.") for name in self.tensors)

        if has_layer(count):
            raise ValueError(f"num_hidden_layers is {count}, but the checkpoint also has {layer_name(count)}")
        if not has_layer(count - 1):
            raise ValueError(
                f"num_hidden_layers is {count}, but the checkpoint has no tensor {layer_name(count - 1)}.*"
            )

    def floats(self, name: str, *shape: int) -> torch.Tensor:
        """A matrix in the network's dtype; or in fp32 a vector, or scales, whose shape is not given."""
        tensor = self.stored(name, *shape)
        if not tensor.is_floating_point() or tensor.itemsize == 1:
            raise ValueError(f"{name} is {tensor.dtype}, but must be a float of 16 bits or more")
        self.tensors[name] = tensor.to(self.device, self.dtype if len(shape) == 2 else torch.float32)
        if self.tensors[name].dtype == torch.float16 != tensor.dtype and not _is_finite(self.tensors[name]):
            raise ValueError(f"{name} holds values that are too large for {torch.float16}")
        return self.tensors[name]

    def static_scale(self, name: str) -> torch.Tensor:
        """The flattened scales of an activation, which is divided by them."""
        scale = self.floats(name).flatten()
        if not (scale > 0).all():
            raise ValueError(f"{name} must be positive, but holds {scale.min().item()}")
        return scale

    def projection(self, site: Site) -> Projection:
        layers = list(zip(site.names, site.outputs, strict=True))
        _check_alike(site, {self.stored(f"{name}.weight", rows, site.inputs).itemsize == 1 for name, rows in layers})
        _check_alike(site, schemes := {self._scheme(name) for name in site.names})
        bias = _joined([self.floats(f"{name}.bias", rows) for name, rows in layers], site) if site.bias else None
        if (scheme := schemes.pop()) is None:
            matrices = [self.floats(f"{name}.weight", rows, site.inputs) for name, rows in layers]
            return Projection(self._fused(matrices, site).T, bias, None, self.dtype)
        scales, blocks = zip(*(self._weight_scale(name, rows, site, scheme) for name, rows in layers), strict=True)
        codes = self._fused([self.tensors[f"{name}.weight"].to(self.device) for name in site.names], site)
        weight = Quantized(codes, _joined(scales, site), blocks[0])
        return Projection(weight.T, bias, self._input_quant(site, weight, scheme), self.dtype)

    def for_saving(self) -> dict[str, torch.Tensor]:
        """Copies on the CPU, each back in the dtype that it was read in if that is smaller and loses nothing."""
        copies = {}
        for name, tensor in self.tensors.items():
            tensor, stored = tensor.to("cpu", copy=True).contiguous(), self._stored_dtypes.get(name, tensor.dtype)
            if stored.itemsize < tensor.itemsize and torch.equal(tensor.to(stored).to(tensor.dtype), tensor):
                tensor = tensor.to(stored)
            copies[name] = tensor
        return copies

    def _fused(self, matrices: list[torch.Tensor], site: Site) -> torch.Tensor:
        """Join the matrices, and keep views of the result in their place."""
        fused = _joined(matrices, site)
        views = fused.unflatten(0, (-1, len(matrices))).unbind(1) if site.interleaved else fused.split(site.outputs)
        self.tensors.update({f"{name}.weight": view for name, view in zip(site.names, views, strict=True)})
        return fused

    def _scheme(self, name: str) -> Scheme | None:
        """Return what the config says of a layer, having checked that its weight is stored so."""
        scheme, stored = scheme_of(self.quantization, name), self.tensors[f"{name}.weight"].dtype
        codes = stored if stored in FORMATS.values() else None
        if name == "lm_head" and codes is None:  # vLLM's is no Linear, so configs for it need not ignore it
            return None
        if codes != (expected := None if scheme is None else scheme.dtype):
            raise ValueError(f"{name}.weight is {stored}, but quantization_config implies {expected or 'floats'}")
        return scheme

    def _weight_scale(
        self, name: str, rows: int, site: Site, scheme: Scheme
    ) -> tuple[torch.Tensor, tuple[int, int] | None]:
        """A layer's scales and their block, in a form that can be joined to its neighbours'."""
        scale = self.floats(f"{name}.weight_scale")
        blocks = math.ceil(rows / BLOCK), math.ceil(site.inputs / BLOCK)
        shape = {"tensor": (1, 1), "channel": (rows, 1), "block": blocks}[scheme.strategy]
        if shape != ((1, 1) if scale.numel() == 1 else scale.shape):
            raise ValueError(
                f"{name}.weight_scale has shape {list(scale.shape)}, but the strategy {scheme.strategy!r} "
                f"implies {list(shape)}"
            )
        scale = scale.reshape(shape)
        if scheme.strategy != "block":
            return scale.expand(rows, 1).contiguous(), None
        each_row = scale.repeat_interleave(BLOCK, 0)[:rows]
        if site.inputs <= BLOCK:
            return each_row, None
        if site.interleaved or any(outputs % BLOCK for outputs in site.outputs[:-1]):  # joining breaks up the blocks
            return each_row, (1, BLOCK)
        return scale, (BLOCK, BLOCK)

    def _input_quant(self, site: Site, weight: Quantized, scheme: Scheme) -> Quant:
        if weight.block is not None:
            return Quant(weight.dtype, group=BLOCK)
        if scheme.static_input:  # the layers saw the same input, so their scales differ by rounding at most
            scales = torch.cat([self.static_scale(f"{name}.input_scale") for name in site.names])
            if len(scales) != len(site.names):
                raise ValueError(f"the input_scale of {' and '.join(site.names)} must be one number for each layer")
            return Quant(weight.dtype, scale=scales.max())
        if scheme.smoothed and site.source is None:
            return Quant(weight.dtype, smooth=self.floats(f"{site.names[0]}.input_smooth", site.inputs))
        return Quant(weight.dtype)


def _is_finite(tensor: torch.Tensor) -> bool:
    """The extremes tell, and are faster to find than a flag for each value."""
    parts = tensor.flatten().split(_CHECKED_AT_ONCE)
    return all(math.isfinite(extreme) for part in parts if len(part) for extreme in part.float().aminmax())


def _check_alike(site: Site, kinds: Collection[object]) -> None:
    if len(kinds) > 1:
        raise ValueError(f"{' and '.join(site.names)} run as one GEMM, so they must be quantized in the same way")


def _joined(parts: Sequence[torch.Tensor], site: Site) -> torch.Tensor:
    if len(parts) == 1:
        return parts[0]
    return torch.stack(list(parts), dim=1).flatten(0, 1) if site.interleaved else torch.cat(list(parts))
