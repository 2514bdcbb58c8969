"""Layers that quantize their weights alone: how a checkpoint packs their tensors, and the weight that those stand for.

Every format stores the same three things, which are codes, scales and perhaps zero points. Each is a grid over the
`[N, K]` weight, so a format is a `WeightOnlyScheme` that names its grids, and one reader unpacks them all.
"""

from collections.abc import Mapping
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octile.checkpoints.scheme import FORMATS, check_option
from octile.operands import formats4, kernel_order
from octile.operands.quantized import Quantized
from octile.operands.quantized4 import Quantized4

WORD_BITS = 32


class Grid(NamedTuple):
    """A stored tensor, each element of which covers `rows` × `columns` of the weight."""

    name: str
    dtype: torch.dtype | None  # None for any float. int32 words pack several values each, from the low bits up
    rows: int = 1
    columns: int | None = 1  # None for all of K
    transposed: bool = False  # K is its first axis
    places: tuple[int, ...] | None = None  # of a word's values, if they are not in order
    excess: int = 0  # to add to each word

    def shape(self, rows: int, depth: int) -> tuple[int, int]:
        """Return its shape for a weight of `[rows, depth]`."""
        extents = rows // self.rows, depth // (self.columns or depth)
        return extents[::-1] if self.transposed else extents


class WeightOnlyScheme(NamedTuple):
    """How one linear layer's weight is quantized and stored. Its inputs stay in 16 bits."""

    format: str  # one of `Quantized4`'s, "int8" or "fp8"
    codes: Grid
    scale: Grid
    zero: Grid | None = None
    symmetric: bool = True  # GPTQ stores zero points even then
    global_divisor: str | None = None  # the tensor of one element by which nvfp4's scales are divided
    group_index: str | None = None  # the `[K]` tensor that gives each column's group
    reordered: bool = False  # a group's columns need not be neighbours, which is called act-order
    shape_record: str | None = None  # the `[2]` tensor that repeats N and K

    @property
    def grids(self) -> list[Grid]:
        return [grid for grid in (self.codes, self.scale, self.zero) if grid is not None]


class Unpacked(NamedTuple):
    """The layer's output is `gemm(x[..., input_order], weight.T)`."""

    weight: Quantized | Quantized4  # [N, K]
    input_order: Tensor | None  # None if the columns are in order


def integer_format(name: str, bits: int, symmetric: bool) -> str:
    """Return the format of integer codes, or refuse them. `name` is what the config calls their width."""
    check_option(name, bits, [4, 8])
    check_option("whether the codes are symmetric", symmetric, [True, False])
    if bits == 8 and not symmetric:
        raise ValueError(f"{name} is 8 and the codes are not symmetric, but Octile supports zero points only in 4 bits")
    return f"int{bits}"


def integer_group(name: str, size: Any) -> int | None:
    """Return the columns that share a scale, or refuse them. Configs write −1 for all of K, and we write None."""
    check_option(name, size, [*formats4.FORMATS["int4"].groups, -1])
    return None if size == -1 else size


def check_extents(scheme: WeightOnlyScheme, layer: str, rows: int, depth: int) -> None:
    """Refuse a matrix, or one rank's part of it, that ends inside a word or a group."""
    for grid in scheme.grids:
        for extent, unit, what in ((rows, grid.rows, "rows"), (depth, grid.columns or depth, "columns")):
            if extent % unit:
                raise ValueError(
                    f"each element of {layer}.{grid.name} covers {unit} {what}, and Octile needs whole ones, but "
                    f"the matrix, or its part under tensor parallelism, has {extent}"
                )


