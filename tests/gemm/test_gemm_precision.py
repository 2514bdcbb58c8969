"""How many bits each kind of sum keeps."""

import pytest
import torch
from support.gemm import check_gemm, laid_out, matrix, run_guarded
from support.gemm_recipes import E4M3, FIXED_INT8, SIMT
from support.machine import DEVICE, HAS_GPU, needs_hopper, too_slow_to_interpret


def check_large_int8_sums(backend, rows, **options):
    a, b = (torch.randint(100, 128, (lines, 1712), dtype=torch.int8, device=DEVICE) for lines in (rows, 24))
    a[0], b[0] = -128, -128
    result, _ = check_gemm(backend, laid_out(a), laid_out(b.T, "c"), out_dtype=torch.int32, **options)
    assert result[0, 0] == 128 * 128 * 1712
    assert (result.float().int() != result).any(), "fp32 holds these sums, so they prove nothing"


@pytest.mark.parametrize("split_k", [1, 3])
def test_int8_is_exact_beyond_fp32(backend, split_k):
    check_large_int8_sums(backend, 70, split_k=split_k, config=FIXED_INT8.config)


def test_int8_is_exact_beyond_fp32_with_few_rows(backend):
    check_large_int8_sums(backend, 3)


@too_slow_to_interpret
def test_int8_is_exact_beyond_fp32_without_tensor_cores(general_backend):
    check_large_int8_sums(general_backend, 70, split_k=1, config=SIMT)


def through_the_identity(backend, dtype, **options):
    """A matrix with its last bit set, and its product with the identity."""
    a = laid_out(torch.full((70, 90), 1 + torch.finfo(dtype).eps, dtype=dtype, device=DEVICE))
    identity = laid_out(torch.eye(90, dtype=dtype, device=DEVICE), "c")
    return a, check_gemm(backend, a, identity, out_dtype=dtype, **options)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_wide_floats_keep_every_bit(general_backend, dtype):
    assert torch.equal(*through_the_identity(general_backend, dtype))


def test_reference_ignores_torchs_leave_to_use_tf32():
    torch.set_float32_matmul_precision("medium")
    try:
        assert torch.equal(*through_the_identity("reference", torch.float32))
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.gpu
@needs_hopper
def test_fast_fp32_is_tf32():
    _, result = through_the_identity("portable", torch.float32, precision="fast")
    assert (result == 1).all()


def test_fp64_scalars_keep_every_bit(general_backend):
    one = matrix([[1]], torch.float64)
    result, _ = run_guarded(
        general_backend, one, one, c=one, alpha=1 + 2**-40, beta=2**-20 + 2**-50, out_dtype=one.dtype
    )
    assert result.item() == 1 + 2**-20 + 2**-40 + 2**-50


def one_signed_fp8_error(backend, rows, precision):
    """Truncation in the tensor cores always errs the same way here, so it adds up."""
    a, b = (torch.rand(lines, 32_768 if HAS_GPU else 2048, device=DEVICE).to(E4M3) for lines in (rows, 128))
    config = FIXED_INT8.config if rows > 64 else None  # a small portable tile would not use Hopper's fp8 instructions
    result, _ = run_guarded(backend, a, b.T, out_dtype=torch.float32, precision=precision, split_k=1, config=config)
    return (result / (a.double() @ b.double().T) - 1).abs().max().item()


@pytest.mark.parametrize("rows", [8, 128])
def test_long_fp8_sums_do_not_drift(backend, rows):
    assert one_signed_fp8_error(backend, rows, "exact") < 2**-8


@needs_hopper
def test_exact_fp8_is_far_closer_than_fast(gpu_backend):
    assert 8 * one_signed_fp8_error(gpu_backend, 128, "exact") < one_signed_fp8_error(gpu_backend, 128, "fast")
