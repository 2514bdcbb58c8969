"""A version 2 trace holds public calls, from which planning finds the kernels that they launched."""

import json
from functools import partial

import pytest
import torch
from manual.feature_calls import CALLS
from runtime.write_version1 import HOOK_MODULES
from stress.launches import FAMILIES
from support.packs import X, traced

import octile
from octile.cli._calls import plan
from octile.runtime import calls as descriptions
from octile.runtime.compile.spec import key_of
from octile.runtime.gpu import NAMED
from octile.runtime.packs.requests import Requests, read_trace
from octile.runtime.trace import kernels_in, sample_of


def keys_of(trace):
    return {key_of(kernel, kinds, gpu.label) for kernel, kinds, gpu in kernels_in(trace)}


def rebuilt(trace, path, gpu=None):
    trace.save(path / "trace.json")
    requests = Requests(partial(plan, modules=HOOK_MODULES))
    for call, recorded in read_trace(path / "trace.json").calls:
        requests.add(call, gpu or recorded)
    return set(requests.by_key)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_every_feature_comes_back_as_the_same_kernels(tmp_path, arch):
    launches = [call for family in FAMILIES.values() for call in family(size=1, bad=False)]
    with octile.trace() as trace:
        for call in (*launches, *(call for calls in CALLS.values() for call in calls)):
            octile.support(call, arch=arch)
    assert rebuilt(trace, tmp_path) == keys_of(trace)
    assert "octile." not in (tmp_path / "trace.json").read_text()


def test_alignment_aliasing_and_odd_numbers_are_kept(tmp_path):
    c, shifted = torch.ones(4, 256).half(), X.new_ones(1025)[1:].view(4, 256)
    weight = X.new_ones(256, 256)
    trace = traced(partial(octile.gemm, X, weight, c, out=c, beta=float("inf")), partial(octile.gemm, shifted, weight))
    assert rebuilt(trace, tmp_path) == keys_of(trace)
    in_place, misaligned = (call["arguments"] for call in json.loads((tmp_path / "trace.json").read_bytes())["calls"])
    assert in_place["c"]["buffer"] == in_place["out"]["buffer"] != in_place["a"]["buffer"]
    assert (in_place["beta"], misaligned["a"]["offset"] % 16) == ({"type": "float", "value": "inf"}, 2)


@pytest.mark.usefixtures("launched", "_forget_compiled_functions")
def test_calls_under_torch_compile_are_recorded(tmp_path):
    compiled = torch.compile(lambda x: octile.rms_norm(x, x[0]), backend="eager", fullgraph=True)
    compiled(X)
    with octile.trace() as trace:
        compiled(X)
    assert rebuilt(trace, tmp_path) == keys_of(trace) != set()


def linear_layer(tokens, arch="sm_90"):
    x = torch.empty(16_384, 4096, dtype=torch.bfloat16, device="meta")
    return traced(*(partial(octile.gemm, x[:count], x[:4096].T) for count in tokens), arch=arch)


def test_a_long_trace_keeps_few_calls_which_serve_another_planner(tmp_path):
    """sm_80's planner stands in for one that has changed."""
    tokens = [*range(1, 300), *range(300, 16_384, 50)]
    trace = linear_layer(tokens)
    assert len(sample_of(trace)) < 80
    assert rebuilt(trace, tmp_path) == keys_of(trace)
    assert rebuilt(trace, tmp_path, NAMED["sm_80"]) == keys_of(linear_layer(tokens, "sm_80"))


def test_the_sample_is_bounded_but_has_every_kernel(tmp_path, monkeypatch):
    monkeypatch.setattr(descriptions, "MOST_SIMILAR_CALLS", 1)
    trace = linear_layer([2**bits for bits in range(15)])
    assert len(sample_of(trace)) == len(rebuilt(trace, tmp_path)) == len(keys_of(trace))
