"""A kernel pack on disk: a folder with `manifest.json`, and one file for each kernel."""

import dataclasses
import hashlib
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from octile.runtime.calls import Recorded, to_json
from octile.runtime.compile.binary import Binary, parse_binary
from octile.runtime.compile.sources import sources
from octile.runtime.files import DRAFT_PREFIX, PACK, copy_access, draft_in, read_whole, typed, writing

MANIFEST = "manifest.json"
MOST_KERNEL_BYTES = 16 << 20


@dataclasses.dataclass(frozen=True)
class Entry:
    """One kernel in a manifest."""

    name: str
    key: str
    arch: str
    threads: int
    shared_bytes: int
    arguments: str  # `Binary.formats`
    sources: list  # `Sources.hashes_of` the kernel; empty in version 1
    checksum: str  # of the kernel's file, which is named after it
    triton: str  # the release that built it

    @property
    def file(self) -> str:
        return f"{self.checksum}.kernel"

    @property
    def stale(self) -> bool:
        return not self.sources or not sources().known.issuperset(self.sources)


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
    entries = PACK.read(manifest_of(path), _entries)
    return Pack(path.resolve(), {entry.key: entry for entry in entries})


def manifest_of(path: Path) -> Path:
    """Raises ValueError if the folder has none."""
    try:
        found = (path / MANIFEST).exists()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    if not found:
        cause = f"it has no {MANIFEST}" if path.is_dir() else "it is not a folder" if path.exists() else "it is missing"
        raise ValueError(f"{path} is not a kernel pack: {cause}")
    return path / MANIFEST


def _entries(document: dict[str, Any]) -> list[Entry]:
    return [_entry(record, document["version"]) for record in typed(document, "kernels", list)]


def _entry(record: Any, version: int) -> Entry:
    kinds: dict[str, Any] = Entry.__annotations__
    if version == 1 and isinstance(record, dict):
        record = record | {"sources": []}
    entry = Entry(**{field: typed(record, field, kind) for field, kind in kinds.items()})
    if not all(isinstance(digest, str) for digest in entry.sources):
        raise ValueError(f"the sources of {entry.name!r} must be strings")
    if not re.fullmatch("[0-9a-f]{64}", entry.checksum):  # so no file's name can lead out of the folder
        raise ValueError(f"the checksum of {entry.name!r} is {entry.checksum!r:.80}, but must be 64 hexadecimal digits")
    return entry


def new_entry(name: str, key: str, arch: str, hashes: Iterable[str], binary: Binary, triton: str) -> Entry:
    if len(data := binary.to_bytes()) > MOST_KERNEL_BYTES:
        raise ValueError(f"{name} has {len(data)} bytes, and a kernel in a pack may have at most {MOST_KERNEL_BYTES}")
    launch = binary.threads, binary.shared_bytes, binary.formats
    return Entry(name, key, arch, *launch, list(hashes), hashlib.sha256(data).hexdigest(), triton)


def check_destination(path: Path) -> None:
    """Raise ValueError unless `path` is new, an empty folder or a pack, and OSError if it cannot be written."""
    with writing(path):
        if path.exists():
            with _locked(path):
                _files_of(path)
        tempfile.TemporaryFile(dir=_workplace(path.resolve())).close()


def write_pack(path: Path, kernels: Iterable[tuple[Entry, Binary]], calls: Iterable[Recorded]) -> None:
    """A reader finds the old pack or the new, never a mixture. Files that were no part of the old one stay.

    A folder that exists is filled and never replaced, since it may be a mount point or someone's working folder.
    """
    check_destination(path)
    target = path.resolve()
    with writing(path), draft_in(_workplace(target)) as draft:
        draft.mkdir()
        entries = []
        for entry, binary in kernels:
            (draft / entry.file).write_bytes(binary.to_bytes())
            entries.append(entry)
        PACK.write(draft / MANIFEST, kernels=list(map(vars, entries)), calls=[to_json(*each) for each in calls])
        if not target.exists():
            with suppress(OSError):  # another build may have just made the folder
                draft.rename(target)
                return
        with _locked(target):
            _fill(target, draft, {entry.file for entry in entries})


def _workplace(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def _fill(path: Path, draft: Path, files: set[str]) -> None:
    """Kernels' names follow from their contents, so only moving the manifest changes what a reader sees."""
    old_files = _files_of(path)
    try:
        for name in (*files, MANIFEST):
            if (path / name).exists():
                copy_access(path / name, draft / name)
            (draft / name).replace(path / name)
    finally:
        for name in files - old_files if (draft / MANIFEST).exists() else old_files - files:
            (path / name).unlink(missing_ok=True)


def _files_of(path: Path) -> set[str]:
    """Return the kernels' files of the pack that a build would replace. Another build's draft counts for nothing."""
    if path.is_dir() and all(file.name.startswith(DRAFT_PREFIX) for file in path.iterdir()):
        return set()
    try:
        return {entry.file for entry in read_pack(path).entries.values()}
    except ValueError as error:
        raise ValueError(f"will not write over {path}: {error}") from error


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Keep other builds out. The lock is on the folder itself, so it leaves no file, and ends with its process."""
    import fcntl  # Windows has none, and imports this module to read packs

    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe would block
    try:
        with suppress(OSError):  # some network file systems have no locks, and one build at a time needs none
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
