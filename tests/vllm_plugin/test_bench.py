"""`octile bench vllm` on real engines, at a tiny size."""

import dataclasses
from contextlib import ExitStack
from unittest.mock import patch

import torch
from support.machine import HAS_GPU
from typer.testing import CliRunner
from vllm_plugin.engines import isolated

from octile.bench import read_report
from octile.bench.engines.workloads import Workload
from octile.bench.suites.vllm import BF16, FP8, INT8, LLAMA, matches_of
from octile.cli import _bench, _bench_vllm, app

SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
TINY = dataclasses.replace(
    LLAMA,
    config={**LLAMA.config, **SIZES, "num_hidden_layers": 2, "vocab_size": 512, "max_position_embeddings": 256},
    layer_cache_values=2 * 128,
    options={"max_num_seqs": 4, "block_size": 16, "enforce_eager": not HAS_GPU},
)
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
