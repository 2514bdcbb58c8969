"""Octile as an attention and experts back end of Hugging Face transformers."""

import math
from typing import Any, NoReturn

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from octile import Dropout, Sequences, attention
from octile.compat._autocast import autocast
from octile.compat._scalars import number
from octile.compat._transformers_batching import accept_in_continuous_batching, attend_in_batch
from octile.compat._transformers_experts import run_experts
from octile.compat._transformers_lazy_mask import UNLIMITED, LazyMask, Mask, Shape
from octile.compat._transformers_mask import build_mask
from octile.compat._transformers_models import check_experts_at_load, check_models_at_load, conventions
from octile.compat._transformers_sparse import selected_keys

__all__ = ["register"]

# Keywords by which a model asks for what no kernel does.
_UNSUPPORTED = {
    "sinks": "a sink for each query",
    "block_indices": "sparse attention",
}


def register() -> None:
    """Make `"octile"` an `attn_implementation` and an `experts_implementation`. Calling it again does no harm.

    >>> from transformers import AutoModel, BertConfig
    >>> register()
    >>> model = AutoModel.from_config(BertConfig(num_hidden_layers=1, vocab_size=99), attn_implementation="octile")
    """
    AttentionInterface.register("octile", _attend)
    AttentionMaskInterface.register("octile", build_mask)  # without it, transformers drops the padding silently
    ALL_EXPERTS_FUNCTIONS.register("octile", run_experts)
    ALL_FP8_EXPERTS_FUNCTIONS.register("octile", run_experts)
    check_models_at_load()
    check_experts_at_load()
    accept_in_continuous_batching()


def _refuse(feature: str, remedy: str = '"eager" does') -> NoReturn:
    raise ValueError(f'attn_implementation="octile" does not support {feature}; {remedy}')


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    indices: torch.Tensor | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    cu_seq_lens_k: torch.Tensor | None = None,
    output_attentions: bool | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """The attention interface: `[B, H, S, D]` in, `[B, S, H, D]` out, and no attention weights."""
    for keyword, feature in _UNSUPPORTED.items():
        if options.get(keyword) is not None:
            _refuse(f"{feature} (`{keyword}`)")
    eager_keywords, trusts_is_causal = conventions(type(module).__module__)
    for keyword in eager_keywords:
        if options.get(keyword) is not None:
            _refuse(f"`{keyword}`, which {type(module).__name__} passes to its attention")
    if output_attentions:
        _refuse("output_attentions=True")
    if options.get("read_index") is not None:
        if position_bias is not None or indices is not None:
            _refuse("a position_bias or sparse attention in continuous batching")
        batched = {"scale": number("scaling", scaling), "softcap": softcap, "sinks": s_aux}
        return attend_in_batch(module, (query, key, value), cu_seq_lens_q, cu_seq_lens_k, options, **batched), None

    shape = (query.shape[0], 1, query.shape[2], key.shape[2])
    if attention_mask is None:
        causal = trusts_is_causal and getattr(module, "is_causal", False) if is_causal is None else is_causal
        mask = _implied_mask(module, shape, causal, sliding_window)
    elif isinstance(attention_mask, LazyMask):
        mask = _built_mask(attention_mask, shape)
    else:
        mask = _ready_made_mask(attention_mask, shape)
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        mask = _with_boundaries(mask, cu_seq_lens_q, cu_seq_lens_k)
    if indices is not None:  # some releases of transformers put them in the mask too, and some do not
        if mask.packed:
            _refuse("sparse attention (`indices`) in a packed batch")
        mask = mask._replace(bias=_both(selected_keys(indices, shape), mask.bias))

    # A decode step is bound by the host, and each keyword costs it time: pass only those that are on.
    terms: dict[str, Any] = {}
    if mask.k_seqs is not None:
        terms |= {"q_seqs": mask.q_seqs, "k_seqs": mask.k_seqs, "align": mask.align}
    if mask.bias is not None or position_bias is not None:
        terms["bias"] = _joined_bias(mask, position_bias)
    if softcap is not None or s_aux is not None:
        terms |= {"softcap": softcap, "sinks": s_aux}
    if dropout:
        terms["dropout"] = Dropout(dropout)

    scaling = number("scaling", scaling)
    query, key, value = autocast(query, key, value)
    if query.shape[2] == 1 and not mask.packed:  # one token's heads lie alike in both layouts, which spares two views
        out = attention(query, key, value, layout="bhsd", scale=scaling, window=mask.window, **terms)
        return out.transpose(1, 2), None
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if not mask.packed:
        return attention(q, k, v, scale=scaling, window=mask.window, **terms), None
    out = attention(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), scale=scaling, window=mask.window, **terms)
    return out.unflatten(0, q.shape[:2]), None


