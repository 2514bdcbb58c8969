"""The reader of every checkpoint: from tensors under their stored names to the operands of GEMMs, and back.

safetensors maps its files, so a tensor takes memory only once it is asked for. Codes stay in their 8 or 4 bits.
"""

import math
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octile.checkpoints.description import AnyScheme, scheme_of
from octile.checkpoints.scheme import BLOCK, Scheme
from octile.checkpoints.sites import Site
from octile.checkpoints.weight_only import WeightOnlyScheme, check_extents, pack, unpack
from octile.operands.quant import Quant
from octile.operands.quantized import Quantized
from octile.operands.quantized4 import Quantized4

_CHECKED_AT_ONCE = 1 << 20  # values, which are copied to fp32
# Writers of fp8 differ in these names, but every one of the scales multiplies its codes.
_WEIGHT_SCALES, _INPUT_SCALES = ("weight_scale", "weight_scale_inv"), ("input_scale", "activation_scale")
CODE_SCALES = (*_WEIGHT_SCALES, "scales")  # a layer that has one of these is quantized
_PACKED_CODES = ("weight_packed", "qweight")
_SMALL_PARTS = (
    *_INPUT_SCALES,
    *("input_smooth", "input_zero_point", "weight_zero_point", "weight_global_scale", "weight_shape"),
    *("g_idx", "weight_g_idx"),
)

Store = Callable[[Any, Tensor | None], dict[str, Tensor]]


class Matrix(NamedTuple):
    """The operands of one GEMM, whose result is `x[..., input_order] @ weight.T + bias`."""

    weight: Tensor | Quantized | Quantized4  # [N, K], or [E, N, K] for experts
    bias: Tensor | None
    inputs: Quant | None = None  # how x is quantized
    input_order: Tensor | None = None
    interleaved: bool = False  # gates and ups alternate
    store: Store | None = None  # gives the checkpoint's tensors for a quantized weight and its bias


