"""`octile demo` and `octile bench embeddings`, on a tiny random model and on MiniLM."""

import re
import shutil
import sys

import pytest
from typer.testing import CliRunner

from octile.cli import app
from octile.cli._embedder import DEFAULT_MODEL

transformers = pytest.importorskip("transformers")
huggingface_hub = pytest.importorskip("huggingface_hub")

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cat", "dog", "sofa", "the"]
TINY = {
    "vocab_size": len(WORDS),
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "max_position_embeddings": 16,
}


def octile(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def assert_fails(result, message):
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


def save_model(folder, config):
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}).save_pretrained(folder)
    return folder


@pytest.fixture
def tiny(tmp_path):
    return save_model(tmp_path / "model", transformers.BertConfig(**TINY))


@pytest.fixture(scope="module")
def minilm():
    try:  # one request, where loading the model would retry for a long time
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(DEFAULT_MODEL, "config.json"), timeout=5)
    except Exception as error:
        pytest.skip(f"cannot reach the Hugging Face hub: {error}")
    return DEFAULT_MODEL


@pytest.mark.usefixtures("minilm")
def test_demo_pairs_up_the_paraphrases():
    result = octile("demo")
    assert result.exit_code == 0, result.output
    rows = re.split(r"(?m)^ *-?\d\.\d{3} ", result.stdout)[1:]
    for first, second in (("cat", "kitten"), ("Shares", "stock"), ("model", "neural")):
        assert any(first in row and second in row for row in rows[:3])
    assert re.search(r"Kernels that ran:\n +6 × \S", result.stdout)


@pytest.mark.parametrize(("model", "layers"), [("tiny", 2), ("minilm", 6)])
def test_embeddings_agree_with_transformers(request, tmp_path, model, layers):
    pairs = tmp_path / "pairs.csv"
    pairs.write_text('The cat sleeps on the sofa all day.,A dog.,1.0\n"Yes, the dog",,0\n')
    result = octile("bench", "embeddings", pairs, "--model", request.getfixturevalue(model))
    assert result.exit_code == 0, result.output
    assert float(re.search(r"of 4 sentences: lowest (\S+),", result.stdout)[1]) >= 0.9999
    assert f" {layers} × " in result.stdout


def test_sentences_are_printed_as_typed(tiny):
    result = octile("demo", "[/bold] cat :smile:", "[red]dog\\", "--model", tiny)
    assert result.exit_code == 0, result.output
    assert "[/bold] cat :smile:" in result.stdout
    assert "[red]dog\\" in result.stdout


def test_long_sentences_are_cut_with_a_warning(tiny):
    result = octile("demo", "cat " * 14, "cat " * 14 + "dog", "", "--model", tiny)
    assert "cutting 1 of 3 sentences to the model's limit of 16 tokens" in result.stderr
    assert "1.000" in result.stdout


def test_one_sentence():
    assert_fails(octile("demo", "alone"), "give two or more")


def test_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert_fails(octile("demo"), "needs Octile's `transformers` extra")


def test_missing_pairs_file(tmp_path):
    assert_fails(octile("bench", "embeddings", tmp_path / "none.csv"), "none.csv: No such file or directory")


def test_missing_folder(tiny):
    shutil.rmtree(tiny)
    assert_fails(octile("demo", "--model", tiny), "there is no folder of that name")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_damaged_file(tiny, name):
    (tiny / name).write_text("damaged")
    assert_fails(octile("demo", "--model", tiny), f"cannot load the model {tiny} from the folder")


def test_missing_tokenizer(tiny):
    for path in tiny.glob("tokenizer*"):
        path.unlink()
    assert_fails(octile("demo", "--model", tiny), "has no tokenizer files")


@pytest.mark.parametrize("kind", ["mpnet", "deberta-v2"])
def test_model_with_attention_of_its_own(tmp_path, kind):
    folder = save_model(tmp_path, transformers.AutoConfig.for_model(kind, **TINY))
    assert_fails(octile("demo", "cat", "dog", "--model", folder), "transformers' attention interface")
