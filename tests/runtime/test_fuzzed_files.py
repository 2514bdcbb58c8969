"""Whatever a manifest, a trace or a kernel's file holds, reading it gives a result, a ValueError or a warned miss."""

import hashlib
import json
import os
import random
import sys
import warnings
from itertools import islice

import pytest
import torch
from runtime.write_version1 import read_fixture
from support import common_calls
from support.fake_driver import FakeDriver
from support.gradients import backward_call
from support.machine import HAS_GPU, thorough_case
from support.mutations import damaged, outcomes, spoiled
from support.packs import X, edit_json, make_pack, requests_of, traced, two_launches

import octile
from octile.cli._calls import on_random_inputs, plan
from octile.runtime.calls import to_json
from octile.runtime.compile.binary import Binary, Descriptor, parse_binary
from octile.runtime.files import MOST_JSON_BYTES
from octile.runtime.gpu import NAMED
from octile.runtime.kernel import Kernel
from octile.runtime.launch.launcher import DriverKernel
from octile.runtime.packs import examples, loaded
from octile.runtime.packs.pack import MANIFEST, MOST_KERNEL_BYTES, new_entry, read_pack
from octile.runtime.packs.requests import Requests, read_packs_calls, read_trace
from octile.runtime.packs.version1.guesses import MOST_KERNELS

SEEDS = range(300)
HOPPER = NAMED["sm_90"]
BINARY = Binary("entry", 128, 4096, True, False, "TQiqfdC", (Descriptor((1, 64, 64), 3),), b"code\n" * 9)


def attention():
    q = X.view(1, 4, 4, 64)
    return octile.attention(q, q, q, softcap=2.0, quant=octile.Quant(torch.int8))


def with_checksum(body):
    """A file that only its contents can give away, as a faulty writer would leave it."""
    return BINARY.to_bytes().partition(b"\n")[0] + b"\n" + hashlib.sha256(body).digest() + body


def read_for_building(path, read=read_trace):
    """All that `octile build` does with a file before it compiles. Only a few of each guess's calls are planned."""
    saved, requests = read(path), Requests(plan)
    for call, gpu in saved.calls:
        str(call)
        requests.add(call, gpu)
    for guess in saved.guesses:
        searches = [islice(search, 2) for search in guess.searches]
        requests.add_guess(guess._replace(calls=guess.calls[:2], forced=guess.forced[:2], searches=searches), HOPPER)
    json.dumps([to_json(*each) for each in requests.sample])
    return "read"


def write_version_1(path, kernels):
    path.write_text(json.dumps({"format": "octile-trace", "version": 1, "kernels": kernels}))
    return path


def test_manifest(tmp_path):
    (request, *_) = requests = requests_of(two_launches)
    manifest = make_pack(tmp_path / "pack", requests) / MANIFEST
    sound = manifest.read_bytes()

    def read(seed):
        manifest.write_bytes(spoiled(seed, sound))
        pack = read_pack(manifest.parent)
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            hit = loaded.LoadedPacks((pack,)).load(request.name, request.key, request.arch, lambda binary: binary.code)
        assert hit or warned or request.key not in pack.entries
        return "hit" if hit else "miss"

    assert outcomes(read, SEEDS) == {"hit", "miss", "refused"}


def test_an_entry_that_names_another_kernels_file_is_damaged(tmp_path):
    edit_json(path := make_pack(tmp_path / "pack", requests_of(two_launches)), arguments="QQi")
    pack = read_pack(path)
    assert {pack.state(entry) for entry in pack.entries.values()} == {"damaged"}


def merge():
    return octile.merge_attention([X.view(4, 4, 64)] * 2, [torch.ones(4, 4)] * 2)


def backward():
    q = X.view(1, 4, 4, 64)
    return backward_call(q, q, q, dropout=octile.Dropout(0.1, seed=1), window=(2, 0))()


OTHER_OPERANDS = (
    *(common_calls.attention_in_blocks, common_calls.attention_with_a_tree, common_calls.paged_decode_with_hadamard),
    *(
        common_calls.gated_gemm,
        common_calls.gated_quantize,
        common_calls.gemm_of_4_bit_experts,
        common_calls.grouped_gemm,
    ),
)


def example(described):
    return pytest.param(lambda: on_random_inputs(described.call, X.device)(), id=described.name)


