"""The cache of plans, in front of every public function and every operator.

A call's *signature* is all but its numbers: its dtypes, ranks, devices, options and the types of its operands. The
first call with a signature runs its checks and its planner on slots, which gives a `Plan`. Later calls, of any sizes,
bind that plan's slots and launch. One that fails a guard, say because its M calls for other tiles, leads to the next
plan for that signature, and is planned if there is none.
"""

import re
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, TypeVar, cast

import torch

from octile.operands.rebuilding import rebuilt
from octile.ops.core.hooks import is_jit_function
from octile.ops.core.torch_private import is_watched, outside_device_mode
from octile.runtime import gpu
from octile.runtime.offline import current_dry_run
from octile.runtime.plans.plan import Miss, Plan
from octile.runtime.plans.slots import Draft, NotPlannableError, Slot, deferred, drafting, packed
from octile.runtime.plans.tensors import SlotTensor, Source, real
from octile.runtime.trace import is_tracing

_Function = TypeVar("_Function", bound=Callable[..., Any])
MOST_PLANS = 4096
MOST_BINDINGS = 1024

_TENSORS = frozenset((torch.Tensor, torch.nn.Parameter))  # any other subclass may give operators a meaning of its own
_CONSTANTS = frozenset((bool, str, torch.dtype))
_NO_PLAN = object()  # the result of a plan whose calls must each run the function itself


class _Cache:
    """Each table is emptied when it is full, so a look-up needs no lock and no bookkeeping."""

    def __init__(self) -> None:
        self.first_plans: dict[tuple[Any, ...], Plan] = {}  # by signature
        self.bindings: dict[tuple[Plan, tuple[Any, ...]], tuple[Plan, Any]] = {}  # what `bind` found lately
        self.plans = 0

    def clear(self) -> None:
        self.first_plans.clear()
        self.bindings.clear()
        self.plans = 0

    def add(self, table: dict[Any, Plan], key: Any, plan: Plan) -> None:
        table[key] = plan
        self.plans += 1
        if self.plans > MOST_PLANS:
            self.clear()

    def bind(self, start: Plan, sizes: tuple[Any, ...]) -> tuple[Plan, Any]:
        """The first plan from `start` on that takes these sizes, and its `run`; or else the last, and its `Miss`."""
        plan = start
        while type(run := plan.bind(sizes)) is Miss:
            if run not in plan.alternatives:
                return plan, run
            plan = plan.alternatives[run]
        if len(self.bindings) >= MOST_BINDINGS:
            self.bindings.clear()
        self.bindings[start, sizes] = plan, run
        return plan, run


cache = _Cache()


def planned(function: _Function) -> _Function:
    """Decorate a public function. Its work on a GPU must depend on its arguments alone."""

    @wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **keywords)
        if is_watched():
            return outside_device_mode(function, call, args, keywords)
        return _run(function, args, keywords)

    return cast(_Function, call)


