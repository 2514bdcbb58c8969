"""One process compiles fp8 kernels for several architectures, and their order changes no binary."""

import json
import os
import subprocess
import sys

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

import octile  # noqa: E402
from octile.runtime.compile import compiler, lowering  # noqa: E402
from octile.runtime.gpu import NAMED  # noqa: E402
from octile.runtime.offline import dry_run  # noqa: E402
from octile.runtime.trace import kernels_in  # noqa: E402

X = torch.empty(8, 64, dtype=torch.bfloat16, device="meta")


@triton.jit
def through_fp8(x):
    return x.to(tl.float8e5).to(tl.float32)


CALLS = {
    "output": lambda: octile.quantize(X, octile.Quant(torch.float8_e5m2)),
    "hook": lambda: octile.quantize(X, octile.Quant(torch.int8), activation=through_fp8),
    "no fp8": lambda: octile.quantize(X, octile.Quant(torch.int8)),
}


def compiled(name, arch):
    """As a first call compiles it."""
    with dry_run(NAMED[arch]), octile.trace() as calls:
        CALLS[name]()
    return compiler.Source(*kernels_in(calls)[0]).compile()


def in_a_new_process(*archs):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    child = subprocess.run([sys.executable, __file__, *archs], env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout)


@pytest.mark.thorough
@pytest.mark.parametrize("archs", [("sm_89", "sm_86"), ("sm_90", "sm_89")], ids="-".join)
def test_either_order_gives_the_same_binaries(archs):
    assert in_a_new_process(*archs) == in_a_new_process(*reversed(archs))


def test_fp8_for_sm_89_and_then_for_sm_86():
    assert all(compiled("hook", arch).code.startswith(b"\x7fELF") for arch in ("sm_89", "sm_86"))


@pytest.mark.parametrize(
    ("name", "table", "gpus", "in_child"),
    [
        ("output", None, [], False),
        ("output", 86, [(8, 6), (8, 6)], False),
        ("output", 89, [], True),
        ("hook", 89, [], True),
        ("output", None, [(8, 6), (8, 9)], True),  # anyone's kernel for the other GPU may have filled the table
        ("no fp8", 89, [(8, 9)], False),
    ],
)
def test_a_child_is_started_only_when_the_table_may_be_another_architectures(monkeypatch, name, table, gpus, in_child):
    def stop(passes, code):
        raise InterruptedError(isinstance(code, str))

    monkeypatch.setattr(lowering, "_table_arch", table)
    for method in ("_lower_here", "lower_in_child"):
        monkeypatch.setattr(lowering.Passes, method, stop)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: bool(gpus))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
    monkeypatch.setattr(torch.cuda, "get_device_capability", gpus.__getitem__)
    with pytest.raises(InterruptedError, match=str(in_child)):
        compiled(name, "sm_86")


if __name__ == "__main__":
    binaries = {f"{name} {arch}": compiled(name, arch) for arch in sys.argv[1:] for name in ("output", "hook")}
    print(json.dumps({name: binary.to_bytes().hex() for name, binary in binaries.items()}))
