"""The scripts in tools/, on one small kernel."""

import hashlib
import json
import re
import shutil
import subprocess
import sys

import pytest
import torch

pytest.importorskip("triton")

import compare_sass
import fill_cache
import sass
from building import ToolError, save_trace

from octile import rms_norm
from octile.bench.harness.suite import Case, Group, Suite, Trial
from octile.runtime.arguments import flatten
from octile.runtime.compile.compiler import Source
from octile.runtime.compile.disk_cache import look_up
from octile.runtime.gpu import NAMED
from octile.runtime.offline import dry_run
from octile.runtime.packs import examples
from octile.runtime.packs.presets import PRESETS


def norm():
    x = torch.empty(4, 64, dtype=torch.bfloat16, device="meta")
    return rms_norm(x, x[0])


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    path = tmp_path_factory.mktemp("trace") / "trace.json"
    save_trace([norm], "sm_90", path)
    return path


@pytest.fixture(scope="module")
def pack(trace):
    command = [sys.executable, "-m", "octile", "build", trace.parent / "pack", "--arch=sm_90", f"--trace={trace}"]
    subprocess.run(command, check=True)
    return trace.parent / "pack"


def pack_of(folder, *kernels):
    folder.mkdir()
    entries = []
    for name, arch, binary in kernels:
        checksum = hashlib.sha256(binary.to_bytes()).hexdigest()
        (folder / f"{checksum}.kernel").write_bytes(binary.to_bytes())
        entries.append({"name": name, "arch": arch, "checksum": checksum})
    (folder / "manifest.json").write_text(json.dumps({"version": 99, "kernels": entries}))
    return str(folder)


def test_sass_prints_resources_and_instructions(pack, capsys):
    assert sass.main(["*norm*", f"--pack={pack}"]) == 0
    heading, *lines = capsys.readouterr().out.splitlines()
    assert re.search(rf"\(sm_90\): \d+ threads, [1-9]\d* registers, .* 0 spill loads, {len(lines)} instr", heading)
    assert any("EXIT" in line for line in lines)


def test_spills_are_counted(pack):
    (kernel,) = sass.read_pack(pack)
    code = ["STL.64 [R1], R2", "@P0 LDL R3, [R1]", "LDL.LU R4, [R1+0x4]", "LDG.E R5, desc[UR4][R2.64]"]
    assert sass.resources(kernel.binary, code).endswith("1 spill stores, 2 spill loads")


def test_only_the_matching_kernels_of_a_preset_are_compiled(monkeypatch, tmp_path, capsys):
    preset = [examples.rows("rms_norm", torch.bfloat16, 64), examples.linear(torch.bfloat16, 128, 128, 128)]
    monkeypatch.setitem(PRESETS, "encoder", lambda has_e4m3: iter(preset))
    monkeypatch.setenv("OCTILE_CACHE", str(tmp_path))
    assert sass.main(["*norm*", "--preset=encoder", "--summary"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == len(list(tmp_path.iterdir())) == 1
    with pytest.raises(ToolError, match="no kernel's name matches 'absent'"):
        sass.main(["absent", "--preset=encoder"])


def test_the_released_pack_is_read():
    """The fixture has the file of only one of its kernels."""
    (kernel,) = sass.read_pack(compare_sass.ROOT / "tests/release/files/0.1.0/pack", "rms_norm_portable_fp16_16x256")
    assert sass.instructions(kernel.binary)


def test_a_damaged_or_missing_pack_is_named(pack, tmp_path):
    copy = shutil.copytree(pack, tmp_path / "pack")
    next(copy.glob("*.kernel")).write_bytes(b"")
    with pytest.raises(ToolError, match="is damaged"):
        sass.read_pack(copy)
    with pytest.raises(ToolError, match="cannot read the pack"):
        sass.read_pack(tmp_path)


def test_kernels_are_compared_as_sets_without_their_entry_names(pack, tmp_path, capsys):
    (kernel,) = sass.read_pack(pack)
    entry, code = kernel.binary.entry, kernel.binary.code
    other = "x" * len(entry)
    renamed = kernel._replace(
        binary=kernel.binary._replace(entry=other, code=code.replace(entry.encode(), other.encode()))
    )
    larger = kernel._replace(binary=kernel.binary._replace(shared_bytes=12_345))
    old = pack_of(tmp_path / "old", kernel, larger)
    assert compare_sass.main([old, pack_of(tmp_path / "same", larger, renamed, kernel)]) == 0
    assert capsys.readouterr().out == "1 of 1 names have the same SASS\n"
    assert compare_sass.main([old, pack_of(tmp_path / "new", renamed, kernel._replace(name="added"))]) == 1
    assert capsys.readouterr().out.splitlines() == [
        "added (sm_90): only in the new",
        f"{kernel.name} (sm_90): only in the old",
        "0 of 2 names have the same SASS",
    ]


@pytest.mark.thorough
def test_a_commit_is_built_by_its_own_source(trace, tmp_path, monkeypatch, capsys):
    """In the working tree, the compiler is told to fuse no multiplication with an addition."""
    shutil.copytree(compare_sass.ROOT / "src", tmp_path / "src", ignore=shutil.ignore_patterns("__pycache__"))
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in ("init -q", "add src", "commit -q --no-gpg-sign -m source"):
        subprocess.run([*git, *command.split()], check=True)
    compiler = tmp_path / "src/octile/runtime/compile/compiler.py"
    compiler.write_text(compiler.read_text().replace('"enable_fp_fusion": True', '"enable_fp_fusion": False'))
    monkeypatch.setattr(compare_sass, "ROOT", tmp_path)
    assert compare_sass.main(["HEAD", f"--trace={trace}"]) == 1
    assert re.search(r"^-.*FFMA", capsys.readouterr().out, re.MULTILINE)
    with pytest.raises(ToolError, match="neither a pack nor a commit"):
        compare_sass.main(["absent"])


def test_a_filled_cache_serves_any_card_of_the_architecture(monkeypatch, tmp_path, capsys):
    case = Case("norm", 1, 1, 1, lambda device: Trial(norm, {}, lambda _: 0.0))
    monkeypatch.setattr(fill_cache, "_SUITES", [Suite("small", "", [Group("norm", "", "µs", [case])])])
    assert fill_cache.main([str(tmp_path), "--suite=small"]) == 0
    assert "has 1 kernels, of which 1 are new" in capsys.readouterr().out
    card = NAMED["sm_90"]._replace(sms=114, l2_bytes=60 << 20, shared_bytes=200 << 10)
    with dry_run(card) as state:
        norm()
    (launch,) = state.launches
    monkeypatch.setenv("OCTILE_CACHE", str(tmp_path))
    assert look_up(Source(launch.kernel, flatten(launch.arguments, []), card).key())


def test_an_error_exits_with_status_2(tmp_path):
    command = [sys.executable, sass.__file__, "*", f"--pack={tmp_path}"]
    child = subprocess.run(command, capture_output=True, text=True, check=False)
    assert child.returncode == 2
    assert child.stderr.startswith("error: cannot read the pack")
