"""Repeating a call without checking and planning it again.

Checks and plans depend only on a call's signature, and on how its tensors overlap. So the second call with a signature
is recorded, and later ones just allocate, put their own addresses into the recorded arguments, and launch.
A length that is new at every call would defeat that, and `growth` is for those.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch
from torch import _C
from torch.autograd import forward_ad

from octile.operands import checks
from octile.ops.replay.growth import Family, Growth, family_of
from octile.ops.replay.recorder import can_record, record
from octile.ops.replay.recording import Recording
from octile.ops.replay.signature import describe, overlaps, span
from octile.runtime.launch_log import log_launches, open_log
from octile.runtime.offline import is_planning
from octile.runtime.trace import is_tracing

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Value = TypeVar("_Value")
_Key = tuple[Any, ...]
_FindGrowth = Callable[[tuple[Any, ...], dict[str, Any]], Growth | None]  # takes a call's arguments and keywords
_MOST_SIGNATURES = 4096
_MOST_MEMBERS = 16  # each serves one step, and more would only busy the garbage collector
_MOST_LAYOUTS = 16  # for one signature; views that slide past each other would otherwise be recorded at every call


class _Recordings:
    """Those of one signature: one for each way in which its tensors have overlapped, or None if it cannot be made."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self.spans = list(enumerate(map(span, tensors)))
        self.has_indices = any(tensor.dtype in (torch.int32, torch.int64) for tensor in tensors)
        self.by_overlaps: dict[frozenset[Any], Recording | None] = {}


_worth_recording: dict[_Key, bool] = {}  # for each signature that has been seen
_recorded: dict[_Key, _Recordings] = {}
_families: dict[_Key, Family] = {}
_members: dict[_Key, tuple[Family, int]] = {}  # with their lengths; all layers of a model's step share one


def replayed(function: _Function, find_growth: _FindGrowth | None = None) -> _Function:
    """Decorate a public function or an operator's body. Its work on a GPU must depend on its arguments alone."""

    @wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling() or _is_watched():
            return function(*args, **keywords)
        described = [function, torch.is_grad_enabled(), len(args), *keywords]
        tensors: list[torch.Tensor] = []
        addresses: list[int] = []
        try:
            describe((*args, *keywords.values()), described, tensors, addresses)
        except (TypeError, RuntimeError):
            described.clear()  # and call from outside this block, so that the caller's errors are not chained to it
        if not described:
            return function(*args, **keywords)

        key = tuple(described)
        known = _recorded.get(key)
        if known is None:
            member = find_growth and (_members.get(key) or _new_member(key, tensors, find_growth(args, keywords)))
            if member and not checks.checks_values(tensors[0].device):
                family, length = member
                if family.recording:
                    return family.recording.replay(tensors, addresses, keywords, length)
                if family.can_learn_from(length, addresses):
                    return family.learn(length, partial(function, *args, **keywords), tensors, keywords)
            if key not in _worth_recording:
                return _run_first(partial(function, *args, **keywords), key, tensors)
            if not _worth_recording.get(key):
                return function(*args, **keywords)
            known = _remember(_recorded, key, _Recordings(tensors))
        if known.has_indices and checks.checks_values(tensors[0].device):
            return function(*args, **keywords)

        layout = overlaps(tensors, addresses, known.spans)
        if recording := known.by_overlaps.get(layout):
            return recording.replay(tensors, addresses, keywords)
        if layout in known.by_overlaps or len(known.by_overlaps) >= _MOST_LAYOUTS or not can_record():
            return function(*args, **keywords)
        result, known.by_overlaps[layout] = record(partial(function, *args, **keywords), tensors, keywords)
        return result

    return cast(_Function, call)


def replayed_with(find_growth: _FindGrowth) -> Callable[[_Function], _Function]:
    """`replayed`, for a function that can say of some calls that a length of theirs may grow."""
    return lambda function: replayed(function, find_growth)


def forget() -> None:
    """Make every call take the long way again."""
    _worth_recording.clear()
    _recorded.clear()
    _families.clear()
    _members.clear()


def _is_watched() -> bool:
    """Whether anything, in PyTorch or in Octile, expects to see this call's operators, plans or launches."""
    return bool(
        _C._len_torch_dispatch_stack()
        or _C._is_torch_function_mode_enabled()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or forward_ad._current_level >= 0
        or open_log.get() is not None
        or is_tracing()
        or is_planning()
    )


def _needs_gradients(tensors: list[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _new_member(signature: _Key, tensors: list[torch.Tensor], growth: Growth | None) -> tuple[Family, int] | None:
    """A call's family and its length, if it can have them."""
    if growth is None or _needs_gradients(tensors):
        return None
    key = family_of(signature, tensors, growth)
    family = _families.get(key) or _remember(_families, key, Family(growth.length))
    return _remember(_members, signature, (family, growth.length), _MOST_MEMBERS)


def _run_first(call: Callable[[], Any], key: _Key, tensors: list[torch.Tensor]) -> Any:
    """Recording is slow, so a signature that never comes again is spared it, as is one that launches nothing."""
    with log_launches() as log:
        result = call()
    _remember(_worth_recording, key, bool(log) and not _needs_gradients(tensors))
    return result


def _remember(table: dict[_Key, _Value], key: _Key, value: _Value, most: int | None = None) -> _Value:
    if len(table) >= (most or _MOST_SIGNATURES):
        table.clear()  # it takes no lock, and a look-up no bookkeeping; what is still in use is back in two calls
    table[key] = value
    return value
