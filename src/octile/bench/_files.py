"""Write a file whole or not at all, and find out beforehand whether that will work."""

import tempfile
from pathlib import Path


def check_writable(path: Path) -> None:
    """Raise ValueError if `write_whole` could not write to `path`."""
    try:
        if path.exists() and not path.is_file():
            raise ValueError(f"cannot write {path}: it is not a regular file")
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from error


def write_whole(path: Path, content: bytes) -> None:
    """Write `content` to `path`. The file appears whole or not at all."""
    path = path.resolve()  # replace a link's target, not the link
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        draft.replace(path)
