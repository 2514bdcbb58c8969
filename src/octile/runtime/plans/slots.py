"""Slots: the sizes, strides and addresses that a plan leaves open, so that one plan serves calls of any length.

Checks and planners are ordinary Python, and run on real tensors as they stand. To make a plan they run once on slots:

| The planner | The plan |
|---|---|
| Does arithmetic on a slot | Gains a formula, whose result is another slot |
| Compares a slot, or branches on it | Gains a guard: it serves the calls for which the answer is the same |
| Takes `fixed(slot)`, or passes it to C | Gains a guard on its exact value, as suits a head size |
| Calls `decide(function, ...)` | Calls that function on each call's sizes, and gains a guard on its result |
| Calls `perform(function, ...)` | Calls that function, such as a launch, once all guards have held |

So a planner cannot learn anything about a call without its plan being guarded by the same fact.
"""

import operator
from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

_Result = TypeVar("_Result")


class NotPlannableError(Exception):
    """The planner needs what only a real call has, such as a tensor's values. Such calls run without a plan."""


class Formula(NamedTuple):
    template: str  # a Python expression, with a `{}` for each operand
    operands: tuple[Any, ...]  # slots and constants


class Slot:
    """A value that each call supplies, or a formula of such values. `example` is its value in the planned call."""

    __slots__ = ("example", "formula", "is_fixed", "name", "per_call")

    def __init__(self, name: str, example: Any, formula: Formula | None = None, per_call: bool = False) -> None:
        self.name, self.example, self.formula = name, example, formula
        self.per_call = per_call  # it differs even between calls of equal sizes, as an address does
        self.is_fixed = False  # a guard holds it to its example

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` answers as it would for the number."""
        return type(self.example)

    def __index__(self) -> int:
        return operator.index(fixed(self))

    def __int__(self) -> int:
        return int(fixed(self))

    def __float__(self) -> float:
        return float(fixed(self))

    def __format__(self, style: str) -> str:
        return format(fixed(self), style)

    def __repr__(self) -> str:
        return repr(fixed(self))

    def __hash__(self) -> int:
        raise NotPlannableError(f"a cache would keep the slot {self.name}; use fixed() or decide()")

    def __bool__(self) -> bool:
        return self != 0

    def __eq__(self, other: object) -> bool:
        is_int = type(self.example) is int
        if other is self and is_int:
            return True
        equal = isinstance(other, (int, float)) and _compare("{} == {}", operator.eq, self, other)
        self.is_fixed |= equal and is_int and type(resolved(other)) is int  # that guard has done it
        return equal

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __lt__(self, other: Any) -> bool:
        return _compare("{} < {}", operator.lt, self, other)

    def __le__(self, other: Any) -> bool:
        return _compare("{} <= {}", operator.le, self, other)

    def __gt__(self, other: Any) -> bool:
        return _compare("{} < {}", operator.lt, other, self)

    def __ge__(self, other: Any) -> bool:
        return _compare("{} <= {}", operator.le, other, self)

    def __neg__(self) -> Any:
        return _compute("-{}", operator.neg, self)

    def __abs__(self) -> Any:
        return _compute("abs({})", abs, self)

    def bit_length(self) -> Any:
        return _compute("{}.bit_length()", int.bit_length, self)


class Draft:
    """What one run of a planner has worked out, assumed and asked for so far."""

    def __init__(self) -> None:
        self.guards: list[Slot] = []  # each must equal its example
        self.effects: list[Slot] = []  # in order
        self._slots: dict[Hashable, Slot] = {}

    def derive(self, formula: Formula, example: Any, per_call: bool = False, is_pure: bool = True) -> Slot:
        """A pure formula that is written twice is computed once."""
        operands = [x.name if type(x) is Slot else (repr(x) if type(x) in _LITERALS else id(x),) for x in formula[1]]
        key: Any = (formula.template, type(example), *operands) if is_pure else len(self._slots)
        if key not in self._slots:
            per_call |= any(type(x) is Slot and x.per_call for x in formula.operands)
            self._slots[key] = Slot(f"x{len(self._slots)}", example, formula, per_call)
        return self._slots[key]


_LITERALS = (int, float)
drafting: ContextVar[Draft | None] = ContextVar("octile_draft", default=None)


def _draft() -> Draft:
    draft = drafting.get()
    assert draft is not None, "a slot has outlived its planner"
    return draft


def example_of(value: Any) -> Any:
    """Its value in the planned call. This adds no guard, so nothing may be decided by it."""
    return value.example if type(value) is Slot else value


def resolved(value: Any) -> Any:
    """A slot's value if a guard has already fixed it, and otherwise the slot."""
    return value.example if type(value) is Slot and value.is_fixed else value


def fixed(value: _Result) -> _Result:
    """The value itself, to compile in or to look up in a cache. A plan then serves only the calls that share it."""
    slot: Any = value
    if type(slot) is Slot and not slot.is_fixed:
        slot.is_fixed = True
        _draft().guards.append(slot)
    return example_of(value)


def retyped(slot: Slot, kind: type) -> Any:
    """The same number as another Python type, which is how a kernel's argument gets its width."""
    return _draft().derive(Formula("{}", (slot,)), kind(slot.example))


def _compute(template: str, function: Callable[..., Any], *operands: Any) -> Any:
    """`function(*operands)`, which is a slot if any operand is. `template` says the same in Python's syntax."""
    operands = tuple(map(resolved, operands))
    example = function(*map(example_of, operands))
    if Slot not in map(type, operands):
        return example
    return resolved(_draft().derive(Formula(template, operands), example))


def _compare(template: str, function: Callable[[Any, Any], bool], a: Any, b: Any) -> bool:
    return fixed(_compute(template, function, a, b))


def smaller(a: int, b: int) -> int:
    """`min`, as a formula. The built-in one would take a guard, and so a plan for each outcome."""
    return _compute("{0} if {0} < {1} else {1}", min, a, b)


def larger(a: int, b: int) -> int:
    """`max`, as a formula."""
    return _compute("{0} if {0} > {1} else {1}", max, a, b)


def packed(items: Iterable[Any]) -> Any:
    """A tuple of slots as one slot, so that it can be an operand."""
    items = tuple(items)
    return _compute("(" + "{}, " * len(items) + ")", lambda *values: values, *items)


def _calling(function: Callable[..., Any], operands: tuple[Any, ...]) -> Formula:
    return Formula("{}(" + ", ".join(["{}"] * len(operands)) + ")", (function, *map(resolved, operands)))


def decide(function: Callable[..., _Result], *operands: Any, per_call: bool = False) -> _Result:
    """Make a choice that many sizes share, such as a tiling. `function` gets plain numbers, and returns a hashable.

    With `per_call` it is asked at every call, because it reads more than its operands.
    """
    choice = function(*map(example_of, operands))
    if (draft := drafting.get()) is not None and (per_call or Slot in map(type, map(resolved, operands))):
        fixed(draft.derive(_calling(function, operands), choice, per_call))
    return choice


def deferred(function: Callable[..., Any], *operands: Any, example: Any = None) -> Any:
    """`function(*operands)`. A plan calls it once in each call that needs its result, and never while planning."""
    if (draft := drafting.get()) is None:
        return function(*operands)
    return draft.derive(_calling(function, operands), example, per_call=True, is_pure=False)


def perform(function: Callable[..., Any], *operands: Any) -> None:
    """Call `function` for its effect: at once, or while planning in each call that the plan serves."""
    effect = deferred(function, *operands)
    if (draft := drafting.get()) is not None:
        draft.effects.append(effect)


def _define_arithmetic(name: str, symbol: str, left_identity: int | None, right_identity: int | None) -> None:
    function, template = getattr(operator, f"__{name}__"), f"{{}} {symbol} {{}}"

    def apply(a: Any, b: Any) -> Any:
        a, b = resolved(a), resolved(b)
        if not isinstance(a, (int, float)) or not isinstance(b, (int, float)):
            return NotImplemented
        if type(a) is int and a == left_identity and type(example_of(b)) is int:
            return b
        if type(b) is int and b == right_identity and type(example_of(a)) is int:
            return a
        return _compute(template, function, a, b)

    setattr(Slot, f"__{name}__", apply)
    setattr(Slot, f"__r{name}__", lambda b, a: apply(a, b))


for _arithmetic in (
    ("add", "+", 0, 0),
    ("sub", "-", None, 0),
    ("mul", "*", 1, 1),
    ("floordiv", "//", None, 1),
    ("truediv", "/", None, None),
    ("mod", "%", None, None),
    ("pow", "**", None, 1),
    ("or", "|", 0, 0),
    ("and", "&", None, None),
    ("lshift", "<<", None, 0),
    ("rshift", ">>", None, 0),
):
    _define_arithmetic(*_arithmetic)
