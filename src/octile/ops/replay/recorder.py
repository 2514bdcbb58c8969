"""Watching a call take the long way, to make a `Recording` of it.

Every PyTorch operator that the call runs passes through here. It is recorded only if each was a view or a new tensor,
and if each address that reached a kernel was that of a tensor seen here. So whatever is unforeseen is never replayed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from octile.ops.replay.recording import Builder, Patch, Recording, Step
from octile.ops.replay.signature import is_operand, span
from octile.runtime.launch_log import Logged, fixed_addresses, log_launches

_aten = torch.ops.aten
_EMPTY = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided}
_FILLED_WITH = {_aten.zeros: 0, _aten.new_zeros: 0, _aten.ones: 1, _aten.new_ones: 1}
_FILLED_WITH_ARGUMENT = {_aten.full, _aten.new_full}


class _UnrepeatableError(Exception):
    pass


def can_record() -> bool:
    """Not where dispatch modes are switched off, nor where Dynamo would try to compile the recorder."""
    blind = torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)
    return not blind and not torch._C._dynamo.eval_frame.get_eval_frame_callback()


def record(call: Callable[[], Any], tensors: list[torch.Tensor], keywords: dict[str, Any]) -> tuple[Any, Any]:
    """Run the call, whose tensors and keyword arguments these are. Return its result, and a Recording or None."""
    watcher = _Watcher(tensors)
    with log_launches() as log, watcher:
        result = call()
    try:
        return result, _Editor(watcher, keywords).recording(log, result)
    except _UnrepeatableError:
        return result, None


def written_positions(operator: Any) -> list[int]:
    """Of the arguments that an operator's schema says it writes."""
    aliases = (argument.alias_info for argument in operator._schema.arguments)
    return [position for position, alias in enumerate(aliases) if alias is not None and alias.is_write]


class _Watcher(TorchDispatchMode):
    """It keeps every new tensor alive, so that no address has two meanings."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self.given, self.sources = len(tensors), list(tensors)
        self.allocators: dict[int, partial[torch.Tensor]] = {}
        # Arguments with one address overlap, so in any replay they will again have one.
        self.places = {tensor.data_ptr(): (source, 0) for source, tensor in enumerate(tensors)}
        self.written: list[int] = []  # addresses
        self.saw_other_work = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator would import Dynamo, which takes seconds

    def __enter__(self) -> None:
        _push_mode(self)  # the base class would also set flags that all threads share

    def __exit__(self, *error: object) -> None:
        _pop_mode()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator.namespace == "octile":
            written = (args[position] for position in written_positions(operator) if position < len(args))
            self.written += (tensor.data_ptr() for tensor in written if tensor is not None and tensor.numel())
            with self:  # to see inside it
                return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs or {})
        result = operator(*args, **kwargs or {})
        if operator.is_view:
            for view in result if isinstance(result, (tuple, list)) else (result,):
                self._note_view(view, args[0])
        elif not operator._schema.is_mutable and (allocator := _allocator(operator.overloadpacket, args, result)):
            self.allocators[len(self.sources)] = allocator
            self.places[result.data_ptr()] = len(self.sources), 0
            self.sources.append(result)
        else:
            self.saw_other_work = True
        return result

    def _note_view(self, view: torch.Tensor, base: torch.Tensor) -> None:
        if view.untyped_storage().data_ptr() != base.untyped_storage().data_ptr():  # `reshape` may copy
            self.saw_other_work = True
        elif place := self.places.get(base.data_ptr()):
            self.places.setdefault(view.data_ptr(), (place[0], place[1] + view.data_ptr() - base.data_ptr()))


def _allocator(packet: Any, args: Any, like: Any) -> partial[torch.Tensor] | None:
    """What makes another such tensor, if this one owes nothing to any other's values."""
    if packet in _EMPTY:
        return partial(torch.empty_strided, tuple(like.shape), like.stride(), dtype=like.dtype, device=like.device)
    value = args[-1] if packet in _FILLED_WITH_ARGUMENT else _FILLED_WITH.get(packet)
    return (
        None if value is None else partial(torch.full, tuple(like.shape), value, dtype=like.dtype, device=like.device)
    )


class _Editor:
    """Puts a Recording together. It leaves out the new tensors that neither a kernel nor the caller gets."""

    def __init__(self, seen: _Watcher, keywords: dict[str, Any]) -> None:
        self._seen, self._keywords = seen, keywords
        self._allocations: list[partial[torch.Tensor]] = []
        self._numbers = {source: source for source in range(seen.given)}

    def recording(self, log: list[Logged], result: Any) -> Recording:
        if self._seen.saw_other_work or not log:
            raise _UnrepeatableError
        steps = list(map(self._step, log))
        return Recording(self._allocations, steps, self._written(), self._builder(result))

    def _allocate(self, allocator: partial[torch.Tensor]) -> int:
        self._allocations.append(allocator)
        return self._seen.given + len(self._allocations) - 1

    def _number(self, source: int) -> int:
        if source not in self._numbers:
            self._numbers[source] = self._allocate(self._seen.allocators[source])
        return self._numbers[source]

    def _step(self, logged: Logged) -> Step:
        patches = []
        for position, address, encode in logged.pointers:
            if address in fixed_addresses:
                continue
            if address not in self._seen.places:
                raise _UnrepeatableError
            source, offset = self._seen.places[address]
            patches.append(Patch(position, self._number(source), offset, encode))
        return Step(logged.launch, logged.programs, logged.values, patches)

    def _written(self) -> list[int]:
        given = enumerate(self._seen.sources[: self._seen.given])
        return [source for source, x in given if any(0 <= at - x.data_ptr() < span(x) for at in self._seen.written)]

    def _builder(self, result: Any) -> Builder:
        kind = type(result)
        if isinstance(result, torch.Tensor):
            return self._tensor_builder(result)
        if result is None or kind in (int, float):
            return lambda sources, keywords: result
        if kind is tuple:
            items = list(map(self._builder, result))
            return lambda sources, keywords: tuple([item(sources, keywords) for item in items])
        if not is_operand(kind):
            raise _UnrepeatableError
        if names := [name for name, value in self._keywords.items() if value is result]:
            return lambda sources, keywords: keywords[names[0]]
        return partial(_operand, kind, {name: self._builder(field) for name, field in vars(result).items()})

    def _tensor_builder(self, result: torch.Tensor) -> Builder:
        """A result is an argument, a new tensor, or one of those in another shape."""
        shape, strides, seen = tuple(result.shape), result.stride(), self._seen
        same = [source for source in range(seen.given) if seen.sources[source] is result]
        if same:
            number = same[0]
        elif result.numel() == 0:
            number = self._allocate(
                partial(torch.empty_strided, shape, strides, dtype=result.dtype, device=result.device)
            )
        else:
            source, offset = seen.places.get(result.data_ptr(), (None, 0))
            if source is None or offset or seen.sources[source].dtype != result.dtype:
                raise _UnrepeatableError
            number, base = self._number(source), seen.sources[source]
            if source < seen.given or (base.shape, base.stride()) != (shape, strides):
                return lambda sources, keywords: sources[number].as_strided(shape, strides)
        return lambda sources, keywords: sources[number]


def _operand(kind: type, fields: dict[str, Builder], sources: list[torch.Tensor], keywords: dict[str, Any]) -> Any:
    operand: Any = object.__new__(kind)  # its checks passed when it was recorded
    for name, field in fields.items():
        operand.__dict__[name] = field(sources, keywords)
    return operand
