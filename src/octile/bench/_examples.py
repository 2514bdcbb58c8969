"""Public calls on random inputs, which can be planned on meta tensors or checked against the reference."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import octile
from octile import PagedCache, Quant, Quantized, Sequences
from octile.runtime.kernel import short_name

META = torch.device("meta")
PAGE_SIZE = 16

_CODE_SPREAD = 40  # the codes' standard deviation: int8 saturates at about three of them
_TOLERANCE = 0.02  # bf16's rounding gives about 0.004
_EIGHT_BIT_TOLERANCE = 0.08  # kernels may round Q and the probabilities to 8 bits too

Call = Callable[..., Any]  # takes `backend`


@dataclass(frozen=True)
class Example:
    """It allocates nothing until `prepare` is called."""

    name: str
    prepare: Callable[[torch.device], Call]
    tolerance: float = _TOLERANCE

    def error(self, device: torch.device) -> float:
        """Run the call, and return the largest relative error of a row of its results."""
        torch.manual_seed(0)
        call = self.prepare(device)
        results, expected = (x if isinstance(x, tuple) else (x,) for x in (call(), call(backend="reference")))
        return torch.stack([_error(*pair) for pair in zip(results, expected, strict=True)]).max().item()


def _error(result: torch.Tensor | Quantized, expected: Any) -> torch.Tensor:
    step: torch.Tensor | float = 0.0
    if isinstance(result, Quantized):  # codes may differ by one step
        codes = expected.data.float()
        steps = codes.abs() / 8 if expected.data.is_floating_point() else torch.ones_like(codes)
        scale = expected.scale
        result, expected, step = result.data.float() * result.scale, codes * scale, steps * scale
    misses = ((result.float() - expected.float()).abs() - step).clamp(min=0).norm(dim=-1)
    norms = expected.float().norm(dim=-1)
    return (misses / norms.maximum(norms.mean())).max()  # a row that happens to be small is not judged by its own size


def _random(device: torch.device, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    if device == META:  # arithmetic on meta tensors would take longer than planning does
        return torch.empty(shape, dtype=dtype, device=device)
    noise = torch.randn(shape, device=device)
    return (noise if dtype.itemsize > 1 else (noise * _CODE_SPREAD).round().clamp(-127, 127)).to(dtype)


def _scales(device: torch.device, *shape: int) -> torch.Tensor:
    scales = torch.empty(shape, device=device)
    return scales if device == META else scales.uniform_(0.5 / _CODE_SPREAD, 1.5 / _CODE_SPREAD)


def _matrix(device: torch.device, dtype: torch.dtype, rows: int, width: int) -> torch.Tensor | Quantized:
    data = _random(device, dtype, rows, width)
    return data if dtype.itemsize > 1 else Quantized(data, _scales(device, rows, 1))


def _packed(device: torch.device, lengths: Sequence[int]) -> Sequences:
    starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    return Sequences(starts, max_length=max(lengths))


def _tolerance(dtype: torch.dtype) -> float:
    return _TOLERANCE if dtype.itemsize > 1 else _EIGHT_BIT_TOLERANCE


def encoder_attention(dtype: torch.dtype, dim: int, lengths: Sequence[int], tensorrt: bool = False) -> Example:
    """int8 has one scale for the tensor, and returns int8 under a static scale."""
    tokens, heads = sum(lengths), 12

    def prepare(device: torch.device) -> Call:
        qkv = _random(device, dtype, *((3, heads, dim // 32, tokens, 32) if tensorrt else (tokens, 3, heads, dim)))
        if dtype != torch.int8:
            return partial(octile.packed_attention, qkv, _packed(device, lengths))
        options: dict[str, Any] = {"layout": "interleaved", "probs_scale": 1 / 127} if tensorrt else {}
        codes, quant = Quantized(qkv, _scales(device)), Quant(dtype, scale=_scales(device))
        return partial(octile.packed_attention, codes, _packed(device, lengths), quant=quant, **options)

    name = f"packed_attention {short_name(dtype)} d{dim} {len(lengths)}×{max(lengths)}{' interleaved' * tensorrt}"
    return Example(name, prepare, _tolerance(dtype))


def prefill(dtype: torch.dtype, dim: int, length: int, packed: bool) -> Example:
    def prepare(device: torch.device) -> Call:
        rows = (2 * length,) if packed else (2, length)
        q, k, v = (_random(device, dtype, *rows, heads, dim) for heads in (8, 2, 2))
        seqs = _packed(device, (length - 9, length + 9)) if packed else None
        return partial(octile.attention, q, k, v, q_seqs=seqs, causal=True)

    return Example(f"attention {short_name(dtype)} d{dim} 2×{length}{' packed' * packed}", prepare)


def merge(dtype: torch.dtype, dim: int) -> Example:
    def prepare(device: torch.device) -> Call:
        outs, lses = _random(device, dtype, 2, 1, 9, 4, dim), _random(device, torch.float32, 2, 1, 4, 9)
        return partial(octile.merge_attention, outs, lses)

    return Example(f"merge_attention {short_name(dtype)} d{dim}", prepare)


def decode(dtype: torch.dtype, stored: torch.dtype, dim: int, group: int, batch: int, length: int) -> Example:
    """One query for each sequence. `group` query heads share each of the cache's."""
    width, heads = -(-length // PAGE_SIZE), 8

    def prepare(device: torch.device) -> Call:
        cache = PagedCache.empty(batch * width, PAGE_SIZE, heads, dim, dtype=stored, device=device)
        for pages, scale in ((cache.k, cache.k_scale), (cache.v, cache.v_scale)):
            pages.copy_(_random(device, stored, *pages.shape))
            if isinstance(scale, torch.Tensor):
                scale.copy_(_scales(device, *scale.shape))
        table = torch.randperm(batch * width, dtype=torch.int32).to(device).view(batch, width)
        lengths = torch.randint(length // 2, length + 1, (batch,), dtype=torch.int32).to(device)
        q = _random(device, dtype, batch, 1, group * heads, dim)
        return partial(octile.paged_attention, q, cache, table, lengths, causal=True)

    name = f"paged_attention {short_name(dtype)} over {short_name(stored)} h{group * heads}/{heads} d{dim}"
    return Example(f"{name} {batch}×{length}", prepare, _tolerance(stored))


def _rotary(device: torch.device, tokens: int, dim: int) -> octile.Rotary:
    cos, sin = _random(device, torch.float32, 2, tokens, dim // 2)
    return octile.Rotary(cos, sin, torch.randperm(tokens, dtype=torch.int32).to(device))


def cache_write(dtype: torch.dtype, stored: torch.dtype, dim: int, tokens: int, rotating: bool) -> Example:
    pages, heads = -(-tokens // PAGE_SIZE), 8

    def prepare(device: torch.device) -> Call:
        q, k, v = (_random(device, dtype, tokens, count, dim) for count in (4 * heads, heads, heads))
        slots = torch.randperm(pages * PAGE_SIZE, dtype=torch.int32)[:tokens].to(device)
        rotary = _rotary(device, tokens, dim) if rotating else None

        def write(backend: str | None = None) -> tuple[Any, ...]:
            cache, rotated = PagedCache.empty(pages, PAGE_SIZE, heads, dim, dtype=stored, device=device), q.clone()
            cache.write(k, v, slots, rotary=rotary, q=rotated if rotating else None, backend=backend)
            return tuple(x for x in (cache.k, cache.v, cache.k_scale, cache.v_scale, rotated) if x is not None)

        return write

    name = f"PagedCache.write {short_name(dtype)} to {short_name(stored)} d{dim} {tokens}{' rotary' * rotating}"
    return Example(name, prepare, _tolerance(stored))


def rotation(dtype: torch.dtype, dim: int) -> Example:
    def prepare(device: torch.device) -> Call:
        return partial(octile.rotate, _random(device, dtype, 50, 8, dim), _rotary(device, 50, dim))

    return Example(f"rotate {short_name(dtype)} d{dim}", prepare)


def linear(dtype: torch.dtype, m: int, n: int, k: int, bias: torch.dtype | None = None, **options: Any) -> Example:
    """Weights are stored `[N, K]`. Operands of 8 bits have a scale for each of their rows."""

    def prepare(device: torch.device) -> Call:
        a, weights = _matrix(device, dtype, m, k), _matrix(device, dtype, n, k)
        return partial(octile.gemm, a, weights.T, bias=bias and _random(device, bias, n), **options)

    return Example(" ".join((f"gemm {short_name(dtype)} {m}×{n}×{k}", *["bias"] * bool(bias), *options)), prepare)


def rows(operation: Call, dtype: torch.dtype, width: int, residual: bool = False, **options: Any) -> Example:
    """`operation` is `quantize` or a norm."""
    vectors = {octile.quantize: 0, octile.rms_norm: 1, octile.layer_norm: 2}[operation]

    def prepare(device: torch.device) -> Call:
        added = {"residual": _random(device, dtype, 100, width)} if residual else {}
        x, weights = _random(device, dtype, 100, width), _random(device, dtype, vectors, width)
        return partial(operation, x, *weights, **added, **options)

    name = f"{operation.__name__} {short_name(dtype)} {width}"
    return Example(" ".join((name, *["residual"] * residual, *options)), prepare)
