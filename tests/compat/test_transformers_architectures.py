"""Every architecture gives eager attention's results, padded and unpadded, or is refused by name."""

import sys
import types
import warnings

import pytest
import torch
from architectures import ARCHITECTURES, EQUAL, NOT_TINY, OWN_ATTENTION, verdict
from tiny_models import SIZES, transformers

from octile.compat.transformers import register


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_architecture(kind):
    """`pytest -rP` shows each verdict."""
    if (found := verdict(kind)) == NOT_TINY:
        pytest.skip(found)
    print(f"verdict: {found}")


@pytest.mark.parametrize(
    ("kind", "allowed"),
    [
        ("deepseek_v4", {EQUAL}),  # extends its mask, if that is a tensor
        ("doge", {EQUAL}),  # merges its mask with one that it computes
        ("deepseek_v32", {EQUAL}),  # passes the `indices` of the keys that each query sees
        ("glm_moe_dsa", {EQUAL}),
        ("bridgetower", {EQUAL}),  # passes no mask to bidirectional layers that call themselves causal
        # Later versions of transformers move ever more of these to the attention interface.
        *((kind, {EQUAL, OWN_ATTENTION}) for kind in ("mpt", "xglm", "falcon", "gptj", "git")),
    ],
)
def test_unusual_architecture(kind, allowed):
    assert verdict(kind) in allowed


@pytest.mark.parametrize("kind", ["deberta-v2", "git"])
def test_model_that_bypasses_the_interface_says_so(kind):
    register()
    config = transformers.AutoConfig.for_model(kind, **SIZES)
    with torch.device("meta"), pytest.warns(UserWarning, match="bypass transformers' attention interface"):
        model = transformers.AutoModel.from_config(config, attn_implementation="octile")
    assert model.config._attn_implementation == "eager"


def test_subclass_of_an_ordinary_model_runs_on_octile():
    class Mine(transformers.LlamaModel):
        pass

    register()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = Mine(transformers.LlamaConfig(**SIZES, attn_implementation="octile"))
    assert model.config._attn_implementation == "octile"


def test_keyword_that_only_the_models_eager_attention_knows_is_refused(monkeypatch):
    source = types.ModuleType("modeling_gated")
    source.eager_attention_forward = lambda module, q, k, v, mask, scaling, gate=None, **_: None
    monkeypatch.setitem(sys.modules, source.__name__, source)
    layer = type("GatedAttention", (torch.nn.Module,), {"__module__": source.__name__})()
    register()
    attend, qkv = transformers.AttentionInterface()["octile"], torch.randn(3, 1, 2, 4, 8)
    attend(layer, *qkv, None, scaling=0.5, gate=None, labels=torch.ones(4))
    with pytest.raises(ValueError, match="`gate`, which GatedAttention passes"):
        attend(layer, *qkv, None, gate=torch.ones(4))