def planned_operator(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """The same for an operator's kernel, which whoever watches has already seen."""
    return lambda *flat: _run(kernel, flat, {})


def _run(function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    described = [function, torch.is_grad_enabled(), len(args), *keywords]
    numbers: list[Any] = []
    inputs: list[Any] = []
    if is_tracing() or current_dry_run() or not _describe((*args, *keywords.values()), described, numbers, inputs):
        return function(*args, **keywords)
    sizes = tuple(numbers)
    table: dict[Any, Plan] = cache.first_plans
    key: Any = tuple(described)
    while (plan := table.get(key)) is not None:
        plan, run = cache.bindings.get((plan, sizes)) or cache.bind(plan, sizes)
        result = run if type(run) is Miss else run(inputs)
        if type(result) is not Miss:
            return function(*args, **keywords) if result is _NO_PLAN else result
        table, key = plan.alternatives, result

    plan = _plan(function, args, keywords)
    run = plan.bind(sizes)
    result = run if isinstance(run, Miss) else run(inputs)
    if type(result) is Miss:  # a guard on a NaN, which equals nothing
        return function(*args, **keywords)
    if result is _NO_PLAN:
        result = function(*args, **keywords)  # if the call is at fault, this raises and nothing is kept
    cache.add(table, key, plan)
    return result


def _describe(values: Iterable[Any], signature: list[Any], sizes: list[Any], inputs: list[Any]) -> bool:
    """Sort some arguments into the three lists. False means that one is of a kind that no plan takes."""
    for x in values:
        kind = type(x)
        if x is None or kind in _CONSTANTS:
            signature.append(x)
        elif kind in _TENSORS:
            try:
                sizes += x.shape, x.stride()
            except RuntimeError:  # it is sparse, or nested
                return False
            signature += x.dtype, x.ndim, x.device, x.requires_grad, x.is_neg()
            inputs.append(x)
        elif kind is int or kind is float:
            signature.append(kind)
            sizes.append(x)
            if kind is float and x == 0:  # 0.0 equals -0.0
                signature.append(str(x))
        elif kind is tuple or kind is list:
            signature += kind, len(x)
            if not _describe(x, signature, sizes, inputs):
                return False
        elif _is_operand(kind):
            signature.append(kind)
            inputs.append(x)
            if not _describe(vars(x).values(), signature, sizes, inputs):
                return False
        elif callable(x) and not isinstance(x, torch.Tensor):  # no kernel depends on a hook's reference function
            signature.append(x if is_jit_function(x) else callable)
        else:
            return False
    return True


def _is_operand(kind: type) -> bool:
    """Our own operand types are nothing but their fields."""
    return "__dataclass_fields__" in vars(kind) and kind.__module__.startswith("octile.")


def _plan(function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> Plan:
    token = drafting.set(draft := Draft())
    slots = _Slots()
    try:
        stand_ins = slots.stand_in("arg", args)
        named = {name: slots.stand_in(re.sub("[^a-z_]", "", name), value) for name, value in keywords.items()}
        if not slots.suit_plans:
            raise NotPlannableError("only NVIDIA's driver launches from a plan")
        result = slots.result(function(*stand_ins, **named))
    except (NotPlannableError, ValueError, TypeError):
        draft.effects, result = [], _NO_PLAN
    finally:
        drafting.reset(token)
    return Plan(draft, slots.sizes, slots.inputs, result)


class _Slots:
    """The slots of one call's arguments, in the order in which `_describe` lists their values."""

    def __init__(self) -> None:
        self.sizes: list[Any] = []
        self.inputs: list[Slot] = []
        self.suit_plans = True
        self._operands: dict[int, Slot] = {}  # by their stand-ins' ids

    def stand_in(self, name: str, x: Any) -> Any:
        kind = type(x)
        if kind is int or kind is float:
            self.sizes.append(slot := Slot(f"{name}_number{len(self.sizes)}", x))
            return slot
        if kind is tuple or kind is list:
            return kind(self.stand_in(name, item) for item in x)
        if kind not in _TENSORS and not _is_operand(kind):
            return x
        self.inputs.append(slot := Slot(f"{name}_input{len(self.inputs)}", x, per_call=True))
        if kind not in _TENSORS:
            operand = rebuilt(kind, {key: self.stand_in(f"{name}_{key}", value) for key, value in vars(x).items()})
            self._operands[id(operand)] = slot
            return operand
        card = gpu.installed(x.device)
        self.suit_plans &= card is not None and card.platform == "cuda" and not x.is_neg()
        shape, strides = (
            tuple(Slot(f"{slot.name}_{what}{axis}", number) for axis, number in enumerate(numbers))
            for what, numbers in (("size", x.shape), ("stride", x.stride()))
        )
        self.sizes += shape, strides
        address = deferred(torch.Tensor.data_ptr, slot, example=x.data_ptr() if self.suit_plans else 0)
        return SlotTensor.of(Source(slot, address, x.dtype, x.device, shape, strides, x.requires_grad))

    def result(self, returned: Any) -> Any:
        """The slot of what a function returned on the stand-ins."""
        if type(returned) is Slot:
            return returned
        if isinstance(returned, torch.Tensor):
            return real(returned)
        if type(returned) is tuple:
            return packed(map(self.result, returned))
        if not _is_operand(type(returned)):
            return returned
        if id(returned) in self._operands:
            return self._operands[id(returned)]
        fields = vars(returned)
        return deferred(_operand, type(returned), tuple(fields), packed(map(self.result, fields.values())))


def _operand(kind: type, names: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return rebuilt(kind, dict(zip(names, values)))  # noqa: B905  (a keyword would double its time)
