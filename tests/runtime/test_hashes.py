"""The hashes of kernel specs, hooks and source files cover all that decides a binary, and little else."""

import ast
import shutil
from pathlib import Path

import pytest
import torch
from support.hooks import plus_1001, tl, triton
from support.packs import X, make_pack, norm, requests_of

import octile
from octile.cli._calls import plan
from octile.cli._doctor import _one_of_each
from octile.runtime.compile import compiler
from octile.runtime.compile.hook_hash import hook_hash
from octile.runtime.compile.sources import COMPILER_SOURCES, Sources, sources
from octile.runtime.compile.spec import key_of
from octile.runtime.gpu import NAMED
from octile.runtime.packs.pack import read_pack

PACKAGE = Path(octile.__file__).parent


def test_key_depends_on_the_architecture_but_not_on_the_card_or_on_triton(monkeypatch):
    (request,) = requests_of(norm)
    monkeypatch.setattr(triton, "__version__", "9.9.9")
    ((kernel, kinds, _),) = plan(request.call, NAMED["sm_90"]._replace(sms=78, l2_bytes=60 << 20))
    assert key_of(kernel, kinds, "sm_90") == request.key != key_of(kernel, kinds, "sm_100")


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


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(PACKAGE, tmp_path / "octile", ignore=shutil.ignore_patterns("__pycache__")))


def edit(package, module):
    with (package.parent / f"{module.replace('.', '/')}.py").open("a") as file:
        file.write("# edited\n")


def test_source_hashes_ignore_line_endings_paths_and_other_code(copy):
    for file in copy.rglob("*.py"):
        file.write_bytes(file.read_bytes().replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"))
    edit(copy, "octile.runtime.trace")
    assert Sources(copy).hashes == sources().hashes


@pytest.mark.parametrize("name", COMPILER_SOURCES)
def test_an_edit_to_the_compiler_changes_every_hash(copy, name):
    edit(copy, f"octile.{name.removesuffix('.py')}")
    assert not Sources(copy).known & sources().known


def attend():
    return octile.attention(*[X.view(1, 4, 4, 64)] * 3)


FAMILIES = {"attention": attend, "gemm": lambda: octile.gemm(X, X.new_ones(256, 256).T), "rows": norm}


@pytest.mark.parametrize("edited", FAMILIES)
def test_an_edit_to_one_family_spares_the_others_in_packs_and_in_the_disk_cache(copy, tmp_path, monkeypatch, edited):
    requests = {name: requests_of(call)[0] for name, call in FAMILIES.items()}
    pack = read_pack(make_pack(tmp_path / "pack", list(requests.values())))

    def cache_keys():
        return {name: compiler.Source(*request[:3]).key() for name, request in requests.items()}

    before = cache_keys()
    edit(copy, requests[edited].kernel.function.__module__)
    for module in ("compile.compiler", "packs.pack"):
        monkeypatch.setattr(f"octile.runtime.{module}.sources", lambda changed=Sources(copy): changed)  # noqa: B008
    assert [name for name, key in cache_keys().items() if key != before[name]] == [edited]
    assert [name for name, request in requests.items() if pack.state(pack.entries[request.key]) != "ok"] == [edited]


def test_a_function_that_a_launch_passes_in_is_covered(copy):
    """The kernel's own module need not import it."""
    (request,) = requests_of(lambda: octile.quantize(X, octile.Quant(torch.int8), activation="gelu"))
    (activation,) = (value for value in constants_in(request.kinds) if isinstance(value, triton.JITFunction))
    edit(copy, activation.__module__)
    assert Sources(copy).hashes_of(*request[:2]) != sources().hashes_of(*request[:2])


def constants_in(kinds):
    for kind in kinds:
        yield from constants_in(kind) if isinstance(kind, tuple) else [getattr(kind, "value", None)]


def functions_called_by(function, seen):
    """The jit functions and classes that Triton would find by name, however indirectly."""
    source = getattr(function, "fn", None)
    if function in seen or not getattr(function, "__module__", "").startswith("octile."):
        return
    seen.add(function)
    for name in source.__code__.co_names if source else ():
        if callable(value := source.__globals__.get(name)):
            functions_called_by(value, seen)


def test_each_kernels_hash_covers_the_functions_that_it_calls():
    for example in _one_of_each():
        for kernel, _, _ in plan(example.call, NAMED["sm_90"]):
            functions_called_by(kernel.function, called := set())
            assert {each.__module__ for each in called} <= sources().closures[kernel.function.__module__]


@pytest.mark.parametrize(
    "statement",
    [
        "import octile.kernels.new.b",
        "import os, octile.kernels.new.b as b",
        "from octile.kernels.new.b import x",
        "from octile.kernels.new import a, b as c",
        "from octile.kernels.new import (  # a (long) list\n    a,\n    b,\n)",
        "from octile.kernels.new import a, \\\n    b",
        "from . import b",
        "from ..new.b import x",
        "def later():\n    from .b import x",
    ],
)
def test_every_form_of_import_is_followed(tmp_path, statement):
    shutil.copytree(PACKAGE / "runtime", tmp_path / "runtime", ignore=shutil.ignore_patterns("__pycache__"))
    (folder := tmp_path / "kernels" / "new").mkdir(parents=True)
    for name, text in {"__init__": "", "a": statement, "b": "from . import c", "c": "", "d": ""}.items():
        (folder / f"{name}.py").write_text(text)
    closure = Sources(tmp_path).closures["octile.kernels.new.a"]
    assert sorted(module.rpartition(".")[2] for module in closure) == ["a", "b", "c", "new"]


def test_source_hash_covers_every_constant_that_kernels_import():
    for file in (PACKAGE / "kernels").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            is_ours = isinstance(node, ast.ImportFrom) and node.module.startswith(("octile.op", "octile.runtime"))
            if is_ours and any(alias.name.isupper() for alias in node.names):
                assert node.module.removeprefix("octile.").replace(".", "/") + ".py" in COMPILER_SOURCES, file
