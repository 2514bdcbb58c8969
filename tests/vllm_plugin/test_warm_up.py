"""After the warm-up no step needs a new kernel. Steps are planned for GPUs that are not here."""

import random
from types import SimpleNamespace

import pytest
import torch
from support.machine import HAS_GPU
from support.packs import empty_runtime, fake_compiler, launched  # noqa: F401
from typer.testing import CliRunner
from vllm.config import CUDAGraphMode

import octile
from octile.cli import app
from octile.compat.vllm import attention, builder, warm_up
from octile.compat.vllm.kv_cache import FORMATS
from octile.runtime.gpu import NAMED
from octile.runtime.offline import dry_run
from octile.runtime.trace import Trace, launched_by

pytestmark = pytest.mark.skipif(HAS_GPU, reason="these are for a process that runs no kernels")
CPU = torch.device("cpu")
LAYERS = {
    "bf16": {},
    "fp16, no GQA": {"dtype": torch.float16, "heads": 12, "kv_heads": 12, "dim": 64},
    "fp8": {"kv_cache_dtype": "fp8"},
    "int8": {"kv_cache_dtype": "int8_per_token_head"},
    "fp8 per token, groups of 7": {"kv_cache_dtype": "fp8_per_token_head", "heads": 28, "kv_heads": 4},
    "one KV head, pages of 64": {"heads": 16, "kv_heads": 1, "page_size": 64},
    "window and sinks": {"sliding_window": 128, "sinks": torch.zeros(64), "heads": 64, "dim": 64},
    "narrow window": {"sliding_window": 8},
    "soft cap": {"logits_soft_cap": 50.0, "heads": 16, "dim": 256},
    "alibi": {"alibi_slopes": [0.5] * 32, "kv_heads": 32, "dim": 80},
    "heads of 512": {"heads": 8, "kv_heads": 2, "dim": 512},
    "non-causal drafts": {"non_causal": True},
    "encoder": {"attn_type": "encoder_only", "heads": 12, "kv_heads": 12, "dim": 64},
    "encoder with a window": {"attn_type": "encoder_only", "sliding_window": 65, "kv_heads": 32},
}
ENGINES = {"large": (16_384, 1024, 131_072), "small": (64, 4, 48)}  # the most tokens, sequences and keys


