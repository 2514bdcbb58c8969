"""Binaries kept between processes. An entry appears by atomic rename, and a damaged one is a miss."""

import os
import uuid
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from octile.runtime.compile.binary import Binary, parse_binary


def cache_folder() -> Path:
    return Path(os.environ.get("OCTILE_CACHE") or "~/.cache/octile").expanduser()


def _path(key: str) -> Path:
    return cache_folder() / f"{key}.kernel"


def look_up(key: str) -> Binary | None:
    with suppress(OSError):
        return parse_binary(_path(key).read_bytes())
    return None


def cached(key: str, build: Callable[[], Binary]) -> Binary:
    if binary := look_up(key):
        return binary
    path, binary = _path(key), build()
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(binary.to_bytes())
        draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        message = f"Octile cannot cache kernels in {path.parent} ({error.strerror}); set OCTILE_CACHE to another folder"
        warnings.warn(message, stacklevel=2)
    return binary
