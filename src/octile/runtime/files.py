"""Files that appear whole or not at all, and the versioned JSON that packs and traces are kept in."""

import errno
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

DRAFT_PREFIX = ".octile-"
MOST_JSON_BYTES = 64 << 20
VERSION = 2  # of the traces and packs that are written; every older one is still read

_Parsed = TypeVar("_Parsed")


@contextmanager
def writing(name: object) -> Iterator[None]:
    """Make an OSError say what the user asked to write. By itself it names a draft, or nothing."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise OSError(error.errno, f"cannot write {name}: {cause}") from error


@contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """Yield a path that does not exist yet, on the file system of `folder`. Whatever is left there is removed."""
    with tempfile.TemporaryDirectory(dir=folder, prefix=DRAFT_PREFIX) as private:
        yield Path(private, "draft")


def write_whole(path: Path, content: bytes) -> None:
    """Write `content` to `path`, as `whole_file` does."""
    with whole_file(path) as file:
        file.write(content)


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a draft, which takes the place of `path` if the block succeeds. An older file's mode and owner are kept.

    Where a rename would lose a hard link, a mount or the owner, the finished draft is copied into the older file.
    """
    with writing(path):
        if path.exists() and not path.is_file():  # a device or a pipe, which must never be replaced
            with path.open("wb") as file:
                yield file
            return
        target = path.resolve()  # replace a link's target, not the link
        with draft_in(target.parent) as draft:
            with draft.open("wb") as file:
                yield file
            if not _renamed(draft, target):
                shutil.copyfile(draft, target)


def _renamed(draft: Path, target: Path) -> bool:
    if target.exists() and (target.stat().st_nlink > 1 or not copy_access(target, draft)):
        return False
    try:
        draft.replace(target)
    except OSError as error:
        if error.errno == errno.EBUSY:  # the file is a mount point
            return False
        raise
    return True


def copy_access(old: Path, new: Path) -> bool:
    """Give `new` the mode, access lists and owner of `old`. Return False if this user may not do all of that."""
    wanted, present = old.stat(), new.stat()
    try:
        shutil.copystat(old, new)
        os.utime(new)  # `copystat` copied the times too
        if (wanted.st_uid, wanted.st_gid) != (present.st_uid, present.st_gid):
            os.chown(new, wanted.st_uid, wanted.st_gid)
    except OSError:
        return False
    return True


def read_whole(path: Path, most_bytes: int) -> bytes:
    """Raises ValueError for what is missing, too large, or no regular file: a pipe could block for ever."""
    try:
        if (size := path.stat().st_size) > most_bytes:
            raise ValueError(f"{path} has {size} bytes, and may have at most {most_bytes}")
        if not path.is_file():
            raise ValueError(f"{path} is not a regular file")
        return path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error


class Format(NamedTuple):
    """One kind of JSON file: an object with `format`, `version` and some lists of records."""

    name: str
    noun: str  # for messages

    def write(self, path: Path, **lists: list[dict[str, Any]]) -> None:
        """Each record has a line to itself, which suits grep and diff."""
        text = f'{{"format": "{self.name}", "version": {VERSION}'
        for name, records in lists.items():
            text += f', "{name}": [\n' + ",\n".join(map(json.dumps, records)) + "\n]"
        text += "}\n"
        if len(text) > MOST_JSON_BYTES:
            raise ValueError(f"{self.noun} would take {len(text)} bytes of JSON, and the most is {MOST_JSON_BYTES}")
        write_whole(path, text.encode())

    def read(self, path: Path, parse: Callable[[dict[str, Any]], _Parsed]) -> _Parsed:
        """Parse the whole object. Anything but a known version of this format raises ValueError."""
        content = read_whole(path, MOST_JSON_BYTES)
        try:
            document = json.loads(content)
            if typed(document, "format", str) != self.name:
                raise ValueError(f"its format is {document['format']!r}, not {self.name!r}")
            if 1 <= (version := typed(document, "version", int)) <= VERSION:
                return parse(document)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not {self.noun}: {error}") from error
        raise ValueError(f"{path} has format version {version}, and this Octile reads versions 1 to {VERSION}")


TRACE = Format("octile-trace", "a saved trace")
PACK = Format("octile-pack", "the manifest of a kernel pack")


def typed(record: Any, field: str, kind: type) -> Any:
    """One field of a JSON object."""
    if not isinstance(record, dict) or field not in record:
        raise ValueError(f"the field {field!r} is missing")
    if type(record[field]) is not kind:
        raise ValueError(f"{field!r} is {record[field]!r:.40}, but must be of type {kind.__name__}")
    return record[field]
