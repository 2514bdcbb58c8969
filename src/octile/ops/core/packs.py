"""`load_kernels`, and the environment variables that do the same."""

import importlib.util
import os
import threading
import warnings
from pathlib import Path

from octile.operands.checks import check_type
from octile.runtime.compile.sources import import_kernels
from octile.runtime.gpu import is_interpreting
from octile.runtime.packs import loaded
from octile.runtime.packs.pack import read_pack

_changing = threading.Lock()


def load_kernels(*paths: str | os.PathLike[str], strict: bool = False) -> None:
    """Take kernels from these packs, which `octile build` wrote, before compiling any. This does not start CUDA.

    Packs are searched in the order that they were first named. Naming one again reads it again. Kernels that this
    process has already launched stay as they are.

    Args:
        paths: Folders. If any is not a pack, ValueError is raised and nothing changes.
        strict: From now until the next call, an operation that needs a kernel which is in no pack raises RuntimeError
            before it launches anything. `OCTILE_STRICT=1` holds whatever this says.

    >>> load_kernels("no-such-pack")
    Traceback (most recent call last):
    ValueError: no-such-pack is not a kernel pack: it is missing
    """
    for path in paths:
        check_type("each path", path, (str, os.PathLike), "a string or a Path")
    check_type("strict", strict, bool, "True or False")
    packs = [read_pack(Path(path).expanduser()) for path in paths]
    if packs:
        _prepare_first_call()
    with _changing:
        by_path = {pack.path: pack for pack in (*loaded.current.packs, *packs)}
        loaded.current = loaded.LoadedPacks(tuple(by_path.values()), strict or os.environ.get("OCTILE_STRICT") == "1")


def paths_in_environment() -> list[str]:
    return [path for path in os.environ.get("OCTILE_KERNELS", "").split(os.pathsep) if path]


def load_from_environment() -> None:
    """A bad path only warns, or it would also stop the commands that build a pack and that diagnose one."""
    load_kernels()
    for path in paths_in_environment():
        try:
            load_kernels(path)
        except ValueError as error:
            warnings.warn(f"OCTILE_KERNELS: {error}", stacklevel=2)


def _prepare_first_call() -> None:
    """Planning needs the kernels' modules, which take most of a second to import. Start-up is the time for that."""
    if importlib.util.find_spec("triton") is not None and not is_interpreting():
        import_kernels()
        importlib.import_module("octile.runtime.launch.registry")
        importlib.import_module("octile.runtime.launch.launcher")
