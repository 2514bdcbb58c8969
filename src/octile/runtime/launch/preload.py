"""Loading kernels before any call needs them. Those that must be compiled are compiled side by side."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from octile.runtime.compile.compiler import Source
from octile.runtime.compile.disk_cache import cached
from octile.runtime.compile.spec import key_of
from octile.runtime.launch import registry
from octile.runtime.packs import loaded
from octile.runtime.trace import Launched

_MOST_JOBS = 16


def preload(kernels: Iterable[Launched], device: torch.device) -> None:
    """Load each kernel from a pack, the disk cache or the compiler, as its first launch would."""
    new = [each for each in dict.fromkeys(kernels) if not registry.is_loaded(each[0], device, each[1])]
    precompile(new)
    for kernel, kinds, _ in new:
        registry.load(kernel, device, kinds)


def precompile(kernels: Iterable[Launched]) -> None:
    """Put in the disk cache each kernel that the packs lack.

    Threads hand Triton's passes to child processes. A server's workers may be daemons, which `multiprocessing` allows
    no children, and its spawned ones would run the server's main module again.
    """
    if (packs := loaded.current).strict:
        return
    unpacked = (
        Source(kernel, kinds, gpu)
        for kernel, kinds, gpu in kernels
        if gpu.platform == "cuda" and not (packs.packs and packs.has(key_of(kernel, kinds, gpu.label)))
    )
    sources = {source.key(): source for source in unpacked}
    pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_JOBS))
    try:
        list(pool.map(cached, sources, (partial(source.compile, in_child=True) for source in sources.values())))
    finally:
        pool.shutdown(cancel_futures=True)
