"""One attention layer: the two calls that vLLM makes of it at each step, and the same calls for the warm-up."""

from collections.abc import Hashable
from copy import copy
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.prefill_prefix_lm_attention import PrefillPrefixLMAttention
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from octile.compat.vllm.kv_cache import FORMATS
from octile.compat.vllm.refusals import check_layer_options
from octile.compat.vllm.steps import Limits, Step, sweep
from octile.compat.vllm.warm_up import on_meta
from octile.ops.attention.api import attention, paged_attention
from octile.ops.paged_cache import PagedCache


class OctileAttention(AttentionImpl):
    """vLLM runs a step that mixes prefill with decode eagerly, so all that can be is worked out beforehand."""

    supports_dcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,  # vLLM hands such a layer its target's cache, and no write
        sinks: torch.Tensor | None = None,
        **others: Any,
    ) -> None:
        check_layer_options(others)
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self._is_encoder = attn_type == AttentionType.ENCODER_ONLY
        self._may_look_ahead = get_current_vllm_config().attention_config.use_non_causal
        options = {
            "scale": self.scale,
            # vLLM's window counts the query's own key. `causal` closes its right side.
            "window": None if sliding_window is None else (sliding_window - 1, sliding_window - 1),
            "alibi": None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32),
            "softcap": logits_soft_cap or None,
            "sinks": sinks,
        }
        # Each argument that is passed adds to the time of a call.
        self._options: dict[str, Any] = {name: value for name, value in options.items() if value is not None}

    def do_kv_cache_update(
        self, layer: Any, key: torch.Tensor, value: torch.Tensor, kv_cache: torch.Tensor, slot_mapping: torch.Tensor
    ) -> None:
        if self._is_encoder or not kv_cache.numel():  # there is no cache yet while vLLM measures memory
            return
        if key.shape[0] != (tokens := slot_mapping.shape[0]):  # the rows that pad a piecewise graph may have no slots
            key, value = key[:tokens], value[:tokens]
        self._paged(layer, kv_cache).write(key, value, slot_mapping)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Step | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Fill `output`. Rows that pad a CUDA graph belong to no sequence, and are left alone."""
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("Octile's attention back end does not quantize its output")
        if (step := attn_metadata) is None:  # vLLM is measuring memory
            return output.zero_()
        if self._is_encoder:  # it has as many queries as keys, so split-KV has nothing to gain
            seqs = step.queries
            return attention(query, key, value, q_seqs=seqs, k_seqs=seqs, splits=1, out=output, **self._options)
        return paged_attention(
            query,
            self._paged(layer, kv_cache),
            step.page_table,
            step.lengths,
            q_seqs=step.queries,
            causal=step.causal,
            out=output,
            **self._options,
        )

    def _paged(self, layer: Any, kv_cache: Any) -> PagedCache:
        """The views are kept on vLLM's tensor, so that they go when vLLM drops the cache that it profiled with."""
        try:
            return kv_cache._octile_views
        except AttributeError:
            kv_cache._octile_views = FORMATS[self.kv_cache_dtype].wrap(kv_cache, layer._k_scale, layer._v_scale)
            return kv_cache._octile_views

    # --- The warm-up.

    def kind(self, layer: Any) -> Hashable:
        """Return a value that is equal for layers which need the same kernels."""
        values = *self._options.values(), layer._k_scale, layer._v_scale
        described = ((x.dtype, x.shape) if isinstance(x, torch.Tensor) else x for x in values)
        sizes = self.num_heads, self.num_kv_heads, self.head_size
        return *sizes, layer.dtype, self.kv_cache_dtype, *self._masks(layer), *self._options, *described

    def rehearse(self, layer: Any, limits: Limits) -> None:
        """Make, on the meta device, calls that need every kernel which this layer can."""
        twin, form = copy(self), FORMATS[self.kv_cache_dtype]
        twin._options = {name: on_meta(value) for name, value in self._options.items()}
        shape = limits.pages, self.num_kv_heads, limits.page_size, form.width(self.head_size)
        kv_cache: Any = torch.empty(shape, dtype=form.codes or layer.dtype, device="meta")
        kv_cache._octile_views = form.wrap(kv_cache, on_meta(layer._k_scale), on_meta(layer._v_scale))
        q, k, v, out = (
            torch.empty(limits.tokens, heads, self.head_size, dtype=layer.dtype, device="meta")
            for heads in (self.num_heads, self.num_kv_heads, self.num_kv_heads, self.num_heads)
        )
        twin.do_kv_cache_update(layer, k, v, kv_cache, torch.empty(limits.tokens, dtype=torch.int64, device="meta"))
        for causal in self._masks(layer):
            for rows, step in sweep(limits, causal):
                twin.forward(layer, q[:rows], k[:rows], v[:rows], kv_cache, step, out[:rows])

    def _masks(self, layer: Any) -> tuple[bool, ...]:
        """The values that `causal` can take in this layer's steps."""
        if self._is_encoder or isinstance(layer, PrefillPrefixLMAttention):
            return (False,)
        return (True, False) if self._may_look_ahead else (True,)
