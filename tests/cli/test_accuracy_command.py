"""`octile bench accuracy`, on a tiny random model."""

import re
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from octile.bench.suites.accuracy import MODES, Mode, read_capture
from octile.cli import _accuracy as command
from octile.cli import app

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cat", "dog", "sofa", "the"]
TINY = {
    "vocab_size": len(WORDS),
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_hidden_layers": 3,
    "max_position_embeddings": 16,
}
METADATA = {"format": "octile-qkv", "version": "1", "model": "random"}


def accuracy(*arguments):
    return CliRunner().invoke(app, ["bench", "accuracy", *arguments])


def assert_fails(result, message):
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


def save_model(config):
    transformers.AutoModel.from_config(config).save_pretrained("model")
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}).save_pretrained("model")


def save_capture(metadata=METADATA, **changes):
    tensors = {name: torch.randn(1, 8, 2, 32).bfloat16() for name in "qkv"}
    tensors |= {"layers": torch.tensor([7]), "scales": torch.tensor([0.2]), **changes}
    safetensors.save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, "saved", metadata)


@pytest.fixture(autouse=True)
def _folder_with_a_text(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "default_device", lambda: torch.device("cpu"))  # a GPU would compile every mode
    torch.manual_seed(0)
    Path("text").write_text("the cat the dog the sofa " * 5)


def test_a_saved_capture_gives_the_same_table():
    save_model(transformers.LlamaConfig(**TINY, num_key_value_heads=1))
    recorded = accuracy("text", "--model", "model", "--every", "2", "--save", "saved")
    assert (recorded.exit_code, recorded.stderr) == (0, ""), recorded.output
    assert recorded.stdout == "Wrote saved\n" + accuracy("--load", "saved").stdout
    assert "model: 16 tokens, 2 layers, 2/1 heads of 32, on the CPU" in recorded.stdout

    rows = re.findall(r"(?m)^ +(\S.*?) +([\d.]+)% +([\d.]+)% +[02] +reference", recorded.stdout)
    assert [name for name, _, _ in rows] == [mode.name for mode in MODES]
    assert all(0 < float(mean) <= float(worst) < 10 for _, mean, worst in rows)
    means = {name: float(mean) for name, mean, _ in rows}
    assert means["bf16"] < means["int8 Q, K, V per token"] < means["e4m3 Q, K, V per token"]

    capture = read_capture(Path("saved"))
    assert capture.layers.tolist() == [0, 2]
    first_the, second_the = 1, 3  # the first layer sees only the word, and the rotation by its position
    assert torch.equal(capture.v[0, first_the], capture.v[0, second_the])
    assert not torch.equal(capture.k[0, first_the], capture.k[0, second_the])


def test_a_refused_mode_is_skipped_with_a_warning(monkeypatch):
    monkeypatch.setattr(command, "MODES", [Mode("odd", options={"softcap": "x"}), Mode("bf16")])
    save_capture()
    result = accuracy("--load", "saved")
    assert "skipping odd: softcap" in result.stderr
    assert re.search(r"bf16 .* 7 +reference", result.stdout)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give a text file, or --load"),
        (["none"], "cannot read none: No such file or directory"),
        (["empty"], "empty holds no text"),
        (["saved"], "saved is not UTF-8 text"),
        (["text", "--save", "missing/saved"], "cannot write missing/saved: No such file or directory"),
        (["text", "--save", "text"], "--save would overwrite the text"),
        (["text", "--load", "saved"], "cannot go with a text"),
        (["--load", "saved", "--every", "2"], "cannot go with --every"),
        (["--load", "none"], "cannot read none: No such file or directory"),
        (["--load", "."], "cannot read .: Is a directory"),
        (["--load", "text"], "text is not a file of `octile bench accuracy --save`"),
    ],
)
def test_bad_arguments(arguments, message):
    save_capture()
    Path("empty").write_text(" \n")
    assert_fails(accuracy(*arguments), message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metadata": None}, "it holds other tensors"),
        ({"metadata": METADATA | {"version": "2"}}, "has format version 2, and this Octile reads version 1"),
        ({"v": None}, "is not a file of"),
        ({"q": torch.zeros(1, 8, 2, 32)}, "q is torch.float32"),
        ({"k": torch.zeros(1, 9, 2, 32).bfloat16()}, "the shapes do not fit together"),
        ({"v": torch.full((1, 8, 2, 32), torch.nan).bfloat16()}, "v holds a NaN"),
        ({"v": torch.zeros(1, 8, 2, 32).bfloat16()}, "a NaN or an infinity in the relative errors of bf16"),
    ],
)
def test_bad_captures(changes, message):
    save_capture(**changes)
    assert_fails(accuracy("--load", "saved"), message)


def test_an_encoder_is_refused_and_nothing_is_saved():
    save_model(transformers.BertConfig(**TINY))
    assert_fails(accuracy("text", "--model", "model", "--save", "saved"), "model is not a causal language model")
    assert not Path("saved").exists()


def test_loading_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    assert_fails(accuracy("--load", "saved"), "needs Octile's `transformers` extra")
