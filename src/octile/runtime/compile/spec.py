"""A kernel spec: all that decides a binary besides its source code, in a form that is the same under any Triton."""

import dataclasses
import hashlib
import json
import sys
from typing import Any

import torch
import triton.language as tl
from triton.runtime.jit import JITCallable

from octile.runtime.arguments import Box, Const
from octile.runtime.compile.hook_hash import hook_hash
from octile.runtime.compile.sources import KERNELS
from octile.runtime.kernel import Kernel

_NOT_IN_BINARY = "name", "helper", "pdl_up_to"
_FIELDS = tuple(field.name for field in dataclasses.fields(Kernel) if field.name not in _NOT_IN_BINARY)


def key_of(kernel: Kernel, kinds: tuple[Any, ...], arch: str) -> str:
    """Hash a kernel's spec and its architecture. A pack knows the kernel by this."""
    spec = [arch, {field: _encode(getattr(kernel, field)) for field in _FIELDS}, _encode(kinds)]
    return hashlib.sha256(json.dumps(spec, sort_keys=True).encode()).hexdigest()


def _encode(value: Any) -> Any:
    if value is None or isinstance(value, (int, float, str)):
        return value
    if isinstance(value, tuple):
        return [_encode(type(value)), *map(_encode, value)]
    if isinstance(value, Const):
        return {"const": _encode(value.value)}
    if isinstance(value, Box):
        return {"box": _encode((value.dtype, *value.shape))}
    if isinstance(value, (torch.dtype, tl.dtype)):
        return {"dtype": str(value)}
    if isinstance(value, type) or (isinstance(value, JITCallable) and _is_ours(value)):
        return {"name": f"{value.__module__}:{value.__name__}"}
    if isinstance(value, JITCallable):
        return {"hook": hook_hash(value)}
    raise TypeError(f"a kernel spec cannot hold {value!r}")


def _is_ours(function: JITCallable) -> bool:
    """Whether its name and the hash of its module say all about it."""
    module = function.__module__
    return module.startswith(f"{KERNELS}.") and getattr(sys.modules[module], function.__name__, None) is function
