"""The table of loaded kernels. Each comes from a pack, the disk cache or the compiler, once for each device."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import triton

from octile.runtime import shelf
from octile.runtime.arguments import Const, Counters, Float64, Int64, constants, flatten, unwrap
from octile.runtime.binary import Binary
from octile.runtime.compiler import Source
from octile.runtime.disk_cache import cached
from octile.runtime.gpu import gpu_of
from octile.runtime.plan import Launch, Plan
from octile.runtime.recipe import key_of, recipe_of

_Loaded = Callable[[int, list[Any], tuple[Any, ...]], None]  # takes the programs, the flat values and the arguments
Table = dict[tuple[Plan, torch.device, tuple[Any, ...]], _Loaded]
_loaded: Table = {}
_loading = threading.Lock()


def run_all(launches: list[Launch], device: torch.device) -> None:
    """Launch an operation's kernels. In strict mode, none runs unless all can."""
    if shelf.current.strict and len(launches) > 1:
        for launch in launches:
            if launch.programs:
                _kernel(launch.plan, device, flatten(launch.arguments, []))
    for launch in launches:
        run(launch, device)


def run(launch: Launch, device: torch.device) -> None:
    """Launch a kernel on the device's current stream."""
    plan, programs, arguments, *_ = launch
    if programs == 0:
        return
    values: list[Any] = []
    _kernel(plan, device, flatten(arguments, values))(programs, values, arguments)


@contextmanager
def isolated(packs: shelf.Shelf, table: Table) -> Iterator[None]:
    """Give the whole process other packs and another table for a while, to compare kernels of different origins.

    Only calls inside `trace()` are sure to consult the table.
    """
    global _loaded
    before = shelf.current, _loaded
    shelf.current, _loaded = packs, table
    try:
        yield
    finally:
        shelf.current, _loaded = before


def _kernel(plan: Plan, device: torch.device, kinds: tuple[Any, ...]) -> _Loaded:
    key = plan, device, kinds
    if (kernel := _loaded.get(key)) is None:
        with _loading:
            if (kernel := _loaded.get(key)) is None:
                kernel = _loaded[key] = _load(*key)
    return kernel


def _load(plan: Plan, device: torch.device, kinds: tuple[Any, ...]) -> _Loaded:
    gpu = gpu_of(device)
    assert gpu is not None
    if gpu.platform == "interpreter":
        return partial(_interpret, plan, device)
    packs, load = shelf.current, partial(_load_binary, plan, device)
    if packs.packs or packs.strict:
        key = key_of(recipe_of(plan, kinds), gpu.label)
        if (kernel := packs.load(plan.name, key, gpu.label, load)) is not None:
            return kernel
    source = Source(plan, kinds, gpu)
    if gpu.platform == "hip":
        return partial(_launch_with_triton, plan, device, triton.compile(source.ast, source.target, source.options))
    return load(cached(source.key(), source.compile))


def _load_binary(plan: Plan, device: torch.device, binary: Binary) -> _Loaded:
    from octile.runtime.launcher import DriverKernel  # only now, because it needs NVIDIA's bindings

    return DriverKernel(binary, device.index, plan.early_up_to)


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
