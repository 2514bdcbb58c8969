"""One layer of multi-head latent attention (MLA), dense or sparse. `mla_steps` says which rows each call gets.

vLLM's layer absorbs Q before `forward_mqa`, and projects its result up. The cache is written by vLLM's own kernel,
which the base class calls: it takes a row's two parts as they are, where `LatentCache.write` would need them joined.
"""

from collections.abc import Hashable, Iterable
from copy import copy
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import MLAAttentionImpl

from octile.compat.vllm import mla_cache
from octile.compat.vllm.mla_steps import Expanded, Keys, LatentStep
from octile.compat.vllm.refusals import check_latent_sizes, check_layer_options
from octile.compat.vllm.steps import Limits
from octile.compat.vllm.warm_up import on_meta
from octile.kernels.attention.problem import FEW_QUERIES
from octile.ops.attention.api import attention, paged_attention
from octile.ops.attention.merge import merge_attention
from octile.ops.latent_cache import LatentCache

_DESCRIPTIONS = "num_kv_heads", "attn_type", "q_lora_rank", "qk_head_dim", "kv_b_proj", "indexer"  # not options
_LAYER_TENSORS = "W_UK_T", "W_UV", "_k_scale"


class OctileMla(MLAAttentionImpl):
    supports_dcp = supports_pcp = False
    layer: Any  # vLLM's, which the builder sets. Its tensors are read at each call, because vLLM replaces them

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        kv_cache_dtype: str,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        v_head_dim: int,
        **others: Any,
    ) -> None:
        check_layer_options({name: value for name, value in others.items() if name not in _DESCRIPTIONS})
        check_latent_sizes(kv_cache_dtype, kv_lora_rank, qk_nope_head_dim, qk_rope_head_dim, v_head_dim)
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.kv_cache_dtype, self.kv_lora_rank = kv_cache_dtype, kv_lora_rank
        self.qk_nope_head_dim, self.v_head_dim = qk_nope_head_dim, v_head_dim

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False

    def indices(self) -> Tensor | None:
        """Return the positions of the keys that each row of the step sees, unless it sees all."""
        return None

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_cache: Tensor, attn_metadata: LatentStep, layer: Any
    ) -> tuple[Tensor, None]:
        """Return the absorbed rows' sums of latent values. Rows that pad a CUDA graph may hold anything."""
        q = torch.cat(q, 2) if isinstance(q, tuple) else q
        out, cache, indices = q.new_empty(*q.shape[:2], self.kv_lora_rank), self._cache(), self.indices()
        for rows, step, splits in attn_metadata.decode:
            paged_attention(
                q[rows],
                cache,
                step.page_table,
                step.lengths,
                q_seqs=step.queries,
                indices=None if indices is None else indices[rows],
                causal=True,
                scale=self.scale,
                splits=splits,
                out=out[rows],
            )
        return out, None

    def forward_mha(
        self,
        q: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        attn_metadata: LatentStep,
        k_scale: Tensor,
        output: Tensor,
        output_scale: Tensor | None = None,
    ) -> None:
        """Fill `output` for the expanded rows."""
        if output_scale is not None:
            raise NotImplementedError("Octile's MLA back end does not quantize its output")
        out = output.unflatten(1, (self.num_heads, self.v_head_dim))
        for group in attn_metadata.expanded:
            self._attend(group, q[group.rows], (kv_c_normed, k_pe), out[group.rows])

    def _attend(self, group: Expanded, q: Tensor, own_rows: tuple[Tensor, Tensor], out: Tensor) -> None:
        # The decode kernel is not worth loading for the few short sequences that vLLM puts among long ones.
        splits = 1 if (group.queries.max_length or 0) <= FEW_QUERIES else None

        def over(keys: Keys, **options: Any) -> Any:
            k, v = self._expand(*own_rows if keys.pages is None else self._gather(keys.pages, q.dtype))
            sequences: Any = {"q_seqs": group.queries, "k_seqs": keys.sequences}
            return attention(q, k, v, scale=self.scale, splits=splits, **sequences, **options)

        *earlier, last = group.keys
        if not earlier:
            over(last, causal=True, out=out)
            return
        total = over(last, causal=True, return_lse=True)
        for keys in earlier:  # two parts at a time, so that memory and the merging kernel do not depend on their number
            outs, lses = zip(total, over(keys, return_lse=True), strict=True)
            total = merge_attention(outs, lses, out=out if keys is earlier[-1] else None)

    def _expand(self, latent: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
        """Return K and V. A GEMM for each head writes K's first part in place, so only the RoPE part is copied."""
        tokens, heads, width = len(latent), self.num_heads, self.qk_nope_head_dim
        k, v = (latent.new_empty(tokens, heads, dim) for dim in (width + rope.shape[2], self.v_head_dim))
        shared = latent.expand(heads, -1, -1)
        torch.bmm(shared, self.layer.W_UK_T.mT, out=k[..., :width].transpose(0, 1))
        torch.bmm(shared, self.layer.W_UV, out=v.transpose(0, 1))
        k[..., width:] = rope
        return k, v

    def _gather(self, pages: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return mla_cache.real_rows(self._wrap(self.layer.kv_cache.index_select(0, pages)), dtype)

    def _cache(self) -> LatentCache:
        """The views are kept on vLLM's tensor, as `OctileAttention` keeps its own."""
        kv_cache = self.layer.kv_cache
        if not hasattr(kv_cache, "_octile_views"):
            kv_cache._octile_views = self._wrap(kv_cache)
        cache: LatentCache = kv_cache._octile_views
        return cache

    def _wrap(self, kv: Tensor) -> LatentCache:
        return mla_cache.wrap(kv, self.kv_cache_dtype, self.kv_lora_rank, self.layer._k_scale)

    # --- The warm-up.

    def kind(self) -> Hashable:
        """Return a value that is equal for layers which need the same kernels."""
        sizes = self.num_heads, self.head_size, self.kv_lora_rank, self.qk_nope_head_dim, self.v_head_dim
        return *sizes, self.layer.W_UV.dtype, self.kv_cache_dtype

    def rehearse(self, steps: Iterable[LatentStep], limits: Limits) -> None:
        """Make this layer's calls for these steps, on the meta device."""
        twin, dtype = copy(self), self.layer.W_UV.dtype
        twin.layer = SimpleNamespace(**{name: on_meta(getattr(self.layer, name)) for name in _LAYER_TENSORS})
        twin.indices = lambda: on_meta(self.indices())  # type: ignore[method-assign]

        def empty(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
            return torch.empty(shape, dtype=dtype, device="meta")

        stored = torch.uint8 if self.kv_cache_dtype.startswith("fp8") else dtype
        width = mla_cache.row_width(self.kv_cache_dtype, self.head_size)
        kv_cache = empty(limits.pages, limits.page_size, width, dtype=stored)
        twin.layer.kv_cache, heads, rope_dim = kv_cache, self.num_heads, self.head_size - self.kv_lora_rank
        for step in steps:
            if step.decode:
                twin.forward_mqa(empty(step.num_decode_tokens, heads, self.head_size), kv_cache, step, twin.layer)
            rows = step.num_actual_tokens - step.num_decode_tokens
            q, out = empty(rows, heads, self.qk_nope_head_dim + rope_dim), empty(rows, heads * self.v_head_dim)
            own_rows = empty(rows, self.kv_lora_rank), empty(rows, 1, rope_dim)
            twin.forward_mha(q, *own_rows, kv_cache, step, twin.layer._k_scale, out)


class OctileSparseMla(OctileMla):
    """vLLM's indexer runs before each layer, or before the first of several that share its choice."""

    is_sparse = True

    def __init__(self, topk_indices_buffer: Tensor | None, index_group_builder: Any = None, **others: Any) -> None:
        """`index_group_builder` is for layers that would turn positions into slots, which Octile's kernels do."""
        super().__init__(**others)
        self._indexer, self._shared_indices = others["indexer"], topk_indices_buffer

    def indices(self) -> Tensor:
        # vLLM gives a draft model's indexer the buffer of its target, once both are loaded.
        buffer = self._shared_indices if self._indexer is None else self._indexer.topk_indices_buffer
        assert isinstance(buffer, Tensor)
        return buffer

    def record_logical_topk_ready(self) -> None:
        """vLLM 0.36 calls this after the indexer. Attention follows on the same stream, so it needs no event."""
