"""Loading kernels from packs: hits, every kind of miss, and strict mode."""

import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
from support.packs import edit_json, make_pack, norm, requests_of, two_launches

import octile
from octile.ops.core import plan_cache
from octile.ops.core.packs import load_from_environment
from octile.runtime.files import MOST_JSON_BYTES
from octile.runtime.launch import registry
from octile.runtime.packs import loaded
from octile.runtime.packs.pack import MANIFEST, MOST_KERNEL_BYTES, read_pack

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def pack(tmp_path):
    return make_pack(tmp_path / "pack", requests_of(norm, two_launches))


def each_file(change):
    return lambda pack: [change(file) for file in pack.glob("*.kernel")]


def swap_files(pack):
    files = list(pack.glob("*.kernel"))
    contents = [file.read_bytes() for file in files]
    for file, content in zip(files, contents[1:] + contents[:1], strict=True):
        file.write_bytes(content)


FAULTS = {
    "stale": (lambda pack: edit_json(pack, sources=["0" * 64]), "is stale"),
    "cut short": (each_file(lambda file: file.write_bytes(file.read_bytes()[:-1])), "does not match its checksum"),
    "swapped": (swap_files, "does not match its checksum"),
    "deleted": (each_file(Path.unlink), "No such file"),
    "huge": (each_file(lambda file: os.truncate(file, MOST_KERNEL_BYTES + 1)), "may have at most"),
    "other GPU": (lambda pack: make_pack(pack, requests_of(norm, arch="sm_80")), "for sm_80, and this GPU is sm_90"),
}


def test_hit_compiles_nothing(pack, launched, monkeypatch):
    monkeypatch.setattr(registry, "Source", None)
    octile.load_kernels(pack)
    norm(), two_launches()
    assert launched == ["pack"] * 3


def test_miss_compiles_in_silence(tmp_path, launched):
    requests = requests_of(norm) + requests_of(two_launches, arch="sm_80")
    octile.load_kernels(make_pack(tmp_path / "pack", requests))
    norm(), two_launches()
    assert launched == ["pack", "compiled", "compiled"]


@pytest.mark.parametrize(("spoil", "message"), FAULTS.values(), ids=FAULTS)
def test_unsound_entries_are_misses_with_one_warning(pack, launched, spoil, message):
    spoil(pack)
    octile.load_kernels(pack)
    assert not octile.support(norm).precompiled
    with pytest.warns(UserWarning, match=message) as caught:
        norm(), two_launches()
    assert (len(caught), launched) == (1, ["compiled"] * 3)


def test_kernel_that_the_driver_refuses_comes_from_the_next_pack(pack, tmp_path, launched):
    octile.load_kernels(make_pack(tmp_path / "too-new", requests_of(norm, two_launches)), pack, strict=True)
    with pytest.warns(UserWarning, match="Triton 3.0.0, which does not load.*INVALID_IMAGE") as caught:
        norm(), two_launches()
    assert (len(caught), launched) == (1, ["pack"] * 3)


def test_one_pack_for_each_architecture(pack, tmp_path, launched):
    octile.load_kernels(make_pack(tmp_path / "ampere", requests_of(norm, arch="sm_80")), pack)
    norm()
    assert launched == ["pack"]


def test_strict_mode_names_the_kernel_before_any_launch(tmp_path, launched):
    first, second = requests_of(two_launches)
    two_launches()  # which fills the disk cache
    launched.clear(), registry._loaded.clear(), plan_cache.cache.clear()
    octile.load_kernels(make_pack(tmp_path / "pack", [first]), strict=True)
    with pytest.raises(RuntimeError, match=f"Strict mode: the kernel {second.name} for sm_90 is in none"):
        two_launches()
    assert launched == []
    octile.load_kernels()
    two_launches()
    assert launched == ["pack", "compiled"]


def test_strict_mode_gives_the_cause_every_time(pack, launched):
    edit_json(pack, sources=["old"])
    octile.load_kernels(pack, strict=True)
    with pytest.warns(UserWarning, match="is stale"), pytest.raises(RuntimeError, match="is stale"):
        norm()
    with pytest.raises(RuntimeError, match="is stale"):
        norm()


def test_loaded_kernels_stay(pack, launched):
    norm()
    octile.load_kernels(strict=True)
    norm()
    octile.load_kernels(pack)
    norm(), two_launches()
    assert launched == ["compiled"] * 3 + ["pack"] * 2


def test_eight_threads_load_and_launch_at_once(pack, launched, monkeypatch):
    loads, load = [], registry._load_binary
    monkeypatch.setattr(registry, "_load_binary", lambda *arguments: loads.append(1) or load(*arguments))
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda _: (octile.load_kernels(pack, strict=True), two_launches()), range(8)))
    assert (len(loaded.current.packs), len(loads), launched) == (1, 2, ["pack"] * 16)


def test_environment(pack, launched, monkeypatch):
    monkeypatch.setenv("OCTILE_KERNELS", os.pathsep.join(("", f"{pack}-missing", str(pack))))
    monkeypatch.setenv("OCTILE_STRICT", "1")
    with pytest.warns(UserWarning, match="OCTILE_KERNELS: .*missing is not a kernel pack"):
        load_from_environment()
    octile.load_kernels(strict=False)
    norm()
    assert (launched, loaded.current.strict) == (["pack"], True)


FIRST_CALL = """
import sys, torch, octile
from octile.runtime import gpu
from octile.runtime.launch import registry
assert not torch.cuda.is_initialized()
gpu._installed, registry._load_binary = lambda device: gpu.NAMED["sm_90"], lambda *_: lambda *_: None
x, modules = torch.ones(4, 256, dtype=torch.float16), set(sys.modules)
octile.rms_norm(x, x[0])
assert set(sys.modules) == modules and "torch._dynamo" not in modules, set(sys.modules) - modules
"""


