"""A caller's `@triton.jit` functions. An operator takes no Python objects, so they cross it as strings."""

import hashlib
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from octile.operands.calls import Hook
from octile.operands.checks import check_choice
from octile.operands.gemm_call import Activation
from octile.reference.activations import ACTIVATIONS

_Twin = Callable[..., torch.Tensor]
_JIT_CLASSES = (("triton.runtime.jit", "JITFunction"), ("triton.runtime.interpreter", "InterpretedFunction"))

_kernels: dict[str, Any] = {}
# A twin is often a lambda made anew for each call, so it is held only if a compiled graph may outlive it.
_twins: weakref.WeakValueDictionary[str, _Twin] = weakref.WeakValueDictionary()
_held_twins: dict[str, _Twin] = {}


def hook_key(name: str, hook: Any, built_in: tuple[str, ...] = ()) -> str:
    """The string that stands for a built-in's name, a jit function, or the pair of one and its PyTorch twin."""
    if torch.compiler.is_dynamo_compiling():
        from octile.ops.hooks_traced import call_while_tracing  # only now, because Dynamo is slow to import

        return call_while_tracing(_register, name, hook, built_in, True)
    return _register(name, hook, built_in, torch.compiler.is_compiling())


def find_hook(name: str, key: str) -> Hook:
    """The jit function and the twin, if any, that `hook_key` gave this key to."""
    kernel_key, _, twin_key = key.partition("/")
    kernel, twin = _kernels.get(kernel_key), _held_twins.get(twin_key, _twins.get(twin_key))
    if kernel is None or (twin_key and twin is None):
        raise ValueError(f"{name} {key!r} is no function that this process has passed to Octile")
    return Hook(kernel, twin)


def find_activation(key: str | None) -> Activation | None:
    if key is None:
        return None
    return Activation(key) if key in ACTIVATIONS else Activation("custom", *find_hook("activation", key))


def _register(name: str, hook: Any, built_in: tuple[str, ...], hold_twin: bool) -> str:
    if built_in and isinstance(hook, str):
        check_choice(name, hook, built_in)
        return hook
    if not (isinstance(hook, (tuple, list)) and len(hook) == 2):
        return _register_kernel(name, hook)
    kernel, twin = hook
    kernel_key, twin_key = _register_kernel(name, kernel), f"{id(twin):x}"
    if not callable(twin):
        raise TypeError(f"{name}'s second item must be a PyTorch function, not {type(twin).__name__}")
    (_held_twins if hold_twin or not type(twin).__weakrefoffset__ else _twins)[twin_key] = twin
    return f"{kernel_key}/{twin_key}"


def _register_kernel(name: str, kernel: Any) -> str:
    # Whoever has a jit function has imported Triton, and nobody else should have to.
    if not any(isinstance(kernel, getattr(sys.modules.get(module), kind, ())) for module, kind in _JIT_CLASSES):
        raise TypeError(
            f"a custom {name} must be a @triton.jit function, or the pair (jit_function, torch_function), "
            f"not {type(kernel).__name__}"
        )
    source = getattr(kernel, "cache_key", None) or inspect.getsource(kernel.fn)  # the first covers callees too
    key = f"{kernel.fn.__name__}:{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    _kernels[key] = kernel
    return key
