"""The MLA back ends without an engine, on random steps in any order: their results, and their warm-up."""

import random
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch
from support.machine import HAS_GPU
from support.packs import empty_runtime, fake_compiler, launched  # noqa: F401
from typer.testing import CliRunner
from vllm.model_executor.layers.attention import MLAAttention as VllmsLayer
from vllm_plugin.no_gpu.cache_writer import concat_and_cache_mla
from vllm_plugin.test_warm_up import warmed_kernels

import octile
from octile.cli import app
from octile.compat.vllm import mla, warm_up
from octile.compat.vllm.mla_builder import LatentStepBuilder
from octile.compat.vllm.mla_cache import row_width
from octile.runtime.gpu import NAMED
from octile.runtime.offline import dry_run
from octile.runtime.trace import Trace, launched_by

pytestmark = pytest.mark.skipif(HAS_GPU, reason="these are for a process that runs no kernels")
LATENT, ROPE, PAGE = 512, 64, 16
ENGINES = {"large": (16_384, 1024, 163_840), "medium": (2560, 8, 3064), "small": (96, 8, 400)}  # as in test_warm_up
LAYERS = {
    "dense": {},
    "fp8, 128 heads": {"cache": "fp8", "heads": 128},
    "fp16, long drafts": {"dtype": torch.float16, "drafts": 20},
    "sparse": {"top_k": 2048, "heads": 64},
    "sparse GLM over 656 bytes": {"top_k": 2048, "cache": "fp8_ds_mla", "nope": 192, "value": 256},
    "sparse, all absorbed": {"top_k": 2048, "force_mqa": True},
}


class MLAAttention(VllmsLayer):
    """vLLM's own layer, with as much of its state as one step needs."""

    def __init__(self, config, heads, dtype, cache, nope, value, top_k):
        torch.nn.Module.__init__(self)
        sizes = {"num_heads": heads, "kv_lora_rank": LATENT, "qk_nope_head_dim": nope, "qk_rope_head_dim": ROPE}
        sizes |= {"v_head_dim": value, "head_size": LATENT + ROPE, "scale": 0.1, "kv_cache_dtype": cache}
        if top_k:
            self.indices = torch.empty(config.scheduler_config.max_num_batched_tokens, top_k, dtype=torch.int32)
            self.impl = mla.OctileSparseMla(topk_indices_buffer=self.indices, indexer=None, **sizes)
        else:
            self.impl = mla.OctileMla(**sizes)
        vars(self).update(sizes, _vllm_config=config, _chunked_prefill_workspace_size=None, prefill_backend=object())
        vars(self).update(dict.fromkeys(["q_pad_num_heads", "W_UV_dcp", "kv_b_proj"]), use_pcp=False)
        for kernel in ("aiter_triton_fp4", "aiter_triton_fp8", "aiter_triton_bf16", "amx"):
            setattr(self, f"is_{kernel}_bmm_enabled", False)
        self.is_aiter_fused_decode_query_enabled = self.dcp_q_replicate = False
        self.W_UK_T = (torch.randn(heads, nope, LATENT) / LATENT**0.5).to(dtype)
        self.W_UV = (torch.randn(heads, LATENT, value) / LATENT**0.5).to(dtype)
        self._k_scale = torch.tensor(0.013)


