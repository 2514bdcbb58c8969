"""Finding a hook's key while torch.compile traces.

Dynamo can launch a jit function, but can neither hand it to ordinary Python, even through `assume_constant_result`,
nor (in PyTorch 2.11) tell its type. So this reaches into the tracer for it, and is the only module that does.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables import ConstantVariable, ListVariable, TupleVariable, UserMethodVariable


def call_while_tracing(function: Callable[..., str], *arguments: Any) -> str:
    """Call `function` now, on the objects that the arguments stand for, and make its result a constant of the graph."""
    result = ""
    comptime(_assign_result)
    return result


def _assign_result(context: Any) -> None:
    variables = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().symbolic_locals
    function = variables["function"].as_python_constant()
    variables["result"] = ConstantVariable.create(function(*_real_value(variables["arguments"])))


def _real_value(variable: Any) -> Any:
    """The object behind a traced variable. From now on the graph is valid for that object alone."""
    variable = variable.realize()
    if isinstance(variable, ConstantVariable):
        return variable.value
    if isinstance(variable, (TupleVariable, ListVariable)):
        return tuple(map(_real_value, variable.items))
    if isinstance(variable, UserMethodVariable):  # bound anew at each look-up, so it has no identity of its own
        return MethodType(variable.fn, _real_value(variable.obj))
    if variable.source is not None:
        install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
    held = [vars(variable)[field] for field in ("kernel", "value") if field in vars(variable)]
    return held[0] if held else variable.as_python_constant()
