"""Which back end runs a call, and what trace() says of it."""

import pytest
import torch
from support.attention import assert_attention, attend, batched_qkv, sequences
from support.machine import BACKENDS, INTERPRETED, needs_hopper
from support.tensors import misaligned, with_row_pitch

import octile

not_interpreted = pytest.mark.skipif(INTERPRETED, reason="the interpreter lets kernels run on the CPU")


def test_trace_records_each_call_once(backend):
    qkv, seqs = batched_qkv(9, 20), sequences(lengths=[5])
    attend(*qkv, backend)
    with octile.trace() as calls:
        out, lse = attend(*qkv, backend, q_seqs=seqs)
        octile.merge_attention([out, out], [lse, lse], backend=backend)
    attend(*qkv, backend)
    attention, merge = calls
    assert "attention" in attention.name
    assert "merge" in merge.name
    assert (attention.backend, merge.backend) == (backend, "portable" if backend == "hopper" else backend)
    assert attention.reason
    assert backend == "reference" or attention.config is not None


def test_kernel_name_spells_out_head_size_and_features(gpu_backend):
    with octile.trace() as calls:
        attend(*batched_qkv(9, 20), gpu_backend)
        attend(*batched_qkv(9, 20), gpu_backend, causal=True)
        attend(*batched_qkv(9, 20, dim=128), gpu_backend)
        attend(*batched_qkv(9, 20, dtype=torch.bfloat16), gpu_backend)
    assert len({call.name for call in calls}) == 4


def test_trace_stops_at_an_exception():
    qkv = batched_qkv(9, 20)
    with pytest.raises(ValueError, match="layout"), octile.trace() as calls:
        attend(*qkv, "reference", layout="sbhd")
    attend(*qkv, "reference")
    assert not calls


@not_interpreted
def test_default_is_the_fastest():
    with octile.trace() as calls:
        attend(*batched_qkv(9, 20), None)
    assert [call.backend for call in calls] == [BACKENDS[-1]]


@not_interpreted
def test_cpu_tensors_go_to_the_reference():
    with octile.trace() as calls:
        attend(*(x.cpu() for x in batched_qkv(9, 20)), None)
    assert [call.backend for call in calls] == ["reference"]


@not_interpreted
@pytest.mark.parametrize("name", ["portable", "hopper"])
def test_kernels_refuse_cpu_tensors(name):
    with pytest.raises(ValueError, match=rf"{name}.*cpu"):
        attend(*(x.cpu() for x in batched_qkv(9, 20)), name)


def test_kernels_refuse_fp64(gpu_backend):
    with pytest.raises(ValueError, match=r"fp64|float64"):
        attend(*batched_qkv(9, 20, dtype=torch.float64), gpu_backend)


BEYOND_HOPPER = {
    "fp32": lambda q, k, v: (batched_qkv(20, 150, dim=32, dtype=torch.float32), None),
    "odd head size": lambda q, k, v: (batched_qkv(20, 150, dim=24, v_dim=5), None),
    "misaligned start": lambda q, k, v: ((q, misaligned(k, 2), misaligned(v, 3)), None),
    "misaligned rows": lambda q, k, v: ([with_row_pitch(x, 68) for x in (q, k, v)], None),
    "head above 256": lambda q, k, v: (batched_qkv(20, 150, dim=512, v_dim=64), None),
    "misaligned out": lambda q, k, v: ((q, k, v), misaligned(torch.full_like(q, torch.nan), 1)),
}


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("case", BEYOND_HOPPER)
def test_what_hopper_refuses_goes_to_portable_for_the_same_reason(case):
    qkv, out = BEYOND_HOPPER[case](*batched_qkv(20, 150))
    with pytest.raises(ValueError, match="hopper") as refusal:
        attend(*qkv, "hopper", out=out)
    with octile.trace() as calls:
        result = attend(*qkv, None, out=out)
    (call,) = calls
    assert call.backend == "portable"
    assert str(refusal.value).partition(": ")[2] in call.reason
    assert_attention(result, *qkv)
