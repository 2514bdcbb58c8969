"""The models suite: its cases, its peers, and that its check would notice a wrong network."""

import functools

import pytest
import torch

from octile.bench.harness.measure import measure
from octile.bench.peers import transformers as transformers_peers
from octile.bench.suites.models import SUITE, bert_case, llama_case, llama_shape
from octile.models import _bert, _llama
from octile.models._bert import BertShape

pytest.importorskip("transformers")

CPU = torch.device("cpu")
LLAMA = llama_shape(layers=2, heads=4, kv_heads=2, dim=32, mlp_width=128)
CASES = {
    "bert": bert_case(BertShape(layers=2, width=128, heads=4, mlp_width=128, vocabulary=50, positions=16), [9, 16, 3]),
    "prefill": llama_case(LLAMA, "fp8", 2, 20, decodes=False),
    "decode": llama_case(LLAMA, "int8", 3, 40, decodes=True),
}


def test_cases():
    assert {group.name: [case.name for case in group.cases] for group in SUITE.groups} == {
        "bert": ["32×128 int8", "128×384 int8"],
        "prefill": ["4×2048 int8", "4×2048 fp8"],
        "decode": ["32×4096 int8", "32×4096 fp8"],
    }


@pytest.mark.parametrize("name", CASES)
def test_contenders_pass_their_checks(monkeypatch, raced, name):
    monkeypatch.setattr(transformers_peers, "compiled", transformers_peers.eagerly)
    result = measure(CASES[name], CPU)
    assert list(raced) == ["octile", "transformers", *["unmasked"] * (name == "decode")]
    assert result.errors["octile"] > 1e-3
    for contender, _ in raced.values():
        assert torch.equal(contender(), contender())  # so every replay is the same work


@pytest.mark.parametrize(
    ("name", "module", "operation"),
    [("bert", _bert, "packed_attention"), ("prefill", _llama, "attention"), ("decode", _llama, "paged_attention")],
)
def test_attention_from_the_wrong_sequence_fails_the_check(monkeypatch, name, module, operation):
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
        measure(llama_case(LLAMA, bits, 2, 20, decodes=False), CPU)
    assert len(graphs) == 2  # a layer, and the final norm
