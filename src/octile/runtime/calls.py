"""Descriptions of public calls, which hold no tensor and name no module. Traces, packs and presets are made of them.

| In a description | In JSON |
|---|---|
| A bool, an int, a finite float, a string | The same |
| A tuple | A list |
| A dtype, another float, a `TensorSpec`, an `Operand`, a `Hook` | An object whose `type` says which |
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from octile.runtime.files import typed
from octile.runtime.gpu import NAMED, Gpu
from octile.runtime.kernel import short_name

DTYPES = {str(x).removeprefix("torch."): x for x in vars(torch).values() if isinstance(x, torch.dtype)}
MOST_SIMILAR_CALLS = 256  # that a sample keeps for one set of kernels

_ALIGNMENT = 256  # in bytes; no kernel asks for more
_MOST_ITEMS = 4096  # of a list
_MOST_LEVELS = 4  # of operands and lists
_GPU_LIMITS = {"sms": 1 << 16, "shared_bytes": 1 << 30, "l2_bytes": 1 << 40}
_PUBLIC_NAMES = {
    "write_cache": "PagedCache.write",
    "PagedTensors": "PagedCache",
    "write_latent": "LatentCache.write",
    "LatentTensors": "LatentCache",
    "latent_attention": "paged_attention",
}

Fields = tuple[tuple[str, Any], ...]  # by name; those that are None are left out


@dataclass(frozen=True)
class TensorSpec:
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    offset: int = 0  # of its address, in bytes past a multiple of 256
    buffer: int | None = None  # a call's tensors that have the same one start at the same address, as `out` and `c` may
    values: tuple[int, ...] | None = None  # an example's indices, repeated to fill it; never saved

    @property
    def mT(self) -> "TensorSpec":
        shape, strides = ((*sizes[:-2], sizes[-1], sizes[-2]) for sizes in (self.shape, self.strides))
        return TensorSpec(self.dtype, shape, strides, self.offset)


@dataclass(frozen=True)
class Operand:
    """An instance of a public class, such as `Quantized`."""

    kind: str
    fields: Fields


@dataclass(frozen=True)
class Hook:
    """A user's jit function, as a file knows it. A description made in this process holds the function itself."""

    name: str
    hash: str


@dataclass(frozen=True)
class PublicCall:
    function: str  # as it is spelled after "octile."
    arguments: Fields

    def __str__(self) -> str:
        tensors = [f"{short_name(x.dtype)}{list(x.shape)}" for x in leaves(self) if isinstance(x, TensorSpec)]
        return f"{self.function}({', '.join(tensors[:3] + ['...'] * (len(tensors) > 3))})"


Recorded = tuple[PublicCall, Gpu]


def tensor(dtype: torch.dtype, *shape: int, values: Sequence[int] | None = None) -> TensorSpec:
    """Describe a contiguous tensor."""
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return TensorSpec(dtype, shape, strides, values=None if values is None else tuple(values))


def operand(kind: str, /, **fields: Any) -> Operand:
    return Operand(kind, _given(fields))


def public_call(function: str, /, **arguments: Any) -> PublicCall:
    return PublicCall(function, _given(arguments))


def _given(fields: Mapping[str, Any]) -> Fields:
    return tuple((name, value) for name, value in fields.items() if value is not None)


def leaves(value: Any) -> Iterator[Any]:
    """Yield the tensors, hooks and plain values of a description."""
    if isinstance(value, (PublicCall, Operand)):
        value = tuple(item for _, item in (value.fields if isinstance(value, Operand) else value.arguments))
    if not isinstance(value, tuple):
        yield value
        return
    for item in value:
        yield from leaves(item)


