"""From a call's declaration to its operator's parameters, and a call's way across the operator and back.

A declaration is a NamedTuple whose fields are a public function's arguments. An operator takes only tensors, numbers,
strings and lists, so each field becomes one or more optional parameters:

| Annotation | Parameters |
|---|---|
| `Tensor`, `int`, `float`, `bool`, `str`, `dtype` | One |
| A union | Those of each member. A `Quantized`'s data takes the place of a tensor |
| An operand such as `Quant` | Those of its fields |
| A tuple of ints | A list, in which an item that is None is −1 |
| A NamedTuple, which groups options | Those of its fields, which are keywords of the function itself |
| A `Sequence` of tensors and ints | A list of the tensors, and one of ints that also gives the order |
| `Any`, which is a hook. In a union it comes last | Its key |

`Annotated` adds checks, such as `one_of(...)`, and `Written` marks the tensors that the operation writes. An operator
that writes has no backward pass, so it leaves out the flags that are `ForBackward`.
"""

import dataclasses
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import numpy as np
import torch

from octile.operands import checks
from octile.operands.rebuilding import rebuilt
from octile.ops.core.hooks import find_hook, hook_key

# For each annotation: the schema's type, the Python types that it takes, and those in words.
_PLAIN: dict[Any, tuple[str, tuple[type, ...], str]] = {
    torch.Tensor: ("Tensor", (torch.Tensor,), "a tensor"),
    int: ("SymInt", (int, torch.SymInt), "an int"),
    float: ("float", (int, float, torch.SymInt, torch.SymFloat), "a number"),
    bool: ("bool", (int, torch.SymBool), "a bool"),
    str: ("str", (str,), "a string"),
    torch.dtype: ("ScalarType", (torch.dtype,), "a torch.dtype"),
}


@dataclasses.dataclass
class Parameter:
    """One of an operator's parameters, of which PyTorch allows 64."""

    name: str  # as the caller knows it, such as "quant.smooth"
    kind: str  # in the schema
    is_written: bool = False
    position: int = -1
    is_for_backward: bool = False
    is_hook: bool = False


@dataclasses.dataclass
class _Scope:
    """Where a field's parameters come from. Members of a union share those that have one name and one type."""

    parameters: dict[tuple[str, str, bool], Parameter]
    is_written: bool = False

    def parameter(self, name: str, kind: str, is_written: bool = False) -> Parameter:
        return self.parameters.setdefault((name, kind, is_written), Parameter(name, kind, is_written))


class _Form:
    """One member of a field's union."""

    types: tuple[type, ...]
    wanted: str
    parameters: list[Parameter]

    def flatten(self, value: Any, flat: list[Any], read_only: tuple[str, ...]) -> None:
        raise NotImplementedError

    def unflatten(self, flat: Sequence[Any]) -> Any:
        """None if the value was of another form."""
        raise NotImplementedError


class _Plain(_Form):
    """A written scale has a second parameter, for the calls in which it is static and so is only read."""

    def __init__(self, name: str, annotation: Any, scope: _Scope) -> None:
        self.name, (self.kind, self.types, self.wanted) = name, _PLAIN[annotation]
        self.parameters = [scope.parameter(name, self.kind, scope.is_written and self.kind == "Tensor")]
        if self.parameters[0].is_written and name.endswith("scale"):
            self.parameters.append(scope.parameter(name, self.kind))

    def flatten(self, value: Any, flat: list[Any], read_only: tuple[str, ...]) -> None:
        if self.kind == "SymInt":
            checks.check_int(self.name, value)
        elif self.kind == "float":
            checks.check_number(self.name, value)
            value = value * 1.0
        elif self.kind == "bool":
            value = bool(value)
        flat[self.parameters[-1 if self.name in read_only else 0].position] = value

    def unflatten(self, flat: Sequence[Any]) -> Any:
        first = flat[self.parameters[0].position]
        return flat[self.parameters[-1].position] if first is None else first


class _Hook(_Form):
    def __init__(self, name: str, scope: _Scope) -> None:
        self.name, self.types, self.wanted, self.parameters = name, (object,), "", [scope.parameter(name, "str")]
        self.parameters[0].is_hook = True

    def flatten(self, value: Any, flat: list[Any], read_only: tuple[str, ...]) -> None:
        flat[self.parameters[0].position] = hook_key(self.name, value)

    def unflatten(self, flat: Sequence[Any]) -> Any:
        key = flat[self.parameters[0].position]
        return key and find_hook(self.name, key)


