"""Descriptions of common calls, of which the presets and `octile doctor`'s checks are made."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from octile.runtime.calls import Operand, PublicCall, TensorSpec, operand, public_call, tensor
from octile.runtime.kernel import short_name

_PAGE_SIZE = 16
_TOLERANCE = 0.02  # bf16's rounding gives about 0.004
_EIGHT_BIT_TOLERANCE = 0.08  # kernels may round Q and the probabilities to 8 bits too
_FP32, _INT32 = torch.float32, torch.int32


class Example(NamedTuple):
    name: str
    call: PublicCall
    tolerance: float = _TOLERANCE  # of a row's relative error


def _packed(lengths: Sequence[int]) -> Operand:
    starts = tensor(_INT32, len(lengths) + 1, values=[0, *itertools.accumulate(lengths)])
    return operand("Sequences", starts=starts, max_length=max(lengths))


def _tolerance(dtype: torch.dtype) -> float:
    return _TOLERANCE if dtype.itemsize > 1 else _EIGHT_BIT_TOLERANCE


def encoder_attention(dtype: torch.dtype, dim: int, lengths: Sequence[int], tensorrt: bool = False) -> Example:
    """int8 has one scale for the tensor, and returns int8 under a static scale."""
    tokens, heads = sum(lengths), 12
    qkv: Any = tensor(dtype, *((3, heads, dim // 32, tokens, 32) if tensorrt else (tokens, 3, heads, dim)))
    options: dict[str, Any] = {"layout": "interleaved", "probs_scale": 1 / 127} if tensorrt else {}
    if dtype == torch.int8:
        qkv = operand("Quantized", data=qkv, scale=tensor(_FP32))
        options["quant"] = operand("Quant", dtype=dtype, scale=tensor(_FP32))
    name = f"packed_attention {short_name(dtype)} d{dim} {len(lengths)}×{max(lengths)}{' interleaved' * tensorrt}"
    return Example(name, public_call("packed_attention", qkv=qkv, seqs=_packed(lengths), **options), _tolerance(dtype))


def prefill(dtype: torch.dtype, dim: int, length: int, packed: bool) -> Example:
    rows = (2 * length,) if packed else (2, length)
    q, kv = (tensor(dtype, *rows, heads, dim) for heads in (8, 2))
    seqs = _packed((length - 9, length + 9)) if packed else None
    call = public_call("attention", q=q, k=kv, v=kv, q_seqs=seqs, causal=True)
    return Example(f"attention {short_name(dtype)} d{dim} 2×{length}{' packed' * packed}", call)


def turn(dtype: torch.dtype, dim: int) -> Example:
    """Few queries over many keys."""
    q, kv = tensor(dtype, 2, 40, 8, dim), tensor(dtype, 2, 2048, 2, dim)
    call = public_call("attention", q=q, k=kv, v=kv, causal=True)
    return Example(f"attention {short_name(dtype)} d{dim} 2×40/2048", call)


def merge(dtype: torch.dtype, dim: int) -> Example:
    call = public_call("merge_attention", outs=(tensor(dtype, 1, 9, 4, dim),) * 2, lses=(tensor(_FP32, 1, 4, 9),) * 2)
    return Example(f"merge_attention {short_name(dtype)} d{dim}", call)


def _cache(dtype: torch.dtype, pages: int, heads: int, dim: int) -> Operand:
    """As `PagedCache.empty` makes one."""
    data, scale = tensor(dtype, pages, heads, _PAGE_SIZE, dim), tensor(_FP32, heads, pages * _PAGE_SIZE)
    scales = {"k_scale": scale, "v_scale": scale, "scale_layout": "hs"} if dtype.itemsize == 1 else {}
    return operand("PagedCache", k=data, v=data, k_layout="phsd", v_layout="phsd", **scales)


def decode(dtype: torch.dtype, stored: torch.dtype, dim: int, group: int, batch: int, length: int) -> Example:
    """One query for each sequence. `group` query heads share each of the cache's."""
    width, heads = -(-length // _PAGE_SIZE), 8
    call = public_call(
        "paged_attention",
        q=tensor(dtype, batch, 1, group * heads, dim),
        cache=_cache(stored, batch * width, heads, dim),
        page_table=tensor(_INT32, batch, width),
        lengths=tensor(_INT32, batch, values=[length - 37 * (index + 1) % (length // 2) for index in range(batch)]),
        causal=True,
    )
    name = f"paged_attention {short_name(dtype)} over {short_name(stored)} h{group * heads}/{heads} d{dim}"
    return Example(f"{name} {batch}×{length}", call, _tolerance(stored))


def _rotary(tokens: int, dim: int) -> Operand:
    table = tensor(_FP32, tokens, dim // 2)
    return operand("Rotary", cos=table, sin=table, positions=tensor(_INT32, tokens))


def cache_write(dtype: torch.dtype, stored: torch.dtype, dim: int, tokens: int, rotating: bool) -> Example:
    heads = 8
    cache, new = _cache(stored, -(-tokens // _PAGE_SIZE), heads, dim), tensor(dtype, tokens, heads, dim)
    rotation = {"rotary": _rotary(tokens, dim), "q": tensor(dtype, tokens, 4 * heads, dim)} if rotating else {}
    call = public_call("PagedCache.write", cache=cache, k=new, v=new, slots=tensor(_INT32, tokens), **rotation)
    name = f"PagedCache.write {short_name(dtype)} to {short_name(stored)} d{dim} {tokens}{' rotary' * rotating}"
    return Example(name, call, _tolerance(stored))


def rotation(dtype: torch.dtype, dim: int) -> Example:
    call = public_call("rotate", x=tensor(dtype, 50, 8, dim), rotary=_rotary(50, dim))
    return Example(f"rotate {short_name(dtype)} d{dim}", call)


def linear(dtype: torch.dtype, m: int, n: int, k: int, bias: torch.dtype | None = None, **options: Any) -> Example:
    """Weights are stored `[N, K]`. Operands of 8 bits have a scale for each of their rows."""
    a: TensorSpec | Operand = tensor(dtype, m, k)
    b: TensorSpec | Operand = tensor(dtype, n, k).mT
    if dtype.itemsize == 1:
        a = operand("Quantized", data=a, scale=tensor(_FP32, m, 1))
        b = operand("Quantized", data=b, scale=tensor(_FP32, n, 1).mT)
    call = public_call("gemm", a=a, b=b, bias=bias and tensor(bias, n), **options)
    return Example(" ".join((f"gemm {short_name(dtype)} {m}×{n}×{k}", *["bias"] * bool(bias), *options)), call)


def rows(function: str, dtype: torch.dtype, width: int, residual: bool = False, **options: Any) -> Example:
    """`function` is "quantize" or the name of a norm."""
    names = {"quantize": (), "rms_norm": ("weight",), "layer_norm": ("weight", "bias")}[function]
    x, vectors = tensor(dtype, 100, width), dict.fromkeys(names, tensor(dtype, width))
    call = public_call(function, x=x, **vectors, residual=x if residual else None, **options)
    return Example(" ".join((f"{function} {short_name(dtype)} {width}", *["residual"] * residual, *options)), call)
