"""Raw codes and scales, worked out without the oracle, through each function that takes a `Quant`."""

from functools import partial
from math import inf, nan

import pytest
import torch
from support import producers
from support.kernel_fixtures import TESTED
from support.machine import DEVICE, INTERPRETED
from support.quant import in_two_passes
from support.quant_oracle import E4M3, E5M2

import octile

WIDTH = 512  # several heads, and several of a GEMM's tiles
GROUP = producers.HEAD_SIZE
TINY = torch.finfo(torch.float32).tiny

needs_true_fp8_casts = pytest.mark.skipif(INTERPRETED, reason="the interpreter does not round to fp8 as a GPU does")


def on_backends(backends, *functions):
    return [
        pytest.param(
            partial(function, backend=each.values[0]), marks=each.marks, id=f"{function.__name__}-{each.values[0]}"
        )
        for function in functions
        for each in backends
    ]


# The encoding is shared, so its corners are tried in one kernel of each kind, and the rest in all of them.
MAIN = on_backends(TESTED[:1], producers.by_quantize)
MAIN += on_backends(TESTED[-1:], producers.by_gemm, producers.by_attention)
OTHERS = on_backends(TESTED[:1], producers.by_rms_norm, producers.by_layer_norm, producers.by_merge)
OTHERS += on_backends(TESTED[:-1], producers.by_gemm, producers.by_attention)
OTHERS += on_backends(TESTED[-1:], producers.by_gemm_of_few_rows)
main_producers = pytest.mark.parametrize("produce", MAIN)
every_producer = pytest.mark.parametrize("produce", MAIN + OTHERS)


def padded(rows, width=WIDTH):
    """Zeros go before each row's last value, which puts it in another head and tile than the rest."""
    rows = [[*row[:-1], *[0] * (width - len(row)), row[-1]] for row in rows]
    return torch.tensor(rows, dtype=torch.float32, device=DEVICE)


def in_groups(groups):
    return padded(groups, GROUP).view(-1, WIDTH)


def assert_equal(actual, expected):
    expected = torch.as_tensor(expected, dtype=torch.float32, device=DEVICE)
    torch.testing.assert_close(actual.float(), expected, rtol=0, atol=0, equal_nan=True)


def check_static(produce, dtype, pairs, **options):
    """`pairs` are (value / scale, code)."""
    arguments, codes = (padded([column]) for column in zip(*pairs, strict=True))
    result, _ = produce((arguments / 2).half(), octile.Quant(dtype, scale=0.5, **options))
    assert result.dtype == dtype
    assert result.scale.item() == 0.5
    assert_equal(result.data, codes)


@every_producer
def test_static_int8(produce):
    nearest = [(0.9, 1), (-0.9, -1), (0.49, 0), (-1.49, -1)]
    ties = [(0.5, 0), (1.5, 2), (2.5, 2), (-0.5, 0), (-1.5, -2), (-2.5, -2), (126.5, 126), (-127.5, -128)]
    saturated = [(127.5, 127), (128, 127), (256, 127), (1e5, 127), (-128, -128), (-129, -128), (-1e5, -128)]
    check_static(produce, torch.int8, [*nearest, *ties, *saturated, (nan, 0), (inf, 127), (-inf, -128), (3, 3)])


@main_producers
def test_static_int8_truncated(produce):
    towards_zero = [(0.9, 0), (-0.9, 0), (1.5, 1), (-1.9, -1), (3, 3), (-3, -3), (126.9, 126), (-127.9, -127)]
    saturated = [(128, 127), (1e5, 127), (-128.9, -128), (-1e5, -128), (inf, 127), (-inf, -128)]
    check_static(produce, torch.int8, [*towards_zero, *saturated, (nan, 0)], rounding="truncate")


@needs_true_fp8_casts
@main_producers
def test_static_e4m3(produce):
    ties = [(17, 16), (19, 20), (-17, -16), (31, 32), (1.0625, 1), (1.1875, 1.25), (432, 448)]
    subnormal = [(2**-9, 2**-9), (2**-10, 0), (3 * 2**-10, 2**-8)]
    saturated = [(464, 448), (480, 448), (-1e5, -448), (inf, 448), (-inf, -448)]
    check_static(produce, E4M3, [(17.5, 18), (-18.5, -18), *ties, *subnormal, *saturated, (nan, nan)])