class _Items(_Form):
    """The list of ints has the number of items, then 1 for each tensor and 0 for each int, and then those ints."""

    def __init__(self, name: str, item: Any, scope: _Scope) -> None:
        self.name, self.takes_ints = name, int in get_args(item)
        self.types, self.wanted = (list, tuple), "a list of tensors"
        self.parameters = [scope.parameter(name, kind) for kind in ("Tensor[]", "SymInt[]")]

    def flatten(self, value: Any, flat: list[Any], read_only: tuple[str, ...]) -> None:
        for index, item in enumerate(() if self.takes_ints else value):
            checks.check_type(f"{self.name}[{index}]", item, torch.Tensor, "a tensor")
        tensors, ints = self.parameters
        order = [int(isinstance(item, torch.Tensor)) for item in value]
        flat[tensors.position] = [item for item in value if isinstance(item, torch.Tensor)] or None
        flat[ints.position] = [len(order), *order, *[item for item in value if not isinstance(item, torch.Tensor)]]

    def unflatten(self, flat: Sequence[Any]) -> Any:
        tensors, ints = (flat[parameter.position] for parameter in self.parameters)
        return None if ints is None else _in_order(tensors or (), ints)


def _in_order(tensors: Sequence[torch.Tensor], ints: Sequence[int]) -> tuple[Any, ...]:
    end = 1 + int(ints[0])
    each_tensor, each_int = iter(tensors), iter(ints[end:])
    return tuple(next(each_tensor if is_tensor else each_int) for is_tensor in ints[1:end])


class _Struct(_Form):
    """An operand. It checked itself when it was made, so it is rebuilt without its constructor."""

    def __init__(self, name: str, kind: type, scope: _Scope) -> None:
        self.name, self.kind, self.types, self.wanted = name, kind, (kind,), f"an octile.{kind.__name__}"
        hints = get_type_hints(kind, include_extras=True)
        names = {each.name: name if each.name == "data" else f"{name}.{each.name}" for each in dataclasses.fields(kind)}
        self.fields = {key: _Field(known_as, hints[key], scope) for key, known_as in names.items()}
        self.parameters = [parameter for field in self.fields.values() for parameter in field.parameters]

    def flatten(self, value: Any, flat: list[Any], read_only: tuple[str, ...]) -> None:
        for key, field in self.fields.items():
            field.flatten(getattr(value, key), flat, read_only)

    def unflatten(self, flat: Sequence[Any]) -> Any:
        if all(flat[parameter.position] is None for parameter in self.parameters if parameter.name != self.name):
            return None
        return rebuilt(self.kind, {key: field.unflatten(flat) for key, field in self.fields.items()})


class _Tuple(_Form):
    def __init__(self, name: str, items: tuple[Any, ...], scope: _Scope) -> None:
        self.name, self.length, self.parameters = name, len(items), [scope.parameter(name, "SymInt[]")]
        self.types, self.wanted = (tuple, list), "a pair" if len(items) == 2 else f"a tuple of {len(items)}"

    def flatten(self, value: Any, flat: list[Any], read_only: tuple[str, ...]) -> None:
        if len(value) != self.length:
            raise ValueError(f"{self.name} must be {self.wanted}, not {value!r}")
        items = [-1 if item is None else _builtin(item) for item in value]
        for index, item in enumerate(items):
            checks.check_int(f"{self.name}[{index}]", item)
        flat[self.parameters[0].position] = items

    def unflatten(self, flat: Sequence[Any]) -> Any:
        items = flat[self.parameters[0].position]
        return items and tuple(items)


def _builtin(value: Any) -> Any:
    """NumPy's scalars pass for Python's."""
    return value.item() if isinstance(value, np.generic) else value


class _Field:
    def __init__(self, name: str, annotation: Any, scope: _Scope) -> None:
        annotation, *notes = get_args(annotation) if get_origin(annotation) is Annotated else (annotation,)
        members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
        scope = _Scope(scope.parameters, scope.is_written or checks.WRITTEN in notes)
        self.name, self.annotation, self.is_optional = name, annotation, NoneType in members or Any in members
        self.checks = tuple(note for note in notes if callable(note))
        self.forms = [_form(name, member, scope) for member in members if member is not NoneType]
        self.parameters = [parameter for form in self.forms for parameter in form.parameters]
        if checks.FOR_BACKWARD in notes:
            self.parameters[0].is_for_backward = True

    def flatten(self, value: Any, flat: list[Any], read_only: tuple[str, ...]) -> None:
        if value is None and self.is_optional:
            return
        value = _builtin(value)
        for check in self.checks:
            check(self.name, value)
        for form in self.forms:
            if isinstance(value, form.types):
                return form.flatten(value, flat, read_only)
        checks.check_type(self.name, value, (), " or ".join([form.wanted for form in self.forms]), self.is_optional)

    def unflatten(self, flat: Sequence[Any]) -> Any:
        return next((value for form in reversed(self.forms) if (value := form.unflatten(flat)) is not None), None)


def _form(name: str, annotation: Any, scope: _Scope) -> _Form:
    if annotation is Any:
        return _Hook(name, scope)
    if get_origin(annotation) is Sequence:
        return _Items(name, get_args(annotation)[0], scope)
    if get_origin(annotation) is tuple:
        return _Tuple(name, get_args(annotation), scope)
    return (_Struct if dataclasses.is_dataclass(annotation) else _Plain)(name, annotation, scope)


