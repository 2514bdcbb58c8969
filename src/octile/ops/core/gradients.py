"""Operations in autograd's graph. What has no gradient runs forward, and raises by name in the backward pass."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from octile.ops.core.library import define, library
from octile.ops.core.schema import Schema
from octile.ops.core.torch_private import allow_writes
from octile.runtime.plans.slots import NotPlannableError, deferred, packed
from octile.runtime.plans.tensors import SlotTensor, real

_Tensors = Sequence[torch.Tensor]
Keywords = Mapping[str, Any]  # a call's arguments by name
SECOND_DERIVATIVE = "a second derivative"


class Formula(NamedTuple):
    """How an operation is differentiated.

    Attributes:
        backward: Takes a call, its results, and their gradients, of which an unused result's is None. It returns the
            inputs' gradients by name. Any other input that needs one raises.
        obstacle: Names the part of a call that leaves it with no gradient at all, if there is one.
    """

    backward: Callable[[Keywords, _Tensors, Sequence[Any]], Mapping[str, Any]]
    obstacle: Callable[[Keywords], str | None] = lambda keywords: None


def no_formula(name: str) -> Formula:
    return Formula(lambda keywords, results, gradients: {}, lambda keywords: name)


def tensors_among(values: Sequence[Any]) -> list[torch.Tensor]:
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return [item for item in items if isinstance(item, torch.Tensor)]


def needs_gradients(values: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_among(values))


def _refuse(name: str) -> torch.Tensor:
    raise RuntimeError(f"Octile is forward-only for {name}: it has no gradient. Detach it, or use torch.no_grad()")


# torch.compile traces a backward pass before anyone asks for it, so the error waits inside an operator.
_no_gradient = define(
    "_no_gradient(Tensor gradient, SymInt[] shape, ScalarType dtype, str name) -> Tensor",
    lambda gradient, shape, dtype, name: _refuse(name),
    lambda gradient, shape, dtype, name: gradient.new_empty(shape, dtype=dtype),
)


def _needed(value: Any) -> Any:
    """The shape and dtype of the gradient that an input needs, if any. A list of ints is one input, with none."""
    if isinstance(value, list):
        return list(map(_needed, value)) if tensors_among(value) else None
    return (value.shape, value.dtype) if isinstance(value, torch.Tensor) and value.requires_grad else None


def _given_or_refused(needed: Any, found: Any, gradient: torch.Tensor, name: str) -> Any:
    if isinstance(needed, list):
        pairs = zip(needed, found or [None] * len(needed), strict=True)
        return [_given_or_refused(*pair, gradient, name) for pair in pairs]
    return needed and (_no_gradient(gradient, *needed, name) if found is None else found)


def _replaced(values: Sequence[Any], kind: type, replace: Callable[[], Any]) -> list[Any]:
    """The values, with each of one kind replaced in the order of `tensors_among`."""
    return [
        _replaced(value, kind, replace) if isinstance(value, list) else replace() if isinstance(value, kind) else value
        for value in values
    ]


class _Saved:
    """Marks the place of a tensor that autograd keeps, so that checkpointing can free it."""


def register(operator: Any, schema: Schema, formula: Formula) -> None:
    """Give a functional operator its backward pass."""
    written, names = [None] * schema.written, [parameter.name for parameter in schema.parameters[schema.written :]]

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        flat = [*written, *inputs]
        ctx.needed, ctx.obstacle = list(map(_needed, inputs)), formula.obstacle(schema.keywords(flat))
        if ctx.obstacle is None:
            ctx.places = _replaced(flat, torch.Tensor, _Saved)
            ctx.hooks = schema.hooks(flat)  # their keys alone would not keep them alive
            ctx.save_for_backward(*tensors_among(inputs), *(output if isinstance(output, tuple) else [output]))
            ctx.set_materialize_grads(False)

    def differentiate(ctx: Any, *gradients: torch.Tensor | None) -> tuple[Any, ...]:
        needed, given = ctx.needed[: len(ctx.needs_input_grad)], tensors_among(gradients)  # defaults are no inputs
        if not given:
            return tuple([None] * len(each) if isinstance(each, list) else None for each in needed)
        found: Mapping[str, Any] = {}
        if ctx.obstacle is None:
            saved = iter(tensors := ctx.saved_tensors)
            keywords = schema.keywords(_replaced(ctx.places, _Saved, partial(next, saved)))
            with torch.no_grad():
                found = formula.backward(keywords, tuple(saved), gradients)
            if torch.is_grad_enabled():  # the caller asked for `create_graph`
                found = {name: _differentiable_once(each, [*tensors, *given]) for name, each in found.items()}
        return tuple(
            _given_or_refused(each, found.get(name), given[0], ctx.obstacle or name)
            for name, each in zip(names, needed, strict=False)
        )

    torch.library.register_autograd(operator, differentiate, setup_context=remember, lib=library)


def _differentiable_once(gradient: Any, inputs: _Tensors) -> Any:
    if isinstance(gradient, list):
        return [_differentiable_once(each, inputs) for each in gradient]
    return forward_only(SECOND_DERIVATIVE, gradient, inputs)


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: tuple[torch.Tensor, str], *inputs: torch.Tensor) -> torch.Tensor:
        """The result comes in a tuple, or autograd would take it for an input and return a view of it."""
        tensor, ctx.obstacle = result
        return tensor

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        _refuse(ctx.obstacle)


def tie_in_plan(results: tuple[Any, ...], flat: Sequence[Any], obstacle: str | None) -> tuple[Any, ...]:
    """What a functional operator's autograd kernel does, as a step of a plan."""
    if not needs_gradients(flat):
        return results
    if obstacle is None:
        raise NotPlannableError("autograd must see this call's operator")
    tracked = [real(tensor) for tensor in tensors_among(flat) if tensor.requires_grad]

    def tied(result: SlotTensor) -> SlotTensor:
        tensor = deferred(_ForwardOnly.apply, packed([result.as_slot(), obstacle]), *tracked)
        return SlotTensor.of(result.source._replace(tensor=tensor, requires_grad=True))

    return tuple(tied(result) if result.is_floating_point() else result for result in results)


