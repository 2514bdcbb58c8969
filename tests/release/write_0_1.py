"""Write files/0.1.0 with Octile 0.1.0, commit 924abc7. It needs no GPU.

    git worktree add ../released 924abc7
    PYTHONPATH=../released/src:tests python tests/release/write_0_1.py

The files stand for what users already have. If a test of them fails, change Octile, and never the files. This script
runs only under that commit, so unlike the tests it may use private names.
"""

from pathlib import Path
from unittest.mock import patch

import interface
import torch
import transformers
from octile.bench._report import Measurement
from octile.runtime.sources import source_hash
from samples import FILES_OF_0_1 as FILES
from samples import TEXTS, calls_of_0_1, wave
from writing import SIZES, afresh, decoded, run, save_with_tokenizer, write_interface, write_json, write_trace_and_pack

import octile
from octile.cli import _bench
from octile.models import Decoder, Encoder, swap_linears

RELEASED_SOURCE_HASH = "147ec3189a3512dd1e869f8cafaa409edb3e40f4b45b0e8fde31ef61d037319c"


def write_checkpoints():
    """Also the capture of one model's attention. Returns what the release computes from each checkpoint."""
    llama = transformers.LlamaConfig(**SIZES, num_key_value_heads=1, bos_token_id=2, eos_token_id=None)
    models = {
        "llama": transformers.LlamaForCausalLM(llama),
        "bert": transformers.BertModel(transformers.BertConfig(**SIZES)),
    }
    for name, model in models.items():
        save_with_tokenizer(model, name)
    Path("texts").write_text("\n".join(TEXTS))
    run("quantize", "llama", FILES / "int8-llama")
    run("quantize", "bert", FILES / "smoothed-bert", "--calibration", "texts")
    run("bench", "accuracy", "texts", "--model", "llama", "--save", FILES / "capture.safetensors")
    decoder, encoder = Decoder.from_pretrained(FILES / "int8-llama"), Encoder.from_pretrained(FILES / "smoothed-bert")
    return {
        "int8-llama": decoded(decoder),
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


if __name__ == "__main__":
    assert source_hash() == RELEASED_SOURCE_HASH, "this is not the released Octile"
    with afresh(FILES):
        write_json(FILES / "results.json", write_checkpoints() | write_pickles())
        write_trace_and_pack(FILES, calls_of_0_1)
        write_report()
        write_interface(FILES, interface.MODULES_OF_0_1)
