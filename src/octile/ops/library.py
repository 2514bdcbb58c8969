"""Registering operations with PyTorch, as a functional operator and an `.out` one that returns nothing."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from octile.ops.replay import replayed
from octile.ops.replay.recorder import written_positions
from octile.ops.stand_ins import plannable

_library = torch.library.Library("octile", "DEF")
_FORWARD_ONLY = "Octile is forward-only: its operations have no gradient. Call them under torch.no_grad()"


def define(schema: str, run: Callable[..., Any], describe: Callable[..., Any]) -> Any:
    """Register one operator. `describe` checks the arguments and makes the results without reading any values."""
    _library.define(schema)
    name = schema.partition("(")[0]
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.octile, packet), overload or "default")
    if positions := written_positions(operator):
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # `guard_written` does that part
        kernel = _counting_writes(replayed(_unseen_by_autograd(run, positions)), positions)
    else:
        kernel = replayed(run)
    _library.impl(name, plannable(kernel, run, describe), "CompositeExplicitAutograd")
    torch.library.register_fake(f"octile::{name}", plannable(describe, run, describe), lib=_library)
    return operator


def _unseen_by_autograd(run: Callable[..., Any], positions: list[int]) -> Callable[..., Any]:
    """Or the reference's steps would join the caller's graph, which a kernel's never do."""

    def run_unseen(*arguments: Any) -> Any:
        for tensor in _written(arguments, positions):
            if tensor.requires_grad:
                _allow_writes(tensor)
        with torch._C._AutoDispatchBelowAutograd():
            return run(*arguments)

    return run_unseen


def _counting_writes(run: Callable[..., Any], positions: list[int]) -> Callable[..., Any]:
    """Autograd knows by a tensor's version that a saved value was overwritten, and a kernel does not advance it."""

    def run_and_count(*arguments: Any) -> Any:
        result = run(*arguments)
        torch.autograd.graph.increment_version(_written(arguments, positions))
        return result

    return run_and_count


def _written(arguments: tuple[Any, ...], positions: list[int]) -> list[torch.Tensor]:
    return _tensors_among(tuple(arguments[position] for position in positions if position < len(arguments)))


def _allow_writes(tensor: torch.Tensor) -> None:
    """PyTorch forbids writing to a view from `split` or `no_grad`, for the sake of a gradient that we never give."""
    if not torch.compiler.is_compiling() and torch.is_grad_enabled() and tensor._is_view():
        torch._C._autograd._set_creation_meta(tensor, torch._C._autograd.CreationMeta.DEFAULT)


def define_forward_only(schema: str, run: Callable[..., Any], describe: Callable[..., Any]) -> Any:
    """Register a functional operator whose backward pass raises."""
    operator = define(schema, run, describe)
    torch.library.register_autograd(operator, _refuse_gradients, setup_context=_remember_inputs, lib=_library)
    return operator


def needs_guard(*inputs: Any) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in _tensors_among(inputs))


def guard_written(out: torch.Tensor, *inputs: Any) -> None:
    """Tie a caller's `out` to the inputs, so that a backward pass through it raises and does not skip it in silence."""
    if not needs_guard(out, *inputs) or not out.is_floating_point():
        return
    _allow_writes(out)
    dtype = torch.float32 if out.itemsize == 1 else out.dtype  # PyTorch cannot add fp8
    # Not `add_`: until it is read, a view whose base has just gained a history passes for a leaf.
    out.copy_(out.to(dtype) + _depend_on(_tensors_among((out, *inputs)), dtype))


def _tensors_among(values: tuple[Any, ...]) -> list[torch.Tensor]:
    return [value for value in values if isinstance(value, torch.Tensor)]


def _refuse(gradient: torch.Tensor, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    raise RuntimeError(_FORWARD_ONLY)


# torch.compile traces a backward pass before anyone asks for it, so the error waits inside an operator.
_no_gradient = define(
    "_no_gradient(Tensor gradient, SymInt[] shape, ScalarType dtype) -> Tensor",
    _refuse,
    lambda gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype),
)


def _remember_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    def refusal(value: Any) -> Callable[[torch.Tensor], torch.Tensor | None]:
        if not (isinstance(value, torch.Tensor) and value.requires_grad):
            return lambda gradient: None
        shape, dtype = value.shape, value.dtype
        return lambda gradient: _no_gradient(gradient, shape, dtype)

    # A list of ints is one argument, and its gradient one None.
    ctx.refusals = tree_map(refusal, inputs, is_leaf=lambda value: isinstance(value, list) and not _has_tensors(value))


def _has_tensors(values: list[Any]) -> bool:
    return any(isinstance(value, torch.Tensor) for value in values)


def _refuse_gradients(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
    refusals = ctx.refusals[: len(ctx.needs_input_grad)]  # trailing defaults are remembered, but are no inputs
    return tuple(tree_map(lambda refusal: refusal(tree_leaves(gradients)[0]), refusals))


def _negative_zero(inputs: list[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    return inputs[0].new_full((), -0.0, dtype=dtype)  # the one number whose addition changes no bit


_depend_on = define_forward_only(
    "_depend_on(Tensor[] inputs, ScalarType dtype) -> Tensor", _negative_zero, _negative_zero
)
