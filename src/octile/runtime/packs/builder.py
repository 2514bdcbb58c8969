"""Compiling requests in a pool of processes, by way of the disk cache. It needs no GPU."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import closing, contextmanager
from multiprocessing.connection import Connection

from octile.runtime.calls import PublicCall
from octile.runtime.compile.binary import Binary
from octile.runtime.compile.compiler import Source
from octile.runtime.compile.disk_cache import cached, look_up
from octile.runtime.compile.spec import key_of
from octile.runtime.gpu import Gpu, named_gpu
from octile.runtime.packs.requests import CompileRequest, Planner


class BuildError(RuntimeError):
    pass


def build(
    requests: Sequence[CompileRequest], plan: Planner, jobs: int
) -> Generator[tuple[CompileRequest, Binary], None, None]:
    """Yield each request's binary as it is ready. One that does not fit its architecture raises BuildError."""
    found = [(each, look_up(Source(each.kernel, each.kinds, each.gpu).key())) for each in requests]
    yield from (_checked(request, binary) for request, binary in found if binary)
    missing = [request for request, binary in found if not binary]
    # Each architecture has its own pool, because a process lowers fp8 kernels for a second one only by way of a child.
    for arch in sorted({request.arch for request in missing}):
        with closing(_build_in_pool([each for each in missing if each.arch == arch], plan, jobs)) as built:
            yield from (_checked(request, binary) for request, binary in built)


def _checked(request: CompileRequest, binary: Binary) -> tuple[CompileRequest, Binary]:
    try:
        named_gpu(request.arch).check_shared_memory(request.name, binary.shared_bytes)
    except RuntimeError as error:
        raise BuildError(str(error)) from error
    return request, binary


def _build_in_pool(
    requests: list[CompileRequest], plan: Planner, jobs: int
) -> Generator[tuple[CompileRequest, Binary], None, None]:
    context = multiprocessing.get_context("spawn")  # a fork would inherit the locks of this process's threads
    lifeline, parents_end = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(min(jobs, len(requests)), context, _exit_with_parent, (lifeline,))
    try:
        with _deaf_to_ctrl_c():
            futures = {pool.submit(_compile, plan, each.call, each.gpu, each.key): each for each in requests}
        for future in as_completed(futures):
            request = futures[future]
            if error := future.exception():
                raise BuildError(f"cannot compile {request.name} for {request.arch}: {error}") from error
            yield request, future.result()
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


def _compile(plan: Planner, call: PublicCall, gpu: Gpu, key: str) -> Binary:
    """A kernel cannot be sent to another process, so a worker finds it by planning its call again."""
    launched = {key_of(kernel, kinds, gpu.label): (kernel, kinds) for kernel, kinds, _ in plan(call, gpu)}
    if key not in launched:
        raise BuildError(f"{call} takes other kernels in a new process; did a source file change during the build?")
    source = Source(*launched[key], gpu)
    try:
        return cached(source.key(), source.compile)
    except Exception as error:  # Triton's own cannot all be sent back to the parent
        causes = [error]
        while isinstance(cause := causes[-1].__cause__, Exception):
            causes.append(cause)
        raise BuildError(str(causes[-1])) from None
