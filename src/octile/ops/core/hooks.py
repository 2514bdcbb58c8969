"""A caller's `@triton.jit` functions. An operator takes no Python objects, so they cross it as strings."""

import hashlib
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from octile.kernels.common.arguments import SWIGLU, Activation, Gate
from octile.operands.checks import check_choice
from octile.operands.gated import Gated
from octile.ops.core.reference import ACTIVATIONS
from octile.runtime.plans.slots import fixed

_Reference = Callable[..., torch.Tensor]
_JIT_CLASSES = (("triton.runtime.jit", "JITFunction"), ("triton.runtime.interpreter", "InterpretedFunction"))
_NAMED = "="  # begins the key of a built-in function's name
_NAMED_GATES = {SWIGLU.label: SWIGLU}

_kernels: dict[str, Any] = {}
# A reference function is often a lambda made anew for each call, so it is held only if a compiled graph may outlive it.
_references: weakref.WeakValueDictionary[str, _Reference] = weakref.WeakValueDictionary()
_held_references: dict[str, _Reference] = {}


def hook_key(name: str, hook: Any) -> str:
    """The string that stands for a name, a jit function, or the pair of one and its PyTorch reference function."""
    if isinstance(hook, str):
        return _NAMED + hook
    if torch.compiler.is_dynamo_compiling():
        from octile.ops.core.traced_hooks import call_while_tracing  # only now, because Dynamo is slow to import

        return call_while_tracing(_register, name, hook, True)
    return _register(name, hook, torch.compiler.is_compiling())


def find_hook(name: str, key: str) -> Any:
    """What `hook_key` gave this key to."""
    if key.startswith(_NAMED):
        return key.removeprefix(_NAMED)
    kernel_key, _, reference_key = key.partition("/")
    kernel, reference = _kernels.get(kernel_key), _held_references.get(reference_key, _references.get(reference_key))
    if kernel is None or (reference_key and reference is None):
        raise ValueError(f"{name} {key!r} is no function that this process has passed to Octile")
    return (kernel, reference) if reference_key else kernel


def kernel_and_reference(name: str, hook: Any) -> tuple[Any, _Reference | None]:
    kernel, reference = hook if isinstance(hook, (tuple, list)) and len(hook) == 2 else (hook, None)
    if not is_jit_function(kernel):
        raise TypeError(
            f"a custom {name} must be a @triton.jit function, or the pair (jit_function, torch_function), "
            f"not {type(kernel).__name__}"
        )
    if kernel is not hook and not callable(reference):
        raise TypeError(f"{name}'s second item must be a PyTorch function, not {type(reference).__name__}")
    return kernel, reference


def checked_activation(activation: Any) -> Activation | None:
    if isinstance(activation, Gated):
        gate = Gate(activation.interleaved, fixed(activation.limit), fixed(activation.alpha), fixed(activation.shift))
        return _checked_function("activation.function", activation.function, {})._replace(gate=gate)
    return None if activation is None else _checked_function("activation", activation, _NAMED_GATES)


def is_gated(activation: Any) -> bool:
    """Whether a caller's `activation` halves the columns."""
    return isinstance(activation, Gated) or (isinstance(activation, str) and activation in _NAMED_GATES)


def _checked_function(name: str, function: Any, gates: dict[str, Activation]) -> Activation:
    if not isinstance(function, str):
        return Activation("custom", *kernel_and_reference(name, function))
    check_choice(name, function, (*ACTIVATIONS, *gates))
    return gates.get(function) or Activation(function)


def is_jit_function(value: Any) -> bool:
    """Whoever has one has imported Triton, and nobody else should have to."""
    return any(isinstance(value, getattr(sys.modules.get(module), kind, ())) for module, kind in _JIT_CLASSES)


def _register(name: str, hook: Any, hold_reference: bool) -> str:
    kernel, reference = kernel_and_reference(name, hook)
    source = getattr(kernel, "cache_key", None) or inspect.getsource(kernel.fn)  # the first covers callees too
    key = f"{kernel.fn.__name__}:{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    _kernels[key] = kernel
    if reference is None:
        return key
    table = _held_references if hold_reference or not type(reference).__weakrefoffset__ else _references
    table[f"{id(reference):x}"] = reference
    return f"{key}/{id(reference):x}"
