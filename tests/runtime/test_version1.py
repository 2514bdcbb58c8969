"""A version 1 trace, as 924abc7 wrote it, rebuilds to every kernel that the same calls launch today."""

import random
from functools import cache, partial

import pytest
import torch
from runtime.write_version1 import HOOK_MODULES, read_fixture
from support.machine import thorough_case

pytest.importorskip("triton")

from octile.cli import _calls
from octile.runtime.calls import from_json
from octile.runtime.compile.spec import key_of
from octile.runtime.gpu import NAMED
from octile.runtime.packs import examples
from octile.runtime.packs.requests import Requests
from octile.runtime.packs.version1.guesses import guess_calls

plan = cache(partial(_calls.plan, modules=HOOK_MODULES))
fixture = cache(read_fixture)


def rebuilt(records):
    requests = Requests(plan)
    faults = {each.kernel.name: requests.add_guess(each, NAMED[each.kernel.arch]) for each in guess_calls(records)}
    assert not any(faults.values()), {name: fault for name, fault in faults.items() if fault}
    return requests


def missing(requests, call, gpu):
    return [
        kernel.name for kernel, kinds, _ in plan(call, gpu) if key_of(kernel, kinds, gpu.label) not in requests.by_key
    ]


def cases_of(source, gemm):
    return [x for x in fixture() if x["source"] == source and (x["call"]["function"] == "gemm") == gemm]


each_group = pytest.mark.parametrize(
    ("source", "gemm"),
    [
        ("launches", False),
        ("features", False),
        *(thorough_case(source, False) for source in ("presets", "stress")),
        *(thorough_case(source, True) for source in ("launches", "features", "presets", "stress")),
    ],
)


@each_group
def test_a_trace_of_one_call(source, gemm):
    for case in cases_of(source, gemm):
        call, gpu = from_json(case["call"])
        assert not missing(rebuilt(case["kernels"]), call, gpu), call


@each_group
def test_a_trace_of_many_calls(source, gemm):
    """Version 1 does not say which kernels ran together. It has each binary once, under the first of its names."""
    cases, records = cases_of(source, gemm), {}
    for record in (record for case in cases for record in case["kernels"]):
        records.setdefault((record["arch"], str(record["recipe"])), record)
    requests = rebuilt(list(records.values()))
    for call, gpu in (from_json(case["call"]) for case in cases):
        assert not missing(requests, call, gpu), call


def rebuilt_preset(start):
    """From the first preset call that has a kernel whose name starts so."""
    cases = cases_of("presets", start.startswith("gemm"))
    return rebuilt(next(x["kernels"] for x in cases if any(each["name"].startswith(start) for each in x["kernels"])))


def test_one_gemm_kernel_gives_the_tilings_of_any_size_and_card():
    requests, rng = rebuilt_preset("gemm_hopper_bf16_16x128x64_skinny_swiglu"), random.Random(0)
    for _ in range(300):
        m, n, k = (unit * round(2 ** rng.uniform(0, bits)) for unit, bits in ((1, 14), (64, 9), (64, 9)))
        call = examples.linear(torch.bfloat16, m, n, k, activation="swiglu").call
        assert not missing(requests, call, NAMED["sm_90"]._replace(sms=rng.choice([78, 114, 132]))), call


@pytest.mark.parametrize(
    ("start", "example"),
    [
        ("attention_hopper_fp16_d64", lambda rng: examples.prefill(torch.half, 64, rng.randint(99, 4000), False)),
        (
            "decode_hopper_fp16_d64",
            lambda rng: examples.decode(torch.half, torch.half, 64, *(2 ** rng.randint(x, 8) for x in (0, 0, 4))),
        ),
        (
            "encoder_hopper_unrolled_fp16_d32",
            lambda rng: examples.encoder_attention(torch.half, 32, [rng.randint(1, 512)] * 2 ** rng.randint(0, 10)),
        ),
    ],
    ids=["prefill", "decode", "encoder"],
)
def test_one_attention_kernel_gives_the_tilings_of_any_size(start, example):
    requests, rng = rebuilt_preset(start), random.Random(0)
    for call in (example(rng).call for _ in range(50)):
        assert not missing(requests, call, NAMED["sm_90"]), call
