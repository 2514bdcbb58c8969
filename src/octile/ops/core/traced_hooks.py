"""Finding a hook's key while torch.compile traces.

Dynamo can launch a jit function, but can neither hand it to ordinary Python, even through `assume_constant_result`,
nor (in PyTorch 2.11) tell its type. So this reaches into the tracer for it.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any

from octile.ops.core.torch_private import require

_comptime, _tracer, _install_guard, _identity_guard, _Constant, _List, _Tuple, _Method = (
    require(name, "A hook under torch.compile")
    for name in ("comptime", "tracer", "install_guard", "identity_guard", "constant", "list", "tuple", "method")
)


def call_while_tracing(function: Callable[..., str], *arguments: Any) -> str:
    """Call `function` now, on the objects that the arguments stand for, and make its result a constant of the graph."""
    result = ""
    _comptime(_assign_result)
    return result


def _assign_result(context: Any) -> None:
    variables = _tracer(context).symbolic_locals
    function = variables["function"].as_python_constant()
    variables["result"] = _Constant.create(function(*_real_value(variables["arguments"])))


def _real_value(variable: Any) -> Any:
    """The object behind a traced variable. From now on the graph is valid for that object alone."""
    variable = variable.realize()
    if isinstance(variable, _Constant):
        return variable.value
    if isinstance(variable, (_Tuple, _List)):
        return tuple(map(_real_value, variable.items))
    if isinstance(variable, _Method):  # bound anew at each look-up, so it has no identity of its own
        return MethodType(variable.fn, _real_value(variable.obj))
    if variable.source is not None:
        _install_guard(variable.source.make_guard(_identity_guard))
    held = [vars(variable)[field] for field in ("kernel", "value") if field in vars(variable)]
    return held[0] if held else variable.as_python_constant()
