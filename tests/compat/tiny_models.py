"""Tiny random transformers models, each on Octile and on eager attention, and inputs for them."""

import copy

import pytest
import torch
from support.machine import DEVICE

transformers = pytest.importorskip("transformers")

LENGTH = 12
SIZES = {
    "vocab_size": 50,
    "hidden_size": 128,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
    "initializer_range": 0.1,  # large enough for a wrong mask to show
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 32}
ENCODERS = {
    "bert": {},
    "modernbert": {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
}
DECODERS = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 4},
    "gemma3_text": GROUPED | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "gemma2": GROUPED | {"sliding_window": 5, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 32},
    "gpt_oss": GROUPED
    | {"sliding_window": 5, "num_local_experts": 2, "experts_implementation": "eager", "num_experts_per_tok": 2},
}
MODELS = ENCODERS | DECODERS
SPANS = {
    "none": None,
    "full": [(0, 12), (0, 12), (0, 12)],
    "right": [(0, 12), (0, 7), (0, 1)],
    "left": [(0, 12), (5, 12), (11, 12)],
    "both": [(2, 9), (0, 0), (6, 7)],
    "holes": [(0, 12), (0, 9), (2, 12)],
}


def twins(kind, auto_class=transformers.AutoModel, **options):
    """Return one random model twice: on Octile, and on eager attention."""
    from octile.compat.transformers import register

    register()
    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS.get(kind, {}) | options)
    ours, eager = (
        auto_class.from_config(copy.deepcopy(config), attn_implementation=name).to(DEVICE).eval().requires_grad_(False)
        for name in ("octile", "eager")
    )
    ours.load_state_dict(eager.state_dict())
    return ours, eager


def tokens(length=LENGTH):
    return torch.randint(3, 50, (3, length), device=DEVICE)


def padding_mask(padding):
    if SPANS[padding] is None:
        return None
    mask = torch.tensor([[int(a <= i < b) for i in range(LENGTH)] for a, b in SPANS[padding]], device=DEVICE)
    if padding == "holes":
        mask[1:, 4:6] = 0
    return mask


def assert_close(actual, expected, mask=None):
    """Compare the rows of real tokens; what padding's rows hold is not defined."""
    rows = ... if mask is None else mask.bool()
    assert actual.isfinite().all()
    torch.testing.assert_close(actual[rows], expected[rows], atol=2e-4, rtol=2e-4)