@pytest.mark.parametrize(
    "call",
    [
        *(attention, two_launches, merge, backward),
        example(examples.linear_in("int4", 3, 128, 256)),
        *(example(examples.experts(examples.Layer(4, 2, 128, 128), format, 5)) for format in ("block fp8", "mxfp4")),
        example(examples.routing(examples.Layer(4, 2, 128, 128), torch.float32, 5, groups=(2, 1))),
        example(examples.latent(torch.int8, 16, examples.Step((1, 3), 40), sparse=True)),
        example(examples.latent_write(torch.int8, 16, rotating=True)),
        *(thorough_case(lambda make=make: make()(), id=make.__name__) for make in OTHER_OPERANDS),
    ],
)
def test_trace(tmp_path, call):
    traced(call).save(path := tmp_path / "trace.json")
    sound = path.read_bytes()

    def read(seed):
        path.write_bytes(spoiled(seed, sound))
        return read_for_building(path)

    assert outcomes(read, SEEDS) == {"read", "refused"}


def test_a_packs_calls(tmp_path):
    manifest = make_pack(tmp_path / "pack", requests_of(two_launches)) / MANIFEST
    sound = manifest.read_bytes()

    def read(seed):
        manifest.write_bytes(spoiled(seed, sound))
        return read_for_building(manifest.parent, read_packs_calls)

    assert outcomes(read, SEEDS) == {"read", "refused"}


def test_version_1_traces_of_every_operation(tmp_path):
    cases = [case["kernels"] for case in read_fixture() if case["source"] == "launches"]

    def read(seed):
        path = write_version_1(tmp_path / "trace.json", cases[seed % len(cases)])
        path.write_bytes(spoiled(seed, path.read_bytes()))
        return read_for_building(path)

    assert outcomes(read, range(600)) == {"read", "refused"}


@pytest.mark.parametrize(
    "change",
    [
        {"function": "load_kernels", "arguments": {}},
        {"function": "support", "arguments": {}},
        {"function": "PagedCache.empty"},
        {"function": "wave.open"},
        {"arguments": {"x": {"type": "trace"}}},
        {"arguments": {"x": {"type": "wave.Wave_read", "f": "x"}}},
        {"arguments": {"x": {"type": "hook", "name": "wave.open", "hash": "wave.open"}}},
    ],
    ids=str,
)
def test_a_call_can_name_nothing_but_an_operation_and_its_operands(tmp_path, change):
    traced(attention).save(path := tmp_path / "trace.json")
    document, modules = json.loads(path.read_bytes()), set(sys.modules)
    path.write_text(json.dumps(document | {"calls": [document["calls"][0] | change]}))
    with pytest.raises(ValueError, match="this Octile has no"):
        read_for_building(path)
    assert set(sys.modules) == modules


def test_a_few_bytes_cannot_ask_for_endless_work(tmp_path):
    traced(merge).save(path := tmp_path / "trace.json")
    document = json.loads(path.read_bytes())
    arguments = document["calls"][0]["arguments"]
    part = arguments["outs"][0]
    for outs, message in [(part | {"shape": [2**40, 1, 1]}, "must be a list"), ([part] * 4097, "length of a list")]:
        arguments["outs"] = outs
        path.write_text(json.dumps(document))
        with pytest.raises(ValueError, match=message):
            read_for_building(path)
    with pytest.raises(ValueError, match=f"at most {MOST_KERNELS}"):
        read_trace(write_version_1(path, [{}] * (MOST_KERNELS + 1)))


@pytest.mark.parametrize("version", [1, 2])
def test_nests_of_any_depth(tmp_path, version):
    """They are refused as they are read: each later step has its own limit, which varies with Python's release."""
    traced(attention).save(path := tmp_path / "trace.json")
    if version == 1:
        write_version_1(path, read_fixture()[0]["kernels"])
    sound, limit = path.read_text(), sys.getrecursionlimit()
    for depth in (64, limit // 2, limit - 1, limit, 2 * limit, 100 * limit):
        path.write_text(sound.replace('"int"' if version == 1 else "2.0", '["tuple", ' * depth + "0" + "]" * depth))
        with pytest.raises(ValueError, match="not a saved trace"):
            read_trace(path)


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
    path = make_pack(tmp_path / "pack", requests_of(two_launches))
    pack = read_pack(path)
    entry, *_ = pack.entries.values()
    os.truncate(path / entry.file, MOST_KERNEL_BYTES + 1)
    os.truncate(path / MANIFEST, MOST_JSON_BYTES + 1)
    monkeypatch.setattr(type(path), "read_bytes", lambda path: pytest.fail(f"{path} was read"))
    for read in (lambda: pack.binary(entry), lambda: read_pack(path), lambda: read_trace(path / MANIFEST)):
        with pytest.raises(ValueError, match="may have at most"):
            read()
    with pytest.raises(ValueError, match=f"at most {MOST_KERNEL_BYTES}"):
        new_entry("huge", entry.key, entry.arch, [], BINARY._replace(code=bytes(MOST_KERNEL_BYTES)), "3.6")
