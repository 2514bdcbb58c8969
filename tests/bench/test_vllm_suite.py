"""`octile bench vllm`, with stand-ins for the engines. tests/vllm_plugin/test_bench.py runs real ones."""

import contextlib
import dataclasses
import math
import os
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from octile import Quantized4
from octile.bench import read_report
from octile.bench.engines import race, worker
from octile.bench.engines.matches import disagreement
from octile.bench.engines.process import Engine, EngineError
from octile.bench.suites.vllm import BF16, DEEPSEEK, FP8, INT8, LLAMA, MATCHES, WORKLOADS, matches_of
from octile.cli import _bench, _bench_vllm, app

CHAT, AGENT = WORKLOADS
SMALL = dataclasses.replace(CHAT, fresh=(2, 9)), dataclasses.replace(AGENT, cached=(200, 300), fresh=(2, 9))
SETUPS = list(dict.fromkeys(setup for match in MATCHES for setup in (match.stock, match.ours)))
H100_BYTES, H200_BYTES = 78 * 2**30, 139 * 2**30


def test_the_workloads_have_their_stated_sizes():
    lengths = sorted(map(len, CHAT.prompts(100, "0")))
    assert (len(lengths), lengths[0], lengths[-1], CHAT.new_tokens) == (128, 200, 4000, 128)
    prefixes, prompts = AGENT.prefixes(100), AGENT.prompts(100, "0")
    assert (len(prefixes), min(map(len, prefixes)), max(map(len, prefixes))) == (32, 16000, 32000)
    turns = [len(prompt) - len(prefix) for prefix, prompt in zip(prefixes, prompts, strict=True)]
    assert (min(turns), max(turns), AGENT.new_tokens) == (30, 300, 128)
    assert sum(map(len, prompts)) + 32 * 128 == pytest.approx(AGENT.cache_tokens, abs=32)
    assert max(map(len, prefixes)) + 300 + 128 <= LLAMA.config["max_position_embeddings"]


def test_each_turn_is_the_same_work_on_other_tokens():
    first, second = (CHAT.prompts(1000, turn) for turn in "01")
    assert sorted(map(len, first)) == sorted(map(len, second))
    assert len({tuple(prompt[:16]) for prompt in first + second}) == 256


@pytest.mark.parametrize("match", MATCHES, ids=lambda match: match.name)
def test_the_sides_differ_only_in_octiles_flags(match):
    assert match.stock.config == match.ours.config
    fewer_graphs = {"compilation_config"} if match.stock.model is DEEPSEEK else set()  # the manual says so
    assert set(match.stock.options) == {"kv_cache_dtype", "kv_cache_memory_bytes", *fewer_graphs}
    flags = {"attention_backend": "CUSTOM"}
    if not match.name.endswith("bf16"):
        flags["quantization"] = "octile"
    if match.name.endswith("int8"):
        flags["kv_cache_dtype"] = "int8_per_token_head"
    assert match.ours.options == match.stock.options | flags
    config = match.ours.config
    head = config.get("head_dim", 128)
    row_bytes = 2 * head if match.ours.cache.dtype == "auto" else head + 4
    tokens = max((match.workload or CHAT).cache_tokens, config["max_position_embeddings"])
    token_bytes = 2 * 576 if "kv_lora_rank" in config else 2 * config["num_key_value_heads"] * row_bytes
    assert match.ours.cache_bytes > tokens * 8 * token_bytes


@pytest.mark.parametrize(
    ("free_bytes", "sizes"), [(H200_BYTES, [5, 5, 3]), (H100_BYTES, [2, 3, 2, 3, 3]), (0, [1] * 13)]
)
def test_engines_start_together_where_they_fit(free_bytes, sizes):
    assert list(map(len, race.waves(SETUPS, free_bytes))) == sizes


def network(dtype):
    def parameters(**tensors):
        return torch.nn.ParameterDict({name: torch.nn.Parameter(x, requires_grad=False) for name, x in tensors.items()})

    scale = {"weight_scale": torch.zeros(256, 1)} if dtype.itemsize == 1 else {}
    layers = {name: parameters(weight=torch.zeros(256, 512, dtype=dtype), **scale) for name in ("up", "down")}
    others = {"norm": parameters(weight=torch.zeros(8)), "attn": parameters(k_scale=torch.tensor(-1.0))}
    model = torch.nn.ModuleDict(layers | others)
    worker.fill_weights(model, {})
    return model


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_weights_are_seeded_and_keep_the_spread_of_activations(dtype):
    model, again = network(dtype), network(dtype)
    weight = model.up.weight.float() * model.up.get("weight_scale", 1)
    assert (torch.randn(64, 512) @ weight.T).std().item() == pytest.approx(1, abs=0.05)
    assert torch.equal(model.up.weight.float(), again.up.weight.float())
    assert not torch.equal(model.up.weight.float(), model.down.weight.float())
    assert (model.norm.weight.tolist(), model.attn.k_scale.item()) == ([1] * 8, -1)


