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
_BF16, _FP32, _E4M3, _INT32, _BYTE = torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.int32, torch.uint8
_BLOCK = 128  # of scales
_LATENT, _ROPE = 512, 64  # the parts of a latent row
_TOP_KEYS = 2048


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


def expanded_prefill(length: int, causal: bool) -> Example:
    """Latent attention's prefill, whose keys and values are expanded from the latent rows."""
    q, v = (tensor(_BF16, 2 * length, 16, dim) for dim in (128 + _ROPE, 128))
    call = public_call(
        "attention", q=q, k=q, v=v, q_seqs=_packed((length - 9, length + 9)), causal=causal, return_lse=True
    )
    return Example(f"attention bf16 d192/128 2×{length}{' causal' * causal}", call)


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


def _latent_cache(dtype: torch.dtype, pages: int) -> Operand:
    """As `LatentCache.empty` makes one."""
    if dtype.itemsize > 1:
        return operand("LatentCache", kv=tensor(dtype, pages, _PAGE_SIZE, _LATENT + _ROPE))
    parts = {"kv": (dtype, _LATENT), "scale": (_FP32, _LATENT // _BLOCK), "rope": (_BF16, _ROPE)}
    return operand("LatentCache", **{name: tensor(kind, pages, _PAGE_SIZE, n) for name, (kind, n) in parts.items()})


class Step(NamedTuple):
    """A server's step: each sequence has some new tokens, and `length` keys with them."""

    queries: tuple[int, ...]
    length: int

    @property
    def pages(self) -> int:
        return len(self.queries) * -(-self.length // _PAGE_SIZE)

    def attend(self, name: str, cache: Operand, stored: torch.dtype, heads: int, dim: int, **options: Any) -> Example:
        count, tokens = len(self.queries), sum(self.queries)
        call = public_call(
            "paged_attention",
            q=tensor(_BF16, tokens, heads, dim),
            cache=cache,
            page_table=tensor(_INT32, count, self.pages // count),
            lengths=tensor(_INT32, count, values=[self.length]),
            q_seqs=_packed(self.queries),
            causal=True,
            **options,
        )
        sizes = f"{tokens} tokens of {count}×{self.length}"
        return Example(f"paged_attention over {short_name(stored)} {name} {sizes}", call, _tolerance(stored))


def mixed_batch(stored: torch.dtype, dim: int, group: int, step: Step) -> Example:
    heads = 8
    cache = _cache(stored, step.pages, heads, dim)
    return step.attend(f"h{group * heads}/{heads} d{dim}", cache, stored, group * heads, dim)


def latent(stored: torch.dtype, heads: int, step: Step, sparse: bool) -> Example:
    named = range(0, step.length, -(-step.length // _TOP_KEYS))
    padded = [*named, *[-1] * (_TOP_KEYS - len(named))]
    options = {"indices": tensor(_INT32, sum(step.queries), _TOP_KEYS, values=padded)} if sparse else {}
    name = f"latent h{heads}{' sparse' * sparse}"
    return step.attend(name, _latent_cache(stored, step.pages), stored, heads, _LATENT + _ROPE, **options)


def _rotary(tokens: int, dim: int, interleaved: bool | None = None) -> Operand:
    table = tensor(_FP32, tokens, dim // 2)
    return operand("Rotary", cos=table, sin=table, positions=tensor(_INT32, tokens), interleaved=interleaved)


def latent_write(stored: torch.dtype, tokens: int, rotating: bool) -> Example:
    cache, rows = _latent_cache(stored, -(-tokens // _PAGE_SIZE)), tensor(_BF16, tokens, _LATENT + _ROPE)
    q = tensor(_BF16, tokens, 16, _LATENT + _ROPE)
    rotation = {"rotary": _rotary(tokens, _ROPE, interleaved=True), "q": q} if rotating else {}
    call = public_call("LatentCache.write", cache=cache, kv=rows, slots=tensor(_INT32, tokens), **rotation)
    return Example(
        f"LatentCache.write to {short_name(stored)} {tokens}{' rotary' * rotating}", call, _tolerance(stored)
    )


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


def _weight(format: str, *shape: int) -> TensorSpec | Operand:
    """The transpose of a `[..., N, K]` weight. `format` is "bf16", "block fp8", "int4" or "mxfp4"."""
    *leading, n, k = shape
    if format == "bf16":
        return tensor(_BF16, *shape).mT
    if format == "block fp8":
        scale = tensor(_FP32, *leading, n // _BLOCK, k // _BLOCK)
        return operand("Quantized", data=tensor(_E4M3, *shape).mT, scale=scale.mT, block=(_BLOCK, _BLOCK))
    scale = tensor(_BF16, *leading, n, k // _BLOCK) if format == "int4" else tensor(_BYTE, *leading, n, k // 32)
    return operand("Quantized4", codes=tensor(_BYTE, *leading, n, k // 2), scale=scale, format=format, transposed=True)


def linear_in(format: str, m: int, n: int, k: int) -> Example:
    """Block fp8 has inputs in that format too, and the others in bf16."""
    a: TensorSpec | Operand = tensor(_BF16, m, k)
    if format == "block fp8":
        a = operand("Quantized", data=tensor(_E4M3, m, k), scale=tensor(_FP32, m, k // _BLOCK), block=(1, _BLOCK))
    return Example(f"gemm {format} {m}×{n}×{k}", public_call("gemm", a=a, b=_weight(format, n, k)))


class Layer(NamedTuple):
    """A mixture of experts."""

    experts: int
    top_k: int
    hidden: int
    width: int
    gate: Operand | None = None  # for SwiGLU by halves
    biased: bool = False


def experts(layer: Layer, format: str, tokens: int) -> Example:
    count, top_k, hidden, width = layer[:4]
    biases = {"gate_up_bias": tensor(_BF16, count, 2 * width), "down_bias": tensor(_BF16, count, hidden)}
    call = public_call(
        "moe",
        x=tensor(_BF16, tokens, hidden),
        gate_up=_weight(format, count, 2 * width, hidden),
        down=_weight(format, count, hidden, width),
        experts=tensor(_INT32, tokens, top_k, values=range(count)),
        weights=tensor(_FP32, tokens, top_k),
        activation=layer.gate,
        inputs=operand("Quant", dtype=_E4M3, group=_BLOCK) if format == "block fp8" else None,
        **(biases if layer.biased else {}),
    )
    tolerance = _tolerance(_E4M3 if format == "block fp8" else _BF16)
    return Example(f"moe {format} {count}×{hidden}×{width} {tokens}", call, tolerance)


def routing(layer: Layer, dtype: torch.dtype, tokens: int, **options: Any) -> Example:
    call = public_call("route", logits=tensor(dtype, tokens, layer.experts), top_k=layer.top_k, **options)
    return Example(" ".join((f"route {short_name(dtype)} {tokens}×{layer.experts}", *options)), call)


def rows(function: str, dtype: torch.dtype, width: int, residual: bool = False, **options: Any) -> Example:
    """`function` is "quantize" or the name of a norm."""
    names = {"quantize": (), "rms_norm": ("weight",), "layer_norm": ("weight", "bias")}[function]
    x, vectors = tensor(dtype, 100, width), dict.fromkeys(names, tensor(dtype, width))
    call = public_call(function, x=x, **vectors, residual=x if residual else None, **options)
    return Example(" ".join((f"{function} {short_name(dtype)} {width}", *["residual"] * residual, *options)), call)
