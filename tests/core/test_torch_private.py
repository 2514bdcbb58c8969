"""Without any one of PyTorch's private names, calls are still right, or only the feature that needs it raises."""

import importlib
import re
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.machine import DEVICE
from support.operators import OperatorSpy
from support.tensors import randn
from support.tracing import compiled

import octile
from octile.ops.core import torch_private

ON_EVERY_CALL = ["dispatch_modes", "function_modes", "transforms", "dual_level", "raw_stream"]
FOR_DEVICE_MODE = ["pop_mode", "push_mode", "device_mode"]
FOR_VIEWS = ["base", "set_creation", "default_creation"]
FOR_HOOKS = [name for name, path in torch_private.NAMES.items() if "_dynamo" in path]
FOR_VLLM = ["fwd_only", "fx_to_pattern", "virtualized", "overload"]


@pytest.fixture
def remove(monkeypatch):
    """PyTorch itself needs these names, so each is gone only while Octile looks for it."""

    def without(name):
        module, _, path = torch_private.NAMES[name].partition(":")
        real = importlib.import_module

        class Lacking:
            def __init__(self, owner, missing):
                self.owner, self.missing = owner, missing

            def __getattr__(self, attribute):
                if [attribute] == self.missing:
                    raise AttributeError(attribute)
                found = getattr(self.owner, attribute)
                return Lacking(found, self.missing[1:]) if attribute == self.missing[0] else found

        def import_module(name):
            return Lacking(real(name), path.split(".")) if name == module else real(name)

        with monkeypatch.context() as patch:
            patch.setattr(importlib, "import_module", import_module)
            importlib.reload(torch_private)
        monkeypatch.delitem(sys.modules, "octile.ops.core.traced_hooks", raising=False)

    yield without
    importlib.reload(torch_private)


def assert_products_are_right():
    for rows in (5, 70, 70):
        a, b = randn(rows, 64), randn(64, 32)
        torch.testing.assert_close(octile.gemm(a, b).float(), a.float() @ b.float(), atol=0.02, rtol=2e-3)


def test_this_release_has_them_all_and_each_is_tested():
    assert [name for name in torch_private.NAMES if torch_private._find(name) is None] in ([], ["raw_stream"])
    assert {*ON_EVERY_CALL, *FOR_DEVICE_MODE, *FOR_VIEWS, *FOR_HOOKS, *FOR_VLLM} == set(torch_private.NAMES)


@pytest.mark.parametrize("name", torch_private.NAMES)
def test_calls_are_right_and_watchers_see_them(remove, name):
    remove(name)
    assert_products_are_right()
    with torch.device(DEVICE):
        assert_products_are_right()
    with OperatorSpy() as spy:
        assert_products_are_right()
    assert len(spy.calls) == 3


@pytest.mark.parametrize("name", ON_EVERY_CALL[:4] + FOR_DEVICE_MODE)
def test_the_slower_path_is_the_operator_with_its_plan(fake, remove, monkeypatch, name):
    remove(name)
    monkeypatch.setattr(torch_private, "current_stream", lambda device: 0)
    with torch.device("cpu"):
        for rows in (100, 101):
            assert len(fake.watch(partial(octile.rms_norm, randn(rows, 64), randn(64)))[1]) == 1
    assert fake.operators
    assert fake.plans == 0


def test_the_stream_comes_from_the_public_api(remove, monkeypatch):
    remove("raw_stream")
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=40 + device))
    assert torch_private.current_stream(2) == 42


@pytest.mark.parametrize("name", FOR_VIEWS)
def test_only_writing_to_a_tracked_view_raises(remove, name):
    remove(name)
    a, b, outs = randn(8, 64), randn(64, 32), randn(2, 8, 32)
    assert torch.equal(octile.gemm(a, b, out=outs[0]), octile.gemm(a, b))
    with pytest.raises(RuntimeError, match=r"Writing to a view while autograd records it needs torch\..* lacks"):
        octile.gemm(a, b, out=outs.requires_grad_().clone()[1])


@pytest.mark.usefixtures("_forget_compiled_functions")
@pytest.mark.parametrize("name", FOR_HOOKS)
def test_only_a_compiled_hook_raises(remove, name):
    triton = pytest.importorskip("triton")

    def doubled(x):
        return 2 * x

    remove(name)
    a, b, hook = randn(8, 64), randn(64, 32), (triton.jit(doubled), doubled)
    assert torch.equal(compiled(partial(octile.gemm, activation="relu"))(a, b), octile.gemm(a, b).relu())
    assert torch.equal(octile.gemm(a, b, activation=hook), 2 * octile.gemm(a, b))
    with pytest.raises(Exception, match=r"A hook under torch.compile needs torch\._dynamo\..* lacks"):
        compiled(lambda a, b: octile.gemm(a, b, activation=hook))(a, b)


def test_no_other_module_reads_one():
    """The benchmarks race PyTorch's private operators, and nothing else depends on them."""
    source = Path(octile.__file__).parent
    private = re.compile(r"\btorch(\.\w+)*\._(?!_)|from torch[\w.]* import .*\b_|(?<!octile)\._(base|version)\b")
    files = [path for path in source.rglob("*.py") if "bench" not in path.relative_to(source).parts]
    assert [path.name for path in files if private.search(path.read_text(encoding="utf-8"))] == ["torch_private.py"]
