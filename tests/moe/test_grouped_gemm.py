"""`grouped_gemm` against GEMM's oracle, a group at a time."""

import pytest
import torch
from support.gemm_oracle import codes, naive_gemm, real_values, result_columns
from support.guards import Guarded, amid_poison, is_poison, poisoned_allocations
from support.machine import INTERPRETED, skip_if_inexact_here, slow_case
from support.moe import expert_weights, quantized
from support.quant_oracle import assert_between, assert_quantized
from support.refusals import assert_refused
from support.tensors import indices, misaligned, randn

import octile
from octile import Gated, Quant, Quantized, Sequences
from octile.ops.moe import plan

HALF, INT8, E4M3 = torch.half, torch.int8, torch.float8_e4m3fn
STARTS, LENGTHS, ROWS = [3, 3, 40, 41, 60], [0, 35, 1, 17], 70  # with gaps at both ends and between


def gaps(dtype=torch.int32):
    return Sequences(indices(STARTS, dtype), indices(LENGTHS, dtype))


def expected(a, b, groups, out_dtype, bias=None, activation=None):
    """The exact result, its slack, and which rows are in a group."""
    starts = groups.starts.tolist()
    lengths = (groups.starts.diff() if groups.lengths is None else groups.lengths).tolist()
    exact = real_values(a).new_zeros(a.shape[0], result_columns(b.shape[2], activation))
    slack, grouped = exact.clone(), exact[:, 0].bool()
    for group, (start, length) in enumerate(zip(starts, lengths, strict=False)):
        rows, own_bias = slice(start, start + length), None if bias is None else bias[group]
        whole = naive_gemm(a, b[group], out_dtype=out_dtype, bias=own_bias, activation=activation)
        exact[rows], slack[rows], grouped[rows] = whole.exact[rows], whole.slack[rows], True
    return exact, slack, grouped


def assert_right(a, b, groups, backend, out_dtype=None, **options):
    skip_if_inexact_here(codes(a).dtype)
    with poisoned_allocations():
        result = octile.grouped_gemm(a, b, groups, out_dtype=out_dtype, backend=backend, **options)
    exact, slack, _ = expected(a, b, groups, result.dtype, **options)
    assert_between("values", result.double(), exact - slack, exact + slack)
    return result


@pytest.mark.parametrize(
    "kind",
    [HALF, INT8, (INT8, (128, 128)), (torch.float8_e5m2, (1, 64)), "int4 zeros", "int4 channels", "mxfp4", "nvfp4"],
    ids=str,
)
def test_weights_under_16_bits(backend, kind):
    assert_right(randn(ROWS, 160), expert_weights(kind, 4, 160, 72), gaps(), backend, bias=randn(4, 72))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_other_floats(general_backend, dtype):
    result = assert_right(
        randn(ROWS, 24, dtype=dtype), randn(4, 24, 20, dtype=dtype), gaps(torch.int64), general_backend
    )
    assert result.dtype == dtype


@pytest.mark.parametrize("dtype", [INT8, slow_case(E4M3)], ids=str)
@pytest.mark.parametrize("blocks", [(None, None), ((1, 128), (128, 128)), ((8, 32), None), ((1, 24), (4, 24))], ids=str)
def test_8_bit_operands(backend, dtype, blocks):
    if backend == "hopper" and blocks[0] == (1, 24):
        backend = None  # such blocks are widened to fp32
    a, b = quantized(ROWS, 160, dtype=dtype, block=blocks[0]), expert_weights((dtype, blocks[1]), 4, 160, 144)
    assert_right(a, b, gaps(), backend, out_dtype=HALF, activation=Gated())


@pytest.mark.parametrize("length", [5, 40, slow_case(300)])
def test_blocks_of_rows_that_a_group_starts_inside(backend, length):
    a, b = quantized(7 + 2 * length, 256, block=(16, 128)), expert_weights((INT8, (128, 128)), 2, 256, 144)
    assert_right(a, b, Sequences(indices([7, 7 + length, 7 + 2 * length])), backend, out_dtype=HALF)


def test_plain_int8_is_exact(backend):
    assert assert_right(quantized(ROWS, 64).data, quantized(4, 16, 64).data.mT, gaps(), backend).dtype == torch.int32


@pytest.mark.parametrize("activation", ["gelu", "swiglu", Gated("gelu_tanh", limit=1.0, shift=1.0)], ids=str)
def test_activations_and_strides(general_backend, activation):
    a, b, bias = randn(40, ROWS).T, misaligned(randn(4, 40, 44), 1), randn(44, 4, dtype=torch.float32).T
    assert_right(a, b, gaps(), general_backend, bias=bias, activation=activation)


