"""The tensors that a planner runs on. Their sizes, strides and addresses are slots, and they have no values."""

# Each method takes only the arguments that planners give it.
# mypy: disable-error-code="override"

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from octile.runtime.plans.slots import (
    NotPlannableError,
    Slot,
    deferred,
    drafting,
    example_of,
    fixed,
    larger,
    packed,
    perform,
    resolved,
)

_ALLOCATION_BITS = 48  # each new tensor's example address lies this far from any other, and from any real one


class Source(NamedTuple):
    """A real tensor that each call has: one of its arguments, or one that it allocates."""

    tensor: Slot
    address: Any
    dtype: torch.dtype
    device: torch.device
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    requires_grad: bool = False


class SlotTensor(torch.Tensor):
    """A view of a `Source`. Its methods give the strides that PyTorch's do. Any other raises `NotPlannableError`."""

    source: Source
    _dtype: torch.dtype
    _shape: tuple[Any, ...]
    _strides: tuple[Any, ...]
    _offset: Any  # in elements, from the source's first

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise NotPlannableError(f"{function} needs a real tensor")

    @staticmethod
    def of(source: Source) -> "SlotTensor":
        return _view(source, source.dtype, source.shape, source.strides, 0)

    def as_slot(self) -> Any:
        """The slot of the tensor that this stands for."""
        source, geometry = self.source, (*self._shape, *self._strides)
        whole = (*source.shape, *source.strides)
        if self._dtype != source.dtype:
            raise NotPlannableError("a view of another dtype can only be a kernel's argument")
        if _is_same(self._offset, 0) and len(geometry) == len(whole) and all(map(_is_same, geometry, whole)):
            return source.tensor
        return deferred(_real_view, source.tensor, packed(self._shape), packed(self._strides), self._offset)

    dtype = property(lambda self: self._dtype)
    device = property(lambda self: self.source.device)
    itemsize = property(lambda self: self._dtype.itemsize)
    ndim = property(lambda self: len(self._shape))
    shape = property(lambda self: tuple(map(resolved, self._shape)))
    requires_grad = property(lambda self: self.source.requires_grad)
    mT = property(lambda self: self.transpose(-1, -2))

    def stride(self, axis: int | None = None) -> Any:
        return tuple(map(resolved, self._strides)) if axis is None else resolved(self._strides[axis])

    def numel(self) -> int:
        return math.prod(self._shape)

    def is_floating_point(self) -> bool:
        return self._dtype.is_floating_point

    def data_ptr(self) -> int:
        return self.source.address + self._offset * self.itemsize

    def storage_offset(self) -> int:
        """Counted from the source, as `as_strided` here counts it."""
        return self._offset

    def __len__(self) -> int:
        return fixed(self._shape[0])

    def __iter__(self) -> Iterator["SlotTensor"]:
        return iter(self.unbind())

    def as_strided(self, shape: Sequence[Any], strides: Sequence[Any], offset: Any = None) -> "SlotTensor":
        return _view(self.source, self._dtype, shape, strides, self._offset if offset is None else offset)

    def detach(self) -> "SlotTensor":
        if self.requires_grad:
            raise NotPlannableError("autograd must see this call")
        return self

    def permute(self, order: Sequence[int]) -> "SlotTensor":
        return self.as_strided([self._shape[axis] for axis in order], [self._strides[axis] for axis in order])

    def transpose(self, first: int, second: int) -> "SlotTensor":
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return self.permute(order)

    def unsqueeze(self, axis: int) -> "SlotTensor":
        axis %= self.ndim + 1
        shape, strides = self._shape, self._strides
        stride = 1 if axis == self.ndim else shape[axis] * strides[axis]
        return self.as_strided((*shape[:axis], 1, *shape[axis:]), (*strides[:axis], stride, *strides[axis:]))

    def select(self, axis: int, index: int) -> "SlotTensor":
        shape, strides = list(self._shape), list(self._strides)
        size, stride = shape.pop(axis), strides.pop(axis)
        if not 0 <= index < size:
            raise NotPlannableError(f"index {index} is negative, or out of range")
        return self.as_strided(shape, strides, self._offset + index * stride)

    def unbind(self, axis: int = 0) -> tuple["SlotTensor", ...]:
        return tuple(self.select(axis, index) for index in range(self._shape[axis]))

    def __getitem__(self, index: Any) -> "SlotTensor":
        items = index if isinstance(index, tuple) else (index,)
        view, axis = self, 0
        for item in items:
            if item is Ellipsis:
                axis += self.ndim - sum(other is not None and other is not Ellipsis for other in items)
            elif item is None:
                view, axis = view.unsqueeze(axis), axis + 1
            elif isinstance(item, slice):
                view, axis = view._sliced(axis, item), axis + 1
            else:
                view = view.select(axis, item)
        return view

    def _sliced(self, axis: int, span: slice) -> "SlotTensor":
        if span.start is not None or span.step is not None or (span.stop is not None and span.stop < 0):
            raise NotPlannableError("a slice may only give a length")
        shape = list(self._shape)
        shape[axis] = shape[axis] if span.stop is None else min(span.stop, shape[axis])
        return self.as_strided(shape, self._strides)

    def expand(self, *sizes: Any) -> "SlotTensor":
        shape = _as_shape(sizes)
        strides, added = [0] * len(shape), len(shape) - self.ndim
        for axis in reversed(range(len(shape) if self.ndim else 0)):
            if axis < added:
                size, stride = 1, shape[axis + 1] * strides[axis + 1]
            else:
                size, stride = self._shape[axis - added], self._strides[axis - added]
            strides[axis] = stride if size == shape[axis] else 0
        return self.as_strided(shape, strides)

    def view(self, *sizes: Any) -> "SlotTensor":
        if isinstance(sizes[0], torch.dtype) and sizes[0].itemsize == self.itemsize:
            return _view(self.source, sizes[0], self._shape, self._strides, self._offset)
        if (strides := _view_strides(self._shape, self._strides, _as_shape(sizes))) is None:
            raise NotPlannableError("no view has this shape")
        return self.as_strided(_as_shape(sizes), strides)

    def reshape(self, *sizes: Any) -> "SlotTensor":
        strides = _view_strides(self._shape, self._strides, _as_shape(sizes))
        return self.contiguous().view(*sizes) if strides is None else self.as_strided(_as_shape(sizes), strides)

    def flatten(self, first: int = 0, last: int = -1) -> "SlotTensor":
        first, end = first % self.ndim, last % self.ndim + 1
        shape = self._shape
        return self if end - first == 1 else self.reshape(*shape[:first], math.prod(shape[first:end]), *shape[end:])

    def unflatten(self, axis: int, sizes: Sequence[Any]) -> "SlotTensor":
        axis %= self.ndim
        return self.view(*self._shape[:axis], *sizes, *self._shape[axis + 1 :])

    def contiguous(self) -> "SlotTensor":
        pairs = zip(self._shape, self._strides, contiguous_strides(self._shape), strict=True)
        if self.numel() == 0 or all(stride == wanted or size == 1 for size, stride, wanted in pairs):
            return self
        return self.new_empty(self._shape).copy_(self)

    def copy_(self, other: torch.Tensor) -> "SlotTensor":
        perform(_copy, self.as_slot(), real(other))
        return self

    def fill_(self, value: Any) -> "SlotTensor":
        perform(torch.Tensor.fill_, self.as_slot(), value)
        return self

    def new_empty(self, *sizes: Any, dtype: torch.dtype | None = None) -> "SlotTensor":
        shape, dtype = _as_shape(sizes), dtype or self._dtype
        allocate = partial(torch.empty_strided, dtype=dtype, device=self.device)  # the quickest of PyTorch's factories
        return made_by(allocate, (packed(shape), packed(contiguous_strides(shape))), shape, dtype, self.device)

    def new_full(self, shape: Sequence[Any], value: Any, dtype: torch.dtype | None = None) -> "SlotTensor":
        dtype = dtype or self._dtype
        return made_by(
            partial(torch.full, dtype=dtype, device=self.device), (packed(shape), value), shape, dtype, self.device
        )

    def new_zeros(self, *sizes: Any, dtype: torch.dtype | None = None) -> "SlotTensor":
        return self.new_full(_as_shape(sizes), 0, dtype)