class Weights:
    """Each tensor is checked, and moves to the device, when it is first asked for. Nothing is held twice.

    Attributes:
        tensors: By their stored names. Floats stay here, and a quantized layer's tensors leave with its `Matrix`.
        quantization: The `quantization_config` that describes the tensors; empty if they are all floats.
        taken: Each matrix whose tensors have left.
    """

    def __init__(
        self,
        tensors: dict[str, Tensor],
        device: torch.device,
        dtype: torch.dtype,
        quantization: dict[str, Any] | None = None,
    ) -> None:
        self.tensors, self.device, self.dtype = tensors, device, dtype
        self.quantization = quantization or {}
        self.taken: list[Matrix] = []
        self._stored_dtypes = {name: tensor.dtype for name, tensor in tensors.items()}

    def stored(self, name: str, *shape: int) -> Tensor:
        """A tensor as it is, wherever it is."""
        if name not in self.tensors:
            raise ValueError(f"the checkpoint has no tensor {name}")
        tensor = self.tensors[name]
        if shape and tensor.shape != shape:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        return tensor

    def take(self, name: str, dtype: torch.dtype | None, *shape: int) -> Tensor:
        """Remove a tensor of this dtype, or of any float one, and return it on the device."""
        tensor = self.stored(name, *shape)
        if (tensor.dtype != dtype) if dtype else not _is_wide_float(tensor):
            raise ValueError(f"{name} is {tensor.dtype}, but quantization_config implies {dtype or 'floats'}")
        return self.tensors.pop(name).to(self.device)

    def check_layers(self, count: int, layer_name: Callable[[int], str], unused: int = 0) -> None:
        """Nothing else would notice layers that are left over. The config accounts for `unused` more."""

        def has_layer(index: int) -> bool:
            return any(name.startswith(f"{layer_name(index)}.") for name in self.tensors)

        if has_layer(count + unused):
            raise ValueError(f"num_hidden_layers is {count}, but the checkpoint also has {layer_name(count + unused)}")
        if not has_layer(count - 1):
            raise ValueError(
                f"num_hidden_layers is {count}, but the checkpoint has no tensor {layer_name(count - 1)}.*"
            )

    def floats(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """A matrix or a stack in the network's dtype; or in fp32 a vector, or scales, whose shape is not given."""
        tensor = self.stored(name, *shape)
        if not _is_wide_float(tensor) and tensor.dtype != torch.float8_e8m0fnu:
            raise ValueError(f"{name} is {tensor.dtype}, but must be a float of 16 bits or more")
        self.tensors[name] = tensor.to(self.device, dtype or (self.dtype if len(shape) >= 2 else torch.float32))
        if self.tensors[name].dtype == torch.float16 != tensor.dtype and not _is_finite(self.tensors[name]):
            raise ValueError(f"{name} holds values that are too large for {torch.float16}")
        return self.tensors[name]

    def static_scale(self, name: str) -> Tensor:
        """The flattened scales of an activation, which is divided by them."""
        scale = self.floats(name).flatten()
        if not (scale > 0).all():
            raise ValueError(f"{name} must be positive, but holds {scale.min().item()}")
        return scale

    def matrix(self, site: Site) -> Matrix:
        """Read and join a site's layers. A quantized site can be read only once."""
        matrix = self.unlisted_matrix(site)
        if matrix.store is not None:
            self.taken.append(matrix)
        return matrix

    def unlisted_matrix(self, site: Site) -> Matrix:
        """`matrix`, for a caller that joins the result to others, and lists the whole in `taken`."""
        for name, rows in site.layers:
            if self.has_floats(name):
                self.stored(f"{name}.weight", rows, site.inputs)
        check_alike(site.names, {self.has_floats(name) for name in site.names})
        check_alike(site.names, schemes := {self.scheme(name) for name in site.names})
        if isinstance(scheme := schemes.pop(), WeightOnlyScheme):
            site = site._replace(interleaved=False)  # a word may pack several rows
        likes = self._likes(site, ("bias", *_WEIGHT_SCALES))
        bias = site.joined([self.floats(f"{name}.bias", rows) for name, rows in site.layers]) if site.bias else None
        if scheme is None:
            weight = site.joined([self.floats(f"{name}.weight", rows, site.inputs) for name, rows in site.layers])
            self.keep_views(site, weight)
            return Matrix(weight, bias, interleaved=site.interleaved)
        matrix = self._in_8_bits(site, scheme) if isinstance(scheme, Scheme) else self._weight_only(site, scheme)
        small = {name: self.tensors.pop(name).clone() for name in self._likes(site, _SMALL_PARTS)}
        for name in likes:
            self.tensors.pop(name, None)
        store = partial(_stored, site, scheme, matrix.input_order, likes, small)
        return matrix._replace(bias=bias, interleaved=site.interleaved, store=store)

    def keep_views(self, site: Site, weight: Tensor) -> None:
        """Keep views of a joined float weight in place of its layers' own tensors."""
        self.tensors.update({f"{name}.weight": view for name, view in zip(site.names, site.parts(weight), strict=True)})

    def has_floats(self, layer: str) -> bool:
        weight = self.tensors.get(f"{layer}.weight")
        return weight is not None and _is_wide_float(weight)

    def scheme(self, layer: str) -> AnyScheme | None:
        """Return what the config says of a layer, or None for floats.

        Writers often fail to list what they leave alone, so a float weight that has no scale is taken as it is.
        """
        if self.has_floats(layer) and not any(f"{layer}.{part}" in self.tensors for part in CODE_SCALES):
            return None
        scheme = scheme_of(self.quantization, layer)
        for part in ("weight", *_PACKED_CODES) if scheme is None else ():
            if (codes := self.tensors.get(f"{layer}.{part}")) is not None and not _is_wide_float(codes):
                raise ValueError(f"{layer}.{part} is {codes.dtype}, but quantization_config implies floats")
        return scheme

    def for_saving(self) -> dict[str, Tensor]:
        """Copies on the CPU, each back in the dtype that it was read in if that is smaller and loses nothing."""
        copies = {name: _saved_copy(tensor) for name, tensor in self.tensors.items()}
        for matrix in self.taken:
            copies |= stored_tensors(matrix)
        for name, tensor in copies.items():
            stored = self._stored_dtypes.get(name, tensor.dtype)
            if stored.itemsize < tensor.itemsize and torch.equal(tensor.to(stored).to(tensor.dtype), tensor):
                copies[name] = tensor.to(stored)
        return copies

    def _likes(self, site: Site, parts: Collection[str]) -> dict[str, Tensor]:
        """Return the shape and dtype of each of these parts that the layers have, as a meta tensor."""
        names = (f"{name}.{part}" for name in site.names for part in parts)
        return {name: self.tensors[name].to("meta") for name in names if name in self.tensors}

    def _either(self, layer: str, parts: tuple[str, ...]) -> str:
        return next((name for part in parts if (name := f"{layer}.{part}") in self.tensors), f"{layer}.{parts[0]}")

    def _in_8_bits(self, site: Site, scheme: Scheme) -> Matrix:
        codes = [self.take(f"{name}.weight", scheme.dtype, rows, site.inputs) for name, rows in site.layers]
        scales, blocks = zip(*(self._weight_scale(name, rows, site, scheme) for name, rows in site.layers), strict=True)
        weight = Quantized(site.joined(codes), site.joined(scales), blocks[0])
        return Matrix(weight, None, self._input_quant(site, weight, scheme))

    def _weight_scale(self, name: str, rows: int, site: Site, scheme: Scheme) -> tuple[Tensor, tuple[int, int] | None]:
        """A layer's scales and their block, in a form that can be joined to its neighbours'."""
        scale = self.floats(name := self._either(name, _WEIGHT_SCALES))
        blocks = math.ceil(rows / BLOCK), math.ceil(site.inputs / BLOCK)
        shape = {"tensor": (1, 1), "channel": (rows, 1), "block": blocks}[scheme.strategy]
        if shape != ((1, 1) if scale.numel() == 1 else scale.shape):
            raise ValueError(
                f"{name} has shape {list(scale.shape)}, but the strategy {scheme.strategy!r} implies {list(shape)}"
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
            scales = torch.cat([self.static_scale(self._either(name, _INPUT_SCALES)) for name in site.names])
            if len(scales) != len(site.names):
                raise ValueError(f"the input_scale of {' and '.join(site.names)} must be one number for each layer")
            return Quant(weight.dtype, scale=scales.max())
        if scheme.smoothed and site.source is None:
            return Quant(weight.dtype, smooth=self.floats(f"{site.names[0]}.input_smooth", site.inputs))
        return Quant(weight.dtype)

    def _weight_only(self, site: Site, scheme: WeightOnlyScheme) -> Matrix:
        layers = " and ".join(site.names)
        for name, rows in site.layers:
            check_extents(scheme, name, rows, site.inputs)
            zero = self.tensors.get(f"{name}.weight_zero_point")
            if scheme.zero is None and zero is not None and zero.dtype == torch.int32:
                raise ValueError(f"the config says that {name} is symmetric, but it has a weight_zero_point")
        tensors = {}
        for grid in scheme.grids:
            parts = [self.take(f"{x}.{grid.name}", grid.dtype, *grid.shape(n, site.inputs)) for x, n in site.layers]
            tensors[grid.name] = torch.cat(parts, int(grid.transposed))
        if part := scheme.global_divisor:
            tensors[part] = torch.cat([self.static_scale(f"{name}.{part}") for name in site.names])
        if (part := scheme.group_index) and any(f"{name}.{part}" in self.tensors for name in site.names):
            first, *others = (self.stored(f"{name}.{part}", site.inputs) for name in site.names)
            if not all(torch.equal(first, other) for other in others):
                raise ValueError(f"{layers} run as one GEMM, but differ in {part}; Octile needs one act-order")
            tensors[part] = first.to(self.device)
        weight, order = unpack(scheme, tensors, layers)
        return Matrix(weight, None, input_order=order)


def stored_tensors(matrix: Matrix) -> dict[str, Tensor]:
    """Return copies on the CPU of the tensors that a quantized matrix was read from."""
    assert matrix.store is not None
    return {name: _saved_copy(tensor) for name, tensor in matrix.store(matrix.weight, matrix.bias).items()}


def _stored(
    site: Site,
    scheme: AnyScheme,
    order: Tensor | None,
    likes: Mapping[str, Tensor],
    small: Mapping[str, Tensor],
    weight: Any,
    bias: Tensor | None,
) -> dict[str, Tensor]:
    """A `Store` for a site. Only the small tensors were kept, and the rest come from the weight itself."""
    parts: dict[str, Any] = {} if bias is None else {"bias": site.parts(bias)}
    if isinstance(scheme, WeightOnlyScheme):
        packed = pack(scheme, weight, order)
        for grid in scheme.grids:
            parts[grid.name] = packed[grid.name].split([n // grid.rows for n in site.outputs], int(grid.transposed))
    else:
        each_row = weight.scale.repeat_interleave(weight.block[0] if weight.block else 1, 0)[: len(weight.data)]
        step = {"tensor": len(each_row), "channel": 1, "block": BLOCK}[scheme.strategy]
        scale_name = next(part for part in _WEIGHT_SCALES if f"{site.names[0]}.{part}" in likes)
        parts |= {"weight": site.parts(weight.data), scale_name: [part[::step] for part in site.parts(each_row)]}
    tensors = {f"{x}.{part}": each for part, all_ in parts.items() for x, each in zip(site.names, all_, strict=True)}
    for name in tensors.keys() & likes.keys():
        tensors[name] = tensors[name].reshape(likes[name].shape).to(likes[name].dtype)
    return tensors | dict(small)


def check_finite(tensors: Mapping[str, Tensor]) -> None:
    """Quantizing would turn NaN or infinity into ordinary codes, or pass it on to every result."""
    for name, tensor in tensors.items():
        if tensor.dtype == torch.uint8 and name.endswith(("_scale", "_scales")):
            tensor = tensor.view(torch.float8_e8m0fnu)
        if tensor.is_floating_point() and not _is_finite(tensor):
            raise ValueError(f"{name} holds NaN or infinity")


def is_quantized_part(name: str, tensor: Tensor) -> bool:
    """Whether a checkpoint's tensor holds codes, or the scales of some."""
    is_8_bits = tensor.itemsize == 1 and tensor.dtype != torch.bool
    return is_8_bits or name.rpartition(".")[2] in (*_PACKED_CODES, *_WEIGHT_SCALES)


def check_alike(names: Collection[str], kinds: Collection[object]) -> None:
    if len(kinds) > 1:
        raise ValueError(f"{' and '.join(names)} run as one GEMM, so they must be quantized in the same way")


def _is_wide_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize > 1


def _is_finite(tensor: Tensor) -> bool:
    """The extremes tell, and are faster to find than a flag for each value."""
    parts = tensor.detach().flatten().split(_CHECKED_AT_ONCE)
    return all(math.isfinite(extreme) for part in parts if len(part) for extreme in part.float().aminmax())


def _saved_copy(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True).contiguous()
