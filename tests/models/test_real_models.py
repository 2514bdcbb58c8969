"""MiniLM and its reranker; and the examples, of which `Decoder`'s runs SmolLM2."""

import doctest
import re
from pathlib import Path

import pytest
import torch
from support.tiny_models import FLOAT_ERROR, error, require_hub, transformers

from octile import models
from octile.models import Encoder

MINILM, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
SENTENCES = ["A man is playing a flute.", "", "Heavy rain closed the mountain road for three days."]
CALIBRATION = ["Bread needs flour, water and time.", "Who won the match?", "The committee will meet again in March."]


@pytest.fixture(autouse=True)
def _hub():
    require_hub()


@torch.no_grad()
def transformers_result(auto_class, name, texts):
    batch = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    return auto_class.from_pretrained(name, dtype=torch.float32)(**batch), batch.attention_mask


def test_minilm():
    result, mask = transformers_result(transformers.AutoModel, MINILM, SENTENCES)
    expected = torch.nn.functional.normalize((result.last_hidden_state * mask[..., None]).sum(1))
    assert error(Encoder.from_pretrained(MINILM).encode(SENTENCES), expected) < FLOAT_ERROR
    calibrated = Encoder.from_pretrained(MINILM, weights="int8", calibration=CALIBRATION)
    assert calibrated.max_tokens == 256
    assert torch.cosine_similarity(calibrated.encode(SENTENCES).cpu(), expected).min() > 0.99


def test_reranker():
    pairs = [("Why was the road shut?", sentence) for sentence in SENTENCES]
    expected = transformers_result(transformers.AutoModelForSequenceClassification, RERANKER, pairs)[0].logits[:, 0]
    for weights, tolerance in ((None, 3 * FLOAT_ERROR), ("int8", 0.5)):
        scores = Encoder.from_pretrained(RERANKER, weights=weights).score(pairs)
        torch.testing.assert_close(scores.cpu(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", models.__all__)
def test_docstring_example(name):
    runner = doctest.DocTestRunner()
    for example in doctest.DocTestFinder().find(getattr(models, name), name, globs={"torch": torch, **vars(models)}):
        runner.run(example)
    assert runner.tries > 0
    assert runner.failures == 0


def test_manual_page(monkeypatch, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert list(tmp_path.iterdir())
