"""The manual's recipes for sentence-transformers, on MiniLM."""

import re
from pathlib import Path

import pytest
import torch
from support.tiny_models import require_hub

from octile import trace

sentence_transformers = pytest.importorskip("sentence_transformers")


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_each_recipe_gives_the_float_models_embeddings(monkeypatch, tmp_path):
    require_hub()
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs/from/sentence-transformers.md").read_text(encoding="utf-8")
    names, floats = {}, sentence_transformers.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    results = ("embeddings", True), ("calibrated", True), ("expanded", False)
    for block, (result, on_octile) in zip(re.findall(r"```python\n(.*?)```", page, re.DOTALL), results, strict=True):
        with trace() as calls:
            exec(block, names)
        assert any(re.match(r"gemm_\w*int8", call.name) for call in calls) == on_octile
        expected = floats.encode(names["texts"])
        assert 0.99 < torch.cosine_similarity(torch.tensor(names[result]), torch.tensor(expected)).min() < 0.99999

    names["embedder"].save("again")
    names["embedder"][0].model = names["load"]("again", device=names["embedder"].device)
    assert (names["embedder"].encode(names["texts"]) == names["calibrated"]).all()
