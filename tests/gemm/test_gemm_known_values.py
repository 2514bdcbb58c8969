"""Results worked out from the definition, with no oracle."""

import pytest
import torch
from support.gemm import matrix, run_guarded
from support.gemm_recipes import E4M3, FIXED_FP16
from support.machine import DEVICE

import octile

NAN, INF = torch.nan, torch.inf


def vector(values):
    return torch.tensor(values, dtype=torch.float32, device=DEVICE)


def wide(rows):
    """The columns over again, until every back end takes an output of that width."""
    return [row * 16 for row in rows]


def test_order_of_the_epilogue(backend):
    a, b = matrix([[1, 2, 3], [4, 5, 6]]), matrix(wide([[1, 0], [0, 1], [1, -1]]), order="c")  # [[4, -1], [10, -1]]
    terms = {"c": matrix(wide([[2, -8], [50, 4]])), "alpha": 2, "beta": -0.5, "bias": vector(wide([[1, 3]])[0])}
    result, _ = run_guarded(backend, a, b, out_dtype=torch.half, activation="relu", **terms)
    assert result.tolist() == wide([[8, 5], [0, 0]])


def test_each_scale_covers_its_own_block(backend):
    a = octile.Quantized(matrix([[1] * 160] * 2, E4M3), vector([[1, 2], [4, 8]]), (1, 128))
    b = octile.Quantized(matrix([[1] * 136] * 160, E4M3, "c"), vector([[1, 0.5], [0.25, 2]]), (128, 128))
    result, _ = run_guarded(backend, a, b, out_dtype=torch.bfloat16)
    assert result.tolist() == [[128 + 16] * 128 + [64 + 128] * 8, [512 + 64] * 128 + [256 + 512] * 8]


ROUNDED = {127: 127, 0.9: 1, -0.9: -1, 0.5: 0, 1.5: 2, 2.5: 2, -0.5: 0, -1.5: -2, -2.5: -2, 126.5: 126, -127.5: -128}
SATURATED = {
    torch.int8: {127.5: 127, 128: 127, 300: 127, -128.5: -128, -129: -128, -300: -128, INF: 127, -INF: -128},
    torch.int32: {2**31 - 128: 2**31 - 128, 2**31: 2**31 - 1, -(2**32): -(2**31), INF: 2**31 - 1, -INF: -(2**31)},
}


@pytest.mark.parametrize("dtype", SATURATED, ids=str)
def test_integers_round_to_even_and_saturate(backend, dtype):
    expected = ROUNDED | SATURATED[dtype] | {NAN: 0}
    a, b = matrix([[0]]), matrix(wide([[0] * len(expected)]), order="c")
    result, _ = run_guarded(backend, a, b, bias=vector(wide([list(expected)])[0]), out_dtype=dtype)
    assert result.tolist() == wide([list(expected.values())])


def test_bare_int8_sum_saturates(backend):
    a = matrix([[-128, 1]], torch.int8)
    b = matrix(wide([[-128, 127, 1, -1, 0], [0, 0, 1, -1, -128]]), torch.int8, "c")
    result, _ = run_guarded(backend, a, b, out_dtype=torch.int8)
    assert result.tolist() == wide([[127, -128, -127, 127, -128]])


def fixed_fp16(backend, a, b, c, alpha):
    options = {"alpha": alpha, "beta": 2.0, "split_k": 1, "config": FIXED_FP16.config}
    a, b, c = matrix(a), matrix(wide(b), order="c"), matrix(wide(c))
    return run_guarded(backend, a, b, c=c, out_dtype=torch.half, **options)[0]


def test_fp16_is_summed_and_scaled_in_fp32(backend):
    a, b = [[2048, 1, -2048], [60_000, 60_000, 0]], [[1], [1], [1]]
    assert fixed_fp16(backend, a, b, [[0], [0]], alpha=0.25).tolist() == wide([[0.25], [30_000]])


def test_nan_and_infinity_stay_in_their_own_row_and_column(backend):
    result = fixed_fp16(backend, [[1, NAN], [1, 2], [3, 4]], [[1, INF, 1], [1, 1, -1]], [[1] * 3] * 3, alpha=2.0)
    expected = matrix(wide([[NAN, NAN, NAN], [8, INF, 0], [16, INF, 0]]))
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
