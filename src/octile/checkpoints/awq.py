"""The `quantization_config` whose `quant_method` is `"awq"`. It gives one scheme to every layer that it quantizes."""

from collections.abc import Mapping
from typing import Any

import torch

from octile.checkpoints.scheme import check_option
from octile.checkpoints.weight_only import Grid, WeightOnlyScheme, integer_group

_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # that hold a word's eight output channels


def awq_scheme(description: Mapping[str, Any]) -> WeightOnlyScheme:
    """Return the scheme of the quantized layers, or refuse it by name."""
    check_option("bits", description.get("w_bit", description.get("bits")), [4])
    check_option("zero_point", description.get("zero_point"), [True])
    for key in ("version", "format", "checkpoint_format"):  # each writer has its own word for the packing
        check_option(key, str(description.get(key) or "gemm").lower(), ["gemm"])
    group = integer_group("group_size", description.get("q_group_size", description.get("group_size")))
    codes = Grid("qweight", torch.int32, rows=len(_NIBBLES), transposed=True, places=_NIBBLES)
    scale = Grid("scales", None, columns=group, transposed=True)
    return WeightOnlyScheme("int4", codes, scale, codes._replace(name="qzeros", columns=group), symmetric=False)
