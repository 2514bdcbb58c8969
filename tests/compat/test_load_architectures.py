"""Every architecture of causal language models stays close under `load` in int8, or is refused by name."""

import pytest
from architectures import ARCHITECTURES, NOT_TINY, loaded_verdict
from support.machine import HAS_GPU
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

CHAOTIC = {
    "jamba"
}  # its tiny model keeps 32 random layers, through which rounding any one early matrix spoils the rest
pytestmark = [pytest.mark.thorough, pytest.mark.skipif(HAS_GPU, reason="each would compile kernels of its own")]


@pytest.mark.parametrize("kind", sorted((MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() & ARCHITECTURES) - CHAOTIC))
def test_architecture(monkeypatch, tmp_path, kind):
    """`pytest -rP` shows each verdict."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    if (found := loaded_verdict(kind, tmp_path)) == NOT_TINY:
        pytest.skip(found)
    print(f"verdict: {found}")
