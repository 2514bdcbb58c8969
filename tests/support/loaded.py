"""What the tests of `Decoder` and of `load` share: both as one function from a folder to logits, and their bounds."""

import torch

from octile.models import Decoder, load
from support.machine import HAS_GPU
from support.tiny_experts import FAMILIES, new_moe
from support.tiny_models import ERRORS, FLOAT_ERROR, TEXTS, new_decoder, our_logits, tokenizer

WEIGHT_ONLY_ERROR = max(FLOAT_ERROR, 0.02)  # against the dequantized model: inputs are rounded to 16 bits
ROUNDED_ERRORS = ERRORS | {"int4": 0.45, "mxfp4": 0.5}  # against the float model
MIXTURES = ("mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3")
LOADERS = {"Decoder": Decoder.from_pretrained, "load": load}


def new_language_model(family="llama", **options):
    """Return a model on the CPU. Routers, their biases and sinks are not 0, as transformers would leave some."""
    model = (new_moe if family in FAMILIES else new_decoder)(family, **options).cpu()
    for name, tensor in model.state_dict().items():
        if name.endswith(("gate.weight", "router.weight", "e_score_correction_bias")):
            tensor.normal_(std=0.1)
    return model


@torch.no_grad()
def logits(model):
    if isinstance(model, Decoder):
        model.tokenizer = tokenizer()  # transformers gives some families their own kind, whatever the files say
        return our_logits(model).cpu()
    rows = (tokenizer()(text, return_tensors="pt").input_ids.to(model.device) for text in TEXTS)
    return torch.cat([model(ids).logits[0] for ids in rows]).float().cpu()


def typical_error(actual, expected):
    """The median row's relative error. Rounding sends a few tokens to other experts, and those rows are far off."""
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()


def assert_equal_in_floats(actual, expected):
    """Every row on the CPU, which runs in fp32."""
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert (errors.quantile(0.75) if HAS_GPU else errors.max()) < FLOAT_ERROR
