"""What becomes of transformers' masks: lengths where they will do, a dense mask where not, and no wait in decoding."""

import pytest
import torch
from support.machine import DEVICE, thorough_case
from tiny_models import GROUPED, LENGTH, assert_close, padding_mask, tokens, transformers, twins

import octile

DOCUMENTS = [5, 7, 12, 1, 2, 9]  # three rows of LENGTH


@pytest.fixture
def biases(monkeypatch):
    """The shape of each call's bias, or None."""
    seen = []

    def attention(*qkv, **options):
        seen.append(tuple(options["bias"].shape) if "bias" in options else None)
        return octile.attention(*qkv, **options)

    monkeypatch.setattr("octile.compat.transformers.attention", attention)
    return seen


@pytest.mark.parametrize("padding", ["none", "full", "left", "right", "both", "holes"])
@pytest.mark.parametrize("kind", ["modernbert", "gemma3_text"])
def test_padding_is_never_dense(biases, kind, padding):
    twins(kind)[0](tokens(), padding_mask(padding))
    assert biases == [(3, 1, 1, LENGTH) if padding == "holes" else None] * 2


def packed_inputs():
    positions = torch.cat([torch.arange(length) for length in DOCUMENTS]).view(3, LENGTH).to(DEVICE)
    starts = torch.tensor([0, *DOCUMENTS], device=DEVICE).cumsum(0).int()
    return tokens(), positions, {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}


def one_by_one(model, ids):
    results = [model(document[None]).last_hidden_state[0] for document in ids.flatten().split(DOCUMENTS)]
    return torch.cat(results).unflatten(0, ids.shape)


@pytest.mark.parametrize("announced_by", ["position_ids", "cu_seq_lens", "both"])
@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_packed_batch(biases, kind, announced_by):
    (ours, eager), (ids, positions, starts) = twins(kind), packed_inputs()
    options = {} if announced_by == "position_ids" else starts
    out = ours(ids, position_ids=positions, use_cache=announced_by == "cu_seq_lens", **options).last_hidden_state
    assert_close(out, one_by_one(eager, ids))
    assert biases == [None, None]


def test_packed_batch_with_padding():
    (ours, eager), (ids, positions, starts), mask = twins("llama"), packed_inputs(), padding_mask("right")
    assert_close(ours(ids, mask, positions, **starts).last_hidden_state, one_by_one(eager, ids), mask)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool])
@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_callers_own_4d_mask(kind, dtype):
    (ours, eager), ids = twins(kind), tokens()
    visible = (torch.rand(3, 1, LENGTH, LENGTH) < 0.5).to(DEVICE) | torch.eye(LENGTH, dtype=torch.bool, device=DEVICE)
    additive = torch.where(visible, 0, torch.finfo(torch.float32).min)
    out = ours(ids, visible if dtype == torch.bool else additive).last_hidden_state
    assert_close(out, eager(ids, additive).last_hidden_state)


def test_chunked_attention():
    ids, mask = tokens(), padding_mask("left")
    models = twins("llama4_text", **GROUPED, intermediate_size_mlp=32, attention_chunk_size=4, num_local_experts=2)
    assert_close(*(model(ids, mask).last_hidden_state for model in models), mask)


@pytest.mark.parametrize("keyword", ["or_mask_function", "and_mask_function"])
def test_overlay_is_honoured(keyword):
    def every_third_key(batch, head, query, key):
        return key % 3 == 0

    create, embeddings = transformers.masking_utils.create_sliding_window_causal_mask, tokens()[..., None].float()
    ours, eager = (
        create(model.config, embeddings, padding_mask("left"), None, **{keyword: every_third_key})
        for model in twins("mistral")
    )
    assert torch.equal(ours, eager)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
def test_decode_step_reads_no_value(biases, static, padded):
    """Reading a meta tensor raises."""
    ours, ids, mask = twins("llama")[0].to("meta"), tokens().to("meta"), padding_mask("left").to("meta")
    cache = transformers.StaticCache(ours.config, 20) if static else transformers.DynamicCache(config=ours.config)
    ours(ids[:, :-1], None, None, cache)
    ours(ids[:, -1:], mask if padded else None, None, cache)
    assert biases[2:] == [(3, 1, 1, 20 if static else LENGTH) if padded else None] * 2


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
def test_decode_step_never_waits_for_the_gpu(static):
    ours, eager = twins("llama")
    ids, mask = tokens(84), torch.nn.functional.pad(padding_mask("left"), (0, 72), value=1)
    cache = transformers.StaticCache(ours.config, 100) if static else transformers.DynamicCache(config=ours.config)
    for start, stop in ((0, 76), (76, 77)):  # compiling may wait
        ours(ids[:, start:stop], mask[:, :stop], None, cache)
    torch.cuda.set_sync_debug_mode("error")
    try:
        steps = [ours(ids[:, n : n + 1], mask[:, : n + 1], None, cache).last_hidden_state for n in range(77, 84)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(torch.cat(steps, dim=1), eager(ids, mask).last_hidden_state[:, 77:])


@pytest.mark.usefixtures("_forget_compiled_functions")
def test_padded_model_compiles_whole():
    (ours, eager), ids, mask = twins("mistral", num_hidden_layers=1), tokens(), padding_mask("left")
    out = torch.compile(ours, fullgraph=True, backend="eager")(ids, mask, use_cache=False).last_hidden_state
    assert_close(out, eager(ids, mask).last_hidden_state, mask)


@pytest.mark.usefixtures("_forget_compiled_functions")
@pytest.mark.parametrize("dynamic", [False, thorough_case(True)])
def test_mask_from_generate_stays_compact_in_a_compiled_step(biases, dynamic):
    ours, eager = twins("llama", transformers.AutoModelForCausalLM, num_hidden_layers=1)
    ours.forward = torch.compile(ours.forward, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    options = {"cache_implementation": "static", "max_new_tokens": 3, "disable_compile": True}
    ids, mask = tokens(), padding_mask("left")
    assert torch.equal(*(model.generate(ids, attention_mask=mask, **options) for model in (ours, eager)))
    assert biases == [None, (3, 1, 1, LENGTH + 2), (3, 1, 1, LENGTH + 2)]


@pytest.mark.gpu
@pytest.mark.usefixtures("_forget_compiled_functions")
def test_generate_compiles_its_own_cuda_graphs():
    ours, eager = twins("llama", transformers.AutoModelForCausalLM, num_hidden_layers=1)
    ids = tokens()
    options = {"attention_mask": padding_mask("left"), "cache_implementation": "static", "max_new_tokens": 6}
    actual = ours.generate(ids, **options, compile_config=transformers.CompileConfig(fullgraph=True))
    assert torch.equal(actual, eager.generate(ids, **options, disable_compile=True))


@pytest.mark.gpu
def test_captured_model_replays_with_other_padding():
    (ours, eager), ids, mask = twins("mistral"), tokens(), padding_mask("holes")
    ours(ids, mask, use_cache=False)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = ours(ids, mask, use_cache=False).last_hidden_state
    mask.copy_(padding_mask("left"))
    graph.replay()
    assert_close(out, eager(ids, mask).last_hidden_state, mask)
