"""The tensor that a transformers model holds as its mask. It is eager attention's, but built only if it is read."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from octile import Sequences
from octile.compat._transformers_pattern import Pattern

Shape = tuple[int, int, int, int]
Window = tuple[int | None, int | None]
UNLIMITED: Window = (None, None)


class Mask(NamedTuple):
    """Which keys each query sees, in `attention`'s terms."""

    window: Window
    shape: Shape  # of the dense mask that this stands for: [B, 1, Sq, Sk]
    q_seqs: Sequences | None = None
    k_seqs: Sequences | None = None
    bias: torch.Tensor | None = None
    align: str = "bottom_right"
    packed: bool = False  # the sequences lie in the B × S tokens of the whole batch


class Visibility(NamedTuple):
    """Which keys each query sees, in transformers' terms. Unlike `Mask`, it is exact for padded queries too."""

    pattern: Pattern
    end: int | torch.Tensor  # the index of the key that follows the last query's own
    allowed: torch.Tensor | None  # bools, [B, Sk] or [B, 1, Sq, Sk]

    def additive(self, shape: Shape, like: torch.Tensor) -> torch.Tensor:
        """Build eager attention's mask: 0 where a key is visible, and the lowest float elsewhere."""
        (left, right, documents), (_, _, queries, keys) = self.pattern, shape
        own_key = torch.arange(-queries, 0, device=like.device)[:, None] + self.end
        key = torch.arange(keys, device=like.device)
        dense, lowest = like.new_zeros(shape), torch.finfo(like.dtype).min
        if left is not None:
            dense.masked_fill_(key < own_key - left, lowest)
        if right is not None:
            dense.masked_fill_(key > own_key + right, lowest)
        if documents is not None:
            dense.masked_fill_(documents[:, None, :, None] != documents[:, None, None, :], lowest)
        if self.allowed is not None:
            allowed = self.allowed if self.allowed.ndim == 4 else self.allowed[:, None, None, :]
            dense.masked_fill_(allowed.logical_not(), lowest)
        return dense


class MaskState:
    """What a `LazyMask` stands for. Once `dense` exists it alone counts, since any view of it may have been edited."""

    def __init__(self, compact: Mask, visibility: Visibility, filler: torch.Tensor) -> None:
        self.compact, self.visibility, self.filler = compact, visibility, filler
        self.dense: torch.Tensor | None = None

    def materialize(self) -> torch.Tensor:
        if self.dense is None:
            self.dense = self.visibility.additive(self.compact.shape, self.filler)
        return self.dense


# Dynamo asks most of these of a graph's input, and then checks the answers against the tensor's own memory.
_PROPERTIES = (
    *("shape", "ndim", "dtype", "device", "layout", "requires_grad", "grad", "grad_fn", "is_leaf", "_base"),
    *("is_cuda", "is_cpu", "is_meta", "is_nested", "is_sparse", "is_mkldnn", "is_quantized"),
)
_METHODS = (
    *("size", "dim", "numel", "__len__", "is_floating_point", "is_conj", "is_neg", "is_inference", "_is_view"),
    *("stride", "storage_offset", "untyped_storage", "data_ptr"),
)
_READS_NO_VALUE = (
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES if hasattr(torch.Tensor, name)),
    *(getattr(torch.Tensor, name) for name in _METHODS if hasattr(torch.Tensor, name)),
    torch.is_floating_point,
)


class LazyMask(torch.Tensor):
    """A `[B, 1, Sq, Sk]` additive mask that takes no memory until an operator needs its values.

    Models test their mask with `isinstance`, slice it, extend it and add it to scores, so it must be a real tensor.
    Most only hand it to the attention interface, which reads `state.compact` instead.
    """

    state: MaskState

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        state = args[0].state if args and isinstance(args[0], LazyMask) else None
        if state is not None and func in _READS_NO_VALUE:
            return func(state.filler.expand(state.compact.shape), *args[1:], **kwargs)
        if state is not None and state.dense is None:
            if func is torch.Tensor.contiguous and not kwargs:  # `generate` calls it at each step of a static cache
                return args[0]
            if func is torch.Tensor.to and (moved := _after_to(args[0], args[1:], kwargs)) is not None:
                return moved
        return func(*_materialized(args), **{name: _materialized(value) for name, value in kwargs.items()})


def lazy_mask(compact: Mask, visibility: Visibility, dtype: torch.dtype, device: torch.device | str) -> torch.Tensor:
    # A few constructors, such as `torch.tensor`, read a tensor without asking its class. NaN makes that show.
    filler = torch.full((1, 1, 1, 1), torch.nan, dtype=dtype, device=device)
    mask = filler.expand(compact.shape).as_subclass(LazyMask)
    mask.state = MaskState(compact, visibility, filler)
    return mask


def _after_to(mask: LazyMask, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    """The result of `mask.to(...)` if it at most changes the device, as accelerate does before each layer."""
    state = mask.state
    target = state.filler.to(*_materialized(args), **kwargs)
    if target is state.filler:
        return mask
    if target.dtype != state.filler.dtype:
        return None
    return lazy_mask(_moved(state.compact, target), _moved(state.visibility, target), target.dtype, target.device)


def _moved(value: Any, target: torch.Tensor) -> Any:
    if isinstance(value, (torch.Tensor, Sequences)):
        return value.to(target.device)
    if isinstance(value, (Mask, Visibility, Pattern)):
        return type(value)(*[_moved(field, target) for field in value])
    return value


def _materialized(value: Any) -> Any:
    if isinstance(value, LazyMask):
        return value.state.materialize()
    if type(value) in (list, tuple):
        return type(value)([_materialized(each) for each in value])
    return value
