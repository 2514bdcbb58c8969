"""Writes version1.json.xz: calls of every operation and feature, each with the version 1 trace that it gave.

From `tests`, run `python -m runtime.write_version1 RELEASE`, where RELEASE is the `src` of a checkout of 924abc7. This
Octile describes the calls. A child process then makes them with the released one, which saves their traces.
"""

import json
import lzma
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import partial, reduce
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import torch

import octile

FIXTURE = Path(__file__).with_name("version1.json.xz")
HOOK_MODULES = ("support.hooks", "manual.feature_calls")
CASES_EACH = int(os.environ.get("CASES_EACH", "2"))


def read_fixture():
    """Each case has its `source`, a `call` as version 2 holds one, and the `kernels` of its version 1 trace."""
    return json.loads(lzma.decompress(FIXTURE.read_bytes()))


def stress_calls():
    """Each random case is ended at its first operation, before anything runs."""
    from stress.random_cases import VARIANTS

    from octile.runtime.calls import describe

    def stop(operation, keywords):
        raise InterruptedError(describe(operation, keywords()))

    with patch("octile.ops.core.operation.running", stop):
        for variant in VARIANTS:
            for seed in range(CASES_EACH):
                try:
                    variant.run(variant.backend, f"{variant.name}/{seed}")
                except InterruptedError as stopped:
                    yield stopped.args[0]


def described_calls():
    from manual.feature_calls import CALLS
    from stress.launches import FAMILIES

    from octile.cli import _calls
    from octile.runtime.gpu import NAMED
    from octile.runtime.packs.requests import Requests
    from octile.runtime.trace import sample_of

    def traced(calls, arch):
        with octile.trace() as trace:
            for call in calls:
                octile.support(call, arch=arch)
        return sample_of(trace)

    features = [call for calls in CALLS.values() for call in calls]
    launches = [call for family in FAMILIES.values() for size in (1, 2) for call in family(size=size, bad=False)]
    hopper = NAMED["sm_90"]
    requests = Requests(_calls.plan)
    presets = (example.call for name in ("encoder", "decoder") for example in _calls.preset(name, hopper))
    return {
        "launches": traced(launches, "sm_90"),
        "features": traced(features, "sm_90") + traced(features, "sm_86"),
        "presets": [(call, hopper) for call in presets if requests.add(call, hopper)],
        "stress": [(call, hopper) for call in stress_calls()],
    }


def value_of(buffers, encoded):
    """As `octile build` reads a call's arguments, but with the public names alone, which the release has too."""
    match encoded:
        case list():
            return tuple(value_of(buffers, item) for item in encoded)
        case {"type": "dtype", "dtype": name}:
            return getattr(torch, name)
        case {"type": "Tensor", "dtype": name, "shape": shape, "strides": strides, "offset": offset}:
            memory = torch.empty(1 << 46, dtype=torch.uint8, device="meta")
            memory = buffers.setdefault(encoded.get("buffer", object()), memory).view(getattr(torch, name))
            return memory.as_strided(shape, strides, offset // memory.itemsize)
        case {"type": "hook", "name": name}:
            return next(getattr(module, name) for module in map(import_module, HOOK_MODULES) if hasattr(module, name))
        case {"type": kind, **fields}:
            return getattr(octile, kind)(**{name: value_of(buffers, item) for name, item in fields.items()})
    return encoded


def add_released_traces(cases):
    with tempfile.TemporaryDirectory() as folder:
        for case in cases:
            call, path = case["call"], Path(folder, "trace.json")
            arguments = dict(zip(call["arguments"], value_of({}, list(call["arguments"].values())), strict=True))
            function = reduce(getattr, call["function"].split("."), octile)
            if function is octile.PagedCache.write:
                function = partial(function, arguments.pop("cache"))
            with octile.trace() as trace:
                octile.support(function, **arguments, arch=call["gpu"]["arch"])
            with suppress(ValueError):  # no kernel ran it
                trace.save(path)
                saved = json.loads(path.read_bytes())
                assert saved["version"] == 1
                yield case | {"kernels": saved["kernels"]}


def write(release):
    from octile.runtime.calls import to_json

    cases = [{"source": name, "call": to_json(*each)} for name, calls in described_calls().items() for each in calls]
    environment = os.environ | {"PYTHONPATH": release}
    subprocess.run(
        [sys.executable, "-m", __spec__.name], input=json.dumps(cases), text=True, env=environment, check=True
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        write(*sys.argv[1:])
    else:
        traces = list(add_released_traces(json.load(sys.stdin)))
        FIXTURE.write_bytes(lzma.compress(json.dumps(traces, separators=(",", ":")).encode()))
