"""A hash of a user's jit function. Triton's own changes with its release, and with the function's line number."""

import ast
import hashlib
import inspect
import textwrap
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from triton.language import constexpr
from triton.runtime.jit import JITCallable


def hook_hash(function: JITCallable) -> str:
    """Covers its source, and the functions and constants that it names, however indirectly."""
    return hashlib.sha256("\0".join(_describe(function, set())).encode()).hexdigest()


def scope_of(function: FunctionType) -> dict[str, Any]:
    """Its globals, and the variables that it encloses."""
    return function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)


def _describe(value: Any, seen: set[int]) -> Iterator[str]:
    if isinstance(value, (constexpr, JITCallable)):
        yield from _describe(value.value if isinstance(value, constexpr) else value.fn, seen)
    elif isinstance(value, (tuple, list)):
        yield f"{len(value)} items"
        for item in value:
            yield from _describe(item, seen)
    elif not isinstance(value, (FunctionType, type, ModuleType)):
        yield repr(value)
    elif isinstance(value, ModuleType) or _is_tritons(value) or id(value) in seen:
        yield value.__name__
    elif isinstance(value, FunctionType):
        seen.add(id(value))
        source = textwrap.dedent(inspect.getsource(value))
        yield source
        yield from _describe([*(value.__defaults__ or ()), *_named_by(value, source)], seen)
    else:  # an aggregate, or a NamedTuple
        seen.add(id(value))
        yield repr(list(getattr(value, "__annotations__", ())))
        yield from _describe([member for member in vars(value).values() if isinstance(member, JITCallable)], seen)


def _is_tritons(value: Any) -> bool:
    """An aggregate's class is Triton's too, but its methods are the user's."""
    return value.__module__.partition(".")[0] == "triton" and not hasattr(value, "__triton_aggregate__")


def _named_by(function: FunctionType, source: str) -> list[Any]:
    """The globals, enclosed variables and members of a user's modules that its text refers to."""
    nodes = list(ast.walk(ast.parse(source)))
    own = {node.arg for node in nodes if isinstance(node, ast.arg)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    scope = scope_of(function)

    def resolve(node: ast.AST) -> Any:
        if isinstance(node, ast.Name) and node.id not in own:
            return scope.get(node.id)
        if isinstance(node, ast.Attribute) and (owner := resolve(node.value)) is not None:
            in_triton = isinstance(owner, ModuleType) and owner.__name__.partition(".")[0] == "triton"
            return None if in_triton else getattr(owner, node.attr, None)
        return None

    return [value for value in map(resolve, nodes) if value is not None]
