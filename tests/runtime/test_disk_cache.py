"""The kernel cache, when it is cold, contended, damaged or unwritable."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import pytest
from support.attention import attend, batched_qkv
from support.tolerance import assert_same_bits

from octile.runtime.compile.binary import Binary, Descriptor
from octile.runtime.compile.disk_cache import cached

BINARY = Binary("entry", 128, 1024, True, False, "TQiC", (Descriptor((1, 64, 64), 3),), b"\n\x00code" * 100_000)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OCTILE_CACHE", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def build():
    return BINARY


def must_not_build():
    pytest.fail("the entry should have been a hit")


def test_second_look_up_is_a_hit():
    assert cached("key", build) == cached("key", must_not_build) == BINARY


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:20], lambda data: data[:-1], lambda data: data[:999] + b"?" + data[1000:]],
    ids=["empty", "cut in the header", "cut in the code", "one byte changed"],
)
def test_damaged_entry_is_a_miss_and_is_replaced(folder, damage):
    cached("key", build)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    rebuilt = BINARY._replace(entry="rebuilt")
    assert cached("key", lambda: rebuilt) == cached("key", must_not_build) == rebuilt


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    "pool",
    [ThreadPoolExecutor, partial(ProcessPoolExecutor, mp_context=multiprocessing.get_context("fork"))],
    ids=["threads", "processes"],
)
def test_eight_first_calls_at_once(folder, pool):
    with pool(8) as workers:
        assert list(workers.map(cached, ["key"] * 8, [build] * 8)) == [BINARY] * 8
    assert [entry.name for entry in folder.iterdir()] == ["key.kernel"]


def test_unwritable_folder_warns_and_still_gives_the_kernel(folder):
    folder.write_text("a file is in the way")
    with pytest.warns(UserWarning, match="OCTILE_CACHE"):
        assert cached("key", build) == BINARY


def test_eight_threads_launch_from_a_cold_then_a_damaged_cache(gpu_backend, folder, monkeypatch):
    qkv = batched_qkv(200, 200)
    results = []
    for _ in ("cold", "damaged"):
        monkeypatch.setattr("octile.runtime.launch.registry._loaded", {})
        with ThreadPoolExecutor(8) as threads:
            results += threads.map(lambda _: attend(*qkv, gpu_backend), range(8))
        for entry in folder.glob("*.kernel"):
            entry.write_bytes(entry.read_bytes()[:1000])
    assert results[0][0].isfinite().all()
    for result in results:
        assert_same_bits(result, results[0])
