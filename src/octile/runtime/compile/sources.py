"""The source files that decide what a recipe compiles to."""

import hashlib
from functools import cache
from importlib import import_module
from pathlib import Path

_PACKAGE = Path(__file__).parents[2]
# Beside the kernels: the code that derives a signature, and the constants that kernels share with the reference.
OTHER_SOURCES = (
    "runtime/arguments.py",
    "runtime/compile/binary.py",
    "runtime/compile/compiler.py",
    "runtime/compile/lowering.py",
)


def _kernel_files() -> list[str]:
    return sorted(file.relative_to(_PACKAGE).as_posix() for file in (_PACKAGE / "kernels").rglob("*.py"))


@cache
def source_hash() -> str:
    """The same wherever Octile is installed, and whichever line endings its checkout has."""
    digest = hashlib.sha256()
    for name in (*_kernel_files(), *OTHER_SOURCES):
        digest.update(b"%s\0%s\0" % (name.encode(), (_PACKAGE / name).read_bytes().replace(b"\r\n", b"\n")))
    return digest.hexdigest()


@cache
def import_kernels() -> None:
    """Import Triton and every kernel. That does not start CUDA."""
    for name in _kernel_files():
        import_module("octile." + name.removesuffix(".py").removesuffix("/__init__").replace("/", "."))
