"""A recipe says all that decides a binary, and nothing else."""

import ast
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from support.hooks import plus_1001, tilt, tl, triton
from support.packs import norm, orders_of, traced

import octile
from octile.bench._examples import META
from octile.cli._doctor import _one_of_each
from octile.runtime.compile import sources
from octile.runtime.compile.compiler import Source
from octile.runtime.compile.hook_hash import hook_hash
from octile.runtime.compile.spec import follow, hooks_in, recipe_of
from octile.runtime.gpu import NAMED
from octile.runtime.offline import dry_run
from octile.runtime.packs.requests import orders_for
from octile.runtime.trace import kernels_in

PACKAGE = Path(octile.__file__).parent


def featureful():
    q = torch.empty(1, 300, 2, 64, dtype=torch.bfloat16)
    variant = octile.Variant(score=tilt, tensors=(torch.ones(1), 7))
    octile.attention(q, q, q, variant=variant, softcap=9.0, quant=octile.Quant(torch.int8), compute=torch.int8)
    octile.gemm(q[0, :, 0], q[0, :64, 0], activation=plus_1001)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_recipe_comes_back_from_json_as_the_same_source(arch):
    hooks = {hook_hash(hook): hook for hook in (tilt, plus_1001)}
    calls = traced(featureful, *(example.prepare(META) for example in _one_of_each()), arch=arch)
    for plan, kinds, gpu in kernels_in(calls):
        recipe = json.loads(json.dumps(recipe_of(plan, kinds), allow_nan=False))
        assert Source(*follow(plan.name, recipe, hooks), gpu).key() == Source(plan, kinds, gpu).key()
    assert {name for order in orders_for(kernels_in(calls)) for name, _ in hooks_in(order.recipe)} == {
        "tilt",
        "plus_1001",
    }


def test_key_depends_on_the_architecture_but_not_on_the_card_or_on_triton(monkeypatch):
    (order,) = orders_of(norm)
    monkeypatch.setattr(triton, "__version__", "9.9.9")
    with dry_run(NAMED["sm_90"]._replace(sms=78, l2_bytes=60 << 20)), octile.trace() as calls:
        norm()
    assert orders_for(kernels_in(calls))[0].key == order.key != order._replace(arch="sm_100").key


@pytest.mark.parametrize(
    "kernel",
    [
        "wave:open",
        "os:getcwd",
        "torch.load",
        "octile.runtime.packs.pack:read_pack",
        "octile.runtime.packs.pack:Path",
        "octile.__main__:app",
        {"named": ["octile.runtime.arguments:Const", 1]},
        {"hook": ["mine", "0"]},
        {},
        1.5,
        None,
    ],
    ids=str,
)
def test_recipe_can_name_nothing_but_our_kernels(kernel):
    (order,) = orders_of(norm)
    modules = set(sys.modules)
    with pytest.raises(ValueError, match=f"the recipe of {order.name} cannot be read"):
        follow(order.name, order.recipe | {"function": kernel}, {})
    assert set(sys.modules) == modules


def shifted(by, first):
    shift = tl.constexpr(by)

    @triton.jit
    def hook(x):
        return first(x) + shift

    return hook


def test_hook_hash_covers_callees_and_constants():
    hashes = [hook_hash(shifted(*parts)) for parts in ((1, plus_1001), (2, plus_1001), (1, tl.sigmoid), (1, tl.exp))]
    assert len(set(hashes)) == 4
    assert hook_hash(shifted(1, plus_1001)) == hashes[0]


def test_hook_hash_is_the_same_under_every_release():
    assert hook_hash(shifted(1, tl.sigmoid)).startswith("9ffad6ebbe1ca5f4")


def test_source_hash_ignores_line_endings_paths_and_other_code(tmp_path, monkeypatch):
    original = sources.source_hash.__wrapped__()
    copy = Path(shutil.copytree(PACKAGE, tmp_path / "octile", ignore=shutil.ignore_patterns("__pycache__")))
    monkeypatch.setattr(sources, "_PACKAGE", copy)
    for file in copy.rglob("*.py"):
        file.write_bytes(file.read_bytes().replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"))
    (copy / "ops" / "gemm.py").write_text("edited")
    assert sources.source_hash.__wrapped__() == original
    (copy / "kernels" / "parts" / "quant.py").write_text("edited")
    assert sources.source_hash.__wrapped__() != original


def test_source_hash_covers_every_constant_that_kernels_import():
    for file in (PACKAGE / "kernels").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            is_ours = isinstance(node, ast.ImportFrom) and node.module.startswith(("octile.op", "octile.runtime"))
            if is_ours and any(alias.name.isupper() for alias in node.names):
                assert node.module.removeprefix("octile.").replace(".", "/") + ".py" in sources.OTHER_SOURCES, file