def test_first_call_of_a_new_process_imports_nothing(pack):
    environment = os.environ | {"OCTILE_KERNELS": str(pack), "OCTILE_STRICT": "1"}
    child = subprocess.run([sys.executable, "-c", FIRST_CALL], env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr


def rewrite(change):
    return lambda pack: (pack / MANIFEST).write_text(change((pack / MANIFEST).read_text()))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda pack: (pack / MANIFEST).unlink(), "it has no manifest.json"),
        (rewrite(lambda text: text[:500]), "is not the manifest of a kernel pack"),
        (rewrite(lambda text: "[" * 100_000), "is not the manifest of a kernel pack"),
        (rewrite(lambda text: text.replace('"version": 2', '"version": 3')), "version 3, and this Octile reads"),
        (rewrite(lambda text: text.replace("octile-pack", "octile-trace")), "its format is 'octile-trace'"),
        (lambda pack: os.truncate(pack / MANIFEST, MOST_JSON_BYTES + 1), "may have at most"),
        (lambda pack: edit_json(pack, checksum="../outside"), "must be 64 hexadecimal digits"),
        (lambda pack: edit_json(pack, sources=[[]]), "must be strings"),
        (lambda pack: edit_json(pack, threads="many"), "'threads' is 'many', but must be of type int"),
    ],
)
def test_bad_manifest_changes_nothing(pack, tmp_path, empty_runtime, spoil, message):
    spoil(pack)
    with pytest.raises(ValueError, match=message):
        octile.load_kernels(make_pack(tmp_path / "good", requests_of(norm)), pack, strict=True)
    assert loaded.current == loaded.LoadedPacks()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_manifest_as_an_editor_saves_it(pack, encoding):
    entries, manifest = read_pack(pack).entries, pack / MANIFEST
    text = json.dumps(json.loads(manifest.read_bytes()), indent=2, sort_keys=True)
    manifest.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_pack(pack).entries == entries


def test_replacing_a_pack_keeps_other_files(pack):
    (pack / "notes.txt").write_text("mine")
    (entry,) = read_pack(make_pack(pack, requests_of(norm))).entries.values()
    assert {file.name for file in pack.iterdir()} == {MANIFEST, entry.file, "notes.txt"}


@pytest.mark.parametrize("name", ["pack", "new"])
def test_interrupted_write_leaves_things_as_they_were(pack, tmp_path, monkeypatch, name):
    def interrupt(path, content):
        raise KeyboardInterrupt

    before = sorted(tmp_path.rglob("*")), read_pack(pack).entries
    monkeypatch.setattr("octile.runtime.files.write_whole", interrupt)
    with pytest.raises(KeyboardInterrupt):
        make_pack(tmp_path / name, requests_of(norm, arch="sm_80"))
    assert (sorted(tmp_path.rglob("*")), read_pack(pack).entries) == before


@pytest.mark.parametrize("name", ["pack", "empty"])
def test_interrupted_filling_leaves_things_as_they_were(pack, tmp_path, monkeypatch, name):
    def replace(draft, target):
        if target == tmp_path / name / MANIFEST:
            raise KeyboardInterrupt
        os.replace(draft, target)

    (tmp_path / "empty").mkdir()
    before = sorted(tmp_path.rglob("*")), read_pack(pack).entries
    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(KeyboardInterrupt):
        make_pack(tmp_path / name, requests_of(norm) + requests_of(norm, arch="sm_80"))
    assert (sorted(tmp_path.rglob("*")), read_pack(pack).entries) == before


def test_the_working_folder_is_filled_and_modes_are_kept(tmp_path, monkeypatch):
    folder = tmp_path / "private"
    folder.mkdir(0o700)
    monkeypatch.chdir(folder)
    before = folder.stat()
    for file in make_pack(Path(), requests_of(norm)).iterdir():
        file.chmod(0o600)
    assert [file.stat().st_mode & 0o777 for file in make_pack(Path(), requests_of(norm)).iterdir()] == [0o600] * 2
    assert (folder.stat().st_ino, folder.stat().st_mode) == (before.st_ino, before.st_mode)


def test_a_copy_by_hard_links_is_not_changed(pack, tmp_path):
    copy = shutil.copytree(pack, tmp_path / "copy", copy_function=os.link)
    make_pack(pack, requests_of(norm, arch="sm_80"))
    assert_sound(copy, kernels=3)


def assert_sound(path, kernels):
    pack = read_pack(path)
    assert list(map(pack.state, pack.entries.values())) == ["ok"] * kernels
    assert {file.name for file in path.iterdir()} == {MANIFEST, *(entry.file for entry in pack.entries.values())}


@pytest.mark.parametrize("name", ["pack", "empty", "new"])
@pytest.mark.parametrize("step", ["before", "after"])
def test_a_second_build_in_the_middle_of_the_first(pack, tmp_path, monkeypatch, name, step):
    """The first pauses as it publishes, long enough for a second one that is not kept out to finish."""
    path, first, second, started = tmp_path / name, requests_of(norm, arch="sm_80"), requests_of(norm), []

    def move(draft, target):
        is_last = target in (path, path / MANIFEST) and threading.current_thread() is threading.main_thread()
        if is_last and step == "before":
            interrupt()
        os.replace(draft, target)
        if is_last:
            interrupt()

    def interrupt():
        if not started:
            started.append(other.submit(make_pack, path, second))
            wait(started, timeout=0.2)

    (tmp_path / "empty").mkdir()
    monkeypatch.setattr(Path, "replace", move)
    monkeypatch.setattr(Path, "rename", move)
    with ThreadPoolExecutor(1) as other:
        make_pack(path, first)
        started[0].result()
    assert_sound(path, kernels=1)
