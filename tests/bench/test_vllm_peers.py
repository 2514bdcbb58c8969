"""vLLM's kernels as optional peers: what each is given, and what its absence or failure costs."""

import dataclasses
import functools
import json
import math
import sys
from types import SimpleNamespace

import pytest
import torch
from support.machine import needs_hopper
from torch.nn.attention import SDPBackend

from octile.bench import Report, read_report
from octile.bench.harness import timing
from octile.bench.harness.attention import Shape, attention_case
from octile.bench.harness.gemm import Shape as GemmShape
from octile.bench.harness.gemm import matmul_case
from octile.bench.harness.measure import measure
from octile.bench.harness.report import GroupResult, write_report
from octile.bench.peers import attention as attention_peers
from octile.bench.peers import vllm
from octile.bench.suites import decode, encoder, gemm, prefill, prefill8
from octile.cli import _bench

CPU, E4M3 = torch.device("cpu"), torch.float8_e4m3fn
BATCHED = Shape((200, 200), heads=2, kv_heads=2, dim=128, causal=True)
PACKED = Shape((30, 200, 70), heads=4, kv_heads=2, dim=64, causal=False)
LAYER = GemmShape(96, 256, 384)
UNCACHED_OBSTACLE = vllm.obstacle.__wrapped__
BOTH_GEMMS = {**vllm.DEEP_GEMM, **vllm.CUTLASS}


