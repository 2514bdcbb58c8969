"""`octile.support`, and the planning beneath it."""

import pytest
import torch
from support.machine import DEVICE
from support.packs import X, make_pack, norm, requests_of, traced, two_launches

import octile
from octile.runtime.packs.requests import read_trace


def q_on(device):
    return torch.empty(2, 300, 4, 64, dtype=torch.bfloat16, device=device)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(("arch", "backend"), [("sm_90", "hopper"), ("sm_86", "portable")])
def test_plans_for_a_gpu_that_is_not_here(empty_runtime, device, arch, backend):
    q = q_on(device)
    found = octile.support(octile.attention, q, q, q, causal=True, out=torch.empty_like(q), arch=arch)
    assert (bool(found), found.precompiled, found.backend) == (True, False, backend)
    assert [name.startswith(f"attention_{backend}_bf16_d64") for name in found.kernels] == [True]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_sees_alignment_and_overlap(device):
    q = q_on(device)
    shifted = q.flatten()[1:-63].view(1, -1, 1, 64)
    assert "TMA needs" in octile.support(octile.attention, shifted, shifted, shifted, arch="sm_90").reason
    assert "out overlaps q" in octile.support(octile.attention, q, q, q, out=q[:], arch="sm_90").reason


def test_refusal_is_an_answer():
    found = octile.support(octile.quantize, X, octile.Quant(torch.float8_e4m3fn), arch="sm_80")
    assert (bool(found), found.precompiled, found.backend, found.kernels) == (False, False, None, ())
    assert "needs sm_89" in found.reason


@pytest.mark.parametrize(("arch", "message"), [("gfx942", "AMD"), (90, "one of sm_80"), ("sm_75", "one of sm_80")])
def test_unknown_architecture_raises(arch, message):
    with pytest.raises(ValueError, match=message):
        octile.support(norm, arch=arch)


@pytest.mark.parametrize("arch", [None, "sm_90"])
def test_reads_and_writes_nothing(arch):
    q = torch.randn(9, 2, 64, device=DEVICE).half().requires_grad_()
    out = torch.ones(6, 5, 128, dtype=torch.float16, device=DEVICE)[:, :3]  # a kernel would write a copy of this
    nonsense = octile.Sequences(torch.tensor([5, -1, 99], device=DEVICE))

    def layer():
        octile.attention(q, q, q, q_seqs=nonsense, dropout=octile.Dropout(0.5))
        octile.gemm(q.view(6, 3, 64), torch.ones(64, 128, device=DEVICE).half(), out=out)

    torch.manual_seed(1)
    assert octile.support(layer, arch=arch)
    drawn = torch.rand(4, device=DEVICE)
    torch.manual_seed(1)
    assert torch.equal(drawn, torch.rand(4, device=DEVICE))
    assert out.eq(1).all()


def test_reference_is_supported_but_never_precompiled():
    found = octile.support(norm)
    assert (found.supported, found.precompiled, found.backend, found.kernels) == (True, False, "reference", ())
    assert "on cpu" in found.reason


def test_precompiled_needs_every_kernel(empty_runtime, tmp_path):
    octile.load_kernels(make_pack(tmp_path / "pack", requests_of(norm) + requests_of(two_launches)[:1]), strict=True)
    assert octile.support(norm, arch="sm_90").precompiled
    assert not octile.support(norm, arch="sm_100").precompiled
    assert not octile.support(two_launches, arch="sm_90").precompiled


def test_saved_trace_has_each_call_once(launched, tmp_path):
    with octile.trace() as calls:
        two_launches(), norm(), two_launches()
    calls.save(tmp_path / "trace.json")
    assert [call.function for call, _ in read_trace(tmp_path / "trace.json").calls] == ["gemm", "rms_norm"]
    assert len(calls) == len(requests_of(two_launches, norm)) == 3


def test_trace_without_kernels_is_not_saved(tmp_path):
    with pytest.raises(ValueError, match="no kernels"):
        traced(norm, arch=None).save(tmp_path / "trace.json")
    assert not any(tmp_path.iterdir())
