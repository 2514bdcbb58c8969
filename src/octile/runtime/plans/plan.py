"""A plan, as straight-line Python that is generated from a planner's draft. `Plan.source` shows it.

def bind(sizes):                        # once for each set of sizes
    ((x_shape_0, x_shape_1, ), (x_stride_0, x_stride_1, ), ...) = sizes
    if not (x_shape_0 <= 536870912): return Miss(0, False)
    x7 = x_shape_0 * x_shape_1
    def run(inputs):                    # for every call
        (x, weight, ) = inputs
        x9 = data_ptr(x)
        if not (x9 % 16 == 0): return Miss(1, False)
        x12 = empty_strided(...)
        launch(x7, stream, x9, ...)
        return x12
    return run
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from octile.runtime.plans.slots import Draft, Slot


class Miss(NamedTuple):
    """Why a plan does not serve a call: which of its guards failed, and what that found instead."""

    guard: int
    found: Hashable


class Plan:
    """All that a planner did for one call, for every call that passes the same guards. It holds no tensor."""

    def __init__(self, draft: Draft, sizes: Sequence[Any], inputs: Sequence[Slot], result: Any) -> None:
        """`sizes` and `inputs` are the slots that a call fills. Each size is a slot, or a tuple of them."""
        writer = _Writer([*draft.guards, *draft.effects, result])
        for number, guard in enumerate(draft.guards):
            writer.check(number, guard)
        for effect in draft.effects:
            writer.expression(effect)
        writer.run.append(f"return {writer.expression(result)}")
        run = ["def run(inputs):", *_indented([f"{_pattern(inputs)} = inputs", *writer.run]), "return run"]
        self.source = "\n".join(["def bind(sizes):", *_indented([f"{_pattern(sizes)} = sizes", *writer.bind, *run])])
        scope = {"Miss": Miss, **writer.constants}
        exec(compile(self.source, "<octile plan>", "exec"), scope)
        self.bind: Callable[[tuple[Any, ...]], Callable[[list[Any]], Any] | Miss] = scope["bind"]
        self.alternatives: dict[Miss, Plan] = {}  # where to look next, for the calls that miss this plan


def _indented(lines: list[str]) -> list[str]:
    return ["    " + line for line in lines]


def _pattern(slots: Any) -> str:
    return slots.name if type(slots) is Slot else "(" + "".join(_pattern(item) + ", " for item in slots) + ")"


class _Writer:
    """Writes each formula once, where it is first needed. One that nothing needs is left out."""

    def __init__(self, roots: list[Any]) -> None:
        self.bind: list[str] = []
        self.run: list[str] = []
        self.constants: dict[str, Any] = {}
        self._written: set[str] = set()
        self._uses: Counter[str] = Counter()
        for root in roots:
            self._count(root)

    def _count(self, value: Any) -> None:
        if type(value) is Slot and value.formula is not None:
            self._uses[value.name] += 1
            if self._uses[value.name] == 1:
                repeats = 2 if "{0}" in value.formula.template else 1
                for operand in value.formula.operands * repeats:
                    self._count(operand)

    def check(self, number: int, guard: Slot) -> None:
        expected, found = guard.example, self.expression(guard, guard.per_call)
        if type(expected) is bool:
            line = f"if {'not ' * expected}{found}: return Miss({number}, {not expected})"
        else:
            line = f"if (found := {found}) != {self._constant(expected)}: return Miss({number}, found)"
        (self.run if guard.per_call else self.bind).append(line)

    def expression(self, value: Any, per_call: bool = True) -> str:
        """`value` as an operand in `run`, or without `per_call` in `bind`."""
        if type(value) is not Slot:
            return self._constant(value)
        if value.formula is None or value.name in self._written:
            return value.name
        if value.formula.template == "{}":
            return self.expression(value.formula.operands[0], per_call)
        text = value.formula.template.format(*[self.expression(x, value.per_call) for x in value.formula.operands])
        # What a call allocates must keep its name until the last launch, or its memory could be handed out again.
        if self._uses[value.name] == 1 and value.per_call == per_call and value.example is not None:
            return f"({text})"
        self._written.add(value.name)
        (self.run if value.per_call else self.bind).append(f"{value.name} = {text}")
        return value.name

    def _constant(self, value: Any) -> str:
        if isinstance(value, int):
            return f"({value!r})" if value < 0 else repr(value)
        name = f"{getattr(value, '__name__', 'constant').strip('<>')}_{len(self.constants)}"
        self.constants[name] = value
        return name
