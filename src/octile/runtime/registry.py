"""The table of loaded kernels: each is compiled or read from the cache once, and loaded once on each device."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import triton

from octile.runtime.arguments import Const, Counters, Float64, Int64, constants, flatten, unwrap
from octile.runtime.compiler import Source
from octile.runtime.disk_cache import cached
from octile.runtime.gpu import gpu_of
from octile.runtime.plan import Launch, Plan

_Loaded = Callable[[int, list[Any], tuple[Any, ...]], None]  # takes the programs, the flat values and the arguments
_loaded: dict[tuple[Plan, torch.device, tuple[Any, ...]], _Loaded] = {}
_loading = threading.Lock()


def run(launch: Launch, device: torch.device) -> None:
    """Launch a kernel on the device's current stream."""
    plan, programs, arguments, *_ = launch
    if programs == 0:
        return
    values: list[Any] = []
    key = plan, device, flatten(arguments, values)
    if key not in _loaded:
        with _loading:
            if key not in _loaded:
                _loaded[key] = _load(*key)
    _loaded[key](programs, values, arguments)


def _load(plan: Plan, device: torch.device, kinds: tuple[Any, ...]) -> _Loaded:
    gpu = gpu_of(device)
    assert gpu is not None
    if gpu.platform == "interpreter":
        return partial(_interpret, plan, device)
    source = Source(plan, kinds, gpu)
    if gpu.platform == "hip":
        return partial(_launch_with_triton, plan, device, triton.compile(source.ast, source.target, source.options))

    from octile.runtime.launcher import DriverKernel  # only now, because it needs NVIDIA's bindings

    return DriverKernel(cached(source.key(), source.compile), device.index)


def _plain_values(device: torch.device) -> dict[type, Callable[[Any], Any]]:
    """Without the CUDA driver's scratch, counters are made afresh for each launch."""
    return {
        Int64: int,
        Float64: float,
        Const: lambda constant: constant.value,
        Counters: lambda count: torch.zeros(int(count), dtype=torch.int32, device=device),
    }


def _interpreted_int64(value: int) -> Any:
    """Given a plain int from 2³¹ up to 2³², the interpreter would call it 64 bits wide and hold it in 32."""
    from triton.runtime.interpreter import TensorHandle

    return triton.language.tensor(
        TensorHandle(np.array([value], np.int64), triton.language.int64), triton.language.int64
    )


def _interpret(plan: Plan, device: torch.device, programs: int, values: list[Any], arguments: tuple[Any, ...]) -> None:
    special = {**_plain_values(device), Const: lambda constant: triton.language.constexpr(constant.value)}
    special[Int64] = _interpreted_int64
    plan.kernel[(programs,)](*unwrap((*arguments, constants(plan.config)), special))


def _launch_with_triton(
    plan: Plan, device: torch.device, compiled: Any, programs: int, values: list[Any], arguments: tuple[Any, ...]
) -> None:
    with torch.cuda.device(device):
        compiled[(programs, 1, 1)](*unwrap(arguments, _plain_values(device)), plan.config)
