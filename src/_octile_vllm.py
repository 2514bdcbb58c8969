"""The entry point that vLLM calls in each of its processes, whether or not Octile is chosen.

It lies outside the `octile` package so that calling it imports none of Octile. It registers names, and the code behind
a name is imported when a user chooses that name.
"""

from importlib import import_module
from typing import Any

BACKEND = "octile.compat.vllm.backend.Chooser"
# Each value of `--quantization`, and its class in `octile.compat.vllm.quantization`.
QUANTIZATIONS = {"octile": "OctileConfig", "octile_int8": "OctileInt8Config", "octile_16bit": "Octile16BitConfig"}


def register() -> None:
    """Offer Octile to vLLM. A release whose registries have moved starts as if Octile were not installed."""
    try:
        from vllm.model_executor.layers.quantization import QuantizationConfig, register_quantization_config
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

        slot = AttentionBackendEnum.CUSTOM
        is_taken = slot.is_overridden()
    except (ImportError, AttributeError):
        return
    if not is_taken:  # installing Octile must not change what another plug-in's users run
        register_backend(slot, BACKEND)
    for name in QUANTIZATIONS:
        register_quantization_config(name)(_deferred(name, QuantizationConfig))


def _deferred(name: str, base: Any) -> type:
    """Return a stand-in for a quantization config. vLLM wants a class, and consults it for any quantized checkpoint."""

    def config() -> Any:
        return getattr(import_module("octile.compat.vllm.quantization"), QUANTIZATIONS[name])

    class Deferred(base):
        def __new__(cls, *args: Any, **keywords: Any) -> Any:
            return config()(*args, **keywords)

        @classmethod
        def override_quantization_method(cls, checkpoint: Any, chosen: str | None, *args: Any, **keywords: Any) -> Any:
            if chosen != name:
                return None
            return config().override_quantization_method(checkpoint, chosen, *args, **keywords)

        @classmethod
        def from_config(cls, checkpoint: dict[str, Any]) -> Any:
            return config().from_config(checkpoint)

        @classmethod
        def get_config_filenames(cls) -> Any:
            return config().get_config_filenames()

    return Deferred
