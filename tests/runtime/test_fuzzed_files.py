"""Whatever a manifest, a trace or a kernel's file holds, reading it gives a result, a ValueError or a warned miss."""

import hashlib
import json
import os
import random
import sys
import warnings

import pytest
import torch
from support.fake_driver import FakeDriver
from support.machine import HAS_GPU
from support.mutations import damaged, outcomes, spoiled
from support.packs import X, edit_json, make_pack, orders_of, traced, two_launches

import octile
from octile.runtime.compile import builder
from octile.runtime.compile.binary import Binary, Descriptor, parse_binary
from octile.runtime.compile.spec import follow, hooks_in
from octile.runtime.files import MOST_JSON_BYTES
from octile.runtime.kernel import Kernel
from octile.runtime.launch.launcher import DriverKernel
from octile.runtime.packs import loaded
from octile.runtime.packs.pack import MANIFEST, MOST_KERNEL_BYTES, new_entry, read_pack
from octile.runtime.packs.requests import read_orders

SEEDS = range(300)
BINARY = Binary("entry", 128, 4096, True, False, "TQiqfdC", (Descriptor((1, 64, 64), 3),), b"code\n" * 9)


def attention():
    q = X.view(1, 4, 4, 64)
    return octile.attention(q, q, q, softcap=2.0, quant=octile.Quant(torch.int8))


def with_checksum(body):
    """A file that only its contents can give away, as a faulty writer would leave it."""
    return BINARY.to_bytes().partition(b"\n")[0] + b"\n" + hashlib.sha256(body).digest() + body


def read_for_building(path):
    """All that `octile build` does with a trace before it compiles."""
    for order in read_orders(path):
        assert len(order.key) == 64
        list(hooks_in(order.recipe))
        builder._source(order, ())
    return "read"


def test_manifest(tmp_path):
    (order, *_) = orders = orders_of(two_launches)
    manifest = make_pack(tmp_path / "pack", orders) / MANIFEST
    sound = manifest.read_bytes()

    def read(seed):
        manifest.write_bytes(spoiled(seed, sound))
        pack = read_pack(manifest.parent)
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            hit = loaded.LoadedPacks((pack,)).load(order.name, order.key, order.arch, lambda binary: binary.code)
        assert hit or warned or order.key not in pack.entries
        return "hit" if hit else "miss"

    assert outcomes(read, SEEDS) == {"hit", "miss", "refused"}


def test_an_entry_that_names_another_kernels_file_is_damaged(tmp_path):
    edit_json(path := make_pack(tmp_path / "pack", orders_of(two_launches)), arguments="QQi")
    pack = read_pack(path)
    assert {pack.state(entry) for entry in pack.entries.values()} == {"damaged"}


def test_trace(tmp_path):
    traced(attention).save(path := tmp_path / "trace.json")
    sound = path.read_bytes()

    def read(seed):
        path.write_bytes(spoiled(seed, sound))
        return read_for_building(path)

    assert outcomes(read, SEEDS) == {"read", "refused"}


def test_a_function_where_a_tuple_or_its_class_belongs():
    """Walking a jit function would fill the memory."""
    order, *_ = orders_of(two_launches)
    kernel = order.recipe["function"]
    for change in ({"config": kernel}, {"arguments": kernel}, {"arguments": ["tuple", [kernel]]}, {"warps": kernel}):
        with pytest.raises(ValueError, match="cannot be read"):
            follow(order.name, order.recipe | change, {})


def test_recipes_nested_to_any_depth(tmp_path):
    """They are refused as they are read: each later step has its own limit, which varies with Python's release."""
    traced(attention).save(path := tmp_path / "trace.json")
    edit_json(path, recipe={"arguments": "here"})
    sound, limit = path.read_text(), sys.getrecursionlimit()
    for depth in (64, limit // 2, limit - 1, limit, 2 * limit, 100 * limit):
        path.write_text(sound.replace('"here"', "[" * depth + "]" * depth))
        with pytest.raises(ValueError, match="not a saved trace"):
            read_orders(path)


def test_any_damage_to_a_kernels_file_is_noticed():
    sound = BINARY.to_bytes()
    assert parse_binary(sound) == BINARY
    for seed in SEEDS:
        data = damaged(random.Random(seed), sound)
        assert data == sound or parse_binary(data) is None, f"seed {seed}"


@pytest.mark.skipif(HAS_GPU, reason="the fake driver is for a process that runs no kernels")
def test_a_kernels_header_under_a_right_checksum_is_a_miss_or_loads(monkeypatch):
    FakeDriver.forget()
    monkeypatch.setattr(FakeDriver, "cuModuleGetFunction", lambda fake, module, entry: fake._in_context(0))
    FakeDriver(monkeypatch)

    def read(seed):
        header = spoiled(seed, json.dumps(BINARY[:-1]).encode())
        binary = parse_binary(with_checksum(header + b"\n" + BINARY.code))
        return "miss" if binary is None else type(DriverKernel(Kernel("any", None, (), 4), binary, 0)).__name__

    try:
        assert outcomes(read, SEEDS) == {"miss", "DriverKernel"}  # the disk cache expects not even a ValueError
    finally:
        FakeDriver.forget()


def test_a_path_that_cannot_be_examined(tmp_path):
    with pytest.raises(ValueError, match=r"cannot read|is missing"):
        read_pack(tmp_path / ("x" * 5000))


def test_files_past_their_limits_are_refused_unread(tmp_path, monkeypatch):
    path = make_pack(tmp_path / "pack", orders_of(two_launches))
    pack = read_pack(path)
    entry, *_ = pack.entries.values()
    os.truncate(path / entry.file, MOST_KERNEL_BYTES + 1)
    os.truncate(path / MANIFEST, MOST_JSON_BYTES + 1)
    monkeypatch.setattr(type(path), "read_bytes", lambda path: pytest.fail(f"{path} was read"))
    for read in (lambda: pack.binary(entry), lambda: read_pack(path), lambda: read_orders(path / MANIFEST)):
        with pytest.raises(ValueError, match="may have at most"):
            read()
    with pytest.raises(ValueError, match=f"at most {MOST_KERNEL_BYTES}"):
        new_entry("huge", entry.key, entry.arch, {}, BINARY._replace(code=bytes(MOST_KERNEL_BYTES)), "3.6")
