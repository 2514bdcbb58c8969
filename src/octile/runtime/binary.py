"""A compiled kernel with all that a launch needs, and its checksummed form on disk."""

import hashlib
import json
from typing import NamedTuple

_MAGIC = b"octile-kernel 1\n"


class Descriptor(NamedTuple):
    """How the compiled code expects a TMA descriptor to be encoded."""

    box: tuple[int, ...]  # narrower than the block, if that takes several copies
    swizzle: int  # a CUtensorMapSwizzle


class Binary(NamedTuple):
    entry: str
    threads: int
    shared_bytes: int
    starts_early: bool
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
    *fields, descriptors = json.loads(header)
    described = tuple(Descriptor(tuple(box), swizzle) for box, swizzle in descriptors)
    return Binary._make((*fields, described, code))
