"""Lay out GEMM's matrices, call it, and hold the result against the oracle."""

import torch

import octile
from support.gemm_oracle import codes, naive_gemm, result_columns
from support.guards import Guarded
from support.machine import DEVICE, skip_if_inexact_here
from support.tensors import randn

SCHEDULING = ("split_k", "config")  # options that do not change what the answer is


def guarded_matrix(shape, dtype, order="r"):
    """Row-major ("r") or column-major ("c"). Poison pads its lines to a pitch that TMA takes, whatever the sizes."""
    *batch, rows, columns = shape
    lines, length = (rows, columns) if order == "r" else (columns, rows)

    def view(padded):
        return padded[..., :length] if order == "r" else padded[..., :length].mT

    return Guarded((*batch, lines, length // 16 * 16 + 16), dtype, view)


def laid_out(values, order="r"):
    return guarded_matrix(values.shape, values.dtype, order).tensor.copy_(values)


def matrix(rows, dtype=torch.half, order="r"):
    return laid_out(torch.tensor(rows, dtype=torch.float64).to(dtype), order)


def random_values(*shape, dtype):
    if dtype == torch.float64:
        return torch.randn(shape, dtype=dtype, device=DEVICE)
    if dtype.is_floating_point:
        return randn(*shape, dtype=dtype)
    return torch.randint(-128, 128, shape, dtype=dtype, device=DEVICE)


def guarded_output(a, b, dtype, order="r", layout=None, activation=None, **_):
    a, b = codes(a), codes(b)
    columns = result_columns(b.shape[1 if layout else -1], activation)
    if layout:
        return Guarded((columns // a.shape[-1], *a.shape[1:]), dtype)
    return guarded_matrix((*a.shape[:-1], columns), dtype, order)


def assert_gemm(result, a, b, **options):
    """`result` is the product of these arguments, value by value."""
    options = {name: value for name, value in options.items() if name not in SCHEDULING}
    exact, slack = naive_gemm(a, b, **options | {"out_dtype": result.dtype})
    assert result.shape == exact.shape
    wrong = ~((result.double() - exact).abs() <= slack)  # NaN is wrong too
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.numel()} values are wrong, from {wrong.nonzero()[0].tolist()} to "
        f"{wrong.nonzero()[-1].tolist()}; the first is {result[wrong][0].item():.7g}, "
        f"not {exact[wrong][0]:.7g} ± {slack[wrong][0]:.2g}"
    )


def run_guarded(backend, a, b, *, out_dtype, out_order="r", out=None, **options):
    """The result, written into poisoned memory between guards, and the call's entry in `trace()`."""
    skip_if_inexact_here(codes(a).dtype)
    out = out or guarded_output(a, b, out_dtype, out_order, **options)
    with octile.trace() as calls:
        returned = octile.gemm(a, b, out=out.tensor, backend=backend, **options)
    assert returned is out.tensor
    assert backend is None or all(call.backend == backend for call in calls)
    out.assert_guards_intact()
    return out.tensor, calls[-1] if calls else None


def check_gemm(backend, a, b, *, out_dtype, out_order="r", out=None, **options):
    """`run_guarded`, and the result must be right."""
    result, call = run_guarded(backend, a, b, out_dtype=out_dtype, out_order=out_order, out=out, **options)
    assert_gemm(result, a, b, **options)
    return result, call