class Model:
    """One layer, and as much of an engine as the back end looks at."""

    def __init__(self, patch, engine, dtype=torch.bfloat16, heads=32, kv_heads=8, dim=128, page_size=16, **options):
        self.tokens, self.sequences, self.keys = ENGINES[engine]
        self.page_size, self.non_causal = page_size, options.pop("non_causal", False)
        self.layer = SimpleNamespace(dtype=dtype, head_size=dim, head_size_v=dim)
        self.layer._k_scale, self.layer._v_scale = torch.tensor(1.0), torch.tensor(1.0)
        graphs = {"max_cudagraph_capture_size": min(self.tokens, 512), "cudagraph_mode": CUDAGraphMode.FULL}
        self.config = SimpleNamespace(
            attention_config=SimpleNamespace(use_non_causal=self.non_causal),
            cache_config=SimpleNamespace(block_size=page_size),
            compilation_config=SimpleNamespace(static_forward_context={"layer": self.layer}, **graphs),
            model_config=SimpleNamespace(max_model_len=self.keys),
            scheduler_config=SimpleNamespace(max_num_batched_tokens=self.tokens, max_num_seqs=self.sequences),
        )
        patch.setattr(attention, "get_current_vllm_config", lambda: self.config)
        self.impl = self.layer.impl = attention.OctileAttention(heads, dim, dim**-0.5, kv_heads, **options)
        form = FORMATS[self.impl.kv_cache_dtype]
        shape = 50, kv_heads, page_size, form.width(dim)
        self.kv = torch.empty(shape, dtype=torch.uint8 if form.codes else dtype)

    def start(self):
        self.builder = builder.StepBuilder(SimpleNamespace(block_size=self.page_size), ["layer"], self.config, CPU)

    def random_step(self, generator):
        """Make one step's calls as vLLM would. The tensors are never filled, so they take no memory."""

        def up_to(most):
            return generator.choice([most, *[round(most ** generator.random())] * 4])

        count = up_to(self.sequences)
        longest = up_to(min(generator.choice([1, 20, self.tokens]), self.keys, self.tokens - count + 1))
        most = min(count * longest, self.tokens)
        tokens = generator.choice([most, generator.randint(count + longest - 1, most)])
        rows = generator.choice([tokens, generator.randint(tokens, self.tokens)])  # graphs and data parallelism pad
        batch = SimpleNamespace(
            query_start_loc=torch.empty(count + 1, dtype=torch.int32),
            seq_lens=torch.empty(count, dtype=torch.int32),
            block_table_tensor=torch.empty(count, -(-self.keys // 128) * 128 // self.page_size, dtype=torch.int32),
            max_query_len=longest,
            causal=not self.non_causal or generator.random() < 0.5,
        )
        step = (
            self.builder.build(0, batch)
            if generator.random() < 0.8
            else self.builder.build_for_cudagraph_capture(batch)
        )
        heads = self.impl.num_heads, self.impl.num_kv_heads, self.impl.num_kv_heads
        q, k, v = torch.empty(rows, sum(heads), self.impl.head_size, dtype=self.layer.dtype).split(heads, 1)
        slots = torch.empty(generator.choice([tokens, rows]), dtype=torch.int64)
        self.impl.do_kv_cache_update(self.layer, k, v, self.kv, slots)
        self.impl.forward(self.layer, q, k, v, self.kv, step, q.new_empty(q.shape))


def warmed_kernels(model, gpu, monkeypatch):
    warmed = set()
    monkeypatch.setattr(warm_up, "installed", lambda device: gpu)
    monkeypatch.setattr(warm_up, "preload", lambda kernels, device: warmed.update(kernels))
    model.start()
    return warmed


@pytest.mark.parametrize(("arch", "engine"), [("sm_90", "large"), ("sm_90", "small"), ("sm_89", "large")])
@pytest.mark.parametrize("layer", LAYERS)
def test_no_step_needs_another_kernel(layer, arch, engine, monkeypatch):
    model, generator = Model(monkeypatch, engine, **LAYERS[layer]), random.Random(0)
    warmed = warmed_kernels(model, NAMED[arch], monkeypatch)
    with dry_run(NAMED[arch]) as steps:
        for _ in range(300):
            model.random_step(generator)
    needed = set(launched_by(steps.launches, NAMED[arch]))
    assert needed
    assert not [kernel.name for kernel, _, _ in needed - warmed]


@pytest.mark.usefixtures("fake_compiler")
def test_a_pack_built_from_the_trace_serves_the_model(launched, monkeypatch, tmp_path):  # noqa: F811
    monkeypatch.setenv("OCTILE_VLLM_TRACE", str(tmp_path / "rank-{rank}.json"))
    monkeypatch.setattr(warm_up, "_calls", Trace())
    models = [Model(monkeypatch, "large", **LAYERS[layer]) for layer in ("int8", "window and sinks")]
    with monkeypatch.context() as patch:
        for model in models:
            warmed_kernels(model, NAMED["sm_90"], patch)
    command = ["build", tmp_path / "pack", "--arch", "sm_90", "--trace", tmp_path / "rank-0.json"]
    assert CliRunner().invoke(app, list(map(str, command))).exit_code == 0

    octile.load_kernels(tmp_path / "pack", strict=True)
    monkeypatch.setattr(warm_up, "installed", lambda device: NAMED["sm_90"])
    monkeypatch.setattr("octile.operands.checks.checks_values", lambda device: False)
    generator = random.Random(0)
    for model in models:
        model.start()
        for _ in range(20):
            model.random_step(generator)
    assert len(launched) > 100


def test_layers_of_one_step_share_a_plan(monkeypatch):
    """A mixed step runs eagerly, so checking and planning each layer's calls would slow the engine."""
    from support.fake_driver import FakeDriver

    model = Model(monkeypatch, "large", **LAYERS["int8"])
    model.start()
    driver = FakeDriver(monkeypatch)
    try:
        with torch.inference_mode():
            for _ in range(2):
                _, launches = driver.watch(lambda: model.random_step(random.Random(0)))
    finally:
        FakeDriver.forget()
    assert launches
    assert driver.plans == driver.operators == 0