def made_by(
    function: Callable[..., torch.Tensor],
    operands: tuple[Any, ...],
    shape: Sequence[Any],
    dtype: torch.dtype,
    device: torch.device,
) -> Any:
    """`function(*operands)`, which must be a contiguous tensor as described. A plan calls it anew for each call."""
    tensor = deferred(function, *operands)
    if drafting.get() is None:
        return tensor
    address = new_address(tensor, shape)
    return SlotTensor.of(Source(tensor, address, dtype, device, tuple(shape), contiguous_strides(shape)))


def new_address(tensor: Slot, shape: Sequence[Any]) -> Any:
    """The address of a tensor that each call allocates."""
    is_empty = 0 in map(example_of, shape)
    return deferred(torch.Tensor.data_ptr, tensor, example=0 if is_empty else id(tensor) << _ALLOCATION_BITS)


def real(tensor: torch.Tensor) -> Any:
    """A tensor as the operand of `deferred`, `decide` or `perform`."""
    if drafting.get() is None:
        return tensor
    if not isinstance(tensor, SlotTensor):
        raise NotPlannableError("a plan may hold no tensor of the call that it was made from")
    return tensor.as_slot()


def _view(source: Source, dtype: torch.dtype, shape: Sequence[Any], strides: Sequence[Any], offset: Any) -> SlotTensor:
    view = _NO_VALUES.as_subclass(SlotTensor)
    view.source, view._dtype, view._offset = source, dtype, offset
    view._shape, view._strides = tuple(shape), tuple(strides)
    return view


