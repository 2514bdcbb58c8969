"""transformers' own BERT, Llama and Qwen3-MoE layers in bf16 with SDPA, on our weights.

Each kind of module is compiled once for a shape, and serves every layer, so that the suite compiles in seconds.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from octile.models._attention_blocks import GroupedShape
from octile.models._bert import BertShape
from octile.models._mlp_blocks import SparseShape
from octile.models._stack import StackShape

Tensors = Mapping[str, torch.Tensor]
Runner = Callable[..., torch.Tensor]  # takes a module and its arguments

DTYPE = torch.bfloat16
ROPE_BASE = 500_000.0


def eagerly(module: torch.nn.Module, *args: Any, **keywords: Any) -> Any:
    return module(*args, **keywords)


def compiled(module: torch.nn.Module, *args: Any, **keywords: Any) -> Any:
    return _compiled(type(module).forward)(module, *args, **keywords)


@cache
def _compiled(forward: Runner) -> Any:
    return torch.compile(forward, fullgraph=True, dynamic=False)


def _filled(build: Callable[[], torch.nn.Module], tensors: Tensors, prefix: str) -> torch.nn.Module:
    with torch.device("meta"):
        module = build()
    state = {name: tensors[f"{prefix}.{name}"].to(DTYPE).contiguous() for name in module.state_dict()}
    module.load_state_dict(state, assign=True)
    return module.eval().requires_grad_(False)


def bert(shape: BertShape, tensors: Tensors, ids: torch.Tensor, kept: torch.Tensor) -> Callable[[Runner], torch.Tensor]:
    """Return BERT's forward pass on `ids`, where `kept` marks the real tokens. Both are `[B, S]`.

    The mask is made beforehand, in the additive form that SDPA need not convert.
    """
    from transformers.models.bert import BertConfig, modeling_bert

    config = BertConfig(
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        num_attention_heads=shape.heads,
        intermediate_size=shape.mlp_width,
        max_position_embeddings=shape.positions,
        attn_implementation="sdpa",
    )
    embeddings = _filled(lambda: modeling_bert.BertEmbeddings(config), tensors, "embeddings")
    layers = [
        _filled(lambda: modeling_bert.BertLayer(config), tensors, shape.layer_name(i)) for i in range(shape.layers)
    ]
    types, positions = torch.zeros_like(ids), torch.arange(ids.shape[1], device=ids.device)[None]
    mask = torch.zeros_like(ids, dtype=DTYPE).masked_fill_(~kept, torch.finfo(DTYPE).min)[:, None, None]

    def forward(run: Runner) -> torch.Tensor:
        hidden = run(embeddings, ids, types, positions)
        for layer in layers:
            hidden = run(layer, hidden, mask)
        return hidden

    return forward


class StaticCache(NamedTuple):
    """One layer's KV cache, `[B, H, S, D]`. It has no step counter, so every graph replay is the same step."""

    keys: torch.Tensor
    values: torch.Tensor
    positions: torch.Tensor

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return self.keys.index_copy_(2, self.positions, keys), self.values.index_copy_(2, self.positions, values)


def decoder(
    shape: StackShape, tensors: Tensors, embedded: torch.Tensor, caches: Sequence[StaticCache], experts: str = "eager"
) -> Callable[..., torch.Tensor]:
    """Return the forward pass on `embedded`, `[B, S, width]`. RoPE's cos and sin are computed beforehand.

    The layers are Llama's, or Qwen3-MoE's with this implementation of the `experts`.
    """
    from transformers.models.llama import LlamaConfig, modeling_llama
    from transformers.models.qwen3_moe import Qwen3MoeConfig, modeling_qwen3_moe

    attention, mlp = shape.layers[0]
    assert isinstance(attention, GroupedShape)
    sizes = {
        "hidden_size": shape.width,
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.kv_heads,
        "head_dim": attention.dim,
        "rms_norm_eps": shape.eps,
        "rope_parameters": {"rope_type": "default", "rope_theta": ROPE_BASE},
        "attn_implementation": "sdpa",
    }
    if isinstance(mlp, SparseShape):
        sizes |= {"num_experts": mlp.experts, "num_experts_per_tok": mlp.top_k, "moe_intermediate_size": mlp.width}
        config = Qwen3MoeConfig(**sizes, norm_topk_prob=True, experts_implementation=experts)
        kind = modeling_qwen3_moe.Qwen3MoeDecoderLayer
    else:
        config, kind = LlamaConfig(**sizes, intermediate_size=mlp.width), modeling_llama.LlamaDecoderLayer
    layers = [
        _filled(lambda: kind(config, layer_idx=0), tensors, shape.layer_name(i)) for i in range(len(shape.layers))
    ]
    norm = _filled(lambda: modeling_llama.LlamaRMSNorm(shape.width, shape.eps), tensors, "model.norm")
    rotation = modeling_llama.LlamaRotaryEmbedding(config).to(embedded.device)(embedded, caches[0].positions[None])

    def forward(run: Runner, mask: torch.Tensor | None = None) -> torch.Tensor:
        hidden = embedded
        for layer, layer_cache in zip(layers, caches, strict=True):
            hidden = run(layer, hidden, mask, None, layer_cache, position_embeddings=rotation)
        return run(norm, hidden)

    return forward
