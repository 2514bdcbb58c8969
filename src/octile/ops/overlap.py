"""Refusing outputs that may not be written: above all, those that share memory where a kernel would race."""

import math
from collections.abc import Mapping

import torch


def check_writable(name: str, output: torch.Tensor, inputs: Mapping[str, torch.Tensor | None]) -> None:
    if output.numel() == 0:
        return
    check_not_leaf(name, output)
    if _overlaps_itself(output):
        raise ValueError(
            f"{name} overlaps itself (shape {list(output.shape)}, strides {list(output.stride())}); "
            "each element needs memory of its own"
        )
    for input_name, tensor in inputs.items():
        if tensor is not None and tensor.numel() and _may_overlap(output, tensor):
            raise ValueError(f"{name} overlaps {input_name}; it needs memory of its own")


def check_not_leaf(name: str, output: torch.Tensor) -> None:
    if output.requires_grad and torch.is_grad_enabled() and _is_leaf_or_its_view(output):
        raise ValueError(f"{name} is a leaf that requires grad, or a view of one; write it under torch.no_grad()")


def same_elements(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether each index means the same bytes in both, so that whoever writes one element may read the other first."""
    if (a.data_ptr(), a.itemsize, a.numel()) != (b.data_ptr(), b.itemsize, b.numel()):
        return False
    axes = zip(*(reversed(values) for values in (a.shape, b.shape, a.stride(), b.stride())), strict=False)
    return all(a_size == b_size and (a_size == 1 or a_step == b_step) for a_size, b_size, a_step, b_step in axes)


def _is_leaf_or_its_view(tensor: torch.Tensor) -> bool:
    return (tensor if tensor._base is None else tensor._base).is_leaf


def _axes(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """The stride in bytes and the size of each axis that has more than one element, smallest stride first."""
    pairs = zip(tensor.stride(), tensor.shape, strict=True)
    return sorted((stride * tensor.itemsize, size) for stride, size in pairs if size > 1)


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    reach = tensor.itemsize
    for stride, size in _axes(tensor):
        if stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def _reach(tensor: torch.Tensor, below: float = math.inf) -> int:
    """How many bytes the axes with strides under `below` span."""
    return tensor.itemsize + sum(stride * (size - 1) for stride, size in _axes(tensor) if stride < below)


def _may_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    gap = b.data_ptr() - a.data_ptr()
    if gap >= _reach(a) or -gap >= _reach(b):
        return False
    # Slices of one fused buffer interleave without touching: they fill different parts of a common period.
    strides = {stride for stride, _ in _axes(a) + _axes(b) if stride}
    for threshold in strides:
        period = math.gcd(*(stride for stride in strides if stride >= threshold))
        if _reach(a, threshold) <= gap % period <= period - _reach(b, threshold):
            return False
    return True