_NO_VALUES = torch.empty(0, device="cpu")


def _is_same(a: Any, b: Any) -> bool:
    """Whether they are equal in every call. This takes no guard."""
    a, b = resolved(a), resolved(b)
    return a is b or (type(a) is type(b) is int and a == b)


def _real_view(tensor: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> torch.Tensor:
    return tensor.as_strided(shape, strides, tensor.storage_offset() + offset)


def _copy(out: torch.Tensor, x: torch.Tensor) -> None:
    """Like a kernel, it is no part of autograd's graph."""
    out.detach().copy_(x.detach())


def _as_shape(sizes: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], (tuple, list)) else sizes


def contiguous_strides(shape: Sequence[Any]) -> tuple[Any, ...]:
    strides = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * larger(shape[axis + 1], 1)
    return tuple(strides)


def _view_strides(shape: Sequence[Any], strides: Sequence[Any], wanted: Sequence[Any]) -> Sequence[Any] | None:
    """Those of a view of another shape, if there is one. Each run of evenly spaced axes is divided among new ones."""
    if not shape:
        return [1] * len(wanted)
    if math.prod(shape) == 0:
        return strides if tuple(shape) == tuple(wanted) else contiguous_strides(wanted)
    found, new_axis = [0] * len(wanted), len(wanted) - 1
    step, run, covered = strides[-1], 1, 1
    for axis in reversed(range(len(shape))):
        run *= shape[axis]
        if axis > 0 and (shape[axis - 1] == 1 or strides[axis - 1] == run * step):
            continue
        while new_axis >= 0 and (covered < run or wanted[new_axis] == 1):
            found[new_axis], covered, new_axis = covered * step, covered * wanted[new_axis], new_axis - 1
        if covered != run:
            return None
        step, run, covered = strides[axis - 1], 1, 1
    return found if new_axis < 0 else None
