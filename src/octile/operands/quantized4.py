"""4-bit weights together with their scales."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from octile.operands import checks, kernel_order
from octile.operands.devices import tensors_moved
from octile.operands.formats4 import FORMATS, INT4_ZERO, real_values

_FP32_MAX = torch.finfo(torch.float32).max


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Quantized4:
    """A `[..., N, K]` weight in 4 bits, for `gemm(a, w.T)`. It copies its tensors into the order that kernels read.

    Args:
        codes: uint8 `[..., N, K / 2]`, with the even k in the low nibble.
        scale: `[..., N, K / group]`. Its shape gives the group.
        format: With `"int4"` a value is `(code − zero) · scale`; the scale is any float, and the group is 32, 64, 128
            or K. With `"mxfp4"` it is `e2m1(code) · 2^(scale − 127)`; the scale is uint8, and the group is 32. With
            `"nvfp4"` it is `e2m1(code) · scale · global_scale`; the scale is float8_e4m3fn, and the group is 16.
        zero: For int4, uint8 in the scale's shape. By default every zero point is 8.
        global_scale: For nvfp4, which needs it: a float, or a float tensor with one element or one for each matrix.

    >>> codes = torch.tensor([[0x9A, 0x08]], dtype=torch.uint8)
    >>> Quantized4(codes, torch.tensor([[0.5]]), format="int4").dequantize().tolist()
    [[1.0, 0.5, 0.0, -4.0]]
    """

    # The first three are in `kernel_order`, and private. `unpack` gives what they stand for.
    held_codes: torch.Tensor = field(init=False)
    held_scale: torch.Tensor = field(init=False)
    held_zero: torch.Tensor | None = field(init=False)
    global_scale: torch.Tensor | float | None = field(init=False)
    format: str = field(init=False)
    group: int = field(init=False)
    transposed: bool = field(init=False)

    def __init__(
        self,
        codes: torch.Tensor,
        scale: torch.Tensor,
        *,
        format: str,
        zero: torch.Tensor | int | None = None,
        global_scale: torch.Tensor | float | None = None,
    ) -> None:
        group = _checked_group(codes, scale, format)
        zero = _checked_zero(zero, scale, format)
        _check_global_scale(global_scale, codes, format)
        if isinstance(global_scale, torch.Tensor):
            global_scale = global_scale.detach().clone()
        self._set(
            held_codes=kernel_order.hold_codes(codes, format),
            held_scale=kernel_order.hold_groups(scale.detach()),
            held_zero=None if zero is None else kernel_order.hold_groups(zero),
            global_scale=global_scale,
            format=format,
            group=group,
            transposed=False,
        )

    @classmethod
    def from_float(
        cls, weight: torch.Tensor, format: str = "int4", *, group: int | None = None, symmetric: bool = True
    ) -> "Quantized4":
        """Round a float `[..., N, K]` weight to the nearest codes. int4's scales have the weight's dtype.

        Args:
            group: By default 128 for int4, and the only one that another format has.
            symmetric: If False, which only int4 takes, each group gets its own zero point.
        """
        checks.check_type("weight", weight, torch.Tensor, "a tensor")
        checks.check_dtype("weight", weight.dtype, checks.FLOATS)
        checks.check_choice("format", format, tuple(FORMATS))
        checks.check_type("symmetric", symmetric, bool, "True or False")
        if not symmetric and format != "int4":
            raise ValueError(f"symmetric=False asks for zero points, which only 'int4' has, but format is {format!r}")
        if weight.ndim < 2 or weight.shape[-1] % 2 or 0 in weight.shape[-2:]:
            raise ValueError(f"weight must be [..., N, K] with an even K, and not empty, not {list(weight.shape)}")
        depth, group = weight.shape[-1], FORMATS[format].groups[-1] if group is None else group
        checks.check_positive("group", group)
        if not _takes_group(format, group, depth):
            raise ValueError(f"group is {group}, but must be {_groups_in_words(format)}")
        if depth % group:
            raise ValueError(f"weight's K is {depth}, but must be a multiple of the group, which is {group}")
        groups = weight.detach().unflatten(-1, (depth // group, group))
        nibbles, scale, zero, global_scale = FORMATS[format].round(groups, symmetric)
        codes, zero = kernel_order.bytes_of(nibbles.flatten(-2)), None if zero is None else zero[..., 0]
        return cls(codes, scale[..., 0], format=format, zero=zero, global_scale=global_scale)

    @property
    def shape(self) -> torch.Size:
        """`[..., N, K]`, or for `.T`, `[..., K, N]`."""
        return torch.Size(extents_of(self))

    @property
    def ndim(self) -> int:
        return self.held_codes.ndim

    @property
    def device(self) -> torch.device:
        return self.held_codes.device

    @property
    def nbytes(self) -> int:
        """The memory that its tensors take."""
        return sum(x.nbytes for x in vars(self).values() if isinstance(x, torch.Tensor))

    @property
    def T(self) -> "Quantized4":
        """A view with the last two axes swapped."""
        return self._replace(transposed=not self.transposed)

    def to(self, device: Any) -> "Quantized4":
        """The same weight on another device. Tensors that are already there are not copied."""
        return self._replace(**tensors_moved(self, device))

    def __getitem__(self, index: int | slice) -> "Quantized4":
        """A view of one entry of the first axis, such as an expert, or of a slice of them."""
        if isinstance(index, bool) or not isinstance(index, (int, torch.SymInt, slice)):
            raise TypeError(f"a Quantized4 is indexed by an int or a slice, not by {type(index).__name__}")
        if self.ndim == 2:
            raise IndexError(f"only a Quantized4's leading axes can be indexed, and its shape is {list(self.shape)}")
        global_scale = global_scale_of(self)
        return self._replace(
            held_codes=self.held_codes[index],
            held_scale=self.held_scale[index],
            held_zero=None if self.held_zero is None else self.held_zero[index],
            global_scale=global_scale[index] if isinstance(global_scale, torch.Tensor) else global_scale,
        )

    def unpack(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor | float | None]:
        """Copies of `(codes, scale, zero, global_scale)`, as they were given. `.T` has the same."""
        scale, zero = groups_of(self)
        global_scale = self.global_scale.clone() if isinstance(self.global_scale, torch.Tensor) else self.global_scale
        codes = kernel_order.bytes_of(self._nibbles())
        return codes, _compact_copy(scale), None if zero is None else _compact_copy(zero), global_scale

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The real values, in this shape. They are computed in fp32 or better, and then rounded to `dtype`."""
        checks.check_dtype("dtype", dtype, checks.FLOATS)
        precise, (scale, zero) = torch.promote_types(dtype, torch.float32), groups_of(self)
        nibbles = self._nibbles().unflatten(-1, (scale.shape[-1], self.group))
        zero = None if zero is None else zero[..., None]
        values = real_values(self.format, nibbles, scale[..., None], zero, precise).flatten(-2)
        global_scale = global_scale_of(self)
        if global_scale is not None:
            values = values * (
                global_scale[..., None, None] if isinstance(global_scale, torch.Tensor) else global_scale
            )
        return (values.mT if self.transposed else values).to(dtype)

    def __repr__(self) -> str:
        return f"Quantized4(shape={list(self.shape)}, format={self.format!r}, group={self.group}, device={self.device})"

    def __getstate__(self) -> dict[str, Any]:
        """The constructor's arguments, and `transposed`. Pickles and traces keep these, and not the kernels' order."""
        given = dict(zip(("codes", "scale", "zero", "global_scale"), self.unpack(), strict=True))
        return given | {"format": self.format, "transposed": self.transposed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._set(**vars(from_state(**state)))

    def _nibbles(self) -> torch.Tensor:
        return kernel_order.plain_nibbles(self.held_codes, self.format, 0, self.held_scale.shape[-2] * self.group)

    def _set(self, **fields: Any) -> None:
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def _replace(self, **changes: Any) -> "Quantized4":
        view = object.__new__(Quantized4)
        view._set(**{name: changes[name] if name in changes else getattr(self, name) for name in _FIELDS})
        return view


_FIELDS = tuple(Quantized4.__annotations__)


def from_state(*, transposed: bool = False, **arguments: Any) -> Quantized4:
    """The inverse of `Quantized4.__getstate__`."""
    weight = Quantized4(**arguments)
    return weight.T if transposed else weight


def mapped(weight: Quantized4, function: Callable[[torch.Tensor], torch.Tensor]) -> Quantized4:
    """The weight after a function that moves each tensor, and keeps its shape and dtype."""
    return weight._replace(**{name: function(x) for name, x in vars(weight).items() if isinstance(x, torch.Tensor)})


def extents_of(weight: Quantized4) -> tuple[int, ...]:
    """Its shape as a plain tuple, which unlike a `torch.Size` can hold a plan's slots."""
    *leading, rows, _ = weight.held_codes.shape
    depth = weight.held_scale.shape[-2] * weight.group
    return (*leading, depth, rows) if weight.transposed else (*leading, rows, depth)


def groups_of(weight: Quantized4) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Views of its scales and zero points as `[..., N, K / group]`."""
    rows, zero = weight.held_codes.shape[-2], weight.held_zero
    scale = kernel_order.plain_groups(weight.held_scale, rows)
    return scale, None if zero is None else kernel_order.plain_groups(zero, rows)


def global_scale_of(weight: Quantized4) -> torch.Tensor | float | None:
    """Its global scale. A tensor is viewed in the shape of the leading axes."""
    scale = weight.global_scale
    if isinstance(scale, torch.Tensor) and scale.numel() == 1:
        return scale.reshape(()).expand(weight.held_codes.shape[:-2])
    return scale


def _compact_copy(x: torch.Tensor) -> torch.Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _takes_group(format: str, group: int, depth: int) -> bool:
    return any(group == size for size in FORMATS[format].groups) or (format == "int4" and group == depth)


def _groups_in_words(format: str) -> str:
    return f"{checks.listing(FORMATS[format].groups)}{', or all of K,' * (format == 'int4')} for {format!r}"


def _checked_group(codes: torch.Tensor, scale: torch.Tensor, format: str) -> int:
    checks.check_choice("format", format, tuple(FORMATS))
    checks.check_type("codes", codes, torch.Tensor, "a tensor")
    checks.check_dtype("codes", codes.dtype, (torch.uint8,))
    checks.check_type("scale", scale, torch.Tensor, "a tensor")
    checks.check_dtype(f"the scale of {format!r}", scale.dtype, FORMATS[format].scale_dtypes)
    checks.check_same_device({"codes": codes, "scale": scale})
    if codes.ndim < 2:
        raise ValueError(f"codes must be [..., N, K / 2], but has shape {list(codes.shape)}")
    if scale.shape[:-1] != codes.shape[:-1]:
        raise ValueError(
            f"scale must be [..., N, K / group] to match codes of shape {list(codes.shape)}, not {list(scale.shape)}"
        )
    depth, groups = 2 * codes.shape[-1], scale.shape[-1]
    group = depth // groups if groups > 0 and depth > 0 else FORMATS[format].groups[-1]
    if group * groups != depth or not _takes_group(format, group, depth):
        raise ValueError(
            f"scale has {groups} groups in each row and K is {depth}, but the group must be {_groups_in_words(format)}"
        )
    return group


def _checked_zero(zero: torch.Tensor | int | None, scale: torch.Tensor, format: str) -> torch.Tensor | None:
    if zero is None:
        return None
    if format != "int4":
        raise ValueError(f"zero is for 'int4', but format is {format!r}")
    checks.check_type("zero", zero, (torch.Tensor, int), "a tensor", optional=True)
    if not isinstance(zero, torch.Tensor):
        if zero != INT4_ZERO:
            raise ValueError(f"zero is {zero}, but must be {INT4_ZERO} or a uint8 tensor in the scale's shape")
        return None
    checks.check_dtype("zero", zero.dtype, (torch.uint8,))
    checks.check_shape("zero", zero, scale.shape)
    checks.check_same_device({"scale": scale, "zero": zero})
    return zero


def _check_global_scale(scale: torch.Tensor | float | None, codes: torch.Tensor, format: str) -> None:
    if format != "nvfp4":
        if scale is not None:
            raise ValueError(f"global_scale is for 'nvfp4', but format is {format!r}")
    elif scale is None:
        raise ValueError("'nvfp4' needs a global_scale; give 1.0 if the weight has none")
    elif isinstance(scale, torch.Tensor):
        checks.check_dtype("global_scale", scale.dtype, checks.FLOATS)
        checks.check_same_device({"codes": codes, "global_scale": scale})
        if scale.numel() != 1 and scale.shape != codes.shape[:-2]:
            raise ValueError(
                f"global_scale must have one element, or the shape {list(codes.shape[:-2])} of the leading axes, "
                f"not {list(scale.shape)}"
            )
    else:
        checks.check_type("global_scale", scale, checks.NUMBER_OR_TENSOR, "a float or a tensor")
        if not -_FP32_MAX <= scale <= _FP32_MAX:
            raise ValueError(f"global_scale must be finite in fp32, not {scale}")
