"""`octile bench vllm` on real engines, at a tiny size."""

import dataclasses
import statistics
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch
from support.machine import HAS_GPU
from typer.testing import CliRunner
from vllm_plugin.engines import environment, isolated

from octile.bench import read_report
from octile.bench.engines.process import Engine
from octile.bench.engines.workloads import Workload
from octile.bench.suites.vllm import BF16, BLOCK_FP8, DEEPSEEK, FP8, GPT_OSS, INT8, LLAMA, MXFP4, QWEN3_MOE, matches_of
from octile.cli import _bench, _bench_vllm, app

SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}


def tiny(model, **sizes):
    return dataclasses.replace(
        model,
        config={**model.config, **SIZES, "num_hidden_layers": 2, "vocab_size": 512, **sizes},
        options={"max_num_seqs": 4, "max_model_len": 256, "block_size": 16, "enforce_eager": not HAS_GPU},
    )


TINY = dataclasses.replace(tiny(LLAMA, max_position_embeddings=256), layer_cache_values=2 * 128)
WORKLOADS = (
    Workload("chat", "chat", requests=4, fresh=(5, 40), new_tokens=3),
    Workload("agent", "agent", requests=4, cached=(140, 180), fresh=(3, 9), new_tokens=3),
)


def bench(pairings, *arguments):
    with ExitStack() as stack:
        stack.enter_context(patch.object(_bench_vllm, "MATCHES", [*matches_of(TINY, pairings, WORKLOADS)]))
        if not HAS_GPU:
            stack.enter_context(patch.object(_bench, "_gpu", lambda: torch.device("cpu")))
            stack.enter_context(patch.object(_bench_vllm, "_free_bytes", lambda device: 0))
            stack.enter_context(patch("torch.cuda.get_device_name", lambda device: "no card"))
        result = CliRunner().invoke(app, ["bench", "vllm", *arguments], catch_exceptions=False)
    return result.exit_code, result.output


def test_both_workloads_are_checked_timed_and_profiled(tmp_path):
    """Without a GPU, vLLM has no attention of its own, so the sides differ only in their linear layers."""
    pairings, path = [BF16, FP8, INT8] if HAS_GPU else [FP8], tmp_path / "report.json"
    arguments = "-g", "*-chat-*", "-g", "*-agent-*", "--rounds", "1", "--json", str(path)
    status, output = isolated(bench, pairings, *arguments, variables={"VLLM_CACHE_ROOT": str(tmp_path)})
    assert status == 0, output + path.with_suffix(".log").read_text()
    report = read_report(path)
    assert [group.name for group in report.groups] == [
        f"llama-{workload.name}-{pairing.name}" for pairing in pairings for workload in WORKLOADS
    ]
    for group in report.groups:
        (row,) = group.measurements
        assert list(row.details) == ["octile", "stock vLLM"]
        for details in row.details.values():
            assert 0 < details["submit_ms"] < details["first_token_ms"] < details["round_ms"][0]
            assert 0 < max(details["kernels"].values()) < details["kernel_ms"]


@pytest.mark.parametrize(
    ("model", "pairing"),
    [
        (tiny(QWEN3_MOE, num_experts=16, moe_intermediate_size=128), BLOCK_FP8),
        (tiny(GPT_OSS, num_local_experts=8), MXFP4),
        (tiny(DEEPSEEK, n_routed_experts=32, num_key_value_heads=2, q_lora_rank=128), BLOCK_FP8),
    ],
    ids=["qwen3moe", "gptoss", "deepseek"],
)
def test_octiles_side_of_a_mixture_answers(tmp_path, model, pairing):
    """Stock vLLM has no kernels for these experts without a GPU."""
    match, _ = matches_of(model, [pairing], WORKLOADS[:1])
    with environment() as variables, Engine(match.ours, tmp_path / "log", variables) as engine:
        engine.result()
        answer = engine.call("profile", prompts := WORKLOADS[0].prompts(model.vocabulary, "0"), 1)
        logprobs = engine.call("answer", prompts, 3, [0, 1, 2, 3])["logprobs"]
    assert any(("moe_down" if HAS_GPU else "_vllm_experts") in name for name in answer["kernels"])
    assert 0.3 < statistics.pstdev(logprobs) < 3  # the random weights keep the logits' spread near 1
