"""The `quantization_config` whose `quant_method` is `"fp8"`. It gives one scheme to every layer that it quantizes."""

from collections.abc import Mapping, Sequence
from typing import Any

from octile.checkpoints.scheme import BLOCK, FORMATS, Scheme, check_option


def fp8_scheme(description: Mapping[str, Any], scale_formats: Sequence[str] = ("float",)) -> Scheme:
    """Return the scheme of the quantized layers, or refuse it by name."""
    block, inputs = description.get("weight_block_size"), description.get("activation_scheme")
    check_option("weight_block_size", block, [None, [BLOCK, BLOCK]])
    check_option("activation_scheme", inputs, ["dynamic"] if block else ["dynamic", "static"])
    check_option("fmt", description.get("fmt") or "e4m3", ["e4m3"])
    check_option("scale_fmt", description.get("scale_fmt") or "float", scale_formats)
    return Scheme(FORMATS["fp8"], "block" if block else "tensor", static_input=inputs == "static")
