"""Files that appear whole or not at all, and the versioned JSON that packs and traces are kept in."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

MOST_JSON_BYTES = 64 << 20

_Parsed = TypeVar("_Parsed")


def write_whole(path: Path, content: bytes) -> None:
    """Write `content` to `path`. The file appears whole or not at all."""
    path = path.resolve()  # replace a link's target, not the link
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        draft.replace(path)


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
    """One kind of JSON file: an object with `format`, `version` and a list of `kernels`."""

    name: str
    version: int
    noun: str  # for messages

    def write(self, path: Path, kernels: list[dict[str, Any]]) -> None:
        """Each kernel has a line to itself, which suits grep and diff."""
        lines = ",\n".join(map(json.dumps, kernels))
        text = f'{{"format": "{self.name}", "version": {self.version}, "kernels": [\n{lines}\n]}}\n'
        if len(text) > MOST_JSON_BYTES:
            raise ValueError(
                f"{len(kernels)} kernels take {len(text)} bytes of JSON, and the most is {MOST_JSON_BYTES}"
            )
        write_whole(path, text.encode())

    def read(self, path: Path, parse: Callable[[dict[str, Any]], _Parsed]) -> list[_Parsed]:
        """Anything but this version of this format raises ValueError."""
        content = read_whole(path, MOST_JSON_BYTES)
        try:
            document = json.loads(content)
            if typed(document, "format", str) != self.name:
                raise ValueError(f"its format is {document['format']!r}, not {self.name!r}")
            if (version := typed(document, "version", int)) == self.version:
                return list(map(parse, typed(document, "kernels", list)))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not {self.noun}: {error}") from error
        raise ValueError(f"{path} has format version {version}, and this Octile reads version {self.version}")


def typed(record: Any, field: str, kind: type) -> Any:
    """One field of a JSON object."""
    if not isinstance(record, dict) or field not in record:
        raise ValueError(f"the field {field!r} is missing")
    if type(record[field]) is not kind:
        raise ValueError(f"{field!r} is {record[field]!r:.40}, but must be of type {kind.__name__}")
    return record[field]