def test_int4_weights_keep_the_spread_too():
    tensors = {"weight_packed": torch.zeros(256, 64, dtype=torch.int32), "weight_scale": torch.zeros(256, 4)}
    layer = torch.nn.ParameterDict({name: torch.nn.Parameter(x, requires_grad=False) for name, x in tensors.items()})
    worker.fill_weights(layer, {})
    weight = Quantized4(layer.weight_packed.view(torch.uint8), layer.weight_scale.data, format="int4").dequantize()
    assert (torch.randn(64, 512) @ weight.T).std().item() == pytest.approx(1, abs=0.05)


def mxfp4_experts(hidden, width):
    """Two experts of 256 by 128, which a kernel may have padded to these sizes."""
    shapes = {"w13_weight": (2 * width, hidden // 2), "w13_weight_scale": (2 * width, hidden // 32)}
    shapes |= {"w2_weight": (hidden, width // 2), "w2_weight_scale": (hidden, width // 32)}
    tensors = {name: torch.zeros(2, *shape, dtype=torch.uint8) for name, shape in shapes.items()}
    tensors |= {"w13_bias": torch.zeros(2, 2 * width), "w2_bias": torch.zeros(2, hidden)}
    layer = torch.nn.ParameterDict({name: torch.nn.Parameter(x, requires_grad=False) for name, x in tensors.items()})
    sizes = {"intermediate_size_per_partition": width, "intermediate_size_per_partition_unpadded": 128}
    layer.moe_config = SimpleNamespace(hidden_dim=hidden, hidden_dim_unpadded=256, **sizes)
    worker.fill_weights(layer, {"w2_weight": 0.25})
    return layer


def test_mxfp4_experts_keep_the_spread_and_are_the_same_however_they_are_padded():
    layer, padded = mxfp4_experts(256, 128), mxfp4_experts(320, 192)
    for name, depth, spread in (("w13_weight", 256, 1), ("w2_weight", 128, 0.25)):
        weight = Quantized4(layer[name].data, layer[f"{name}_scale"].data, format="mxfp4").dequantize()
        assert (torch.randn(64, depth) @ weight.mT).std().item() == pytest.approx(spread, rel=0.15)
    for (name, values), held in zip(layer.named_parameters(), padded.parameters(), strict=True):
        padding = [side for axis in reversed(range(held.ndim)) for side in (0, held.shape[axis] - values.shape[axis])]
        assert values.any()
        assert torch.equal(held, torch.nn.functional.pad(values, padding)), name


def test_kernels_that_overlap_are_counted_once():
    kernels = [
        (int(start * 1e6), int(end * 1e6), name) for start, end, name in [(1, 5, "b"), (0, 2, "a"), (9, 11, "a")]
    ]
    assert list(worker.milliseconds_by_name([*kernels, (2_000_000, 3_000_000, "c")]).items()) == [
        ("a", 4),
        ("b", 3),
        ("c", 0),
    ]


def logprobs(seed):
    rng = random.Random(seed)
    return [rng.gauss(-12, 3) for _ in range(500)]


def test_disagreement():
    assert disagreement([each + 0.3 for each in logprobs(0)], logprobs(0)) == pytest.approx(0.1, rel=0.1)
    assert disagreement(logprobs(1), logprobs(0)) == pytest.approx(1.4, rel=0.1)
    assert disagreement([math.nan, 1.0], [0.0, 1.0]) == disagreement([0.0, 0.0], [0.0, 0.0]) == math.inf


@pytest.mark.skipif(os.name != "posix", reason="vLLM runs nowhere else")
@pytest.mark.parametrize(
    ("source", "message"),
    [("raise ValueError(os.environ['VLLM_HOST_IP'])", "ValueError: 127.0.0.1"), ("os._exit(3)", "status 3")],
)
def test_a_process_that_cannot_start_says_why(tmp_path, source, message):
    report = "print(os.environ['VLLM_NO_USAGE_STATS'], 'octile' in sys.modules)"
    (tmp_path / "vllm.py").write_text(f"import os, sys\n{report}\n{source}\n")
    variables = {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    with Engine(SETUPS[0], tmp_path / "log", variables) as engine, pytest.raises(EngineError, match=message):
        engine.result()
    assert "1 False" in (tmp_path / "log").read_text().splitlines()


@pytest.fixture
def engines(monkeypatch, tmp_path):
    """Stand in for the processes. `fault` may change an answer, and `events` has what happened with who was alive."""
    pytest.importorskip("triton")
    state = SimpleNamespace(events=[], alive=set(), fault=lambda setup, method, answer: None)

    class FakeEngine(contextlib.AbstractContextManager):
        def __init__(self, setup, log, variables):
            self.setup, self.prefixes = setup, []
            state.alive.add(setup)
            state.events.append(("spawn", setup, len(state.alive), variables))

        def result(self):
            state.fault(self.setup, "start", {})
            return "1.2.3"

        def call(self, method, prompts, new_tokens, forced=None):
            self.prefixes = prompts if new_tokens == 1 else self.prefixes
            seconds = 2.0 if self.setup.on_octile else 2.5
            answer = {
                "seconds": seconds,
                "submitted": 0.01,
                "first_token": [0.25, 0.75],
                "cached": [sum(len(x) for x in self.prefixes if x == prompt[: len(x)]) for prompt in prompts],
                "generated": [new_tokens] * len(prompts),
                "logprobs": logprobs(0) if forced else [],
                "kernels": {"big": 900.0, "small": 100.0},
            }
            state.events.append((method, self.setup, len(state.alive), new_tokens))
            state.fault(self.setup, method, answer)
            return answer

        def close(self, *exception):
            state.alive.discard(self.setup)

        __exit__ = close

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(race, "Engine", FakeEngine)
    monkeypatch.setattr(_bench_vllm, "MATCHES", [*matches_of(LLAMA, [BF16, FP8, INT8], SMALL)])
    monkeypatch.setattr(_bench_vllm, "find_spec", lambda name: True)
    monkeypatch.setattr(_bench_vllm, "_free_bytes", lambda device: H200_BYTES)
    monkeypatch.setattr(_bench, "_gpu", lambda: torch.device("cpu"))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a card")
    return state


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", "vllm", *arguments])


def saved():
    return [group.name for group in read_report("octile-vllm.json").groups]


def test_figures_are_printed_and_saved(engines):
    result = bench("-g", "*-chat-*8", "--kernels", "1")
    assert result.exit_code == 0, result.output
    assert "octile 2.000 8192 500 10 1000 stock vLLM 2.500 6554" in " ".join(result.stdout.split())
    assert ("900.0  big" in result.stdout, "small" in result.stdout) == (True, False)
    report = read_report("octile-vllm.json")
    assert (saved(), report.versions["vllm"]) == (["llama-chat-fp8", "llama-chat-int8"], "1.2.3")
    (row,) = report.groups[0].measurements
    assert (row.ratio, row.details["stock vLLM"]["kernels"]) == (1.25, {"big": 900, "small": 100})
    kinds = [kind for kind, *_ in engines.events]
    assert kinds == ["spawn"] * 3 + ["answer"] * 3 * 4 + ["profile"] * 3  # the two groups share the stock engine
    assert not engines.alive


def test_a_start_is_timed_alone_after_two_earlier_ones_and_holds_a_pack_to_strict_mode(engines, monkeypatch):
    monkeypatch.setattr(_bench_vllm, "open_pack", lambda path: SimpleNamespace(path=path))
    assert bench("-g", "*-start-bf16", "--pack", "pack").exit_code == 0
    assert [(setup.on_octile, alive, variables) for _, setup, alive, variables in engines.events] == [
        *[(False, 1, {}), (True, 2, {"OCTILE_KERNELS": "pack"})] * 2,
        (False, 1, {}),
        (True, 1, {"OCTILE_KERNELS": "pack", "OCTILE_STRICT": "1"}),
    ]
    assert read_report("octile-vllm.json").groups[0].measurements[0].case == "start-up, with a pack"


def test_a_start_that_served_a_workload_is_one_of_the_earlier_ones(engines):
    assert bench("-g", "*-chat-bf16", "-g", "*-start-bf16").exit_code == 0
    assert [alive for kind, _, alive, _ in engines.events if kind == "spawn"] == [1, 2, 1, 2, 1, 1]


def dies(answer):
    raise EngineError("out of memory")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (dies, "int8_per_token_head cache failed: out of memory"),
        (lambda answer: answer.update(logprobs=logprobs(1)), "octile is wrong on llama-agent-int8"),
        (lambda answer: answer.update(cached=[0] * 32), "found 0 tokens cached"),
        (lambda answer: answer.update(generated=[5] * 32), "generated 5 tokens"),
    ],
)
def test_a_faulty_engine_costs_only_its_own_groups(engines, fault, message):
    engines.fault = lambda setup, method, answer: setup.cache == INT8.our_cache and fault(answer)
    result = bench("-g", "*-agent-*")
    assert (result.exit_code, saved()) == (1, ["llama-agent-bf16", "llama-agent-fp8"])
    assert message in result.stderr


def test_an_engine_without_a_rival_is_not_run(engines):
    engines.fault = lambda setup, method, answer: setup.on_octile and dies(answer)
    assert bench("-g", "*-bf16").exit_code == 1
    assert [kind for kind, *_ in engines.events] == ["spawn"] * 2
    assert not Path("octile-vllm.json").exists()


def test_times_outlive_a_profile_that_fails(engines):
    engines.fault = lambda setup, method, answer: method == "profile" and dies(answer)
    assert bench("-g", "*-chat-bf16").exit_code == 1
    (row,) = read_report("octile-vllm.json").groups[0].measurements
    assert (row.ratio, row.details["octile"]["kernel_ms"]) == (1.25, None)


def test_without_vllm(engines, monkeypatch):
    monkeypatch.setattr(_bench_vllm, "find_spec", lambda name: None)
    result = bench()
    assert (result.exit_code, engines.events) == (1, [])
    assert "vLLM is not installed" in result.stderr
