"""What Octile refuses beyond the questions that vLLM asks of a plug-in. All are raised at start-up."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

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


def check_16_bit_inputs(layer_name: str, format: str, dtype: torch.dtype) -> None:
    if dtype not in (torch.float16, torch.bfloat16):
        raise ValueError(f"{layer_name} has {format} weights, which need --dtype float16 or bfloat16, not {dtype}")