def describe(operation: str, keywords: Mapping[str, Any]) -> PublicCall:
    """Describe a call from its keywords. A hook's reference function is left out, since no kernel depends on it."""
    buffers: dict[int, int] = {}

    def visit(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            buffer = buffers.setdefault(address := value.data_ptr(), len(buffers))
            return TensorSpec(value.dtype, tuple(value.shape), value.stride(), address % _ALIGNMENT, buffer)
        if isinstance(value, tuple):
            return value[0] if value and callable(value[0]) else tuple(map(visit, value))
        if dataclasses.is_dataclass(value):
            kind = type(value).__name__
            return operand(_PUBLIC_NAMES.get(kind, kind), **{name: visit(x) for name, x in _state_of(value).items()})
        return value

    return public_call(_PUBLIC_NAMES.get(operation, operation), **{name: visit(x) for name, x in keywords.items()})


def _state_of(value: Any) -> dict[str, Any]:
    """An operand's fields or, if those are private, what it would pickle. On meta tensors that copies nothing."""
    return value.to("meta").__getstate__() if "__getstate__" in vars(type(value)) else vars(value)


class CallSample:
    """A bounded sample of calls, which between them launch every kernel that any call did.

    One call for each set of kernels would do for today's planners. Later ones, and other GPUs, change tiles at other
    sizes, so the sample also keeps each call in which some size lies in a new half of an octave.
    """

    def __init__(self) -> None:
        self._calls: dict[Hashable, Recorded] = {}
        self._counts: Counter[Hashable] = Counter()

    def __iter__(self) -> Iterator[Recorded]:
        return iter(self._calls.values())

    def add(self, call: PublicCall, gpu: Gpu, kernels: Hashable) -> None:
        group = call.function, gpu, kernels
        if self._counts[group] < MOST_SIMILAR_CALLS and (key := (group, *_half_octaves(call))) not in self._calls:
            self._calls[key] = call, gpu
            self._counts[group] += 1


def _half_octaves(call: PublicCall) -> Iterator[int]:
    for value in leaves(call):
        sizes = value.shape if isinstance(value, TensorSpec) else (value,) if type(value) is int else ()
        yield from ((size * size - 1).bit_length() for size in sizes)


def to_json(call: PublicCall, gpu: Gpu) -> dict[str, Any]:
    card = {"arch": gpu.label, **{name: getattr(gpu, name) for name in _GPU_LIMITS}}
    return {"function": call.function, "gpu": card, "arguments": {name: _encode(x) for name, x in call.arguments}}


def _encode(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return {"type": "float", "value": repr(value)}
    if isinstance(value, (int, float, str)):
        return value
    if isinstance(value, tuple):
        return list(map(_encode, value))
    if isinstance(value, torch.dtype):
        return {"type": "dtype", "dtype": str(value).removeprefix("torch.")}
    if isinstance(value, TensorSpec):
        place = {"offset": value.offset} | ({} if value.buffer is None else {"buffer": value.buffer})
        return _encode(value.dtype) | {"type": "Tensor", "shape": value.shape, "strides": value.strides} | place
    if isinstance(value, Operand):
        return {"type": value.kind, **{name: _encode(item) for name, item in value.fields}}
    if isinstance(value, Hook):
        return {"type": "hook", "name": value.name, "hash": value.hash}

    from octile.runtime.compile.hook_hash import hook_hash  # only now, because it needs Triton

    return _encode(Hook(value.fn.__name__, hook_hash(value)))


def from_json(record: Any) -> Recorded:
    """Raise ValueError unless the record has a call's structure. Whether the call is a valid one shows in a dry run."""
    card = typed(record, "gpu", dict)
    sizes: dict[str, Any] = {
        name: _in_range(name, typed(card, name, int), 0, most) for name, most in _GPU_LIMITS.items()
    }
    arch = typed(card, "arch", str)
    gpu = NAMED[arch]._replace(**sizes) if arch in NAMED else Gpu("other", arch, **sizes)
    return PublicCall(typed(record, "function", str), _decode_fields(typed(record, "arguments", dict), 0)), gpu


def _decode_fields(fields: dict[Any, Any], level: int) -> Fields:
    return tuple(zip(fields, _decode(list(fields.values()), level), strict=True))


def _decode(value: Any, level: int) -> Any:
    if level > _MOST_LEVELS:
        raise ValueError(f"a call's arguments are nested more than {_MOST_LEVELS} levels deep")
    match value:
        case bool() | float() | str():
            return value
        case int():
            return _in_range("an int", value, -(2**63), 2**64)
        case list():
            _in_range("the length of a list", len(value), 0, _MOST_ITEMS)
            return tuple(_decode(item, level + 1) for item in value)
        case {"type": "float", "value": "inf" | "-inf" | "nan" as text}:
            return float(text)
        case {"type": "dtype", "dtype": str(name)} if name in DTYPES:
            return DTYPES[name]
        case {"type": "Tensor", "dtype": str(name)} if name in DTYPES:
            return _decode_tensor(value, DTYPES[name])
        case {"type": "hook", "name": str(name), "hash": str(digest)}:
            return Hook(name, digest)
        case {"type": str(kind), **fields} if kind not in ("float", "dtype", "Tensor", "hook"):
            return Operand(kind, _decode_fields(fields, level + 1))
    raise ValueError(f"{value!r:.60} stands for no argument")


def _decode_tensor(record: dict[str, Any], dtype: torch.dtype) -> TensorSpec:
    shape, strides = (typed(record, name, list) for name in ("shape", "strides"))
    if _in_range("a tensor's rank", len(shape), 0, 64) != len(strides):
        raise ValueError(f"a tensor has {len(shape)} sizes but {len(strides)} strides")
    for number in (*shape, *strides):
        _in_range("a size or a stride", number, 0, 2**63 - 1)
    if (offset := _in_range("offset", typed(record, "offset", int), 0, _ALIGNMENT - 1)) % dtype.itemsize:
        raise ValueError(f"a tensor of {dtype} cannot have an offset of {offset} bytes")
    buffer = typed(record, "buffer", int) if "buffer" in record else None
    return TensorSpec(dtype, tuple(shape), tuple(strides), offset, buffer)


def _in_range(name: str, value: Any, least: int, most: int) -> int:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{name} is {value!r:.40}, but must be an int from {least} to {most}")
    return value