@pytest.mark.parametrize(
    "starts", [[0, 0, 0], [0, 0, 300, 300], [0, 129, 257, 300], [0] * 1020 + [1, 2, 2, 5, 300]], ids=len
)
def test_groups_that_run_to_the_next_start(backend, starts):
    assert_right(randn(300, 16), randn(len(starts) - 1, 16, 8), Sequences(indices(starts)), backend)


def test_no_groups(general_backend):
    assert_right(randn(300, 16), randn(0, 16, 8), Sequences(indices([0])), general_backend)


def test_tiles_in_several_bands_and_columns(backend):
    assert_right(randn(170, 16), randn(17, 16, 136), Sequences(indices(range(0, 171, 10)), max_length=10), backend)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 8), (5, 0, 8), (5, 8, 0)])
def test_empty_extents(general_backend, m, n, k):
    result = octile.grouped_gemm(randn(m, k), randn(1, k, n), Sequences(indices([0, m])), backend=general_backend)
    assert result.shape == (m, n)
    assert not result.any()


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.view(24, ROWS).T], ids=["rows", "columns"])
def test_rows_of_no_group_may_hold_nan_and_are_left_alone(backend, view):
    a, b, out = randn(ROWS, 32), randn(4, 32, 24), Guarded((ROWS, 24), HALF, view)
    if backend == "hopper" and out.tensor.stride(1) != 1:
        backend = None
    exact, slack, grouped = expected(a, b, gaps(), HALF)
    a[~grouped] = torch.nan
    assert octile.grouped_gemm(a, b, gaps(), out=out.tensor, backend=backend) is out.tensor
    assert_between("values", out.tensor[grouped].double(), (exact - slack)[grouped], (exact + slack)[grouped])
    assert is_poison(out.tensor)[~grouped].all()
    out.assert_guards_intact()


@pytest.mark.parametrize("options", [{}, {"group": 32}, {"group": 24}, {"scale": 0.05}], ids=str)
def test_quant(backend, options):
    a, b, quant = randn(ROWS, 32), randn(4, 160, 32).mT / 5, Quant(INT8, smooth=randn(80), **options)
    with poisoned_allocations():
        result = octile.grouped_gemm(a, b, gaps(), activation=Gated(), quant=quant, backend=backend)
    exact, slack, grouped = expected(a, b, gaps(), torch.float32, activation=Gated())
    assert_quantized(result, exact, slack, quant, two_passes=not options)
    if quant.scale is None:
        out = Quantized(torch.full_like(result.data, 5), torch.full_like(result.scale, 5), result.block)
        octile.grouped_gemm(a, b, gaps(), activation=Gated(), quant=quant, out=out, backend=backend)
        assert torch.equal(out.dequantize(), result.dequantize().where(grouped[:, None], 25))


@pytest.mark.parametrize("starts", [[-5, 2**40, 3, 20, 10**6], [0, 30, 0, 30, 0]])
def test_bad_starts_stay_inside_the_tensors(backend, monkeypatch, starts):
    if INTERPRETED or backend == "reference":
        monkeypatch.setattr(plan, "checks_values", lambda device: False)
    monkeypatch.delenv("OCTILE_CHECK", raising=False)
    out, groups = Guarded((30, 16), HALF), Sequences(indices(starts, torch.int64), indices([99, -1, 30, 2**31 - 1]))
    out.tensor.zero_()
    octile.grouped_gemm(*map(amid_poison, (randn(30, 16), randn(4, 16, 16))), groups, out=out.tensor, backend=backend)
    assert out.tensor.isfinite().all()
    out.assert_guards_intact()


@pytest.mark.usefixtures("_checked")
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (lambda: {"a": randn(2, ROWS, 16)}, "a must be"),
        (lambda: {"b": randn(16, 8)}, "b must be"),
        (lambda: {"b": randn(4, 8, 16)}, "mT"),
        (lambda: {"b": randn(4, 16, 8).float()}, "b is torch.float32"),
        (lambda: {"b": randn(1025, 16, 8)}, "1024"),
        (lambda: {"b": randn(4, 16, 7), "activation": Gated()}, "multiple of 2"),
        (lambda: {"bias": randn(8)}, "bias"),
        (lambda: {"out": randn(ROWS, 9)}, "out"),
        (lambda: {"groups": Sequences(lengths=indices(LENGTHS))}, "starts"),
        (lambda: {"groups": Sequences(indices(STARTS[1:]))}, "groups.starts"),
        (lambda: {"groups": Sequences(indices([0, 9, 5, 10, 11]))}, "groups.starts falls"),
        (lambda: {"groups": Sequences(indices(STARTS), indices([1, 0, 0, 0]))}, "groups.lengths"),
        (lambda: {"a": randn(16, ROWS).T, "backend": "hopper"}, "hopper"),
    ],
)
def test_refusals(changes, words):
    assert_refused(
        octile.grouped_gemm, {"a": randn(ROWS, 16), "b": randn(4, 16, 8), "groups": gaps()} | changes(), words
    )
