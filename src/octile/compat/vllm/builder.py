"""The object that vLLM makes for each group of attention layers. It warms them up, and then describes each step."""

from dataclasses import replace
from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder

from octile.compat.vllm.refusals import check_head_sizes
from octile.compat.vllm.steps import Limits, Step
from octile.compat.vllm.warm_up import most_tokens, warm_up
from octile.operands.scale_grid import count_blocks
from octile.operands.sequences import Sequences

_TABLE_PADDING = 128  # tokens; vLLM rounds a page table's width up to these, or to a block of its scheduler


class StepBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS  # the kernels divide their work on the device
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        """vLLM calls this once the weights are loaded and the page size is settled, and before any attention runs."""
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        for layer in layers:
            check_head_sizes(layer)
        limits = limits_of(vllm_config, kv_cache_spec.block_size)
        one_of_each_kind = {layer.impl.kind(layer): layer for layer in layers}.values()
        warm_up(lambda: [layer.impl.rehearse(layer, limits) for layer in one_of_each_kind], device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        return step_of(common_attn_metadata)

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Step:
        step: Step = super().build_for_cudagraph_capture(common_attn_metadata)
        if self.vllm_config.compilation_config.cudagraph_mode == CUDAGraphMode.FULL:
            # This graph will replay any mixture of as many tokens, so the dummy requests' lengths say nothing of it.
            step.queries = replace(step.queries, max_length=None)
        return step

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """A `Step` derives nothing from the buffers that a draft advances, so it is already up to date."""


def step_of(batch: Any) -> Step:
    """Return the step that vLLM's `CommonAttentionMetadata` describes."""
    queries = Sequences(batch.query_start_loc, max_length=int(batch.max_query_len))
    count = batch.query_start_loc.shape[0] - 1
    return Step(queries, batch.block_table_tensor[:count], batch.seq_lens[:count], batch.causal)


def limits_of(config: Any, page_size: int) -> Limits:
    keys = config.model_config.max_model_len + _TABLE_PADDING + config.cache_config.block_size
    return Limits(most_tokens(config), config.scheduler_config.max_num_seqs, count_blocks(keys, page_size), page_size)
