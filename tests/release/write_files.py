"""Write files/ with the released Octile, commit 924abc7. It needs no GPU.

    git worktree add ../released 924abc7
    PYTHONPATH=../released/src:tests python tests/release/write_files.py

The files stand for what users already have. If a test of them fails, change Octile, and never the files. This script
runs only under that commit, so unlike the tests it may use private names.
"""

import inspect
import json
import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import interface
import torch
import transformers
from octile.bench._report import Measurement
from octile.runtime.sources import source_hash
from samples import FILES, TEXTS, traced_calls, wave

import octile
from octile.cli import _bench, app
from octile.models import Decoder, Encoder, swap_linears

RELEASED_SOURCE_HASH = "147ec3189a3512dd1e869f8cafaa409edb3e40f4b45b0e8fde31ef61d037319c"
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


def write_json(name, document):
    """One line for each entry of the second level, which suits grep and diff."""
    sections = (
        f'"{title}": {{\n' + ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in section.items())
        for title, section in document.items()
    )
    (FILES / name).write_text("{\n" + "\n},\n".join(sections) + "\n}\n}\n")


def write_checkpoints():
    """Also the capture of one model's attention. Returns what the release computes from each checkpoint."""
    llama = transformers.LlamaConfig(**SIZES, num_key_value_heads=1, bos_token_id=2, eos_token_id=None)
    models = {
        "llama": transformers.LlamaForCausalLM(llama),
        "bert": transformers.BertModel(transformers.BertConfig(**SIZES)),
    }
    for name, model in models.items():
        for parameter in model.requires_grad_(False).parameters():
            if parameter.ndim == 1:  # a bias of 0 or a norm of 1 would hide one that is dropped
                parameter += 0.2 * torch.randn_like(parameter)
        model.save_pretrained(name)
        transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}).save_pretrained(name)
    Path("texts").write_text("\n".join(TEXTS))
    run("quantize", "llama", FILES / "int8-llama")
    run("quantize", "bert", FILES / "smoothed-bert", "--calibration", "texts")
    run("bench", "accuracy", "texts", "--model", "llama", "--save", FILES / "capture.safetensors")
    decoder, encoder = Decoder.from_pretrained(FILES / "int8-llama"), Encoder.from_pretrained(FILES / "smoothed-bert")
    return {
        "int8-llama": {
            "continuations": decoder.generate(TEXTS, max_new_tokens=3),
            "perplexities": [decoder.perplexity(text, window=16) for text in TEXTS],
        },
        "smoothed-bert": {"embeddings": encoder.encode(TEXTS).tolist()},
    }


def write_pickles():
    """Returns what the release computes from the swapped model."""
    codes = torch.arange(-4, 4, dtype=torch.int8).view(2, 4)
    torch.save(octile.Quantized(codes, torch.tensor([[0.5, 2.0]]), block=(2, 2)), FILES / "quantized.pt")
    cache = octile.PagedCache.empty(2, 4, 2, 16, dtype=torch.int8, k_layout="phdsx", v_layout="phds", scale_layout="sh")
    cache.write(*wave(2, 6, 2, 16), torch.tensor([4, 5, 6, 7, 0, 1]))
    torch.save(cache, FILES / "paged-cache.pt")
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 4))
    swap_linears(model, calibration=[wave(8, 16) * torch.arange(1, 17)])
    torch.save(model, FILES / "swapped-model.pt")
    return {"swapped-model": {"outputs": model(wave(3, 16)).tolist()}}


def write_trace_and_pack():
    """The pack keeps its manifest and only its smallest kernel."""
    with octile.trace() as calls:
        assert octile.support(traced_calls, arch="sm_90")
    calls.save(FILES / "trace.json")
    run("build", FILES / "pack", "--arch", "sm_90", "--trace", FILES / "trace.json", "--jobs", 1)
    for file in sorted((FILES / "pack").glob("*.kernel"), key=os.path.getsize)[1:]:
        file.unlink()


def write_report():
    def measure(case, device):
        return Measurement(
            case.name, case.work, ["a_kernel"], {"octile": 100.0, "peer": 125.0}, {"octile": 0.5, "peer": 0.25}
        )

    with (
        patch.multiple(_bench, _gpu=lambda: torch.device("cpu"), measure=measure),
        patch("torch.cuda.get_device_name", lambda device: "imaginary card"),
    ):
        run("bench", "prefill", "--group", "grouped", "--json", FILES / "report.json")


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


def write_interface():
    with interface.calls_with_options() as calls:
        options = {name: options_taken(*call) for name, call in calls.items()}
    del options["paged_attention"]["compute"]  # it refuses every value but the default
    others = {
        "results": interface.describe_results(FILES / "report.json"),
        "options": options,
        "commands": interface.describe_commands(),
    }
    write_json("interface.json", {name: interface.describe_module(name) for name in interface.MODULES} | others)


if __name__ == "__main__":
    assert source_hash() == RELEASED_SOURCE_HASH, "this is not the released Octile"
    shutil.rmtree(FILES, ignore_errors=True)
    FILES.mkdir()
    torch.manual_seed(0)
    with TemporaryDirectory() as scratch:
        os.chdir(scratch)  # with the next line, so that no file records a path
        os.environ.update(TRITON_DISABLE_LINE_INFO="1", OCTILE_CACHE=scratch, TRITON_CACHE_DIR=scratch)
        write_json("results.json", write_checkpoints() | write_pickles())
        write_trace_and_pack()
        write_report()
        write_interface()
