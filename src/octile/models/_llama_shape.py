"""What a config of Llama, Mistral, Qwen2 or Qwen3 says, and where a checkpoint keeps each layer."""

from dataclasses import dataclass
from typing import Any

import torch

from octile.checkpoints.scheme import check_option
from octile.models._numbers import FP32, check_divides, check_real, check_whole, checked_head_size
from octile.models._projection import Site
from octile.operands.checks import INT64_MAX

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")

_FIXED_ROTATIONS = ("default", "linear", "llama3", "yarn")  # the others change their frequencies as a text grows
_ROTARY_FACTORS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_LARGEST_AMPLITUDE = 16.0  # YaRN's is under 2, and its square multiplies every score


@dataclass(frozen=True)
class LlamaShape:
    windows: tuple[int | None, ...]  # how many keys a query of each layer sees, its own included; None for all
    width: int
    heads: int
    kv_heads: int
    dim: int
    mlp_width: int
    positions: int
    frequencies: tuple[float, ...]  # of the rotary embedding
    amplitude: float = 1.0  # of its cosines and sines
    eps: float = 1e-5
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False

    @staticmethod
    def of(config: Any) -> "LlamaShape":
        family = config.model_type
        for architecture in config.architectures or ():
            if not architecture.endswith("ForCausalLM"):
                raise ValueError(f"its architecture is {architecture}, and Octile supports only causal language models")
        check_option("hidden_act", config.hidden_act, ["silu"])
        check_option("is_causal", getattr(config, "is_causal", True), [True])
        check_divides(config, "num_key_value_heads", "num_attention_heads")
        if (dim := checked_head_size(config, getattr(config, "head_dim", None))) % 2:
            raise ValueError(f"head_dim is {dim}, but must be even for the rotary embedding")
        frequencies, amplitude = _rotation(config)
        attention_bias = family in ("llama", "qwen3") and config.attention_bias
        return LlamaShape(
            windows=_windows(config),
            width=config.hidden_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            dim=dim,
            mlp_width=config.intermediate_size,
            positions=config.max_position_embeddings,
            frequencies=frequencies,
            amplitude=amplitude,
            eps=config.rms_norm_eps,
            qkv_bias=attention_bias or family == "qwen2",
            out_bias=attention_bias,
            mlp_bias=family == "llama" and config.mlp_bias,
            head_norms=family == "qwen3",
        )

    @property
    def layers(self) -> int:
        return len(self.windows)

    def rotary_tables(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        positions = torch.arange(self.positions, dtype=torch.float32, device=device)
        angles = torch.outer(positions, torch.tensor(self.frequencies, dtype=torch.float32, device=device))
        return angles.cos() * self.amplitude, angles.sin() * self.amplitude

    def layer_name(self, index: int) -> str:
        return f"model.layers.{index}"

    def layer_sites(self, index: int) -> tuple[Site, Site, Site, Site]:
        """Every input comes from a norm or is linear in a layer's output, so smoothing costs nothing at run time."""
        layer, width, mlp_width = self.layer_name(index), self.width, self.mlp_width
        q, k, v, out = (f"{layer}.self_attn.{part}_proj" for part in "qkvo")
        gate, up, down = (f"{layer}.mlp.{part}_proj" for part in ("gate", "up", "down"))
        first_norm, second_norm = f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"
        q_width, kv_width = self.heads * self.dim, self.kv_heads * self.dim
        return (
            Site((q, k, v), (q_width, kv_width, kv_width), width, self.qkv_bias, source=first_norm),
            Site((out,), (width,), q_width, self.out_bias, source=v, shared_heads=(q_width // kv_width, self.dim)),
            Site((gate, up), (mlp_width, mlp_width), width, self.mlp_bias, interleaved=True, source=second_norm),
            Site((down,), (width,), mlp_width, self.mlp_bias, source=up),
        )

    def sites(self) -> list[Site]:
        return [site for index in range(self.layers) for site in self.layer_sites(index)]


def _rotation(config: Any) -> tuple[tuple[float, ...], float]:
    """The rotary embedding's frequencies and amplitude."""
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    parameters = config.rope_parameters
    check_option("rope_type", parameters.get("rope_type"), _FIXED_ROTATIONS)
    check_option("partial_rotary_factor", parameters.get("partial_rotary_factor", 1.0), [1.0])
    check_real("rope_theta", parameters.get("rope_theta"))
    for key in _ROTARY_FACTORS:
        if parameters.get(key) is not None:
            check_real(f"rope_parameters.{key}", parameters[key])
    rotary = LlamaRotaryEmbedding(config)
    fastest = rotary.inv_freq.abs().max().item()
    check_real("the highest frequency of rope_parameters", fastest, 0, FP32.max / config.max_position_embeddings)
    check_real("rope_parameters.attention_factor", rotary.attention_scaling, most=_LARGEST_AMPLITUDE)
    return tuple(rotary.inv_freq.tolist()), rotary.attention_scaling


def _windows(config: Any) -> tuple[int | None, ...]:
    if config.model_type != "llama" and config.sliding_window is not None:
        check_whole("sliding_window", config.sliding_window, 1, INT64_MAX)
    if config.model_type in ("llama", "mistral"):
        check_option("layer_types", getattr(config, "layer_types", None), [None])
        return (config.sliding_window if config.model_type == "mistral" else None,) * config.num_hidden_layers
    for kind in config.layer_types:
        check_option("an entry of layer_types", kind, ["full_attention", "sliding_attention"])
    return tuple(config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types)
