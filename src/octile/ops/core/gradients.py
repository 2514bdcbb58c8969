"""Operations in autograd's graph. One with no backward formula runs forward, and raises in the backward pass."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from octile.ops.core.library import define, library
from octile.ops.core.schema import Schema
from octile.ops.core.torch_private import allow_writes
from octile.runtime.plans.slots import NotPlannableError, deferred, packed
from octile.runtime.plans.tensors import SlotTensor, real

_Tensors = Sequence[torch.Tensor]
Backward = Callable[[Any, _Tensors, _Tensors], Mapping[str, torch.Tensor]]  # takes a call, its results and theirs
_FORWARD_ONLY = "Octile is forward-only: its operations have no gradient. Call them under torch.no_grad()"


def tensors_among(values: Sequence[Any]) -> list[torch.Tensor]:
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return [item for item in items if isinstance(item, torch.Tensor)]


def needs_gradients(values: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_among(values))


def _refuse(*arguments: Any) -> torch.Tensor:
    raise RuntimeError(_FORWARD_ONLY)


# torch.compile traces a backward pass before anyone asks for it, so the error waits inside an operator.
_no_gradient = define(
    "_no_gradient(Tensor gradient, SymInt[] shape, ScalarType dtype) -> Tensor",
    _refuse,
    lambda gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype),
)


def _needed(value: Any) -> Any:
    """The shape and dtype of the gradient that an input needs, if any. A list of ints is one input, with none."""
    if isinstance(value, list):
        return list(map(_needed, value)) if tensors_among(value) else None
    return (value.shape, value.dtype) if isinstance(value, torch.Tensor) and value.requires_grad else None


def _remember_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.needed = list(map(_needed, inputs))


def _refuse_gradients(ctx: Any, *gradients: torch.Tensor) -> tuple[Any, ...]:
    def refusal(needed: Any) -> Any:
        return (
            list(map(refusal, needed)) if isinstance(needed, list) else needed and _no_gradient(gradients[0], *needed)
        )

    return tuple(map(refusal, ctx.needed[: len(ctx.needs_input_grad)]))  # trailing defaults are no inputs


def register(operator: Any, schema: Schema, backward: Backward | None) -> None:
    """Give a functional operator its backward pass."""
    if backward is None:
        torch.library.register_autograd(operator, _refuse_gradients, setup_context=_remember_inputs, lib=library)
        return

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.others = [None if isinstance(value, torch.Tensor) else value for value in inputs]
        tensors = [value if isinstance(value, torch.Tensor) else None for value in inputs]
        ctx.save_for_backward(*tensors, *(output if isinstance(output, tuple) else [output]))

    def differentiate(ctx: Any, *gradients: torch.Tensor) -> tuple[Any, ...]:
        saved = ctx.saved_tensors
        inputs = [other if tensor is None else tensor for tensor, other in zip(saved, ctx.others, strict=False)]
        found = backward(schema.unflatten([None] * schema.written + inputs), saved[len(inputs) :], gradients)
        wanted = zip(schema.parameters[schema.written :], ctx.needs_input_grad, strict=False)
        return tuple(found[parameter.name] if is_needed else None for parameter, is_needed in wanted)

    torch.library.register_autograd(operator, differentiate, setup_context=remember, lib=library)


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: tuple[torch.Tensor], *inputs: torch.Tensor) -> torch.Tensor:
        """The result comes in a tuple, or autograd would take it for an input and return a view of it."""
        return result[0]

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        raise RuntimeError(_FORWARD_ONLY)


def tie_in_plan(results: tuple[Any, ...], flat: Sequence[Any], has_formula: bool) -> tuple[Any, ...]:
    """What a functional operator's autograd kernel does, as a step of a plan."""
    if not needs_gradients(flat):
        return results
    if has_formula:
        raise NotPlannableError("autograd must see this call's operator")
    tracked = [real(tensor) for tensor in tensors_among(flat) if tensor.requires_grad]

    def tied(result: SlotTensor) -> SlotTensor:
        tensor = deferred(_ForwardOnly.apply, packed([result.as_slot()]), *tracked)
        return SlotTensor.of(result.source._replace(tensor=tensor, requires_grad=True))

    return tuple(tied(result) if result.is_floating_point() else result for result in results)


def _negative_zero(inputs: list[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    return inputs[0].new_full((), -0.0, dtype=dtype)  # the one number whose addition changes no bit


_depend_on = define("_depend_on(Tensor[] inputs, ScalarType dtype) -> Tensor", _negative_zero, _negative_zero)
torch.library.register_autograd(_depend_on, _refuse_gradients, setup_context=_remember_inputs, lib=library)


def tie_written(written: _Tensors, inputs: Sequence[Any]) -> None:
    """Tie what a call wrote to its inputs, so that a backward pass raises and does not skip it in silence."""
    for out in written:
        if out.is_floating_point() and needs_gradients([out, *inputs]):
            if not torch.compiler.is_compiling():
                allow_writes(out)
            dtype = torch.float32 if out.itemsize == 1 else out.dtype  # PyTorch cannot add fp8
            # Not `add_`: until it is read, a view whose base has just gained a history passes for a leaf.
            out.copy_(out.to(dtype) + _depend_on(tensors_among([out, *inputs]), dtype))
