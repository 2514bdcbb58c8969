"""What the scripts that write a release's files share. It runs under every release, so it uses only public names."""

import inspect
import json
import os
import shutil
from contextlib import contextmanager
from tempfile import TemporaryDirectory

import interface
import torch
import transformers
from samples import TEXTS

import octile
from octile.cli import app

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted({word for text in TEXTS for word in text.split()})]
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "max_position_embeddings": 16,
    "initializer_range": 0.2,
}


def run(*arguments):
    assert not app(list(map(str, arguments)), standalone_mode=False)


def write_json(path, document):
    """One line for each entry of the second level, which suits grep and diff."""
    sections = (
        f'"{title}": {{\n' + ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in section.items())
        for title, section in document.items()
    )
    path.write_text("{\n" + "\n},\n".join(sections) + "\n}\n}\n")


@contextmanager
def afresh(files):
    """Empty the release's folder, and work in a scratch one, so that no file records a path."""
    shutil.rmtree(files, ignore_errors=True)
    files.mkdir()
    torch.manual_seed(0)
    with TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ.update(TRITON_DISABLE_LINE_INFO="1", OCTILE_CACHE=scratch, TRITON_CACHE_DIR=scratch)
        yield


def save_with_tokenizer(model, folder):
    for parameter in model.requires_grad_(False).parameters():
        if parameter.ndim == 1:  # a bias of 0 or a norm of 1 would hide one that is dropped
            parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}).save_pretrained(folder)


def decoded(decoder):
    return {
        "continuations": decoder.generate(TEXTS, max_new_tokens=3),
        "perplexities": [decoder.perplexity(text, window=16) for text in TEXTS],
    }


def write_trace_and_pack(files, traced_calls):
    """The pack keeps its manifest and only its smallest kernel."""
    with octile.trace() as calls:
        assert octile.support(traced_calls, arch="sm_90")
    calls.save(files / "trace.json")
    run("build", files / "pack", "--arch", "sm_90", "--trace", files / "trace.json", "--jobs", 1)
    for file in sorted((files / "pack").glob("*.kernel"), key=os.path.getsize)[1:]:
        file.unlink()


def options_taken(function, arguments):
    """Those of `attention`'s options that pass through `**options`, with the reprs of their defaults."""
    own, taken = inspect.signature(function).parameters, {}
    for name, option in inspect.signature(octile.attention).parameters.items():
        if option.kind is option.KEYWORD_ONLY and name not in own:
            try:
                function(*arguments, **{name: option.default})
            except TypeError:
                continue
            taken[name] = repr(option.default)
    return taken


def write_interface(files, modules):
    with interface.calls_with_options() as calls:
        options = {name: options_taken(*call) for name, call in calls.items()}
    options["paged_attention"].pop("compute", None)  # 0.1.0 refused every value but the default
    others = {
        "results": interface.describe_results(files / "report.json"),
        "options": options,
        "commands": interface.describe_commands(),
    }
    write_json(files / "interface.json", {name: interface.describe_module(name) for name in modules} | others)
