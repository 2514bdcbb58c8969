"""Write files/0.2.0 with Octile 0.2.0. It needs no GPU, and writes only what 0.1.0 could not.

    PYTHONPATH=tests python tests/release/write_0_2.py

The files stand for what users already have. If a test of them fails, change Octile, and never the files. This script
runs only under that release, so unlike the tests it may use private names.
"""

from unittest.mock import patch

import interface
import torch
import transformers
from samples import FILES_OF_0_2 as FILES
from samples import calls_of_0_2, routed_tokens, wave
from writing import SIZES, afresh, decoded, run, save_with_tokenizer, write_interface, write_json, write_trace_and_pack

import octile
from octile._version import VERSION
from octile.bench.harness import report
from octile.models import Decoder, Linear, swap_linears

DECODER = SIZES | {"num_key_value_heads": 1, "bos_token_id": 2, "eos_token_id": None}
FORMATS = ("int4", 32), ("mxfp4", None), ("nvfp4", None)  # with their groups
EXPERTS = DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2}


def write_checkpoints():
    """Returns what the release computes from each."""
    configs = {
        "int4-llama": transformers.LlamaConfig(**DECODER),
        "fp8-mixtral": transformers.MixtralConfig(**EXPERTS),
        "mxfp4-gpt-oss": transformers.GptOssConfig(**EXPERTS, head_dim=16),
    }
    for name, config in configs.items():
        save_with_tokenizer(transformers.AutoModelForCausalLM.from_config(config), name)
        run("quantize", name, FILES / name, "--weights", name.partition("-")[0])
    return {name: decoded(Decoder.from_pretrained(FILES / name)) for name in configs}


def write_operands():
    codes = torch.arange(64, dtype=torch.uint8).view(2, 32) * 37
    weights = {
        "int4": octile.Quantized4(codes, wave(2, 2) + 2, format="int4", zero=codes[:, :2] % 16).T,
        "mxfp4": octile.Quantized4(codes, codes[:, :2] % 4 + 126, format="mxfp4"),
        "nvfp4": octile.Quantized4(codes, (wave(2, 4) + 2).to(torch.float8_e4m3fn), format="nvfp4", global_scale=0.5),
    }
    slots = torch.tensor([4, 5, 6, 7, 0, 1])
    paged = octile.PagedCache.empty(2, 4, 2, 16, dtype=torch.int8, scale_layout="psh", hadamard=True)
    paged.write(*wave(2, 6, 2, 16), slots)
    latent = octile.LatentCache.empty(2, 4, 48, v_dim=32, rope_dim=16, dtype=torch.int8)
    latent.write(wave(6, 48), slots)
    others = {
        "paged": paged,
        "latent": latent,
        "blocks": octile.Blocks(torch.tensor([[[[1, 0], [0, 1]]]]), torch.tensor([[[1, 2]]]), size=64),
        "gated": octile.Gated("relu", interleaved=True, limit=4.0, shift=1.0),
    }
    torch.save(weights | others, FILES / "operands.pt")
    return {"weights": {name: weight.dequantize().tolist() for name, weight in weights.items()}}


def write_layers():
    """A 4-bit `Linear` and swapped experts in each format, whole and as their `state_dict`."""
    linears, experts = {name: Linear(torch.nn.Linear(32, 4), weights=name, group=group) for name, group in FORMATS}, {}
    for name, group in (("fp8", None), *FORMATS):
        model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**EXPERTS))
        swap_linears(model, weights=name, group=group)
        experts[name] = model.model.layers[0].mlp.experts
    layers = torch.nn.ModuleDict({"linears": torch.nn.ModuleDict(linears), "experts": torch.nn.ModuleDict(experts)})
    torch.save(layers, FILES / "layers.pt")
    torch.save(layers.state_dict(), FILES / "layers-state.pt")
    return {
        "linears": {name: layer(wave(3, 32)).tolist() for name, layer in linears.items()},
        "experts": {name: layer(*routed_tokens()).tolist() for name, layer in experts.items()},
    }


def write_report():
    times, absent, details = {"octile": 100.0, "peer": 125.0}, {"other": "not installed"}, {"peer": {"rounds": [1, 2]}}
    row = report.Measurement("a case", 1000, ["a_kernel"], times, {"octile": 0.5}, absent, details)
    groups = [report.GroupResult("chat", "A title", "tokens/s", [row])]
    with patch("torch.cuda.get_device_name", lambda device: "imaginary card"):
        report.write_report(report.describe_run("vllm", torch.device("cpu"), groups), FILES / "report.json")


if __name__ == "__main__":
    assert FILES.name == VERSION, "this is another Octile"
    with afresh(FILES):
        write_json(FILES / "results.json", write_checkpoints() | write_operands() | write_layers())
        write_trace_and_pack(FILES, calls_of_0_2)
        write_report()
        write_interface(FILES, interface.MODULES_OF_0_2)
