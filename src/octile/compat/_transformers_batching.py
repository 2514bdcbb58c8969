"""transformers' continuous batching on Octile.

For a step in which every request decodes, transformers gives a page table, and `paged_attention` reads its cache in
place. For any other step it gathers each request's keys, and `attention` takes them packed.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers.generation.continuous_batching import ContinuousBatchingManager, initialization

from octile import PagedCache, Sequences, attention, paged_attention

_FULL, _SLIDING = "full_attention", "sliding_attention"
_PAGE_TABLE_CHECKS = {
    "ensure_decode_fast_path_is_available",
    "ensure_block_table_is_available",
}  # an old and a new name


@functools.cache
def accept_in_continuous_batching() -> None:
    """Wrap the two functions that know only transformers' own back ends.

    One would replace Octile with flash attention or refuse it, and the other would keep the page table from it.
    """
    switch = ContinuousBatchingManager.switch_to_cb_friendly_attn

    @functools.wraps(switch)
    def switch_others(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation != "octile":
            switch(manager, model, *args, **kwargs)
        elif others := set(_layer_types(model.config.get_text_config())) - {_FULL, _SLIDING}:
            raise ValueError(f'attn_implementation="octile" does not support continuous batching of {min(others)}')

    ContinuousBatchingManager.switch_to_cb_friendly_attn = switch_others
    for name in vars(initialization).keys() & _PAGE_TABLE_CHECKS:
        setattr(initialization, name, functools.partial(_keep_page_table, getattr(initialization, name)))


def _keep_page_table(check: Callable[..., None], config: Any, *args: Any, **kwargs: Any) -> None:
    """A sliding layer's pages are a ring, and latent attention expands its cache before Octile sees it."""
    is_ours = config._attn_implementation == "octile"
    if not is_ours or set(_layer_types(config)) != {_FULL} or hasattr(config, "kv_lora_rank"):
        check(config, *args, **kwargs)


def _layer_types(config: Any) -> list[str]:
    """As the cache takes them."""
    kind = _FULL if getattr(config, "sliding_window", None) is None else _SLIDING
    return list(getattr(config, "layer_types", None) or [kind] * config.num_hidden_layers)


def attend_in_batch(
    module: Any,
    qkv: tuple[torch.Tensor, ...],
    q_starts: Any,
    k_starts: Any,
    step: Mapping[str, Any],
    **terms: Any,
) -> torch.Tensor:
    """From `[1, H, tokens, D]` to `[1, tokens, H, D]`. `step` has the other keywords that the layer was given.

    In transformers 5.17 the cache is among those, and attention must update it. By 5.27 the layer has done that.
    """
    kind, cache, table = _layer_types(module.config)[module.layer_idx], step.get("cache"), step.get("block_table")
    k_starts = k_starts[kind] if isinstance(k_starts, dict) else k_starts
    q, k, v = (each[0].transpose(0, 1) for each in qkv)
    longest = step.get("max_length_q", step.get("max_seqlen_q"))
    terms |= {"q_seqs": Sequences(q_starts, max_length=longest), "causal": True}
    if table is None:
        if cache is not None:
            k, v = cache.update(*qkv[1:], module.layer_idx, step["read_index"], step["write_index"])
        window = (module.config.sliding_window - 1, 0) if kind == _SLIDING else None
        return attention(q, k, v, k_seqs=Sequences(k_starts), window=window, **terms)[None]
    if cache is None:
        keys, values = step["k_cache"], step["v_cache"]
        if values.storage_offset() == keys.storage_offset() + keys.stride(0):
            # They are one buffer, shifted by a page, so the table names only even pages. `write` wants them apart.
            keys, values, table = keys[::2], values[::2], table // 2
        pages = PagedCache(keys, values)
    else:
        group, index = cache.layer_index_to_group_indices[module.layer_idx]
        stores = cache.key_cache[index], cache.value_cache[index]
        pages, table = PagedCache(*(each.unflatten(0, (-1, cache.block_size)) for each in stores)), table[group]
    lengths, page_size = k_starts.diff(), pages.k.shape[1]
    last = (lengths - 1).clamp(min=0)  # a request that only pads a CUDA graph's batch has no keys
    slots = table.gather(1, (last // page_size).long()[:, None])[:, 0] * page_size + last % page_size
    pages.write(k[: len(slots)], v[: len(slots)], slots.where(lengths > 0, -1))
    return paged_attention(q, pages, table, lengths, **terms)[None]
