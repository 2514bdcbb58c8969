"""A kernel pack on disk: a folder with `manifest.json`, and one file for each kernel."""

import dataclasses
import hashlib
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from octile.runtime.compile.binary import Binary, parse_binary
from octile.runtime.compile.sources import source_hash
from octile.runtime.files import Format, read_whole, typed

MANIFEST = "manifest.json"
MOST_KERNEL_BYTES = 16 << 20
_FORMAT = Format("octile-pack", 1, "the manifest of a kernel pack")


@dataclasses.dataclass(frozen=True)
class Entry:
    """One kernel in a manifest."""

    name: str
    key: str
    arch: str
    threads: int
    shared_bytes: int
    arguments: str  # `Binary.formats`
    source_hash: str
    checksum: str  # of the kernel's file, which is named after it
    triton: str  # the release that built it
    recipe: dict

    @property
    def file(self) -> str:
        return f"{self.checksum}.kernel"

    @property
    def stale(self) -> bool:
        return self.source_hash != source_hash()


@dataclasses.dataclass(frozen=True, eq=False)
class Pack:
    path: Path
    entries: dict[str, Entry]  # by key

    def binary(self, entry: Entry) -> Binary:
        """Raises ValueError if its file is damaged."""
        data = read_whole(self.path / entry.file, MOST_KERNEL_BYTES)
        if hashlib.sha256(data).hexdigest() != entry.checksum or (binary := parse_binary(data)) is None:
            raise ValueError(f"{self.path / entry.file} does not match its checksum")
        if (binary.threads, binary.shared_bytes, binary.formats) != (
            entry.threads,
            entry.shared_bytes,
            entry.arguments,
        ):
            raise ValueError(f"{self.path / entry.file} is not the kernel that {MANIFEST} describes")
        return binary

    def state(self, entry: Entry) -> str:
        """Either "ok", "stale" or "damaged"."""
        if entry.stale:
            return "stale"
        try:
            self.binary(entry)
        except ValueError:
            return "damaged"
        return "ok"


def read_pack(path: Path) -> Pack:
    """Only the manifest is read. A kernel's file is checked when it is needed."""
    try:
        found = (path / MANIFEST).exists()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    if not found:
        cause = f"it has no {MANIFEST}" if path.is_dir() else "it is not a folder" if path.exists() else "it is missing"
        raise ValueError(f"{path} is not a kernel pack: {cause}")
    return Pack(path.resolve(), {entry.key: entry for entry in _FORMAT.read(path / MANIFEST, _entry)})


def _entry(record: Any) -> Entry:
    kinds: dict[str, Any] = Entry.__annotations__
    entry = Entry(**{field: typed(record, field, kind) for field, kind in kinds.items()})
    if not re.fullmatch("[0-9a-f]{64}", entry.checksum):  # so no file's name can lead out of the folder
        raise ValueError(f"the checksum of {entry.name!r} is {entry.checksum!r:.80}, but must be 64 hexadecimal digits")
    return entry


def new_entry(name: str, key: str, arch: str, recipe: dict[str, Any], binary: Binary, triton: str) -> Entry:
    if len(data := binary.to_bytes()) > MOST_KERNEL_BYTES:
        raise ValueError(f"{name} has {len(data)} bytes, and a kernel in a pack may have at most {MOST_KERNEL_BYTES}")
    launch = binary.threads, binary.shared_bytes, binary.formats
    return Entry(name, key, arch, *launch, source_hash(), hashlib.sha256(data).hexdigest(), triton, recipe)


def check_destination(path: Path) -> list[Entry]:
    """Raise ValueError unless a pack can be written here, and return the entries of the pack that it would replace."""
    try:
        occupied = path.exists() and (not path.is_dir() or any(path.iterdir()))
        replaced = list(read_pack(path).entries.values()) if occupied else []
        tempfile.TemporaryFile(dir=_workplace(path.resolve())).close()
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from error
    except ValueError as error:
        raise ValueError(f"will not write over {path}: {error}") from error
    return replaced


def _workplace(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def write_pack(path: Path, kernels: Iterable[tuple[Entry, Binary]]) -> None:
    """A reader finds the old pack or the new, never a mixture. Files that were no part of the old one stay."""
    replaced, path = check_destination(path), path.resolve()
    with tempfile.TemporaryDirectory(dir=_workplace(path), prefix=".octile-") as folder:
        draft, entries = Path(folder, "pack"), []
        draft.mkdir()
        for entry, binary in kernels:
            (draft / entry.file).write_bytes(binary.to_bytes())
            entries.append(entry)
        _FORMAT.write(draft / MANIFEST, list(map(vars, entries)))
        if not path.exists():
            draft.rename(path)
            return
        files = {entry.file for entry in entries}
        for name in (*files, MANIFEST):  # names follow from contents, so only the last changes what a reader sees
            (draft / name).replace(path / name)
    for name in {entry.file for entry in replaced} - files:
        (path / name).unlink(missing_ok=True)