def unpack(scheme: WeightOnlyScheme, tensors: Mapping[str, Tensor], layer: str, first_column: int = 0) -> Unpacked:
    """Return the weight that a layer's tensors stand for. The result may share memory with them.

    Args:
        tensors: By their names inside the layer. They may be several matrices joined along N.
        layer: The layer's name, for errors.
        first_column: Where these tensors start, if they are a part of K.
    """
    bits = 8 if scheme.format in FORMATS else 4
    codes, scale = (_read(grid, tensors[grid.name], bits) for grid in (scheme.codes, scheme.scale))
    zero = None if scheme.zero is None else _read(scheme.zero, tensors[scheme.zero.name], bits)
    if scheme.zero is not None and zero is not None and scheme.symmetric:
        # Only their being equal is checked: some writers state the wrong version of GPTQ, which shifts them all by 1.
        if zero.min() != zero.max():
            raise ValueError(f"the config says that {layer} is symmetric, but its {scheme.zero.name} vary")
        zero = None
    order = _input_order(scheme, tensors, layer, first_column)
    codes = codes if order is None else codes.index_select(1, order)

    if bits == 8:
        data = (codes ^ 128).view(torch.int8) if scheme.format == "int8" else codes  # a word holds code + 128
        block = None if scheme.scale.columns is None else (1, scheme.scale.columns)
        return Unpacked(Quantized(data.contiguous(), scale.contiguous(), block), order)
    pairs = kernel_order.bytes_of(codes) if scheme.format == "int4" else codes
    global_scale = _global_scale(scheme, tensors, layer)
    return Unpacked(Quantized4(pairs, scale, format=scheme.format, zero=zero, global_scale=global_scale), order)


def pack(scheme: WeightOnlyScheme, weight: Quantized | Quantized4, order: Tensor | None = None) -> dict[str, Tensor]:
    """Return the grids that `unpack` reads as this weight and `input_order`."""
    if isinstance(weight, Quantized):
        bits, scale, zero = 8, torch.as_tensor(weight.scale), None
        codes = weight.data.view(torch.uint8) ^ 128 if scheme.format == "int8" else weight.data
    else:
        bits, (codes, scale, zero, _) = 4, weight.unpack()
        codes = kernel_order.nibbles_of(codes) if scheme.format == "int4" else codes
    if order is not None:
        codes = codes.index_select(1, order.to(codes.device).argsort())
    if zero is None and scheme.zero is not None:
        zero = torch.full_like(scale, 1 << bits - 1, dtype=torch.uint8)
    values = zip((scheme.codes, scheme.scale, scheme.zero), (codes, scale, zero), strict=True)
    return {grid.name: _written(grid, each, bits) for grid, each in values if grid is not None and each is not None}


def _written(grid: Grid, values: Tensor, bits: int) -> Tensor:
    """The inverse of `_read`."""
    if grid.dtype == torch.int32:
        places, axis = grid.places or range(WORD_BITS // bits), 0 if grid.rows > 1 else 1
        fields = zip(values.unflatten(axis, (-1, len(places))).unbind(axis + 1), places, strict=True)
        values = reduce(torch.bitwise_or, (field.int() << bits * place for field, place in fields)) - grid.excess
    return values.T if grid.transposed else values


def _read(grid: Grid, stored: Tensor, bits: int) -> Tensor:
    """Return a grid with N as its first axis. Words become one uint8 for each of their values."""
    stored = stored.T if grid.transposed else stored
    if grid.dtype != torch.int32:
        return stored
    words, axis = stored + grid.excess, 0 if grid.rows > 1 else 1
    values = [(words >> bits * place & (1 << bits) - 1).byte() for place in grid.places or range(WORD_BITS // bits)]
    return torch.stack(values, axis + 1).flatten(axis, axis + 1)


def _input_order(
    scheme: WeightOnlyScheme, tensors: Mapping[str, Tensor], layer: str, first_column: int
) -> Tensor | None:
    """Return the permutation of K that brings each group's columns together."""
    name, group = scheme.group_index, scheme.scale.columns
    if name is None or group is None or (name not in tensors and not scheme.reordered):
        return None
    if name not in tensors:
        raise ValueError(f"the config says that {layer} is in act-order, but the checkpoint lacks its {name}")
    groups, order = tensors[name].sort(stable=True) if scheme.reordered else (tensors[name], None)
    if (groups != (first_column + torch.arange(len(groups), device=groups.device)) // group).any():
        reason = "its groups differ in size" if scheme.reordered else "the config does not say that it is in act-order"
        raise ValueError(f"{layer}.{name} is not one group for each {group} columns: {reason}")
    return None if order is None else order.int()


def _global_scale(scheme: WeightOnlyScheme, tensors: Mapping[str, Tensor], layer: str) -> Tensor | None:
    if scheme.global_divisor is None:
        return None
    if len(divisors := tensors[scheme.global_divisor].unique()) > 1:
        raise ValueError(f"the matrices that are fused in {layer} differ in {scheme.global_divisor}; Octile needs one")
    return 1 / divisors.float()
