"""Compiling orders in a pool of processes, by way of the disk cache. It needs no GPU."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from multiprocessing.connection import Connection

from triton.runtime.jit import JITCallable

from octile.runtime.compile.binary import Binary
from octile.runtime.compile.compiler import Source
from octile.runtime.compile.disk_cache import cached, look_up
from octile.runtime.compile.hook_hash import hook_hash
from octile.runtime.compile.sources import import_kernels
from octile.runtime.compile.spec import follow
from octile.runtime.gpu import named_gpu
from octile.runtime.packs.requests import CompileRequest


class BuildError(RuntimeError):
    pass


@cache
def hooks_of(modules: tuple[str, ...]) -> dict[str, JITCallable]:
    """Import the modules that the user has named, and return their top-level jit functions by hash."""
    members = [member for module in modules for member in vars(import_module(module)).values()]
    return {hook_hash(member): member for member in members if isinstance(member, JITCallable)}


def build(
    orders: Sequence[CompileRequest], modules: tuple[str, ...], jobs: int
) -> Generator[tuple[CompileRequest, Binary], None, None]:
    """Yield each order's binary as it is ready. Every recipe is read before any is compiled."""
    found = [look_up(_source(order, modules).key()) for order in orders]
    yield from ((order, binary) for order, binary in zip(orders, found, strict=True) if binary)
    missing = [order for order, binary in zip(orders, found, strict=True) if not binary]
    for arch in sorted({order.arch for order in missing}):  # in one process, Triton mixes up their fp8 conversions
        yield from _build_in_pool([order for order in missing if order.arch == arch], modules, jobs)


def _build_in_pool(
    orders: list[CompileRequest], modules: tuple[str, ...], jobs: int
) -> Iterator[tuple[CompileRequest, Binary]]:
    context = multiprocessing.get_context("spawn")  # a fork would inherit the locks of this process's threads
    lifeline, parents_end = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(min(jobs, len(orders)), context, _exit_with_parent, (lifeline,))
    try:
        with _deaf_to_ctrl_c():
            futures = {pool.submit(_compile, order, modules): order for order in orders}
        for future in as_completed(futures):
            order = futures[future]
            if error := future.exception():
                raise BuildError(f"cannot compile {order.name} for {order.arch}: {error}") from error
            yield order, future.result()
    finally:
        with lifeline, parents_end:
            pool.shutdown(cancel_futures=True)


def _exit_with_parent(lifeline: Connection) -> None:
    """End this worker once the pipe's other end is closed. After a SIGKILL to its parent, it would wait for ever."""

    def watch() -> None:
        lifeline.poll(None)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def _deaf_to_ctrl_c() -> Iterator[None]:
    """Processes that start in this block stay so. They finish their kernel, and only their parent is interrupted."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _source(order: CompileRequest, modules: tuple[str, ...]) -> Source:
    import_kernels()
    kernel, kinds = follow(order.name, order.recipe, hooks_of(modules))
    gpu = named_gpu(order.arch)
    try:
        return Source(kernel, kinds, gpu)
    except (ValueError, TypeError, LookupError, AttributeError, AssertionError) as error:
        raise ValueError(f"the recipe of {order.name} does not fit its kernel's parameters: {error!r}") from error


def _compile(order: CompileRequest, modules: tuple[str, ...]) -> Binary:
    source = _source(order, modules)
    try:
        return cached(source.key(), source.compile)
    except Exception as error:  # Triton's own cannot all be sent back to the parent
        causes = [error]
        while isinstance(cause := causes[-1].__cause__, Exception):
            causes.append(cause)
        raise BuildError(str(causes[-1])) from None