def _implied_mask(module: torch.nn.Module, shape: Shape, causal: bool, size: int | None) -> Mask:
    """Return the mask of a layer that was given none: eager's in transformers' own layers, and else flash's."""
    if not type(module).__module__.startswith("transformers."):
        reach = None if size is None else size - 1  # the size counts the query's own position
        return Mask((reach, 0 if causal else reach), shape)
    if causal and shape[2] > 1:  # eager attention would see later tokens and SDPA would not, so neither result is safe
        _refuse(f"a causal {type(module).__name__} that is given no mask", "pass an attention_mask")
    return Mask(UNLIMITED, shape)


def _built_mask(mask: LazyMask, shape: Shape) -> Mask:
    """Return the compact form of a mask, unless the model has read it or gives it to a layer of another shape."""
    state = mask.state
    compact = state.compact
    if state.dense is None:
        if compact.shape == shape:
            return compact
        if compact.window == UNLIMITED and compact.k_seqs is None and compact.bias is None:
            return Mask(UNLIMITED, shape)  # eager attention gets no mask here, which suits any shape
    return _ready_made_mask(state.materialize(), shape)


def _ready_made_mask(mask: Any, shape: Shape) -> Mask:
    """The caller's or the model's own. It says everything, so nothing is causal unless it is."""
    if not isinstance(mask, torch.Tensor):
        _refuse(f"an attention_mask that is a {type(mask).__name__}")
    if mask.ndim != 4:
        _refuse(f"a ready-made attention_mask of shape {list(mask.shape)}, which is not 4-D")
    if mask.shape[3] != shape[3] and mask.shape[3] != 1:
        _refuse(f"a mask over {mask.shape[3]} keys in a layer that has {shape[3]}")
    return Mask(UNLIMITED, shape, bias=mask)


def _with_boundaries(mask: Mask, q_starts: torch.Tensor | None, k_starts: torch.Tensor | None) -> Mask:
    """The mask, with no query seeing outside its own sequence. The starts count the tokens of the whole batch."""
    if q_starts is None or k_starts is None:
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k go together; give both, or neither")
    if mask.bias is None and (mask.packed or mask.k_seqs is None):
        return Mask(mask.window, mask.shape, Sequences(q_starts), Sequences(k_starts), packed=True)
    batch, _, queries, keys = mask.shape
    if queries != keys:
        raise ValueError(f"cu_seq_lens_q conflicts with a mask of {queries} queries over {keys} keys; give only one")
    tokens = torch.arange(batch * keys, device=q_starts.device).view(batch, 1, keys, 1)
    same = torch.bucketize(tokens, q_starts, right=True) == torch.bucketize(tokens, k_starts, right=True).mT
    return mask._replace(bias=_both(same, mask.bias))


def _joined_bias(mask: Mask, position_bias: torch.Tensor | None) -> torch.Tensor | None:
    if mask.packed:
        _refuse("a position_bias in a packed batch")
    return position_bias if mask.bias is None else _both(mask.bias, position_bias)


def _both(a: torch.Tensor, b: torch.Tensor | None) -> torch.Tensor:
    """One bias that does the work of two. Each holds floats to add, or bools that are true where a key is visible."""
    if b is None:
        return a
    if a.dtype != torch.bool:
        return a + b
    return a & b if b.dtype == torch.bool else torch.where(a, b, -math.inf)
