"""Find out before a long run whether its file can be written."""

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