def _is_group(annotation: Any) -> bool:
    return hasattr(annotation, "_fields")


def _keywords(declaration: Any) -> Iterator[tuple[str, Any, Any]]:
    """The name, annotation and default of each, with the groups opened."""
    for name, annotation in get_type_hints(declaration, include_extras=True).items():
        if _is_group(annotation):
            yield from _keywords(annotation)
        else:
            yield name, annotation, declaration._field_defaults.get(name, inspect.Parameter.empty)


class Schema:
    """The parameters of one declaration. The written ones come first, and a functional operator leaves them off."""

    def __init__(self, function: str, declaration: type) -> None:
        self.function, self._declaration = function, declaration
        scope = _Scope({})
        self._fields = {name: _Field(name, annotation, scope) for name, annotation, _ in _keywords(declaration)}
        self.defaults = {name: default for name, _, default in _keywords(declaration)}
        parameters = scope.parameters.values()
        self.parameters = sorted(
            parameters, key=lambda parameter: (not parameter.is_written, parameter.is_for_backward)
        )
        for position, parameter in enumerate(self.parameters):
            parameter.position = position
        self.length, self.written = len(parameters), sum(parameter.is_written for parameter in parameters)
        self.for_forward = sum(not parameter.is_for_backward for parameter in parameters)

    def text(self, writes: bool) -> str:
        """As `torch.library` takes it. PyTorch leaves off the trailing Nones, so they cost a call nothing."""
        declared, taken = [], set()
        parameters = self.parameters[: self.for_forward] if writes else self.parameters[self.written :]
        # The dispatcher does not look inside an optional list, so a list that is an argument itself is required.
        required = [each.position for each in parameters if each.kind == "Tensor[]" and each.name in self._fields]
        for parameter in parameters:
            name = re.sub(r"\W+", "_", parameter.name)
            name += "_" + parameter.kind.lower().replace("[]", "s") if name in taken else ""
            taken.add(name)
            kind = parameter.kind + f"({name}!)" * parameter.is_written + "?" * (parameter.position not in required)
            declared.append(f"{kind} {name}" + "=None" * (parameter.position > max(required, default=-1)))
        return ", ".join(declared)

    def signature(self, positional: int) -> inspect.Signature:
        """That of a function which takes the first few fields by position too."""
        kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
        return inspect.Signature(
            [
                inspect.Parameter(
                    name, kinds[index >= positional], default=self.defaults[name], annotation=field.annotation
                )
                for index, (name, field) in enumerate(self._fields.items())
            ]
        )

    def flatten(self, arguments: Mapping[str, Any], read_only: tuple[str, ...] = ()) -> list[Any]:
        """Check the arguments' types, and lay them out. `read_only` names the `Written` scales that are static."""
        flat: list[Any] = [None] * self.length
        for name, value in arguments.items():
            if name not in self._fields:
                raise TypeError(f"{self.function} has no option {name!r}; it takes {', '.join(self._fields)}")
            self._fields[name].flatten(value, flat, read_only)
        return flat

    def keywords(self, flat: Sequence[Any]) -> dict[str, Any]:
        """The arguments that `flatten` was given, less any that were None."""
        return {name: value for name, field in self._fields.items() if (value := field.unflatten(flat)) is not None}

    def unflatten(self, flat: Sequence[Any]) -> Any:
        """An instance of the declaration."""
        return self.declared(self.keywords(flat))

    def declared(self, keywords: Mapping[str, Any]) -> Any:
        """An instance of the declaration, from checked keywords. It ignores those that it does not have."""
        return _grouped(self._declaration, {**self.defaults, **keywords})

    def hooks(self, flat: Sequence[Any]) -> list[Any]:
        """The functions for which a call's keys stand."""
        return [find_hook(each.name, key) for each in self.parameters if each.is_hook and (key := flat[each.position])]

    def tensors(self, flat: Sequence[Any], written: bool) -> dict[str, torch.Tensor]:
        """Those that a call writes, or those that it only reads, by the names that the caller knows."""
        named = {}
        for parameter in self.parameters[: self.written] if written else self.parameters[self.written :]:
            if (value := flat[parameter.position]) is not None and parameter.kind == "Tensor":
                named[parameter.name] = value
            elif value is not None and parameter.kind == "Tensor[]":
                items = enumerate(_in_order(value, flat[parameter.position + 1]))
                named |= {f"{parameter.name}[{index}]": x for index, x in items if isinstance(x, torch.Tensor)}
        return named


def _grouped(declaration: Any, keywords: Mapping[str, Any]) -> Any:
    annotations = declaration.__annotations__.items()
    return declaration(*(_grouped(kind, keywords) if _is_group(kind) else keywords[name] for name, kind in annotations))
