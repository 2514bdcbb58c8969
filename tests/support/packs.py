"""Packs of make-believe binaries, and a stand-in for the GPU that would load them."""

import dataclasses
import json
from functools import partial

import pytest
import torch

import octile

pytest.importorskip("triton")

from octile.cli._calls import plan
from octile.ops.core import plan_cache, torch_private
from octile.runtime import gpu
from octile.runtime.compile.binary import Binary
from octile.runtime.compile.compiler import Source
from octile.runtime.launch import registry
from octile.runtime.packs import builder, loaded
from octile.runtime.packs.pack import MANIFEST, write_pack
from octile.runtime.packs.requests import Requests
from octile.runtime.plans.slots import perform
from octile.runtime.trace import sample_of

X = torch.ones(4, 256, dtype=torch.float16)


def norm(x=X):
    return octile.rms_norm(x, x[0])


def two_launches(x=X):
    return octile.gemm(x, x.T, quant=octile.Quant(torch.int8), backend="portable", split_k=2)


def traced(*calls, arch="sm_90"):
    with octile.trace() as trace:
        for call in calls:
            assert octile.support(call, arch=arch)
    return trace


def requests_of(*calls, arch="sm_90"):
    requests = Requests(partial(plan, modules=("support.hooks",)))
    return [request for each in sample_of(traced(*calls, arch=arch)) for request in requests.add(*each)]


def binary(code):
    return Binary("entry", 128, 0, False, False, "Qi", (), code.encode())


def make_pack(path, requests):
    """Each kernel's code is the folder's name and its own."""
    binaries = [binary(f"{path.name}:{request.arch}:{request.name}") for request in requests]
    pairs = zip(requests, binaries, strict=True)
    kernels = [(dataclasses.replace(request.entry(code), triton="3.0.0"), code) for request, code in pairs]
    write_pack(path, kernels, dict.fromkeys((request.call, request.gpu) for request in requests))
    return path


def edit_json(path, **fields):
    """Change every kernel of a pack's manifest, or of a version 1 trace."""
    path = path / MANIFEST if path.is_dir() else path
    document = json.loads(path.read_bytes())
    path.write_text(json.dumps(document | {"kernels": [kernel | fields for kernel in document["kernels"]]}))


@pytest.fixture
def empty_runtime(monkeypatch, tmp_path):
    """No packs, no loaded kernels and a cold cache."""
    monkeypatch.setattr(loaded, "current", loaded.LoadedPacks())
    monkeypatch.setattr(registry, "_loaded", {})
    monkeypatch.setenv("OCTILE_CACHE", str(tmp_path / "cache"))
    for name in ("OCTILE_KERNELS", "OCTILE_STRICT"):
        monkeypatch.delenv(name, raising=False)
    plan_cache.cache.clear()


@pytest.fixture
def launched(empty_runtime, monkeypatch):
    """CPU tensors are on an H100, whose launches each add their code's origin: a pack's name, or "compiled"."""
    origins = []

    def load(kernel, device, card, found):
        origin = found.code.decode().partition(":")[0]
        if origin == "too-new":
            raise RuntimeError("the CUDA driver reported CUDA_ERROR_INVALID_IMAGE")
        return lambda *arguments: perform(origins.append, origin)

    monkeypatch.setattr(gpu, "installed", lambda device: gpu.NAMED["sm_90"])
    monkeypatch.setattr(registry, "_load_binary", load)
    monkeypatch.setattr(torch_private, "current_stream", lambda device: 0)
    monkeypatch.setattr(Source, "compile", lambda source, in_child=False: binary("compiled"))
    return origins


@pytest.fixture
def fake_compiler(empty_runtime, monkeypatch):
    """Builds do all that their workers would, but in this process, and with a stand-in for the compiler."""

    def build(requests, plan, jobs):
        return ((each, builder._compile(plan, each.call, each.gpu, each.key)) for each in requests)

    monkeypatch.setattr(builder, "_build_in_pool", build)
    monkeypatch.setattr(Source, "compile", lambda source: binary("compiled"))
