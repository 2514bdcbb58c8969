"""The `quantization_config` whose `quant_method` is `"gptq"`, as AutoGPTQ, GPTQModel and transformers write it."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from octile.checkpoints.scheme import check_option, check_pattern
from octile.checkpoints.weight_only import WORD_BITS, Grid, WeightOnlyScheme, integer_format, integer_group


def gptq_scheme(description: Mapping[str, Any], layer: str) -> WeightOnlyScheme | None:
    """Return the scheme of a layer, or refuse it by name. None means that a rule in `dynamic` leaves it in floats."""
    for rule, overrides in (description.get("dynamic") or {}).items():  # the first that matches decides
        if re.match(_pattern(rule), layer):
            return None if rule.startswith("-:") else _scheme({**description, **overrides})
    return _scheme(description)


def gptq_schemes(description: Mapping[str, Any]) -> list[WeightOnlyScheme]:
    """Return every scheme that a layer may have, or refuse one by name."""
    rules = description.get("dynamic") or {}
    for rule in rules:
        check_pattern("dynamic", rule, _pattern(rule))
    overrides = [rules[rule] for rule in rules if not rule.startswith("-:")]
    return [_scheme(description), *(_scheme({**description, **each}) for each in overrides)]


def _pattern(rule: str) -> str:
    return re.sub("^[+-]:", "", rule)


def _scheme(options: Mapping[str, Any]) -> WeightOnlyScheme:
    version = options.get("checkpoint_format") or options.get("format") or "gptq"
    check_option("checkpoint_format", version, ["gptq", "gptq_v2"])
    check_option("is_marlin_format", options.get("is_marlin_format", False), [False])
    check_option("pack_dtype", options.get("pack_dtype", "int32"), ["int32"])
    bits, symmetric = options.get("bits", 0), options.get("sym", True)
    format, group = integer_format("bits", bits, symmetric), integer_group("group_size", options.get("group_size"))
    # Version 1 stores each zero point less 1. GPTQModel subtracts from whole words, so a 0 borrows from its neighbour.
    ones = sum(1 << shift for shift in range(0, WORD_BITS, bits)) if version == "gptq" else 0
    return WeightOnlyScheme(
        format,
        codes=Grid("qweight", torch.int32, columns=WORD_BITS // bits, transposed=True),
        scale=Grid("scales", None, columns=group, transposed=True),
        zero=Grid("qzeros", torch.int32, rows=WORD_BITS // bits, columns=group, transposed=True, excess=ones),
        symmetric=symmetric,
        group_index="g_idx",
        reordered=bool(group and options.get("desc_act") and not options.get("static_groups")),
    )
