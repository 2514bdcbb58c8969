"""The commands that run a model, on tiny random ones and on MiniLM."""

import json
import math
import re
import shutil
import sys
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
from support.tiny_models import (
    CALIBRATION,
    ERRORS,
    FLOAT_ERROR,
    TEXTS,
    add_modules,
    edit_json,
    error,
    mean_vectors,
    new_decoder,
    new_encoder,
    new_reranker,
    require_hub,
    saved,
    texts,
    tokenizer,
    transformers,
)
from typer.testing import CliRunner

from octile.cli import _accuracy, _embed, _run, _texts, app
from octile.cli._eval import rank_correlation
from octile.cli._models import DEFAULT_ENCODER
from octile.models import Decoder, Encoder, _tokens
from octile.models._sampling import Sampling
from octile.models._source import Source


def octile(*arguments, stdin=None):
    return CliRunner().invoke(app, list(map(str, arguments)), stdin)


def assert_fails(result, message):
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


def output_of(*arguments):
    result = octile(*arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


def file_of(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


@pytest.fixture
def tiny(tmp_path):
    return saved(new_encoder(), tmp_path / "model")


@pytest.fixture
def llama(tmp_path):
    return saved(new_decoder(), tmp_path / "llama")


@pytest.fixture
def minilm():
    require_hub()
    return DEFAULT_ENCODER


@pytest.mark.usefixtures("minilm")
def test_demo_pairs_up_the_paraphrases():
    result = octile("demo")
    assert result.exit_code == 0, result.output
    rows = re.split(r"(?m)^ *-?\d\.\d{3} ", result.stdout)[1:]
    for first, second in (("cat", "kitten"), ("Shares", "stock"), ("model", "neural")):
        assert any(first in row and second in row for row in rows[:3])
    assert sum(map(int, re.findall(r"(\d+) × gemm_\w*int8", result.stdout))) == 24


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
    result = octile("demo", "cat " * 46, "cat " * 46 + "dog", "", "--model", tiny)
    assert "Warning: cutting 1 of 3 texts to the limit of 48 tokens" in result.stderr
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
def test_other_architectures(tmp_path, kind):
    folder, pairs = saved(new_encoder(kind), tmp_path), file_of(tmp_path / "pairs.csv", ["cat,dog,1"])
    assert_fails(octile("demo", "--model", folder), f"model_type is '{kind}'")
    assert_fails(octile("quantize", folder, tmp_path / "out"), f"model_type is '{kind}'")
    assert_fails(octile("bench", "embeddings", pairs, "--model", folder), "transformers' attention interface")


def test_embed_gives_a_row_for_each_line(tiny, tmp_path):
    lines = [TEXTS[0], "", TEXTS[1]]
    (tmp_path / "texts").write_bytes(("\ufeff" + "\r\n".join(lines) + "\r\n\r\n").encode())
    printed = torch.tensor(list(map(json.loads, output_of("embed", tmp_path / "texts", "--model", tiny).splitlines())))
    assert error(printed, mean_vectors(new_encoder(), lines)) < FLOAT_ERROR
    assert "Wrote 3 × 256" in output_of("embed", tmp_path / "texts", "--model", tiny, "-o", tmp_path / "out.npy")
    assert np.array_equal(np.load(tmp_path / "out.npy"), printed.numpy())


def test_embed_reads_standard_input_a_batch_at_a_time(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(_embed, "_BATCH_LINES", 2)
    lines = [TEXTS[0], "", "", TEXTS[1], "café"]
    content = ("\ufeff" + "\r\n".join(lines) + "\n\n\n").encode()
    printed = torch.tensor(
        list(map(json.loads, octile("embed", "-", "--model", tiny, stdin=content).stdout.splitlines()))
    )
    assert error(printed, mean_vectors(new_encoder(), lines)) < FLOAT_ERROR
    assert "Wrote 5 × 256" in octile("embed", "-", "--model", tiny, "-o", tmp_path / "out.npy", stdin=content).stdout
    assert np.array_equal(np.load(tmp_path / "out.npy"), printed.numpy())


def test_embed_warns_of_every_batch_that_it_cuts(tiny, monkeypatch):
    monkeypatch.setattr(_embed, "_BATCH_LINES", 1)
    warnings.simplefilter("default")  # as outside pytest
    assert octile("embed", "-", "--model", tiny, stdin=("cat " * 50 + "\n") * 2).stderr.count("cutting 1 of 1") == 2


@pytest.mark.parametrize(("content", "message"), [(b"", "holds no text"), (b"caf\xe9 noir", "is not UTF-8 text")])
def test_embed_refuses_standard_input(content, message):
    assert_fails(octile("embed", "-", stdin=content), f"standard input {message}")


def test_a_late_bad_line_leaves_the_older_output(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(_embed, "_BATCH_LINES", 1)
    output = file_of(tmp_path / "out.npy", ["older"])
    assert_fails(octile("embed", "-", "--model", tiny, "-o", output, stdin=b"cat\ndog\n\0"), "null bytes")
    assert (output.read_text(), sorted(tmp_path.iterdir())) == ("older\n", [tiny, output])


def test_lines_are_read_in_flat_memory(tmp_path):
    path = file_of(tmp_path / "texts", ["cat " * 250] * 5_000)
    tracemalloc.start()
    try:
        assert sum(1 for _ in _texts.read_lines(path)) == 5_000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 10
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("command", ["eval perplexity --window 32 --windows 1", "bench accuracy"])
def test_only_the_start_of_a_long_text_is_read(llama, tmp_path, monkeypatch, command):
    """Reading to the end would find the byte that is not UTF-8."""
    monkeypatch.setattr(_accuracy, "MODES", _accuracy.MODES[:1])
    short, long = file_of(tmp_path / "short", texts(90)), tmp_path / "long"
    long.write_bytes(short.read_bytes() * 3_000 + b"\xff")
    assert output_of(*command.split(), long, "--model", llama) == output_of(*command.split(), short, "--model", llama)


@pytest.mark.parametrize("tokens", [2, 40, 1_000])
def test_the_start_of_a_text_has_the_whole_texts_tokens(tmp_path, monkeypatch, tokens):
    monkeypatch.setattr(_texts, "_CHUNK", 25)
    monkeypatch.setattr(_tokens, "_SHORTEST_PREFIX", 1)
    path, split = file_of(tmp_path / "text", [" " * 60, *texts(3), " " * 200, *texts(200)]), tokenizer()
    start = _tokens.prefix_for(split, _texts.TextStart(path), tokens)
    assert split(start).input_ids[:tokens] == split(path.read_text()).input_ids[:tokens]


def spoiled(model, name, value, folder):
    model.get_parameter(name).fill_(value)
    return saved(model, folder)


@pytest.mark.parametrize(
    "command", ["embed texts", "embed texts -o out", "demo", "eval spearman pairs", "bench embeddings pairs"]
)
def test_an_encoder_that_overflows(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    folder = spoiled(new_encoder(), "encoder.layer.1.output.LayerNorm.weight", 3e38, tmp_path / "model")
    file_of(tmp_path / "texts", TEXTS), file_of(tmp_path / "pairs", ["cat,dog,1", "cat,sofa,2"])
    assert_fails(octile(*command.split(), "--model", folder), "infinit")
    assert not (tmp_path / "out").exists()


def test_logits_that_overflow(tmp_path):
    folder = spoiled(new_decoder(), "model.norm.weight", 3e38, tmp_path / "model")
    result = octile("generate", "the cat", "--max-new-tokens", 4, "--model", folder)
    assert_fails(result, "a NaN or an infinity in the model's logits")


def test_a_perplexity_that_overflows(tmp_path):
    folder = spoiled(new_decoder(), "model.norm.weight", 6e4, tmp_path / "model")
    result = octile("eval", "perplexity", file_of(tmp_path / "text", TEXTS), "--window", 32, "--model", folder)
    assert_fails(result, "an infinity in the perplexity of")


@pytest.mark.parametrize(("command", "new"), [("embeddings", new_encoder), ("accuracy", new_decoder)])
def test_a_nan_in_one_of_transformers_own_models_is_named(tmp_path, command, new):
    model = new().base_model
    name, _ = next(model.named_parameters())
    folder, pairs = spoiled(model, name, math.nan, tmp_path / "model"), file_of(tmp_path / "pairs", ["cat,dog,1"])
    assert_fails(octile("bench", command, pairs, "--model", folder), f"a NaN or an infinity in {name}")


def test_equal_similarities(tiny, tmp_path):
    pairs = file_of(tmp_path / "pairs.csv", ["cat,dog,1", "cat,dog,2"])
    assert_fails(octile("eval", "spearman", pairs, "--model", tiny), "finds every pair equally similar")


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"\n \n", [], "holds no text"),
        ("caf\xe9".encode("cp1252"), [], "is not UTF-8 text"),
        ("cat".encode("utf-16-le"), [], "is not UTF-8 text"),
        (b"cat", ["-o", "texts"], "--output would overwrite the texts"),
        (b"cat", ["-o", "missing/out.npy"], "cannot write missing/out.npy"),
        (b"cat", ["--calibration", "texts"], "give weights"),
    ],
)
def test_embed_refuses(monkeypatch, tmp_path, content, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts").write_bytes(content)
    assert_fails(octile("embed", "texts", *options), message)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [content]


def test_generate(llama):
    first, second = Decoder.from_pretrained(llama, weights="int8", kv="int8").generate(["cat", ""], max_new_tokens=3)
    options = "--model", llama, "--max-new-tokens", 3, "--weights", "int8", "--kv", "int8"
    assert output_of("generate", "cat", "", *options) == f"cat{first}\n\n{second}\n"


def test_generate_samples_and_stops_as_in_python(llama):
    options = {"max_new_tokens": 9, "temperature": 2.0, "top_k": 30, "top_p": 0.9, "seed": 5}
    first, second = Decoder.from_pretrained(llama).generate(["cat", "dog"], stop=["w1", "w2"], **options)
    flags = [part for name, value in options.items() for part in (f"--{name.replace('_', '-')}", value)]
    printed = output_of("generate", "cat", "dog", "--model", llama, "--stop", "w1", "--stop", "w2", *flags)
    assert printed == f"cat{first}\n\ndog{second}\n"


def test_generate_prints_each_piece_before_it_computes_the_next(llama, monkeypatch):
    events, choose = [], Sampling.choose
    monkeypatch.setattr(Sampling, "choose", lambda *args: events.append("choice") or choose(*args))
    monkeypatch.setattr(_run, "printable", lambda text, **_: events.append("print") or text)
    output_of("generate", "cat", "--model", llama, "--max-new-tokens", 3)
    assert events == ["choice", "print"] * 3


def test_generate_takes_messages_and_token_ids(llama):
    (llama / "chat_template.jinja").write_text("[CLS] {{ messages[-1].content }} [SEP]")
    options = "--model", llama, "--max-new-tokens", 3
    expected = output_of("generate", "cat", *options).removeprefix("cat")
    assert output_of("generate", "--messages", '[{"role": "user", "content": "cat"}]', *options) == expected
    for ids in ("2,5,3", "[2, 5, 3]", " 2 5 3\n"):
        assert output_of("generate", "--token-ids", ids, *options) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--messages", "cat"], "each prompt must be JSON"),
        (["--messages", '["cat"]'], "each prompt must be a list such as"),
        (["--messages", '[{"role": "user", "content": 3}]'], "the content of prompts[0][0] must be a string"),
        (["--token-ids", "2,cat"], "must be whole numbers"),
        (["--token-ids", "2,64"], "holds the token 64"),
        (["--token-ids", "--chat", "2"], "give only one"),
        (["--top-p", "1.5", "cat"], "top_p must be above 0 and at most 1"),
        (["--stop", "", "cat"], "stop holds an empty string"),
    ],
)
def test_generate_refuses(llama, arguments, message):
    assert_fails(octile("generate", "--model", llama, "--max-new-tokens", 3, *arguments), message)


def test_generate_and_eval_fall_back_on_transformers_model(tmp_path):
    model, text = new_decoder("phi3"), file_of(tmp_path / "text", texts(30))
    folder = saved(model, tmp_path / "phi3")
    edit_json(folder / "generation_config.json", repetition_penalty=5.0, do_sample=True)  # which are not read
    options, ids = ("--model", folder, "--device", "cpu"), tokenizer()("cat", return_tensors="pt").input_ids
    expected = " " + tokenizer().decode(model.generate(ids, max_new_tokens=9)[0, 3:], skip_special_tokens=True)
    result = octile("generate", "cat", "--max-new-tokens", 9, *options)
    assert result.stdout == f"cat{expected}\n"
    assert "no fused layers for phi3, so transformers' model runs" in result.stderr
    stop = expected.split()[-1]
    stopped = output_of("generate", "cat", "--max-new-tokens", 9, "--stop", stop, *options)
    assert stopped == f"cat{expected.partition(stop)[0]}\n"

    printed = output_of("eval", "perplexity", text, "--window", 32, "--weights", "int4", *options)
    ours, plain = map(float, re.findall(r"Perplexity (\S+):", printed))
    ids = tokenizer()(text.read_text(), return_tensors="pt").input_ids
    assert ours != plain == pytest.approx(math.exp(model(ids, labels=ids).loss), abs=0.01)
    assert "Change in 4 bits" in printed
    assert_fails(octile("generate", "cat", "--kv", "int8", *options), "--kv needs Octile's fused layers")


@pytest.mark.parametrize("family", ["mpnet", "qwen3"])
def test_embed_falls_back_on_transformers_model(tmp_path, family):
    model = new_encoder(family) if family == "mpnet" else new_decoder(family)
    folder, lines = saved(model, tmp_path / "model"), file_of(tmp_path / "texts", TEXTS)
    add_modules(folder, ["Transformer", "Pooling"], pooling_mode="mean" if family == "mpnet" else "lasttoken")
    split = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = [model.base_model(split(text, return_tensors="pt").input_ids).last_hidden_state[0] for text in TEXTS]
    expected = torch.stack([each.mean(0) if family == "mpnet" else each[-1] for each in tokens])
    for weights, flags in ((None, []), ("int8", ["--weights", "int8"])):
        result = octile("embed", lines, "--model", folder, *flags)
        assert error(torch.tensor(list(map(json.loads, result.stdout.splitlines()))), expected) < ERRORS[weights]
        assert f"no fused layers for {family}" in result.stderr
    pairs = file_of(tmp_path / "pairs.csv", ["cat,dog,1", "cat,cat,3", "cat,w1 w2 w3,2"])
    assert output_of("eval", "spearman", pairs, "--model", folder).count("Spearman") == 2


def test_a_command_looks_its_model_up_once(tiny, llama, tmp_path, monkeypatch):
    looked_up, look_up = [], Source.__init__
    monkeypatch.setattr(Source, "__init__", lambda source, name: looked_up.append(name) or look_up(source, name))
    text = file_of(tmp_path / "text", TEXTS)
    commands = [
        ("demo", "--model", tiny),
        ("embed", text, "--model", tiny),
        ("quantize", tiny, tmp_path / "int8"),
        ("generate", "cat", "--max-new-tokens", 1, "--model", llama),
        ("eval", "perplexity", text, "--window", 8, "--windows", 1, "--model", llama),
    ]
    for count, command in enumerate(commands, 1):
        output_of(*command)
        assert len(looked_up) == count, command


def test_a_model_for_the_other_task_is_refused(tiny, llama, tmp_path):
    assert_fails(octile("generate", "cat", "--model", tiny), "it is a BertModel, which is no causal language model")
    assert_fails(octile("embed", file_of(tmp_path / "texts", TEXTS), "--model", llama), "and no embedder")


@pytest.mark.parametrize("weights", ["int4", "mxfp4"])
def test_quantize_to_4_bits(llama, tmp_path, weights):
    assert f"in {weights} to" in output_of("quantize", llama, tmp_path / "out", "--weights", weights)
    command = "eval", "perplexity", file_of(tmp_path / "text", texts(30)), "--window", 32, "--model"
    fresh, stored = (
        output_of(*command, llama, "--weights", weights),
        output_of(*command, tmp_path / "out", "--baseline", llama),
    )
    assert fresh.splitlines()[-1] == stored.splitlines()[-1]
    assert "out in 4 bits on" in stored


def test_quantize_and_then_perplexity(llama, tmp_path):
    calibration, text = file_of(tmp_path / "calibration", CALIBRATION), file_of(tmp_path / "text", texts(90))
    assert "in int8 to" in output_of("quantize", llama, tmp_path / "int8", "--calibration", calibration)
    assert_fails(octile("quantize", llama, tmp_path / "int8"), "already exists")

    command = "eval", "perplexity", text, "--window", 32, "--windows", 2, "--kv", "int8", "--model"
    assert_fails(octile(*command, tmp_path / "int8"), "name the unquantized model with --baseline")
    fresh = output_of(*command, llama, "--calibration", calibration)
    stored = output_of(*command, tmp_path / "int8", "--baseline", llama)
    ours, plain = map(float, re.findall(r"Perplexity (\S+):", fresh))
    assert [ours, plain] == list(map(float, re.findall(r"Perplexity (\S+):", stored)))
    assert plain == round(Decoder.from_pretrained(llama).perplexity(text.read_text(), window=32, windows=2), 2)
    assert float(re.search(r"Change in 8 bits: (\S+)%", fresh)[1]) == pytest.approx(100 * (ours / plain - 1), abs=0.03)


@pytest.mark.parametrize("reranks", [False, True])
def test_spearman_of_a_models_own_scores_is_100(tmp_path, reranks):
    folder = saved(new_reranker() if reranks else new_encoder(), tmp_path)
    encoder, firsts, seconds = Encoder.from_pretrained(folder), texts(*range(6)), texts(*[4] * 6, seed=2)
    cosines = torch.cosine_similarity(encoder.encode(firsts), encoder.encode(seconds))
    scores = encoder.score(zip(firsts, seconds, strict=True)) if reranks else cosines
    rows = [f"{a},{b},{score}" for a, b, score in zip(firsts, seconds, scores.tolist(), strict=True)]
    clean = output_of("eval", "spearman", file_of(tmp_path / "clean.csv", rows), "--model", folder)
    assert re.search(r"(?m)^Spearman \S+: .* in int8 .*\nSpearman 100.00: ", clean)
    assert ("Cosine between their embeddings: mean" in clean) != reranks
    sheet = ["a;b;score", *(row.replace(",", ";").replace(".", ",") for row in rows), ";;"]
    assert output_of("eval", "spearman", file_of(tmp_path / "sheet.csv", sheet), "--model", folder) == clean


def test_equal_scores(tmp_path):
    assert_fails(octile("eval", "spearman", file_of(tmp_path / "pairs.csv", ["a,b,2", "c,d,2"])), "every score")


def test_ties_share_a_rank():
    correlation = rank_correlation(torch.tensor([5.0, 1.0, 5.0, 90.0]), torch.tensor([2.0, 1.0, 3.0, 4.0]))
    assert correlation == pytest.approx(4.5 / (4.5 * 5) ** 0.5)  # ranks 2.5, 1, 2.5, 4 against 2, 1, 3, 4
