"""A `Variant` as torch operators take it, and its way from there to a back end."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from octile.operands.calls import AttentionCall, Hook, Hooks
from octile.operands.checks import check_type
from octile.operands.variant import Variant
from octile.ops.hooks import find_hook, hook_key

VARIANT_SCHEMA = (
    "str? query_hook=None, str? score_hook=None, str? mask_hook=None, "
    "Tensor[]? hook_tensors=None, SymInt[]? hook_ints=None, str? hook_kinds=None"
)
_HOOK_PARAMETERS = {
    "variant.query": ("q", "b", "h", "i"),
    "variant.score": ("s", "b", "h", "i", "j"),
    "variant.mask": ("b", "h", "i", "j"),
}
_TENSOR, _INT = "t", "i"


class VariantArguments(NamedTuple):
    """The arguments of `VARIANT_SCHEMA`. An operator's list holds one type, so `Variant.tensors` crosses as two."""

    query: str | None = None
    score: str | None = None
    mask: str | None = None
    hook_tensors: list[torch.Tensor] | None = None
    hook_ints: list[int] | None = None
    kinds: str | None = None  # a letter for each item of `Variant.tensors`, which says the list that holds it

    def tensors(self) -> dict[str, torch.Tensor]:
        return {f"variant.tensors[{i}]": x for i, x in enumerate(self._items()) if isinstance(x, torch.Tensor)}

    def added_to(self, call: AttentionCall) -> AttentionCall:
        if self.query is None and self.score is None and self.mask is None:
            return call
        items = tuple(x.contiguous() if isinstance(x, torch.Tensor) else x for x in self._items())
        keys = zip(_HOOK_PARAMETERS, (self.query, self.score, self.mask), strict=True)
        query, score, mask = (None if key is None else _checked_hook(name, key, len(items)) for name, key in keys)
        return call._replace(hooks=Hooks(query, score, mask, items))

    def _items(self) -> list[torch.Tensor | int]:
        tensors, ints = iter(self.hook_tensors or ()), iter(self.hook_ints or ())
        return [next(tensors) if kind == _TENSOR else next(ints) for kind in self.kinds or ""]


def variant_arguments(variant: Any) -> VariantArguments:
    check_type("variant", variant, Variant, "an octile.Variant", optional=True)
    if variant is None:
        return VariantArguments()
    hooks = zip(_HOOK_PARAMETERS, (variant.query, variant.score, variant.mask), strict=True)
    query, score, mask = [None if hook is None else hook_key(name, hook) for name, hook in hooks]
    tensors = [x for x in variant.tensors if isinstance(x, torch.Tensor)]
    ints = [x for x in variant.tensors if not isinstance(x, torch.Tensor)]
    kinds = "".join([_TENSOR if isinstance(x, torch.Tensor) else _INT for x in variant.tensors])
    return VariantArguments(query, score, mask, tensors or None, ints or None, kinds)


def _checked_hook(name: str, key: str, items: int) -> Hook:
    hook = find_hook(name, key)
    _check_parameters(name, hook.kernel.fn, items)
    return hook


@lru_cache  # reading a signature takes longer than a launch
def _check_parameters(name: str, function: Callable[..., Any], items: int) -> None:
    signature, own = inspect.signature(function), _HOOK_PARAMETERS[name]
    try:
        signature.bind(*own, *range(items))
    except TypeError:
        raise TypeError(
            f"{name} takes ({', '.join(signature.parameters)}), but must take ({', '.join(own)}) "
            f"and then the {items} items of variant.tensors"
        ) from None
