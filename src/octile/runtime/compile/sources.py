"""The source files that decide what a kernel compiles to, and their hashes."""

import hashlib
import re
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from octile.runtime.arguments import Const
from octile.runtime.kernel import Kernel

KERNELS = "octile.kernels"
# Outside the kernels, only the code that derives a signature and runs Triton's passes can change a binary.
COMPILER_SOURCES = (
    "runtime/arguments.py",
    "runtime/compile/binary.py",
    "runtime/compile/compiler.py",
    "runtime/compile/lowering.py",
    "runtime/compile/ptx.py",
)

_PACKAGE = Path(__file__).parents[2]
# Parsing every file would take ten times as long as this search, and a false match only makes a hash cover more.
_IMPORT = re.compile(r"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\((?:#.*\n|[^)#])*\)|(?:\\\n|.)*)", re.M)


class Sources:
    """The kernels' source files, as they were when this was made."""

    def __init__(self, package: Path) -> None:
        self._texts: dict[str, str] = {}
        self._imports: dict[str, set[str]] = {}
        for file in (package / "kernels").rglob("*.py"):
            parts = "octile", *file.relative_to(package).with_suffix("").parts
            module = ".".join(parts).removesuffix(".__init__")
            self._texts[module] = text = file.read_text(encoding="utf-8")  # which turns CRLF into LF
            self._imports[module] = {module.rpartition(".")[0], *_named_in_imports(text, parts[:-1])}
        compiler = _hash(*((package / name).read_text(encoding="utf-8") for name in COMPILER_SOURCES))
        own = {module: _hash(module, text) for module, text in self._texts.items()}
        self.closures = {module: self._closure(module) for module in self._texts}
        self.hashes = {
            module: _hash(compiler, module, *map(own.__getitem__, sorted(closure)))
            for module, closure in self.closures.items()
        }
        self.known = frozenset(self.hashes.values())

    def hashes_of(self, kernel: Kernel, kinds: tuple[Any, ...]) -> tuple[str, ...]:
        """Hash the kernel's module with all that it imports, and likewise any other module that the launch reaches.

        A launch can pass in a function or a struct, such as an activation, which the kernel's module never imports.
        """
        own = kernel.function.__module__
        named = {own, *_modules_in((kernel.config, kinds))} & self.hashes.keys()
        return tuple(self.hashes[module] for module in sorted(named - (self.closures.get(own, set()) - {own})))

    def _closure(self, module: str) -> set[str]:
        found, pending = set(), {module}
        while pending:
            found |= pending
            pending = {name for each in pending for name in self._imports[each] if name in self._texts} - found
        return found


@cache
def sources() -> Sources:
    """The installed files. Their hashes do not depend on where they are, or on their line endings."""
    return Sources(_PACKAGE)


@cache
def import_kernels() -> None:
    """Import Triton and every kernel. That does not start CUDA."""
    for module in sorted(sources().hashes):
        import_module(module)


def _hash(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()


def _named_in_imports(text: str, package: tuple[str, ...]) -> Iterator[str]:
    """Yield every dotted name that an import statement, at any depth, could mean as a module."""
    for origin, names in _IMPORT.findall(text):
        if dots := len(origin) - len(origin.lstrip(".")):
            origin = ".".join((*package[: len(package) + 1 - dots], origin[dots:])).rstrip(".")
        yield origin
        yield from (f"{origin}.{name}".lstrip(".") for name in re.findall(r"[\w.]+", names))


def _modules_in(value: Any) -> Iterator[str]:
    """Yield the module of each class and function in a config, or in the kinds of some arguments."""
    if isinstance(value, Const):
        yield from _modules_in(value.value)
        return
    yield getattr(value, "__module__", "")
    for item in value if isinstance(value, tuple) else ():
        yield from _modules_in(item)
