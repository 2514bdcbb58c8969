"""The models suite: its cases, its peers, and that its check would notice a wrong network."""

import functools

import pytest
import torch

from octile.bench.harness.measure import measure
from octile.bench.peers import transformers as transformers_peers
from octile.bench.suites.models import SUITE, bert_case, decoder_case, stack_shape
from octile.models import _attention_blocks, _bert, _projection
from octile.models._attention_blocks import GroupedShape
from octile.models._bert import BertShape
from octile.models._mlp_blocks import DenseShape, SparseShape

pytest.importorskip("transformers")

CPU = torch.device("cpu")
LLAMA = stack_shape(2, 128, GroupedShape(heads=4, kv_heads=2, dim=32), DenseShape(128))
QWEN3_MOE = stack_shape(2, 128, GroupedShape(4, 2, 64, head_norms=True), SparseShape(experts=16, top_k=8, width=128))
CASES = {
    "bert": bert_case(BertShape(layers=2, width=128, heads=4, mlp_width=128, vocabulary=50, positions=16), [9, 16, 3]),
    "prefill": decoder_case(LLAMA, "fp8", 2, 20, decodes=False),
    "decode": decoder_case(LLAMA, "int8", 3, 40, decodes=True),
    "decode-int4": decoder_case(LLAMA, "int4", 1, 40, decodes=True),
    "moe-prefill": decoder_case(QWEN3_MOE, "fp8", 2, 20, decodes=False),
    "moe-decode": decoder_case(QWEN3_MOE, "fp8", 3, 40, decodes=True),
}
PEERS = {
    "decode": ["transformers", "unmasked"],
    "decode-int4": ["transformers", "unmasked"],
    "moe-prefill": ["grouped_mm"],
    "moe-decode": ["grouped_mm", "batched_mm"],
}


def test_cases():
    assert {group.name: [case.name for case in group.cases] for group in SUITE.groups} == {
        "bert": ["32×128 int8", "128×384 int8"],
        "prefill": ["4×2048 int8", "4×2048 fp8"],
        "decode": ["32×4096 int8", "32×4096 fp8"],
        "decode-int4": ["1×2048 int4"],
        "moe-prefill": ["4×2048 fp8"],
        "moe-decode": ["32×4096 fp8"],
    }


@pytest.mark.parametrize("name", CASES)
def test_contenders_pass_their_checks(monkeypatch, raced, name):
    monkeypatch.setattr(transformers_peers, "compiled", transformers_peers.eagerly)
    result = measure(CASES[name], CPU)
    assert list(raced) == ["octile", *PEERS.get(name, ["transformers"])]
    assert result.errors["octile"] > 1e-3
    for contender, _ in raced.values():
        assert torch.equal(contender(), contender())  # so every replay is the same work


@pytest.mark.parametrize(
    ("name", "module", "operation"),
    [
        ("bert", _bert, "packed_attention"),
        ("prefill", _attention_blocks, "attention"),
        ("decode", _attention_blocks, "paged_attention"),
        ("moe-prefill", _projection, "moe"),
        ("moe-decode", _projection, "moe"),
    ],
)
def test_a_result_from_the_wrong_sequence_fails_the_check(monkeypatch, name, module, operation):
    trial, attend = CASES[name].prepare(CPU), getattr(module, operation)
    monkeypatch.setattr(module, operation, lambda *args, **options: attend(*args, **options).flip(0))
    assert trial.error(trial.ours()) > 1.5 * CASES[name].tolerance


@pytest.mark.usefixtures("_forget_compiled_functions", "raced")
def test_one_compilation_serves_every_layer_and_both_formats(monkeypatch):
    graphs = []
    compile_to = functools.partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    monkeypatch.setattr(torch, "compile", compile_to)
    monkeypatch.setattr(transformers_peers, "_compiled", functools.cache(transformers_peers._compiled.__wrapped__))
    for bits in ("int8", "fp8"):
        measure(decoder_case(LLAMA, bits, 2, 20, decodes=False), CPU)
    assert len(graphs) == 2  # a layer, and the final norm
