"""Everything that decides a binary, as plain JSON that means the same in any process and under any Triton.

| Python | JSON |
|---|---|
| `None`, `bool`, `int` | the same |
| a tuple | a list |
| a dtype, a class, one of our functions | its name, as a string |
| `float`, `str`, `Const`, `Box`, a NamedTuple, a user's function | an object whose one key says which |
"""

import dataclasses
import hashlib
import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import triton.language as tl
from triton.runtime.jit import JITCallable

from octile.runtime import arguments
from octile.runtime.arguments import Box, Const
from octile.runtime.compile.hook_hash import hook_hash
from octile.runtime.kernel import Kernel

Recipe = dict[str, Any]

_NOT_IN_BINARY = "name", "helper", "pdl_up_to"
_PLAN_FIELDS = tuple(field.name for field in dataclasses.fields(Kernel) if field.name not in _NOT_IN_BINARY)
_FOREIGN = {
    **{kind.__name__: kind for kind in (int, float, tuple)},
    **{str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)},
    **{f"triton.{value.name}": value for value in vars(tl).values() if type(value) is tl.dtype},
}


def recipe_of(kernel: Kernel, kinds: tuple[Any, ...]) -> Recipe:
    return {**{field: _encode(getattr(kernel, field)) for field in _PLAN_FIELDS}, "arguments": _encode(kinds)}


def key_of(recipe: Recipe, arch: str) -> str:
    """What a pack knows a kernel by."""
    return hashlib.sha256(json.dumps([arch, recipe], sort_keys=True).encode()).hexdigest()


def follow(name: str, recipe: Recipe, hooks: Mapping[str, JITCallable]) -> tuple[Kernel, tuple[Any, ...]]:
    """The plan and the kinds of its arguments. Nothing is imported: the kernels must be, and `hooks` are by hash."""
    try:
        fields = {field: _decode(recipe[field], hooks) for field in _PLAN_FIELDS}
        kernel, kinds = Kernel(name, **fields), _decode(recipe["arguments"], hooks)
        if not _is_well_formed(kernel, kinds) or recipe_of(kernel, kinds) != recipe:
            raise ValueError("it is not as Octile writes one")
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"the recipe of {name} cannot be read: {cause}") from error
    return kernel, kinds


def _is_well_formed(kernel: Kernel, kinds: Any) -> bool:
    """The compiler calls a tuple's class and walks its items. A jit function in such a place has items without end."""
    numbers = kernel.warps, kernel.stages, kernel.registers or 0
    typed = isinstance(kernel.function, JITCallable) and isinstance(kernel.config, tuple) and isinstance(kinds, tuple)
    return typed and all(type(number) is int for number in numbers) and _is_kind(kinds)


def _is_kind(kind: Any) -> bool:
    """Whether it has the structure of what `flatten` returns."""
    if isinstance(kind, Box):
        return all(type(size) is int for size in kind.shape)
    if not isinstance(kind, tuple):
        return kind is None or isinstance(kind, (Const, type, torch.dtype))
    head, *items = kind
    if head is arguments.Aligned:
        return len(items) == 2 and type(items[0]) is int and _is_kind(items[1])
    return issubclass(head, tuple) and all(map(_is_kind, items))


def hooks_in(encoded: Any) -> Iterator[tuple[str, str]]:
    """The name and the hash of each user's function in a recipe."""
    match encoded:
        case {"hook": [str(name), str(digest)]}:
            yield name, digest
        case dict() | list():
            for item in encoded.values() if isinstance(encoded, dict) else encoded:
                yield from hooks_in(item)


def _encode(value: Any) -> Any:
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return {"float": repr(value)}  # JSON has no infinity, and tools that rewrite it turn 1.0 into 1
    if isinstance(value, str):
        return {"str": value}
    if isinstance(value, tuple):
        items = list(map(_encode, value))
        return items if type(value) is tuple else {"named": [_encode(type(value)), *items]}
    if isinstance(value, Const):
        return {"const": _encode(value.value)}
    if isinstance(value, Box):
        return {"box": _encode((value.dtype, *value.shape))}
    if isinstance(value, torch.dtype):
        return str(value)
    if isinstance(value, tl.dtype):
        return f"triton.{value.name}"
    if isinstance(value, (type, JITCallable)):
        name = value.__name__ if value.__module__ == "builtins" else f"{value.__module__}:{value.__name__}"
        if _look_up(name) is value:
            return name
    if isinstance(value, JITCallable):
        return {"hook": [value.__name__, hook_hash(value)]}
    raise TypeError(f"a recipe cannot hold {value!r}")


def _decode(encoded: Any, hooks: Mapping[str, JITCallable]) -> Any:
    match encoded:
        case None | int():
            return encoded
        case list():
            return tuple(_decode(item, hooks) for item in encoded)
        case str():
            if (value := _look_up(encoded)) is None:
                raise ValueError(f"this Octile has no {encoded!r}")
            return value
        case {"float": str(text)}:
            return float(text)
        case {"str": str(text)}:
            return text
        case {"const": value}:
            return Const(_decode(value, hooks))
        case {"box": [dtype, *shape]}:
            return Box(_decode(dtype, hooks), _decode(shape, hooks))
        case {"named": [kind, *items]} if issubclass(kind := _decode(kind, hooks), tuple):
            return kind(*_decode(items, hooks))
        case {"hook": [_, str(digest)]}:
            return hooks[digest]
    raise ValueError(f"{encoded!r:.60} stands for nothing")


def _look_up(name: str) -> Any:
    """A dtype, or a tuple's class, an argument's class or a jit function that a loaded module of ours defines."""
    module, _, member = name.partition(":")
    if not module.startswith("octile.") or module not in sys.modules:
        return _FOREIGN.get(name)
    value = vars(sys.modules[module]).get(member)
    is_kind = isinstance(value, type) and (issubclass(value, tuple) or module == arguments.__name__)
    return value if (is_kind or isinstance(value, JITCallable)) and value.__module__ == module else None
