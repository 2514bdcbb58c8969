"""AWQ's and GPTQ's tensors, as vLLM packs them, are read as the weight that vLLM says they stand for."""

import pytest
import torch
from vllm_plugin.packed import AWQ, GPTQ, packed

from octile.checkpoints.awq import awq_scheme
from octile.checkpoints.gptq import gptq_scheme
from octile.checkpoints.weight_only import unpack

DESCRIPTIONS = {
    "AWQ": AWQ,
    "GPTQ": GPTQ,
    "version 2": GPTQ | {"checkpoint_format": "gptq_v2"},
    "zero points": GPTQ | {"sym": False},
    "zero points of version 2": GPTQ | {"sym": False, "checkpoint_format": "gptq_v2"},
    "act-order": GPTQ | {"sym": False, "desc_act": True},
    "8 bits": GPTQ | {"bits": 8, "desc_act": True},
}


@pytest.mark.parametrize("group", [32, 64, 128, -1])
@pytest.mark.parametrize("name", DESCRIPTIONS)
def test_the_weight_is_vllms(name, group):
    torch.manual_seed(0)
    description = DESCRIPTIONS[name] | {"group_size": group}
    tensors, rounded = packed(torch.randn(40, 384).half(), description)
    scheme = awq_scheme(description) if name == "AWQ" else gptq_scheme(description, "layer")
    assert {grid.name: grid.shape(40, 384) for grid in scheme.grids}.items() <= {
        key: tuple(tensor.shape) for key, tensor in tensors.items()
    }.items()
    weight, order = unpack(scheme, tensors, "layer")
    assert torch.equal(weight.dequantize(torch.float16), rounded if order is None else rounded[:, order])