class Model:
    """One layer, and as much of an engine as the back end looks at."""

    def __init__(self, engine, heads=16, dtype=torch.bfloat16, cache="auto", nope=128, value=128, **options):
        self.tokens, self.sequences, self.keys = ENGINES[engine]
        self.dtype, self.top_k, self.width = dtype, options.get("top_k"), -(-self.keys // PAGE)
        drafts = {"num_speculative_tokens": options.get("drafts", 0), "parallel_drafting": False}
        self.config = SimpleNamespace(
            attention_config=SimpleNamespace(sparse_mla_force_mqa=options.get("force_mqa", False)),
            cache_config=SimpleNamespace(block_size=PAGE),
            compilation_config=SimpleNamespace(max_cudagraph_capture_size=min(self.tokens, 512)),
            model_config=SimpleNamespace(
                max_model_len=self.keys, hf_text_config=SimpleNamespace(index_topk=self.top_k)
            ),
            parallel_config=SimpleNamespace(decode_context_parallel_size=1),
            scheduler_config=SimpleNamespace(max_num_batched_tokens=self.tokens, max_num_seqs=self.sequences),
            speculative_config=SimpleNamespace(**drafts, max_num_new_slots_for_drafting=0),
            num_speculative_tokens=drafts["num_speculative_tokens"],
        )
        self.layer = MLAAttention(self.config, heads, dtype, cache, nope, value, self.top_k)
        self.config.compilation_config.static_forward_context = {"layer": self.layer}
        stored = torch.uint8 if cache.startswith("fp8") else dtype
        self.layer.kv_cache = torch.empty(200, PAGE, row_width(cache, LATENT + ROPE), dtype=stored)

    def start(self):
        self.builder = LatentStepBuilder(SimpleNamespace(block_size=PAGE), ["layer"], self.config, torch.device("cpu"))

    def random_sizes(self, generator):
        """Return each sequence's queries and keys, with padding at the end of some steps."""

        def up_to(most):
            return generator.choice([most, *[round(most ** generator.random())] * 4])

        queries, longest, count = [], generator.choice([1, 20, 200, self.keys]), up_to(self.sequences)
        while len(queries) < count and (left := self.tokens - sum(queries)):
            queries.append(up_to(min(longest, left, self.keys)))
        if generator.random() < 0.6:
            queries.sort()
        context = generator.choice([0, up_to(self.keys), self.keys])
        keys = [min(each + (context and up_to(context) * generator.randrange(2)), self.keys) for each in queries]
        padding = [0] * min(generator.randrange(3), self.sequences - len(queries))
        return queries + padding, keys + padding

    def batch(self, queries, keys, table, tokens, drafts=0):
        """With `drafts`, the host overestimates the lengths of the sequences that could be decoding."""
        starts, lengths = (torch.tensor(x, dtype=torch.int32) for x in ([0, *accumulate(queries)], keys))
        bounds = lengths + drafts * ((starts.diff() <= 4) & (lengths > 4))
        batch = SimpleNamespace(query_start_loc=starts, query_start_loc_cpu=starts, seq_lens=lengths, causal=True)
        batch.seq_lens_cpu_upper_bound, batch.block_table_tensor = bounds, table
        batch.max_query_len, batch.num_actual_tokens = max(queries), tokens
        return batch

    def forward(self, queries, keys, table, q, rows, drafts=0):
        batch = self.batch(queries, keys, table, len(q), drafts)
        out = q.new_empty(len(q), self.layer.num_heads * self.layer.v_head_dim)
        parts = rows[:, :LATENT], rows[:, None, LATENT:]
        return self.layer.forward_impl(q, *parts, self.layer.kv_cache, self.builder.build(0, batch), out)

    def random_step(self, generator):
        """Make a step's calls on tensors that are never filled, so that they take no memory."""
        queries, keys = self.random_sizes(generator)
        tokens, layer = generator.choice([sum(queries), generator.randint(sum(queries), self.tokens)]), self.layer
        q = torch.empty(tokens, layer.num_heads, layer.qk_nope_head_dim + ROPE, dtype=self.dtype)
        table = torch.zeros(len(keys), 1, dtype=torch.int32).expand(-1, self.width).contiguous()
        self.forward(queries, keys, table, q, q.new_empty(tokens, LATENT + ROPE))


# --- Results.


def oracle(layer, q, rows, is_seen):
    latent, rope = rows.double().split((LATENT, ROPE), 1)
    k = torch.cat([latent @ layer.W_UK_T.double().mT, rope.expand(layer.num_heads, -1, -1)], 2)
    scores = (q.double().transpose(0, 1) @ k.mT * layer.scale).masked_fill(~is_seen, -torch.inf)
    return (scores.softmax(2) @ (latent @ layer.W_UV.double())).transpose(0, 1).flatten(1)


@pytest.mark.parametrize("top_k", [None, 40])
@pytest.mark.parametrize(
    ("cache", "dtype", "most"),
    [("auto", torch.float32, 1e-5), ("fp8", torch.float32, 0.1), ("fp8_ds_mla", torch.bfloat16, 0.1)],
)
@torch.inference_mode()
def test_any_step_equals_the_oracle(cache, dtype, most, top_k):
    """Every slot that no sequence holds is NaN."""
    torch.manual_seed(0)
    model, generator = Model("small", 2, dtype, cache, nope=32, value=16, top_k=top_k), random.Random(0)
    layer = model.layer
    layer._chunked_prefill_workspace_size = 0  # long sequences then take several turns
    model.start()
    for _ in range(40):
        queries, keys = model.random_sizes(generator)
        table = torch.randperm(200, dtype=torch.int32).view(model.sequences, -1)[: len(keys)]
        layer.kv_cache.view(torch.uint8).fill_(255)
        q, own_rows, expected = torch.randn(sum(queries), 2, 32 + ROPE).to(dtype), [], []
        for count, length, end, pages in zip(queries, keys, accumulate(queries), table, strict=True):
            rows, positions = torch.randn(length, LATENT + ROPE).to(dtype), torch.arange(length)
            slots = pages[positions // PAGE] * PAGE + positions % PAGE
            concat_and_cache_mla(*rows.split(LATENT, 1), layer.kv_cache, slots, cache, layer._k_scale)
            is_seen = positions <= positions[length - count :, None]
            if top_k and count:
                best = torch.rand(count, length).add(1).mul(is_seen).topk(min(top_k, length))
                layer.indices[end - count : end] = -1
                layer.indices[end - count : end, :length] = best.indices.masked_fill(best.values == 0, -1)
                is_seen &= torch.zeros_like(is_seen).scatter(1, best.indices, True)
            own_rows.append(rows[length - count :])
            expected.append(oracle(layer, q[end - count : end], rows, is_seen))
        out = model.forward(queries, keys, table, q, torch.cat(own_rows), drafts=generator.choice([0, 3]))
        assert ((out - torch.cat(expected)).norm(dim=1) / torch.cat(expected).norm(dim=1)).max() < most, (queries, keys)


def test_a_draft_models_added_token_may_open_a_page():
    model = Model("small")
    model.config.speculative_config.max_num_new_slots_for_drafting = 1
    model.start()
    batch = model.batch([20], [2 * PAGE + 1], torch.arange(model.width)[None], 20)
    batch.seq_lens_cpu_upper_bound -= 1
    (group,) = model.builder.build_for_drafting(batch, 0).expanded
    assert [keys.pages.tolist() for keys in group.keys] == [[0, 1, 2]]


# --- The warm-up.


@pytest.fixture
def without_pytorchs_kernels(monkeypatch):
    """Only Octile's calls are planned and not run. PyTorch's would take minutes at these sizes."""

    def unfilled(tensor, dim, indices):
        return tensor.new_empty(len(indices), *tensor.shape[1:])

    def real_rows(cache, dtype):
        rows = cache.kv.new_empty(cache.kv.shape[0] * PAGE, 1, LATENT + ROPE, dtype=dtype)
        return rows[:, 0, :LATENT], rows[..., LATENT:]

    def joined(parts, dim=0, cat=torch.cat):
        return parts[0].new_empty(*parts[0].shape[:2], LATENT + ROPE) if dim == 2 else cat(parts, dim)

    monkeypatch.setattr(torch, "bmm", lambda *_, out: out)
    monkeypatch.setattr(torch, "cat", joined)
    monkeypatch.setattr(torch.Tensor, "__setitem__", lambda *_: None)
    monkeypatch.setattr(torch.Tensor, "index_select", unfilled)
    monkeypatch.setattr(mla.mla_cache, "real_rows", real_rows)


@pytest.mark.parametrize(("arch", "engine"), [("sm_90", "large"), ("sm_90", "medium"), ("sm_89", "medium")])
@pytest.mark.parametrize("layer", LAYERS)
def test_no_step_needs_another_kernel(layer, arch, engine, monkeypatch, request):
    model, generator = Model(engine, **LAYERS[layer]), random.Random(0)
    warmed = warmed_kernels(model, NAMED[arch], monkeypatch)
    request.getfixturevalue("without_pytorchs_kernels")
    with dry_run(NAMED[arch]) as steps:
        for _ in range(200):
            model.random_step(generator)
    needed = set(launched_by(steps.launches, NAMED[arch]))
    assert needed
    assert not [kernel.name for kernel, _, _ in needed - warmed]
    assert arch != "sm_90" or not [kernel.name for kernel, _, _ in needed if "portable" in kernel.name]


@pytest.mark.usefixtures("fake_compiler", "without_pytorchs_kernels")
def test_a_pack_built_from_the_trace_serves_the_model(launched, monkeypatch, tmp_path):  # noqa: F811
    monkeypatch.setenv("OCTILE_VLLM_TRACE", str(trace := tmp_path / "trace.json"))
    monkeypatch.setattr(warm_up, "_calls", Trace())
    models = [Model("large", **LAYERS[layer]) for layer in ("dense", "sparse GLM over 656 bytes")]
    with monkeypatch.context() as patch:
        for model in models:
            warmed_kernels(model, NAMED["sm_90"], patch)
    command = ["build", tmp_path / "pack", "--arch", "sm_90", "--trace", trace]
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


@pytest.mark.parametrize("layer", ["dense", "sparse GLM over 656 bytes"])
@pytest.mark.usefixtures("without_pytorchs_kernels")
def test_layers_of_one_step_share_a_plan(layer, monkeypatch):
    """A mixed step runs eagerly, so checking and planning each layer's calls would slow the engine."""
    from support.fake_driver import FakeDriver

    model = Model("medium", **LAYERS[layer])
    model.start()
    driver = FakeDriver(monkeypatch)
    try:
        with torch.inference_mode():
            for _ in range(2):
                _, launches = driver.watch(lambda: [model.random_step(random.Random(seed)) for seed in range(10)])
    finally:
        FakeDriver.forget()
    assert launches
    assert driver.plans == driver.operators == 0
