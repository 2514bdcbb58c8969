"""The object that vLLM makes for each group of MLA layers. It warms them up, and then divides each step."""

import math
from types import SimpleNamespace
from typing import Any

import torch
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder

from octile.compat.vllm.builder import limits_of, step_of
from octile.compat.vllm.mla_steps import LatentStep, Rules, all_absorbed, divide, latent_sweep
from octile.compat.vllm.refusals import check_latent_layer
from octile.compat.vllm.releases import RELEASE
from octile.compat.vllm.steps import Limits
from octile.compat.vllm.warm_up import warm_up
from octile.kernels.attention.problem import FEW_QUERIES
from octile.operands.scale_grid import count_blocks


class LatentStepBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH  # the host divides any other step
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        for layer in layers:
            check_latent_layer(layer)
            layer.impl.layer = layer
        self._init_reorder_batch_threshold(FEW_QUERIES, supports_spec_as_decode=True)
        limits = limits_of(vllm_config, kv_cache_spec.block_size)
        self._rules = Rules(
            self.reorder_batch_threshold,
            min(_longest_expanded(layer, vllm_config) for layer in layers),
            limits.page_size,
            _pages_at_once(layers[0], limits),
        )
        self._route = _dense_route() if layers[0].impl.is_sparse and RELEASE != "0.26" else None
        impls = {layer.impl.kind(): layer.impl for layer in layers}.values()
        warm_up(lambda: [impl.rehearse(latent_sweep(limits, self._rules), limits) for impl in impls], device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> LatentStep:
        return self._build(common_attn_metadata, 0)

    def build_for_drafting(self, common_attn_metadata: Any, draft_index: int) -> LatentStep:
        """Only vLLM 0.26 calls this. It lengthens a draft model's sequences, but not the host's bounds on them."""
        return self._build(common_attn_metadata, self.vllm_config.speculative_config.max_num_new_slots_for_drafting)

    def _build(self, batch: Any, uncounted_keys: int) -> LatentStep:
        step = step_of(batch)
        if step.causal is not True:  # start-up refuses all that is known to ask for this
            raise NotImplementedError("Octile's MLA back end is causal")
        if batch.max_query_len <= self._rules.few_queries:
            return all_absorbed(step, batch.num_actual_tokens)
        count, room = len(step.lengths), step.page_table.shape[1] * self._rules.page_size
        most_keys = [min(keys + uncounted_keys, room) for keys in batch.seq_lens_cpu_upper_bound[:count].tolist()]
        divided = divide(step, batch.query_start_loc_cpu[: count + 1].tolist(), most_keys, self._rules)
        divided.prefill = self._route if divided.expanded else None
        return divided

    def update_draft_decode_metadata(self, metadata: LatentStep) -> None:
        """A step of drafts is all absorbed, so it derives nothing from the buffers that a draft advances."""


def _longest_expanded(layer: Any, config: Any) -> float:
    """A sparse layer's indexer chooses all the keys of a sequence that has no more than its top-k."""
    if not layer.impl.is_sparse:
        return math.inf
    if layer.prefill_backend is None or config.attention_config.sparse_mla_force_mqa:  # vLLM then absorbs every row
        return 0
    return int(config.model_config.hf_text_config.index_topk)


def _pages_at_once(layer: Any, limits: Limits) -> int:
    """vLLM sets memory aside for so many tokens of V and of K without its RoPE part. Half leaves room for the rest."""
    own = count_blocks(limits.tokens, limits.page_size) + 2  # queries start anywhere in a page, and lengths are bounds
    return int(max(layer.chunked_prefill_workspace_size // (2 * limits.page_size), own))


def _dense_route() -> Any:
    from vllm.v1.attention.backends.mla.sparse_utils import SparseMLAPrefillRoute  # only now, because 0.26 lacks it

    return SimpleNamespace(route=SparseMLAPrefillRoute.DENSE_MHA)
