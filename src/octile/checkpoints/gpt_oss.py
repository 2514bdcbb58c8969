"""The `quantization_config` whose `quant_method` is `"mxfp4"`. It is gpt-oss's own, and covers only its experts."""

import torch

from octile.checkpoints.weight_only import Grid, WeightOnlyScheme

GROUP = 32
# The checkpoint stacks these over the experts, as `*_blocks` with an axis for the groups and as `*_scales`.
SCHEME = WeightOnlyScheme(
    "mxfp4", Grid("weight", torch.uint8, columns=2), Grid("weight_scale", torch.uint8, columns=GROUP)
)
DESCRIPTION = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}


def check_model_type(method: str, model_type: str | None) -> None:
    if model_type != "gpt_oss":
        raise ValueError(f"quantization_config.quant_method is {method!r}, which Octile supports only in gpt-oss")