def flash_attn_varlen_func(
    q, k, v, *, max_seqlen_q, cu_seqlens_q, max_seqlen_k, causal, out, fa_version, cu_seqlens_k=None, seqused_k=None,
    block_table=None, q_descale=None, k_descale=None, v_descale=None, **schedule,
):  # fmt: skip
    assert (fa_version, q.ndim, out.shape, out.itemsize) == (3, 3, q.shape, 2)
    assert q.dtype == k.dtype == v.dtype
    queries = cu_seqlens_q.diff().tolist()
    if block_table is None:
        keys, values = (x.float().split(cu_seqlens_k.diff().tolist()) for x in (k, v))
    else:
        rows = list(zip(block_table, seqused_k, strict=True))
        keys, values = ([x.float()[pages].flatten(end_dim=1)[:length] for pages, length in rows] for x in (k, v))
    assert (max_seqlen_q, max_seqlen_k) == (max(queries), max(map(len, keys)))
    descales = (q_descale, k_descale, v_descale) if q.dtype == E4M3 else [torch.ones(len(queries), 1)] * 3
    assert q.dtype != E4M3 or {each.shape for each in descales} == {(len(queries), k.shape[-2])}
    for n, (rows, *qkv) in enumerate(zip(out.split(queries), q.float().split(queries), keys, values, strict=True)):
        scaled = [
            x.transpose(0, 1) * each[n].repeat_interleave(x.shape[1] // each.shape[1])[:, None, None]
            for x, each in zip(qkv, descales, strict=True)
        ]
        attend = torch.nn.functional.scaled_dot_product_attention
        rows.copy_(attend(*scaled, is_causal=causal and len(rows) > 1, enable_gqa=True).transpose(0, 1))
    return out


def scaled(codes, scale):
    for axis in (0, 1):
        scale = scale.repeat_interleave(codes.shape[axis] // scale.shape[axis], axis)
    return codes.float() * scale


def cutlass_scaled_mm(a, b, scale_a, scale_b, out_dtype):
    assert (a.dtype, a.stride(1), b.stride(0)) == (b.dtype, 1, 1)
    assert scale_a.stride(0) == 1
    assert scale_b.T.is_contiguous()
    return (scaled(a, scale_a) @ scaled(b, scale_b)).to(out_dtype)


def fp8_gemm_nt(a, b, out, *, is_deep_gemm_e8m0_used):
    assert not is_deep_gemm_e8m0_used
    assert all(each.is_contiguous() for each in (a[0], a[1].T, *b))
    out.copy_(scaled(*a) @ scaled(*b).T)


def gptq_product(a, words, scale):
    """Word i of a column holds k = 8i to 8i + 7, from its lowest bits up."""
    codes = torch.stack([words >> 4 * nibble & 15 for nibble in range(8)], 1).flatten(0, 1)
    assert (words.dtype, scale.dtype, scale.is_contiguous()) == (torch.int32, a.dtype, True)
    return (a.float() @ scaled(codes - 8, scale)).to(a.dtype)


def gptq_marlin_repack(words, order, k, n, bits):
    assert (words.shape, words.is_contiguous(), order.numel()) == ((k * bits // 32, n), True, 0)
    return words


def machete_prepack_B(words, a_type, b_type, group_scales_type):
    assert (words.T.is_contiguous(), a_type) == (True, group_scales_type)
    return words


def machete_mm(a, words, b_type, *, b_group_scales, b_group_size):
    assert b_group_size * len(b_group_scales) == a.shape[1]
    return gptq_product(a, words, b_group_scales)


FOUR_BIT = {
    "scalar_types": SimpleNamespace(uint4b8=SimpleNamespace(size_bits=4)),
    "marlin_permute_scales": lambda scale, k, n, group: scale.view(k // group, n),
    "marlin_make_workspace_new": str,
    "apply_gptq_marlin_linear": lambda a, words, scale, **_: gptq_product(a, words, scale),
}


@pytest.fixture
def kernels(monkeypatch):
    """Stand in for vLLM, with one namespace for all of its modules, and for cuDNN."""
    functions = (
        flash_attn_varlen_func,
        cutlass_scaled_mm,
        fp8_gemm_nt,
        gptq_marlin_repack,
        machete_prepack_B,
        machete_mm,
    )
    module = SimpleNamespace(get_scheduler_metadata=dict, **FOUR_BIT, **{each.__name__: each for each in functions})
    submodules = "vllm_flash_attn", "_custom_ops", "utils.deep_gemm", "scalar_type"
    for name in ("vllm", vllm._MARLIN_UTILITIES, *(f"vllm.{each}" for each in submodules)):
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(vllm, "obstacle", lambda: None)
    for suite in (prefill8, encoder):
        monkeypatch.setattr(suite, "in_cudnn", functools.partial(attention_peers._sdpa, SDPBackend.MATH))
    monkeypatch.setattr(encoder, "in_varlen", lambda inputs: encoder._fused(inputs).attend())
    monkeypatch.setattr(decode, "_PEER_BACKEND", SDPBackend.MATH)
    return module


@pytest.fixture
def _no_vllm(monkeypatch):
    def import_module(name):
        raise ModuleNotFoundError(name="vllm")

    monkeypatch.setattr(vllm, "importlib", SimpleNamespace(import_module=import_module))
    monkeypatch.setattr(vllm, "obstacle", UNCACHED_OBSTACLE)


def layer(recipe, optional):
    return matmul_case(LAYER, recipe, gemm.CUBLAS_BF16, optional=optional)


CASES = {
    "batched": (attention_case(BATCHED, {}, optional=vllm.FA3), ["FA3"]),
    "packed": (attention_case(PACKED, {}, optional=vllm.FA3), ["FA3"]),
    "encoder": (
        encoder._case(dataclasses.replace(PACKED, heads=2, dtype=torch.float16), encoder._SIXTEEN_BIT),
        ["FA3"],
    ),
    "fp8 per tensor": (prefill8._case(BATCHED, prefill8._FP8_PER_TENSOR), ["FA3 fp8"]),
    "fp8 per head": (prefill8._case(BATCHED, prefill8._FP8_PER_HEAD), ["FA3 fp8"]),
    "bf16 pages": (decode._with_flash_attention(decode.Batch((100, 100)), decode.BF16), ["FA3", "FA3 ahead"]),
    "fp8 pages": (decode._with_flash_attention(decode.Batch((100, 100)), decode._E4M3), ["FA3", "FA3 ahead"]),
    "int8": (layer(gemm._INT8, vllm.CUTLASS), ["CUTLASS"]),
    "fp8": (layer(gemm._FP8_FAST, vllm.CUTLASS), ["CUTLASS"]),
    "int4": (layer(gemm._INT4, vllm.MARLIN_AND_MACHETE), ["Marlin", "Machete"]),
    "blocks": (layer(gemm._BLOCKS, BOTH_GEMMS), ["DeepGEMM", "CUTLASS"]),
}
each_case = pytest.mark.parametrize(("case", "names"), CASES.values(), ids=CASES)


@each_case
@pytest.mark.usefixtures("kernels")
def test_each_peer_is_checked_and_raced_on_rotating_buffers(raced, case, names):
    result = measure(case, CPU)
    assert not result.absent
    for name in names:
        first, second = raced[name]
        assert 0 < result.errors[name] < 0.01
        assert not torch.equal(first(), second())


@each_case
@pytest.mark.usefixtures("raced", "kernels", "_no_vllm")
def test_without_vllm_the_others_still_race(case, names):
    result = measure(case, CPU)
    assert result.absent == dict.fromkeys(names, "vLLM is not installed")
    assert "octile" in result.microseconds
    assert not set(names) & {*result.microseconds, *result.errors}


def crashes(*arguments, **options):
    raise AssertionError("no nvcc\nand a long trace")


@pytest.mark.parametrize(
    ("fault", "reason"), [(crashes, "no nvcc"), (lambda *_, **__: None, f"DeepGEMM is wrong on {LAYER} fp8: its error")]
)
def test_a_failing_peer_costs_only_its_own_column(raced, kernels, capsys, fault, reason):
    case = layer(gemm._BLOCKS, BOTH_GEMMS)
    whole = measure(case, CPU)
    kernels.fp8_gemm_nt = fault
    partial = measure(case, CPU)
    assert list(partial.microseconds) == ["octile", "cuBLAS bf16", "CUTLASS"]
    _bench._print_group(GroupResult("blocks", "Blocks", "µs", [partial, whole]))
    printed = capsys.readouterr()
    assert "1.0 – 1.000" in " ".join(printed.out.split())
    assert f"blocks was raced without DeepGEMM: {reason}" in printed.err


@pytest.mark.usefixtures("raced", "_no_vllm")
def test_a_report_keeps_the_reason_where_the_first_release_skips_it(tmp_path):
    group = GroupResult("blocks", "Blocks", "µs", [measure(layer(gemm._BLOCKS, BOTH_GEMMS), CPU)])
    write_report(Report("gemm", "today", "a card", {}, [group]), tmp_path / "report.json")
    (read,) = read_report(tmp_path / "report.json").groups
    assert read.absences == ["blocks was raced without DeepGEMM and CUTLASS: vLLM is not installed"]
    (row,) = json.loads((tmp_path / "report.json").read_text())["groups"][0]["measurements"]
    assert list(row) == ["case", "work", "kernels", "microseconds", "errors"]


HEADLINES = {
    (prefill, "standard"): ["FA3"],
    (prefill, "ragged"): ["FA3"],
    (prefill8, "fp8-tensor"): ["FA3 fp8"],
    (encoder, "16-bit"): ["FA3"],
    (decode, "bf16"): ["FA3", "FA3 ahead"],
    (decode, "fp8"): ["FA3", "FA3 ahead"],
    (gemm, "fp8-fast"): ["CUTLASS"],
    (gemm, "int8"): ["CUTLASS"],
    (gemm, "blocks"): ["DeepGEMM", "CUTLASS"],
    (gemm, "serving-int4-few"): ["Marlin", "Machete"],
}
each_headline = pytest.mark.parametrize(
    ("case", "names"),
    [(module.SUITE.select([group])[0].cases[0], names) for (module, group), names in HEADLINES.items()],
    ids=[f"{module.SUITE.name}/{group}" for module, group in HEADLINES],
)


@each_headline
def test_the_charts_groups_name_vllm_but_planning_does_not_look_for_it(monkeypatch, case, names):
    monkeypatch.delattr(vllm, "importlib")
    assert list(case.prepare(torch.device("meta")).optional_peers) == names


@pytest.mark.gpu
@needs_hopper
@each_headline
def test_the_real_kernels_replay_in_cuda_graphs(monkeypatch, case, names):
    pytest.importorskip("vllm")
    monkeypatch.setattr(timing, "_BURST_MILLISECONDS", 1)
    result = measure(case, torch.device("cuda"))
    assert not result.absent
    assert all(math.isfinite(result.microseconds[name]) for name in names)
