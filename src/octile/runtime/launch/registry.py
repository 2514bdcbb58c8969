"""The table of loaded kernels. Each comes from a pack, the disk cache or the compiler, once for each device."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import triton

from octile.runtime.arguments import Const, Counters, Float64, Int64, constants, flatten, unwrap
from octile.runtime.compile.binary import Binary
from octile.runtime.compile.compiler import Source
from octile.runtime.compile.disk_cache import cached
from octile.runtime.compile.spec import key_of
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch
from octile.runtime.offline import gpu_of
from octile.runtime.packs import loaded

_Loaded = Callable[[Launch, list[Any], int], None]  # also takes the flat values of the arguments, and the stream
Table = dict[tuple[Kernel, torch.device, tuple[Any, ...]], _Loaded]
_loaded: Table = {}
_loading = threading.Lock()


def run(launches: list[Launch], device: torch.device, stream: int) -> None:
    """Launch an operation's kernels. None runs unless all can be loaded."""
    ready = []
    for launch in launches:
        if launch.programs:
            values: list[Any] = []
            ready.append((load(launch.kernel, device, flatten(launch.arguments, values)), launch, values))
    for kernel, launch, values in ready:
        kernel(launch, values, stream)


@contextmanager
def isolated(packs: loaded.LoadedPacks, table: Table) -> Iterator[None]:
    """Give the whole process other packs and another table for a while, to compare kernels of different origins.

    Only calls inside `trace()` are sure to consult the table: a plan keeps the kernels that it was made with.
    """
    global _loaded
    before = loaded.current, _loaded
    loaded.current, _loaded = packs, table
    try:
        yield
    finally:
        loaded.current, _loaded = before


def is_loaded(kernel: Kernel, device: torch.device, kinds: tuple[Any, ...]) -> bool:
    return (kernel, device, kinds) in _loaded


def load(kernel: Kernel, device: torch.device, kinds: tuple[Any, ...]) -> _Loaded:
    key = kernel, device, kinds
    if (found := _loaded.get(key)) is None:
        with _loading:
            if (found := _loaded.get(key)) is None:
                found = _loaded[key] = _load(*key)
    return found


def _load(kernel: Kernel, device: torch.device, kinds: tuple[Any, ...]) -> _Loaded:
    gpu = gpu_of(device)
    assert gpu is not None
    if gpu.platform == "interpreter":
        return partial(_interpret, device)
    packs, load_binary = loaded.current, partial(_load_binary, kernel, device, gpu)
    if packs.packs or packs.strict:
        key = key_of(kernel, kinds, gpu.label)
        if (found := packs.load(kernel.name, key, gpu.label, load_binary)) is not None:
            return found
    source = Source(kernel, kinds, gpu)
    if gpu.platform == "hip":
        return partial(_launch_with_triton, device, triton.compile(source.ast, source.target, source.options))
    return load_binary(cached(source.key(), source.compile))


def _load_binary(kernel: Kernel, device: torch.device, gpu: Gpu, binary: Binary) -> _Loaded:
    from octile.runtime.launch.launcher import DriverKernel  # only now, because it needs NVIDIA's bindings

    gpu.check_shared_memory(kernel.name, binary.shared_bytes)
    return DriverKernel(kernel, binary, device.index)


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


def _interpret(device: torch.device, launch: Launch, values: list[Any], stream: int) -> None:
    special = {**_plain_values(device), Const: lambda constant: triton.language.constexpr(constant.value)}
    special[Int64] = _interpreted_int64
    arguments = *launch.arguments, constants(launch.kernel.config)
    launch.kernel.function[(launch.programs,)](*unwrap(arguments, special))


def _launch_with_triton(device: torch.device, compiled: Any, launch: Launch, values: list[Any], stream: int) -> None:
    with torch.cuda.device(device):
        compiled[(launch.programs, 1, 1)](*unwrap(launch.arguments, _plain_values(device)), launch.kernel.config)
