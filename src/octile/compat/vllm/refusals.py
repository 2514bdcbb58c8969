"""What Octile refuses beyond the questions that vLLM asks of a plug-in. All are raised at start-up."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from octile.compat.vllm.mla_cache import GROUPED, GROUPED_DIMS
from octile.operands.limits import MAX_HEAD_DIM, MAX_LATENT_TAIL

# Any other class may read the metadata of vLLM's own back ends, or change what the layer computes.
_LATENT_LAYERS = "MLAAttention", "DeepseekV32Attention"
_OFF = {"chunk_lookback": -1}  # the value that switches an option off, where that is not None


def reasons_against(config: Any, dtype: torch.dtype, cache_dtype: str | None) -> Iterator[str]:
    """Yield each reason why Octile cannot serve an engine with this `VllmConfig`."""
    if cache_dtype in ("float16", "bfloat16") and getattr(torch, cache_dtype) != dtype:
        yield f"a 16-bit KV cache must have the model's dtype, which is {dtype}, and not {cache_dtype}"
    if config.parallel_config.decode_context_parallel_size > 1:
        yield "Octile does not support decode context parallelism"
    if (model := config.model_config) is None:
        return
    if model.is_encoder_decoder:
        yield "Octile does not support the cross attention of encoder-decoder models"
    if model.is_diffusion:
        yield "Octile does not support diffusion models, whose batches mix causal and bidirectional requests"
    if model.rswa_window is not None:
        yield "Octile does not support reference sliding-window attention (R-SWA)"


def reasons_against_mla(config: Any, dtype: torch.dtype, cache_dtype: str | None) -> Iterator[str]:
    """Yield the further reasons that apply to multi-head latent attention."""
    if cache_dtype == GROUPED and dtype != torch.bfloat16:
        yield f"an {GROUPED} cache needs a model in bfloat16, and not {dtype}"
    if config.lora_config is not None:
        yield "Octile's MLA does not support LoRA, because it reads the weight of kv_b_proj directly"
    if config.attention_config.mla_prefill_backend is not None:
        yield "Octile's MLA runs its own prefill, and would ignore mla_prefill_backend"


def check_layer_options(options: Mapping[str, Any]) -> None:
    """Refuse the options that a model gives a layer for some other back end. To ignore one would change the result."""
    if unknown := [name for name, value in options.items() if value is not None and value != _OFF.get(name)]:
        raise NotImplementedError(f"Octile does not support this model's attention options: {', '.join(unknown)}")


def check_head_sizes(layer: Any) -> None:
    if layer.head_size_v != layer.head_size:
        raise NotImplementedError(
            f"{layer.layer_name} has a head size of {layer.head_size} in K and {layer.head_size_v} in V, "
            "and Octile's attention back end needs them equal"
        )


def check_latent_sizes(cache_dtype: str, latent: int, nope: int, rope: int, value: int) -> None:
    if max(latent, nope + rope, value) > MAX_HEAD_DIM or rope > MAX_LATENT_TAIL:
        raise NotImplementedError(
            f"this model has {latent} latent values, {rope} for RoPE, and heads of {nope + rope} in K and {value} "
            f"in V. Octile's MLA takes up to {MAX_LATENT_TAIL} for RoPE, and up to {MAX_HEAD_DIM} for the others"
        )
    if cache_dtype == GROUPED and (latent, rope) != GROUPED_DIMS:
        raise NotImplementedError(
            f"an {GROUPED} cache has {GROUPED_DIMS} latent and RoPE values, and this model has {latent, rope}"
        )


def check_latent_layer(layer: Any) -> None:
    if (name := type(layer).__name__) not in _LATENT_LAYERS:
        raise NotImplementedError(f"Octile's MLA does not support this model's own class of attention layer, {name}")
    if getattr(layer, "non_causal_multi_token_decode", False):
        raise NotImplementedError(f"Octile's MLA is causal, and {layer.layer_name} is not")


def check_16_bit_inputs(layer_name: str, format: str, dtype: torch.dtype) -> None:
    if dtype not in (torch.float16, torch.bfloat16):
        raise ValueError(f"{layer_name} has {format} weights, which need --dtype float16 or bfloat16, not {dtype}")
