"""Real packs, loaded by a real driver."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from support.machine import DEVICE
from support.packs import make_pack, norm, requests_of
from typer.testing import CliRunner

import octile
from octile.bench.packs import Origin, compare, time_start
from octile.bench.suites import rows
from octile.cli import app
from octile.cli._calls import on_random_inputs, relative_error
from octile.ops.core import plan_cache
from octile.runtime.launch import registry
from octile.runtime.offline import gpu_of
from octile.runtime.packs import examples
from octile.runtime.packs.pack import read_pack

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(bool(torch.version.hip), reason="AMD has no packs")]

PREFILL = examples.prefill(torch.bfloat16, 128, 2048, packed=False)


@pytest.fixture
def pack_of(empty_runtime, tmp_path):
    """Run calls, and return a pack built from their trace, and their results."""

    def build(*calls):
        with octile.trace() as trace:
            results = [call() for call in calls]
        trace.save(tmp_path / "trace.json")
        options = "--arch", gpu_of(DEVICE).label, "--trace", str(tmp_path / "trace.json")
        result = CliRunner().invoke(app, ["build", str(tmp_path / "pack"), *options])
        assert result.exit_code == 0, result.output
        return tmp_path / "pack", results

    return build


def test_threads_and_devices_get_the_same_bits_from_a_pack(pack_of, monkeypatch):
    x = torch.randn(300, 256, dtype=torch.float16)

    def layer(device=DEVICE):
        y = norm(x.to(device))
        q = octile.gemm(y, y[:128].T, activation="relu").view(1, 300, 2, 64)
        return octile.attention(q, q, q, causal=True).cpu()

    pack, (expected,) = pack_of(layer)
    registry._loaded.clear(), plan_cache.cache.clear()
    monkeypatch.setattr(registry, "Source", None)
    octile.load_kernels(pack, strict=True)
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(layer, [each for each in devices if gpu_of(each) == gpu_of(DEVICE)] * 8))
    assert all(torch.equal(result, expected) for result in results)
    assert octile.support(norm, x.to(DEVICE)).precompiled
    with pytest.raises(RuntimeError, match="Strict mode"):
        norm(x.to(DEVICE, torch.bfloat16))


def test_binary_that_the_driver_refuses_is_a_miss(empty_runtime, tmp_path):
    x = torch.ones(4, 256, dtype=torch.float16, device=DEVICE)
    octile.load_kernels(make_pack(tmp_path / "pack", requests_of(partial(norm, x), arch=None)))
    with pytest.warns(UserWarning, match="does not load"):
        assert torch.equal(norm(x), x)


def test_proof_checks_and_races_a_pack(pack_of):
    case = rows.rows_case(rows.RECIPES[0], rows.against_bandwidth, rows=4096)
    pack, _ = pack_of(case.prepare(DEVICE).ours, on_random_inputs(PREFILL.call, DEVICE))
    origins = [Origin(read_pack(pack))]
    assert origins[0].run(partial(relative_error, PREFILL.call, DEVICE)) <= PREFILL.tolerance
    assert compare(case, Origin(), origins, DEVICE)[0] > 0.5


def test_new_process_compiles_nothing(pack_of):
    pack, _ = pack_of(on_random_inputs(PREFILL.call, DEVICE))
    assert time_start(pack, "attention")["first call"] > 0


def test_doctor_runs_kernels():
    result = CliRunner().invoke(app, ["doctor"])
    assert result.exit_code == 0, result.output
    assert "reference" not in result.stdout
