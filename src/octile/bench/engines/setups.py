"""What an engine is started with: a model's shape, a precision, and whose kernels it runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_OVERHEAD_BYTES = 6 * 2**30  # an engine's activations, logits, CUDA graphs and context, at vLLM's default batch sizes


class Weights(NamedTuple):
    """A checkpoint's format. Both sides of a race load the same one, so they hold the same codes and scales."""

    name: str
    itemsize: float
    quantization_config: Mapping[str, Any] | None = None


class Cache(NamedTuple):
    dtype: str  # vLLM's name
    itemsize: int


@dataclass(frozen=True)
class Model:
    """A network's config.json, and the two sizes that tell how many of its engines fit on a card."""

    name: str
    title: str
    config: Mapping[str, Any] = field(compare=False)
    layer_parameters: int  # in one layer
    layer_cache_values: int  # for one token in one layer
    options: Mapping[str, Any] = field(default_factory=dict, compare=False)  # of `vllm.LLM`, for both sides
    gains: Mapping[str, float] = field(default_factory=dict, compare=False)  # as `worker.fill_weights` takes them

    @property
    def vocabulary(self) -> int:
        return int(self.config["vocab_size"])

    @property
    def layers(self) -> int:
        return int(self.config["num_hidden_layers"])


@dataclass(frozen=True)
class Setup:
    """One engine. Races that have an equal one share its process."""

    model: Model
    weights: Weights = field(hash=False)
    cache: Cache
    cache_bytes: int
    on_octile: bool

    @property
    def config(self) -> dict[str, Any]:
        quantization = self.weights.quantization_config
        return {**self.model.config, **({"quantization_config": quantization} if quantization else {})}

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of `vllm.LLM`. All that is not named here keeps vLLM's default."""
        options = {"kv_cache_dtype": self.cache.dtype, "kv_cache_memory_bytes": self.cache_bytes, **self.model.options}
        if self.on_octile:
            options["attention_backend"] = "CUSTOM"
            if self.weights.quantization_config:
                options["quantization"] = "octile"
        return options

    @property
    def gpu_bytes(self) -> int:
        model = self.model
        embeddings = 2 * model.vocabulary * model.config["hidden_size"] * 2  # in and out, always in 16 bits
        weights = round(model.layers * model.layer_parameters * self.weights.itemsize)
        return int(embeddings + weights + self.cache_bytes + _OVERHEAD_BYTES)

    def __str__(self) -> str:
        side = "octile" if self.on_octile else "stock"
        return f"{side} {self.model.name}, {self.weights.name} weights, {self.cache.dtype} cache"
