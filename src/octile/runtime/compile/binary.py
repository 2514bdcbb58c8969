"""A compiled kernel with all that a launch needs, and its checksummed form on disk."""

import hashlib
import json
from typing import NamedTuple

_MAGIC = b"octile-kernel 1\n"
_FORMATS = "QTCiqfd"


class Descriptor(NamedTuple):
    """How the compiled code expects a TMA descriptor to be encoded."""

    box: tuple[int, ...]  # narrower than the block, if that takes several copies
    swizzle: int  # a CUtensorMapSwizzle


class Binary(NamedTuple):
    entry: str
    threads: int
    shared_bytes: int
    pdl: bool
    cooperative: bool
    formats: str  # a `struct` code for each run-time argument, T for a descriptor or C for counters
    descriptors: tuple[Descriptor, ...]
    code: bytes

    def to_bytes(self) -> bytes:
        body = json.dumps(self[:-1]).encode() + b"\n" + self.code
        return _MAGIC + hashlib.sha256(body).digest() + body


def parse_binary(data: bytes) -> Binary | None:
    """None if the data is damaged, or of another version."""
    checksum_end = len(_MAGIC) + hashlib.sha256().digest_size
    body = data[checksum_end:]
    if data[:checksum_end] != _MAGIC + hashlib.sha256(body).digest():
        return None
    header, _, code = body.partition(b"\n")
    try:
        *fields, descriptors = json.loads(header)
        binary = Binary._make((*fields, tuple(Descriptor(tuple(box), swizzle) for box, swizzle in descriptors), code))
    except (ValueError, TypeError, RecursionError):
        return None
    return binary if _can_launch(binary) else None


def _can_launch(binary: Binary) -> bool:
    """A checksum shows that a header is as it was written, not that it was written rightly."""
    boxes = (number for box, swizzle in binary.descriptors for number in (*box, swizzle))
    return (
        tuple(map(type, binary[:-2])) == (str, int, int, bool, bool, str)
        and binary.entry.isidentifier()
        and set(binary.formats) <= set(_FORMATS)
        and binary.formats.count("T") == len(binary.descriptors)
        and all(type(number) is int and 0 <= number < 2**31 for number in (binary.threads, binary.shared_bytes, *boxes))
    )