def _negative_zero(inputs: list[torch.Tensor], dtype: torch.dtype, name: str) -> torch.Tensor:
    return inputs[0].new_full((), -0.0, dtype=dtype)  # the one number whose addition changes no bit


def _remember_dependence(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.needed, ctx.obstacle = _needed(inputs[0]), inputs[2]


def _refuse_dependence(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
    return _given_or_refused(ctx.needed, None, gradient, ctx.obstacle), None, None


_depend_on = define("_depend_on(Tensor[] inputs, ScalarType dtype, str name) -> Tensor", _negative_zero, _negative_zero)
torch.library.register_autograd(_depend_on, _refuse_dependence, setup_context=_remember_dependence, lib=library)


def forward_only(name: str, x: torch.Tensor, inputs: Sequence[Any]) -> torch.Tensor:
    """`x` or, if autograd records, a copy of it from which a backward pass to `x` or to any of `inputs` raises."""
    if not x.is_floating_point() or not needs_gradients([x, *inputs]):
        return x
    dtype = torch.float32 if x.itemsize == 1 else x.dtype  # PyTorch cannot add fp8
    tied: torch.Tensor = x.to(dtype) + _depend_on(tensors_among([x, *inputs]), dtype, name)
    return tied.to(x.dtype)


def tie_written(name: str, written: _Tensors, inputs: Sequence[Any]) -> None:
    """Tie what a call wrote to its inputs, so that a backward pass raises and does not skip it in silence."""
    for out in written:
        if out.is_floating_point() and needs_gradients([out, *inputs]):
            if not torch.compiler.is_compiling():
                allow_writes(out)
            # Not `add_`: until it is read, a view whose base has just gained a history passes for a leaf.
            out.copy_(forward_only(name, out, inputs))