@needs_true_fp8_casts
@main_producers
def test_static_e5m2(produce):
    ties = [(9, 8), (11, 12), (-9, -8), (15, 16), (53248, 49152)]
    subnormal = [(2**-16, 2**-16), (2**-17, 0), (3 * 2**-17, 2**-15)]
    saturated = [(61440, 57344), (-1e5, -57344), (inf, 57344), (-inf, -57344)]
    check_static(produce, E5M2, [(9.5, 10), (-10.5, -10), *ties, *subnormal, *saturated, (nan, nan)])


@every_producer
def test_each_row_has_its_own_scale(produce):
    rows = [[0.9, -0.9, 127], [0], [-254, 7.5, 100], [1 / 64, -0.1, -127 / 64]]
    result, _ = produce(padded(rows).half(), octile.Quant(torch.int8))
    assert_equal(result.data, padded([[1, -1, 127], [0], [-127, 4, 50], [1, -6, -127]]))
    assert_equal(result.scale, [[1], [TINY], [2], [1 / 64]])


@every_producer
def test_ties_under_a_dynamic_scale(produce):
    values = padded([[0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 125.5, 126.5, 127]])
    result, call = produce(values.half(), octile.Quant(torch.int8))
    assert_equal(result.scale, [[1]])
    if in_two_passes(call):  # the first pass's rounding breaks the tie
        assert (result.data - values).abs().max() == 0.5
    else:
        assert_equal(result.data, padded([[0, 2, 2, 0, -2, -2, 126, 126, 127]]))


@every_producer
def test_nan_and_infinity_touch_only_their_own_row(produce):
    rows = [[nan, 1], [3, 127], [1, nan], [inf, 1], [-254, 6], [1, -inf], [0]]
    result, _ = produce(padded(rows).half(), octile.Quant(torch.int8))
    finite = [1, 4, 6]
    assert result.scale[:, 0].isfinite().nonzero()[:, 0].tolist() == finite
    assert_equal(result.scale[finite], [[1], [2], [TINY]])
    assert_equal(result.data[finite], padded([[3, 127], [-127, 3], [0]]))


@needs_true_fp8_casts
@main_producers
def test_each_group_has_its_own_scale(produce):
    groups = [[17, 19, 448], [0], [-896, 35, 1], [nan, 1], [1, 7], [1, inf], [2**-10, 448], [-3.5]]
    result, _ = produce(in_groups(groups).half(), octile.Quant(E4M3, group=GROUP))
    finite = [0, 1, 2, 4, 6, 7]
    assert result.block == (1, GROUP)
    assert result.scale[0].isfinite().nonzero()[:, 0].tolist() == finite
    assert_equal(result.scale[0, finite], [1, TINY, 2, 1 / 64, 1, 1 / 128])
    codes = [[16, 20, 448], [0], [-448, 18, 0.5], [64, 448], [0, 448], [-448]]
    assert_equal(result.data.float().view(-1, GROUP)[finite], padded(codes, GROUP))


@every_producer
def test_smoothing_comes_first_and_the_scale_is_rounded_before_use(produce):
    smooth = torch.tensor([2, -0.5], device=DEVICE).repeat(WIDTH // 2)
    smoothed, codes, scales = zip(
        ([99.625, 100], [126, 127], 1613 / 2048),  # 99.625 is 126.52 steps of 100 / 127, but 126.49 of that in fp16
        ([2**-10], [16], 2**-14),  # fp16's smallest normal number is the floor
        ([0], [0], 2**-14),
        ([127, 2.5, 3.5, -100], [127, 2, 4, -100], 1),
        strict=True,
    )
    quant = octile.Quant(torch.int8, smooth=smooth, group=GROUP, scale_dtype=torch.half)
    result, _ = produce((in_groups(smoothed * 2) / smooth).half(), quant)
    assert result.scale.dtype == torch.half
    assert_equal(result.scale, [scales * 2])
    assert_equal(result.data, in_groups(codes * 2))
