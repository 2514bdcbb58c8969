"""The kinds of attention in a decoder. Each is a shape, which names its weights, and the block that it builds."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from octile import LatentCache, PagedCache, Rotary, attention, gemm, paged_attention, rotate
from octile.checkpoints.sites import Site
from octile.models._blocks import Parts, Residual
from octile.models._pages import PAGE_SIZE, Step
from octile.models._projection import in_floats, joined_heads

_LATENT_EPS = 1e-6  # of the norms inside latent attention, whatever the config's is


class CacheFormat(NamedTuple):
    dtype: torch.dtype | None = None  # None for floats
    static: bool = False  # it takes the checkpoint's scales, instead of one for each token and head


@dataclass(frozen=True)
class GroupedShape:
    """Grouped-query attention (GQA), with RoPE on whole heads."""

    heads: int
    kv_heads: int
    dim: int
    window: int | None = None  # how many keys a query sees, its own included
    qkv_bias: bool = False
    out_bias: bool = False
    head_norms: bool = False
    sinks: bool = False

    def sites(self, layer: str, width: int) -> list[Site]:
        """Every input comes from a norm or is linear in a layer's output, so smoothing costs nothing at run time."""
        q, k, v, out = (f"{layer}.self_attn.{part}_proj" for part in "qkvo")
        q_width, kv_width = self.heads * self.dim, self.kv_heads * self.dim
        return [
            Site((q, k, v), (q_width, kv_width, kv_width), width, self.qkv_bias, source=f"{layer}.input_layernorm"),
            Site((out,), (width,), q_width, self.out_bias, source=v, shared_heads=(q_width // kv_width, self.dim)),
        ]

    def build(self, layer: str, parts: Parts, cache: CacheFormat) -> "GroupedAttention":
        return GroupedAttention(self, layer, parts, cache)


class GroupedAttention:
    """An int8 cache with dynamic scales has `hadamard`, which halves its error.

    That gains fp8 little, and a checkpoint's scales were calibrated without it.
    """

    def __init__(self, shape: GroupedShape, layer: str, parts: Parts, cache: CacheFormat) -> None:
        weights, name = parts.weights, f"{layer}.self_attn"
        self._shape, self._norm = shape, parts.norm(f"{layer}.input_layernorm")
        self._qkv, self._out = (parts.projections[site] for site in shape.sites(layer, parts.width))
        head_norms = [parts.norm(f"{name}.{x}_norm", shape.dim) for x in "qk" if shape.head_norms]
        norm_options: list[dict[str, Any]] = [{"norm_weight": x.weight, "norm_eps": x.eps} for x in head_norms]
        self._q_norm, self._k_norm = norm_options or [{}, {}]
        self._options: dict[str, Any] = {
            "causal": True,
            "window": None if shape.window is None else (shape.window - 1, 0),
            "sinks": weights.floats(f"{name}.sinks", shape.heads) if shape.sinks else None,
            "quant": self._out.static_quant,
        }
        scales = {part: weights.static_scale(f"{name}.{part}") for part in ("k_scale", "v_scale") if cache.static}
        self._cache_options: dict[str, Any] = {
            "dtype": cache.dtype or weights.dtype,
            "device": weights.device,
            "hadamard": cache.dtype == torch.int8 and not cache.static,
            **{part: scale[0] if len(scale) == 1 else scale for part, scale in scales.items()},
        }

    def empty_cache(self, pages: int) -> PagedCache:
        return PagedCache.empty(pages, PAGE_SIZE, self._shape.kv_heads, self._shape.dim, **self._cache_options)

    def __call__(self, stream: Residual, cache: PagedCache, rotary: Rotary, step: Step) -> Residual:
        shape = self._shape
        x, hidden = self._norm(stream, self._qkv.quant)
        q, k, v = self._qkv(x).unflatten(1, (-1, shape.dim)).split((shape.heads, shape.kv_heads, shape.kv_heads), 1)
        if step.reads_cache and not shape.head_norms:
            cache.write(k, v, step.slots, rotary=rotary, q=q)
        else:
            q, k = rotate(q, rotary, **self._q_norm), rotate(k, rotary, **self._k_norm)
            cache.write(k, v, step.slots)
        if step.reads_cache:
            attended = _over_cache(q, cache, step, **self._options)
        else:  # faster than prefill over 8-bit pages, and more exact
            attended = attention(q, k, v, q_seqs=step.seqs, **self._options)
        return Residual(self._out(joined_heads(attended)), hidden)


@dataclass(frozen=True)
class LatentShape:
    """Multi-head latent attention (MLA)."""

    heads: int
    q_rank: int | None  # None if the queries come from one GEMM
    kv_rank: int
    nope_dim: int  # of a query or a key, without the part that RoPE turns
    rope_dim: int
    v_dim: int
    scale: float
    bias: bool = False

    def sites(self, layer: str, width: int) -> list[Site]:
        """The GEMMs of the input, of the queries if there is one, of the keys and values, and of the output."""
        q, q_a, q_b, kv_b, out = (f"{layer}.self_attn.{x}_proj" for x in ("q", "q_a", "q_b", "kv_b", "o"))
        q_width, kv_width = self.heads * (self.nope_dim + self.rope_dim), self.heads * (self.nope_dim + self.v_dim)
        firsts = (q_a if self.q_rank else q, f"{layer}.self_attn.kv_a_proj_with_mqa")
        outputs = (self.q_rank or q_width, self.kv_rank + self.rope_dim)
        q_norm = f"{layer}.self_attn.q_a_layernorm"
        return [
            Site(firsts, outputs, width, self.bias, source=f"{layer}.input_layernorm"),
            *([Site((q_b,), (q_width,), self.q_rank, bias=False, source=q_norm)] if self.q_rank else []),
            Site((kv_b,), (kv_width,), self.kv_rank, bias=False, smoothed=False),
            Site((out,), (width,), self.heads * self.v_dim, self.bias, smoothed=False),
        ]

    def build(self, layer: str, parts: Parts, cache: CacheFormat) -> "LatentAttention":
        return LatentAttention(self, layer, parts, cache)


class LatentAttention:
    """Prefill expands each latent row into keys and values. Decode instead folds that GEMM into Q and the output.

    An 8-bit cache always computes its own scales.
    """

    def __init__(self, shape: LatentShape, layer: str, parts: Parts, cache: CacheFormat) -> None:
        weights, name = parts.weights, f"{layer}.self_attn"
        self._shape, self._norm = shape, parts.norm(f"{layer}.input_layernorm")
        self._first, *q_b, self._kv_b, self._out = (parts.projections[x] for x in shape.sites(layer, parts.width))
        self._queries = [(parts.norm(f"{name}.q_a_layernorm", shape.q_rank, _LATENT_EPS), each) for each in q_b]
        self._kv_norm = parts.norm(f"{name}.kv_a_layernorm", shape.kv_rank, _LATENT_EPS)
        by_head = in_floats(self._kv_b).T.contiguous().unflatten(0, (shape.heads, -1))
        self._to_keys, self._to_values = by_head.split((shape.nope_dim, shape.v_dim), 1)  # [heads, dim, kv_rank]
        self._cache_options: dict[str, Any] = {"dtype": cache.dtype or weights.dtype, "device": weights.device}

    def empty_cache(self, pages: int) -> LatentCache:
        rank, rope_dim = self._shape.kv_rank, self._shape.rope_dim
        return LatentCache.empty(
            pages, PAGE_SIZE, rank + rope_dim, v_dim=rank, rope_dim=rope_dim, **self._cache_options
        )

    def __call__(self, stream: Residual, cache: LatentCache, rotary: Rotary, step: Step) -> Residual:
        shape = self._shape
        x, hidden = self._norm(stream, self._first.quant)
        q, latent, k_rope = self._first(x).tensor_split((-shape.kv_rank - shape.rope_dim, -shape.rope_dim), 1)
        for norm, q_b in self._queries:
            q = q_b(norm(Residual(q), q_b.quant)[0])
        q, latent = q.unflatten(1, (shape.heads, -1)), self._kv_norm(Residual(latent))[0]
        rows = torch.cat((latent, k_rope), 1)
        options: dict[str, Any] = {"causal": True, "scale": shape.scale}
        if step.reads_cache:
            absorbed = q.new_empty(len(q), shape.heads, cache.dim)
            _by_head(q[..., : shape.nope_dim], self._to_keys, absorbed[..., : shape.kv_rank])
            absorbed[..., shape.kv_rank :] = q[..., shape.nope_dim :]
            cache.write(rows, step.slots, rotary=rotary, q=absorbed)
            attended = q.new_empty(len(q), shape.heads, shape.v_dim)
            _by_head(_over_cache(absorbed, cache, step, **options).flatten(0, -3), self._to_values.mT, attended)
        else:
            cache.write(rows, step.slots, rotary=rotary, q=q)
            k, v = self._kv_b(latent).unflatten(1, (shape.heads, -1)).split((shape.nope_dim, shape.v_dim), 2)
            k = torch.cat((k, rotate(k_rope[:, None], rotary).expand(-1, shape.heads, -1)), 2)
            attended = attention(q, k, v, q_seqs=step.seqs, **options)
        return Residual(self._out(joined_heads(attended)), hidden)


def _over_cache(q: torch.Tensor, cache: PagedCache | LatentCache, step: Step, **options: Any) -> Any:
    queries = q[:, None] if step.seqs is None else q
    return paged_attention(queries, cache, step.table, step.lengths, q_seqs=step.seqs, **options)


def _by_head(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> None:
    """Multiply each head of `[tokens, heads, K]` by its own `[K, N]`."""
    gemm(x.transpose(0, 1), weight, out=out.transpose(0, 1))
