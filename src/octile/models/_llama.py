"""The layers of Llama, Mistral, Qwen2 and Qwen3, for prefill and decode alike."""

from typing import Any, NamedTuple

import torch

from octile import PagedCache, Quant, Rotary, attention, paged_attention, rms_norm, rotate
from octile.models._llama_shape import LlamaShape
from octile.models._pages import PAGE_SIZE, Step
from octile.models._projection import Activation, Projection, joined_heads
from octile.models._weights import Weights


class _Layer(NamedTuple):
    qkv: Projection
    out: Projection
    gate_up: Projection
    down: Projection
    attention_norm: torch.Tensor
    mlp_norm: torch.Tensor
    head_norms: list[torch.Tensor]  # of Q and K, or none
    window: tuple[int, int] | None
    cache_options: dict[str, Any]


class Llama:
    """With `static_cache`, the cache takes the checkpoint's scales, instead of one for each token and head.

    Any other int8 cache has `hadamard`, which halves its error. It gains fp8 little, and a checkpoint's scales were
    calibrated without it.
    """

    def __init__(
        self, shape: LlamaShape, weights: Weights, cache_dtype: torch.dtype | None, static_cache: bool = False
    ) -> None:
        hadamard = cache_dtype == torch.int8 and not static_cache

        def cache_scale(name: str) -> torch.Tensor:
            scale = weights.static_scale(name)
            return scale[0] if len(scale) == 1 else scale

        def layer(index: int, window: int | None) -> _Layer:
            qkv, out, gate_up, down = (self.projections[site] for site in shape.layer_sites(index))
            name = shape.layer_name(index)
            scales = {part: cache_scale(f"{name}.self_attn.{part}") for part in ("k_scale", "v_scale") if static_cache}
            return _Layer(
                *(qkv, out, gate_up, down),
                weights.floats(f"{name}.input_layernorm.weight", shape.width),
                weights.floats(f"{name}.post_attention_layernorm.weight", shape.width),
                [weights.floats(f"{name}.self_attn.{x}_norm.weight", shape.dim) for x in "qk" if shape.head_norms],
                None if window is None else (window - 1, 0),
                {"dtype": cache_dtype or weights.dtype, "device": weights.device, "hadamard": hadamard, **scales},
            )

        self.shape = shape
        self.projections = {site: weights.projection(site) for site in shape.sites()}
        self._layers = [layer(index, window) for index, window in enumerate(shape.windows)]
        self._final_norm = weights.floats("model.norm.weight", shape.width)
        self._rotary_tables = shape.rotary_tables(weights.device)

    def empty_caches(self, pages: int) -> list[PagedCache]:
        sizes = pages, PAGE_SIZE, self.shape.kv_heads, self.shape.dim
        return [PagedCache.empty(*sizes, **layer.cache_options) for layer in self._layers]

    def __call__(self, embedded: torch.Tensor, step: Step) -> torch.Tensor:
        """From `[tokens, width]` to the same, after the final norm. The tokens' keys and values join the caches."""
        rotary = Rotary(*self._rotary_tables, step.positions)
        update, hidden = embedded, None
        for layer, cache in zip(self._layers, step.caches, strict=True):
            x, hidden = self._add_and_norm(update, hidden, layer.attention_norm, layer.qkv.quant)
            update = layer.out(joined_heads(self._attend(layer, layer.qkv(x), cache, rotary, step)))
            x, hidden = self._add_and_norm(update, hidden, layer.mlp_norm, layer.gate_up.quant)
            update = layer.down(layer.gate_up.activated(x, "swiglu", layer.down))
        result: torch.Tensor = self._add_and_norm(update, hidden, self._final_norm, None)[0]
        return result

    def _add_and_norm(
        self, update: torch.Tensor, hidden: torch.Tensor | None, weight: torch.Tensor, quant: Quant | None
    ) -> Any:
        """Return the norm as the next GEMM reads it, and the sum."""
        result = rms_norm(update, weight, eps=self.shape.eps, residual=hidden, quant=quant)
        return (result, update) if hidden is None else result

    def _attend(self, layer: _Layer, qkv: torch.Tensor, cache: PagedCache, rotary: Rotary, step: Step) -> Activation:
        shape = self.shape
        q, k, v = qkv.unflatten(1, (-1, shape.dim)).split((shape.heads, shape.kv_heads, shape.kv_heads), 1)
        if layer.head_norms:
            q, k = (rms_norm(x, weight, eps=shape.eps) for x, weight in zip((q, k), layer.head_norms, strict=True))
        options: dict[str, Any] = {
            "q_seqs": step.seqs,
            "causal": True,
            "window": layer.window,
            "quant": layer.out.static_quant,
        }
        attended: Activation
        if step.reads_cache:
            cache.write(k, v, step.slots, rotary=rotary, q=q)
            queries = q[:, None] if step.seqs is None else q
            attended = paged_attention(queries, cache, step.table, step.lengths, **options)
        else:  # faster than prefill over 8-bit pages, and more exact
            q, k = rotate(q, rotary), rotate(k, rotary)
            cache.write(k, v, step.slots)
            attended = attention(q, k, v, **options)
        return attended
