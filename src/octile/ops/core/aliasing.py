"""Refusing outputs that may not be written: above all, those that share memory where a kernel would race."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from types import SimpleNamespace

import numpy as np
import torch

from octile.ops.core.torch_private import allow_writes, base_of
from octile.runtime.plans.slots import decide, packed

_Layout = tuple[int, ...]  # an element's bytes, and then each axis's size and its stride in elements
_MOST_WORK = 10_000  # candidate solutions that NumPy may try, after which two tensors count as overlapping
_ORIGIN = 1 << 62  # only the distance between two tensors matters


def check_writable(written: Mapping[str, torch.Tensor], read: Mapping[str, torch.Tensor]) -> None:
    """No written tensor may share a byte with itself, with another, or with one that is read."""
    written, read = ({name: x for name, x in tensors.items() if x.numel()} for tensors in (written, read))
    for name, tensor in written.items():
        if not _is_nested(tensor) and decide(_overlaps_itself, _layout(tensor)):
            raise ValueError(
                f"{name} overlaps itself (shape {list(tensor.shape)}, strides {list(tensor.stride())}); "
                "each element needs memory of its own"
            )
    names, tensors = [*read, *written], [*read.values(), *written.values()]
    addresses, spans = packed(x.data_ptr() for x in tensors), packed(map(_span, tensors))
    for earlier, later in decide(_whose_spans_meet, addresses, spans, len(read)):
        a, b = tensors[earlier], tensors[later]
        if decide(_share_bytes, _layout(a), _layout(b), b.data_ptr() - a.data_ptr()):
            raise ValueError(f"{names[later]} overlaps {names[earlier]}; it needs memory of its own")


def check_not_leaf(name: str, output: torch.Tensor) -> None:
    if output.requires_grad and torch.is_grad_enabled() and output.numel():
        if not torch.compiler.is_dynamo_compiling():
            allow_writes(output)
            output = base_of(output)
        if output.is_leaf:
            raise ValueError(f"{name} is a leaf that requires grad, or a view of one; write it under torch.no_grad()")


def same_elements(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether each index means the same bytes in both, so that whoever writes one element may read the other first."""
    if (a.data_ptr(), a.itemsize, a.numel()) != (b.data_ptr(), b.itemsize, b.numel()):
        return False
    axes = zip(*(reversed(values) for values in (a.shape, b.shape, a.stride(), b.stride())), strict=False)
    return all(a_size == b_size and (a_size == 1 or a_step == b_step) for a_size, b_size, a_step, b_step in axes)


def _layout(tensor: torch.Tensor) -> _Layout:
    layout: _Layout = packed((tensor.itemsize, *tensor.shape, *tensor.stride()))
    return layout


def _span(tensor: torch.Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    steps = (stride * (size - 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.itemsize * (1 + sum(steps))


def _is_nested(tensor: torch.Tensor) -> bool:
    """Whether each axis steps over all of the smaller ones, as in any slice of a dense tensor."""
    reach = 1
    for stride, size in sorted(pair for pair in zip(tensor.stride(), tensor.shape, strict=True) if pair[1] > 1):
        if stride < reach:
            return False
        reach += stride * (size - 1)
    return True


def _whose_spans_meet(addresses: Sequence[int], spans: Sequence[int], read: int) -> tuple[tuple[int, int], ...]:
    """Pairs of indices, of which the second is not among the first `read`. Every call with an output pays for this."""
    pairs = []
    for later in range(read, len(addresses)):
        start = addresses[later]
        end = start + spans[later]
        for earlier in range(later):
            if start - spans[earlier] < addresses[earlier] < end:
                pairs.append((earlier, later))
    return tuple(pairs)


def _array(layout: _Layout, offset: int) -> np.ndarray:
    """An array that lies as the tensor does, and is never read."""
    itemsize, rank = layout[0], len(layout) // 2
    shape, strides = layout[1 : 1 + rank], tuple(stride * itemsize for stride in layout[1 + rank :])
    interface = {"version": 3, "typestr": f"|V{itemsize}", "data": (_ORIGIN + offset, True)}
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"shape": shape, "strides": strides}))


def _may_share(a: np.ndarray, b: np.ndarray) -> bool:
    return np.may_share_memory(a, b, _MOST_WORK)  # type: ignore[arg-type]


@lru_cache(maxsize=1024)
def _share_bytes(a: _Layout, b: _Layout, gap: int) -> bool:
    """Slices of one fused buffer interleave without touching. Telling so is a bounded Diophantine problem."""
    return _may_share(_array(a, 0), _array(b, gap))


def _overlaps_itself(layout: _Layout) -> bool:
    """If two elements meet, then so do two whose indices first differ on some axis, where one of them is 0."""
    array = _array(layout, 0)
    lines = (array[(0,) * axis] for axis in range(array.ndim))
    return any(_may_share(line[:1], line[1:]) for line in lines)
