"""An operation: all that follows from one declaration of its arguments."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from octile.operands.checks import check_same_device
from octile.ops.core import gradients
from octile.ops.core.aliasing import check_not_leaf, check_writable
from octile.ops.core.library import define
from octile.ops.core.plan_cache import planned_operator
from octile.ops.core.schema import Schema
from octile.runtime.offline import LeftToReferenceError, current_dry_run
from octile.runtime.plans.slots import drafting, packed, perform
from octile.runtime.plans.tensors import real
from octile.runtime.trace import running

_Call = TypeVar("_Call")
_Function = TypeVar("_Function")
_ADDRESS_BITS = 60
_STORAGE_BITS = 48  # of the addresses that each meta storage is given


class Prepared(NamedTuple):
    """A call that has passed every check which needs no values."""

    results: tuple[torch.Tensor | None, ...]  # new and unfilled; None for one that is the caller's, or is not wanted
    run: Callable[[], None]  # fills them, and the caller's


class Operation(Generic[_Call]):
    """Derives from a declaration its torch operators, their fakes, and the checks of types, devices and aliasing.

    There is a functional operator and, if the declaration has `Written` fields, an `.out` one. A call that gives any
    of those fields takes the second. Both return the new tensors, with an empty one in the place of each None.

    Args:
        prepare: Checks a call and allocates its results. It reads no values, so it serves as the fake too.
        results: How many it returns. With none, there is no functional operator.
        in_place: Names the tensors of a call that are one of its written ones, element for element.
        formula: Its gradients. Without it, and through a call that writes to a caller's tensor, a backward pass raises.
    """

    def __init__(
        self,
        name: str,
        declaration: type[_Call],
        prepare: Callable[[_Call], Prepared],
        results: int,
        in_place: Callable[[_Call], tuple[str, ...]] = lambda call: (),
        formula: gradients.Formula | None = None,
    ) -> None:
        self.name, self.schema = name, Schema(name, declaration)
        self._prepare, self._results, self._in_place = prepare, results, in_place
        self._formula = formula or gradients.no_formula(name)
        self._name_if_writing = name if formula is None else f"{name} into a caller's out or lse_out"
        if results:
            self._functional = self._define(name, writes=False)
            gradients.register(self._functional, self.schema, self._formula)
        if self.schema.written:
            self._mutating = self._define(f"{name}.out" if results else name, writes=True)

    def public(self, positional: int) -> Callable[[_Function], _Function]:
        """Decorate the function that passes its `**options` on to this, so that `help` shows each of them."""

        def declare(function: Any) -> Any:
            function.__signature__ = self.schema.signature(positional)
            return function

        return declare

    def __call__(self, arguments: Mapping[str, Any], read_only: tuple[str, ...] = ()) -> tuple[Any, ...]:
        """Run a call, which is given by its keywords, and return its new tensors."""
        flat = self.schema.flatten(arguments, read_only)
        written = [tensor for tensor in flat[: self.schema.written] if tensor is not None]
        if not torch.compiler.is_compiling() and drafting.get() is not None:  # the plan will stand in for the operator
            results = self._execute(flat)
            if not written:
                return gradients.tie_in_plan(results, flat, self._formula.obstacle(arguments))
        elif not written:
            return _as_tuple(self._functional(*flat[self.schema.written :]))
        else:
            results = _as_tuple(self._mutating(*flat[: self.schema.for_forward]))
        if self._results:
            gradients.tie_written(self._name_if_writing, [*written, *results], flat[self.schema.written :])
        return results

    def _define(self, name: str, writes: bool) -> Any:
        returns = "Tensor" if self._results == 1 else f"({', '.join(['Tensor'] * self._results)})"
        execute = planned_operator(partial(self._as_operator, self._execute, writes))
        describe = partial(self._as_operator, self._describe, writes)

        def kernel(usual: Callable[..., Any], *arguments: Any) -> Any:
            if current_dry_run() is None:
                return usual(*arguments)
            return self._as_operator(self._execute_dry, writes, *arguments)

        schema = f"{name}({self.schema.text(writes)}) -> {returns}"
        return define(schema, lambda *flat: kernel(execute, *flat), lambda *flat: kernel(describe, *flat))

    def _as_operator(self, step: Callable[[list[Any]], tuple[Any, ...]], writes: bool, *arguments: Any) -> Any:
        flat = [None] * (0 if writes else self.schema.written) + list(arguments)
        results = step(flat + [None] * (self.schema.length - len(flat)))
        return results[0] if len(results) == 1 else results or None

    def _checked(self, flat: list[Any]) -> tuple[_Call, Prepared]:
        tensors = self.schema.tensors(flat, written=False) | self.schema.tensors(flat, written=True)
        check_same_device(tensors)
        results, run = self._prepare(call := self.schema.unflatten(flat))
        like = next(iter(tensors.values()))
        return call, Prepared(tuple(like.new_empty(0, dtype=torch.uint8) if x is None else x for x in results), run)

    def _describe(self, flat: list[Any]) -> tuple[Any, ...]:
        return self._checked(flat)[1].results

    def _execute(self, flat: list[Any]) -> tuple[Any, ...]:
        for name, tensor in (written := self.schema.tensors(flat, written=True)).items():
            check_not_leaf(name, tensor)
        call, (results, run) = self._checked(flat)
        if written:
            read, same = self.schema.tensors(flat, written=False), self._in_place(call)
            check_writable(written, {name: tensor for name, tensor in read.items() if name not in same})
        # With gradients on, the reference's steps would join the caller's graph, which a kernel's never do.
        with torch.no_grad(), running(self.name, partial(self.schema.keywords, flat)):
            run()
        if written:  # autograd knows by a tensor's version that a saved value was overwritten
            perform(torch.autograd.graph.increment_version, packed(map(real, written.values())))
        return results

    def _execute_dry(self, flat: list[Any]) -> tuple[Any, ...]:
        """The call runs on meta tensors, so that it can neither read nor write the caller's."""
        state, storages = current_dry_run(), dict[torch.UntypedStorage, int]()
        assert state is not None
        state.device = gradients.tensors_among(flat)[0].device
        results = self._describe(flat)
        with suppress(LeftToReferenceError):
            self._execute([_on_meta(value, storages) for value in flat])
        return results


def _as_tuple(returned: torch.Tensor | Sequence[torch.Tensor] | None) -> tuple[torch.Tensor, ...]:
    return (returned,) if isinstance(returned, torch.Tensor) else () if returned is None else tuple(returned)


def _on_meta(value: Any, storages: dict[torch.UntypedStorage, int]) -> Any:
    """A tensor's stand-in reports the same address, on which alignment and overlap depend."""
    if isinstance(value, list):
        return [_on_meta(item, storages) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    address = value.data_ptr()
    if value.is_meta:  # every meta storage starts at 0
        address += storages.setdefault(value.untyped_storage(), len(storages) + 1) << _STORAGE_BITS
    memory = torch.empty((1 << _ADDRESS_BITS) // value.itemsize, dtype=value.dtype, device="meta")
    return memory.as_strided(value.shape, value.stride(), address // value.itemsize)
