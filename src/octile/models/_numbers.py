"""The numbers in config.json. transformers takes most on trust, and builds lists and tensors of their size."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from octile.kernels.gemm.arguments import MAX_EXTENT
from octile.kernels.rows.arguments import MAX_WIDTH
from octile.operands.limits import MAX_HEAD_DIM, MAX_LATENT_TAIL

FP32 = torch.finfo(torch.float32)

_LARGEST_SIZES = {
    "hidden_size": MAX_WIDTH,
    "intermediate_size": MAX_EXTENT,
    "moe_intermediate_size": MAX_EXTENT,
    "q_lora_rank": MAX_WIDTH,
    "kv_lora_rank": MAX_HEAD_DIM,
    "qk_nope_head_dim": MAX_HEAD_DIM,
    "qk_rope_head_dim": MAX_LATENT_TAIL,
    "vocab_size": MAX_EXTENT,
    "type_vocab_size": MAX_EXTENT,
    "num_attention_heads": MAX_WIDTH,
    "num_key_value_heads": MAX_WIDTH,
    "head_dim": MAX_HEAD_DIM,
    "max_position_embeddings": 2**24,  # past which fp32 cannot tell positions apart
    "num_hidden_layers": 2**12,
    "num_labels": 2**20,
}
_LAYER_COUNT = re.compile(r"(n|num|encoder|decoder)_(\w+_)?layers?")


def check_counts(settings: Mapping[str, Any]) -> None:
    """Refuse more layers or labels than any model has, in any part of any family. transformers would build each."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            check_counts(value)
        elif type(value) is int and (key == "num_labels" or _LAYER_COUNT.fullmatch(key)):
            most = _LARGEST_SIZES.get(key, _LARGEST_SIZES["num_hidden_layers"])
            check_whole(key, max(value, 1), 1, most)  # some families say 0 or −1 for none


def check_numbers(settings: Mapping[str, Any]) -> None:
    """A key that is missing or null is left to transformers, which has defaults."""
    for key, value in settings.items():
        if value is not None and key in _LARGEST_SIZES:
            check_whole(key, value, 1, _LARGEST_SIZES[key])
        elif key in ("rms_norm_eps", "layer_norm_eps"):
            check_real(key, value, 0)


def check_whole(key: str, value: Any, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{key} is {value!r}, but must be a whole number from {least} to {most}")


def check_real(key: str, value: Any, least: float = FP32.tiny, most: float = FP32.max) -> None:
    if type(value) not in (int, float) or not least <= value <= most:
        raise ValueError(f"{key} is {value!r}, but must be a number from {least:.3g} to {most:.3g}")


def check_divides(config: Any, key: str, total_key: str) -> None:
    value, total = getattr(config, key), getattr(config, total_key)
    if total % value:
        raise ValueError(f"{key} is {value}, but must divide {total_key}, which is {total}")


def checked_head_size(config: Any, given: int | None = None) -> int:
    size: int = given or config.hidden_size // config.num_attention_heads
    check_whole("hidden_size / num_attention_heads", size, 1, MAX_HEAD_DIM)
    return size
