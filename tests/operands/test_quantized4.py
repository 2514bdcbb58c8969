"""`Quantized4` itself: its values, views, files, rounding and refusals."""

import copy
import io

import pytest
import torch
from support.four_bit import E2M1, KINDS, defined_values

from octile import Quantized4
from octile.operands import kernel_order

each_kind = pytest.mark.parametrize("kind", KINDS)
ROUNDINGS = [{}, {"group": 32, "symmetric": False}, {"group": 256}, {"format": "mxfp4"}, {"format": "nvfp4"}]


def assert_unpacks_to(weight, given):
    for name, found in zip(("codes", "scale", "zero", "global_scale"), weight.unpack(), strict=True):
        if isinstance(found, torch.Tensor):
            assert (found.dtype, found.is_contiguous()) == (given[name].dtype, True)
            assert torch.equal(found.double(), given[name].double())
        else:
            assert found == given[name]


@each_kind
def test_values_and_views(kind):
    depth = 3 * (KINDS[kind].group or 14)
    given = KINDS[kind].given(3, 5, depth)
    weight, values = Quantized4(**given), defined_values(**given)
    assert (weight.shape, weight.T.shape, weight.group) == ((3, 5, depth), (3, depth, 5), KINDS[kind].group or depth)
    assert_unpacks_to(weight, given)
    views = (weight, values), (weight.T, values.mT), (weight.T[-1].T, values[-1]), (weight[1:], values[1:])
    for view, expected in views:
        torch.testing.assert_close(view.dequantize(torch.float64), expected, rtol=1e-15, atol=0)
    assert weight[1].T.held_codes.untyped_storage().data_ptr() == weight.held_codes.data_ptr()
    assert (weight.dequantize().dtype, weight.to("meta").T.device.type) == (torch.float32, "meta")


def test_it_is_held_once_at_its_packed_size():
    given = KINDS["int4 zeros"].given(64, 2880)
    assert Quantized4(**given).nbytes == sum(given[name].nbytes for name in ("codes", "scale", "zero"))


def test_the_kernels_order():
    k = torch.arange(32, dtype=torch.uint8)[None]
    low, high = (
        kernel_order.hold_codes(kernel_order.bytes_of(digit), "int4").view(torch.int32)[0]
        for digit in (k % 16, k // 16)
    )
    for t in range(4):
        held = [int(low[t] >> 4 * nibble & 15) + 16 * int(high[t] >> 4 * nibble & 15) for nibble in range(8)]
        assert held == [8 * j + 2 * t + odd for odd in (0, 1) for j in range(4)]
    weight = KINDS["int4 zeros"].weight(2, 5, 96)
    assert (weight.held_scale.shape, weight.held_zero.shape) == ((2, 3, 8), (2, 3, 16))


def test_the_order_of_e2m1s_bits():
    for j, (sign, magnitude) in enumerate([(15, 6), (12, 3), (13, 0), (14, 9)]):
        nibbles = torch.zeros(16, 32, dtype=torch.uint8)
        nibbles[:, 8 * j] = torch.arange(16)
        held = kernel_order.hold_codes(kernel_order.bytes_of(nibbles), "mxfp4")
        assert held.view(torch.int32)[:, 0].tolist() == [
            code // 8 << sign | code % 8 << magnitude for code in range(16)
        ]
        assert torch.equal(kernel_order.plain_nibbles(held, "mxfp4", 0, 32), nibbles)


@each_kind
def test_a_file_does_not_depend_on_the_kernels_order(kind, monkeypatch):
    given, file = KINDS[kind].given(2, 5, 128), io.BytesIO()
    torch.save(Quantized4(**given).T, file)
    monkeypatch.setattr(kernel_order, "_transposed_runs", lambda nibbles, *_: nibbles)
    with torch.serialization.safe_globals([Quantized4]):
        loaded = torch.load(io.BytesIO(file.getvalue()))
    assert loaded.shape == (2, 128, 5)
    assert_unpacks_to(copy.deepcopy(loaded), given)


@pytest.mark.parametrize("options", ROUNDINGS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.half, torch.bfloat16], ids=str)
def test_from_float_takes_the_nearest_code(options, dtype):
    x = (torch.randn(2, 6, 256) * 2 ** torch.randn(2, 6, 1) + 0.3).to(dtype)
    x[0, 0] = 0
    weight = Quantized4.from_float(x, **options)
    codes, scale, zero, global_scale = weight.unpack()
    choices = [
        defined_values(torch.full_like(codes, 17 * c), scale, weight.format, zero, global_scale) for c in range(16)
    ]
    error = (weight.dequantize(torch.float64) - x).abs()
    assert (error <= (torch.stack(choices) - x).abs().amin(0) + 1e-5).all()
    assert error.norm() / x.double().norm() < 0.14
    assert (error[0, 0] == 0).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_int4_does_not_shrink_the_extremes_of_both_signs(dtype):
    x = torch.randn(4_096, 32).to(dtype)
    extremes = x.abs().argmax(1, keepdim=True)
    ratios = Quantized4.from_float(x, group=32).dequantize().gather(1, extremes) / x.gather(1, extremes)
    assert ratios.mean() == pytest.approx(1, abs=0.006)  # 7 / 7.5 for one sign, and 8 / 7.5 for the other


def test_e2m1_ties_go_to_even():
    x = torch.zeros(1, 32)
    x[0, :8] = torch.tensor([0.25, 0.75, 1.25, 1.75, -2.5, 3.5, 5, 6])
    assert Quantized4.from_float(x, "mxfp4").dequantize()[0, :8].tolist() == [0, 1, 1, 2, -2, 4, 4, 6]


@pytest.mark.parametrize("options", ROUNDINGS, ids=str)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_from_float_does_not_hide_a_value_that_is_not_finite(options, bad):
    x = torch.randn(2, 256)
    x[1, 3] = bad
    assert not Quantized4.from_float(x, **options).dequantize()[1, 3].isfinite()


@pytest.mark.parametrize("symmetric", [True, False])
def test_int4_is_what_compressed_tensors_means(symmetric):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
    from compressed_tensors.quantization.utils import calculate_qparams

    x = torch.randn(8, 256)
    args = quantization.QuantizationArgs(num_bits=4, strategy="group", group_size=64, symmetric=symmetric)
    scale, zero = calculate_qparams(*x.view(8, 4, 64).aminmax(dim=-1), args)
    signed = quantization.quantize(x, scale, zero, args, dtype=torch.int8)
    expected = quantization.dequantize(signed, scale, zero, args)
    codes, zero = pack_to_int32(signed, 4).view(torch.uint8), None if symmetric else (zero + 8).to(torch.uint8)
    assert torch.equal(Quantized4(codes, scale, format="int4", zero=zero).dequantize(), expected)
    ours = Quantized4.from_float(x, group=64, symmetric=symmetric).dequantize()
    assert torch.isclose(ours, expected).float().mean() > 0.98  # a symmetric group's extreme lies on a tie


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4 one"])
def test_fp4_is_what_compressed_tensors_means(kind):
    helpers = pytest.importorskip("compressed_tensors.compressors.nvfp4.helpers")
    from compressed_tensors.compressors.mx_utils import decompress_mx_scale

    given = KINDS[kind].given(8, 64)
    values = helpers.unpack_fp4_from_uint8(given["codes"].cpu(), 8, 64, torch.float32)
    scale = decompress_mx_scale(given["scale"]) if kind == "mxfp4" else given["scale"].float() * given["global_scale"]
    assert set(values.unique().tolist()) == set(E2M1)
    expected = values * scale.cpu().float().repeat_interleave(KINDS[kind].group, 1)
    torch.testing.assert_close(Quantized4(**given).dequantize().cpu(), expected)


def uint8(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


INT4 = {"codes": uint8(4, 64), "scale": torch.ones(4, 2), "format": "int4"}
MXFP4 = INT4 | {"scale": uint8(4, 4), "format": "mxfp4"}
NVFP4 = INT4 | {"scale": uint8(4, 8).view(torch.float8_e4m3fn), "format": "nvfp4", "global_scale": 1.0}


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        (INT4 | {"format": "nf4"}, ValueError, "format.*'nf4'"),
        (INT4 | {"codes": [1]}, TypeError, "codes.*list"),
        (INT4 | {"codes": uint8(4, 16).int()}, TypeError, "codes.*uint8.*int32"),
        (INT4 | {"codes": uint8(64)}, ValueError, r"codes.*\[64\]"),
        (INT4 | {"scale": 1.0}, TypeError, "scale.*float"),
        (INT4 | {"scale": uint8(4, 2)}, TypeError, "scale of 'int4'.*uint8"),
        (INT4 | {"scale": torch.ones(2, 4)}, ValueError, r"scale.*\[2, 4\]"),
        (INT4 | {"scale": torch.ones(4, 8)}, ValueError, "8 groups.*32, 64 or 128, or all of K"),
        (INT4 | {"scale": torch.ones(4, 3)}, ValueError, "3 groups"),
        (INT4 | {"scale": torch.ones(4, 0)}, ValueError, "0 groups"),
        (INT4 | {"scale": torch.ones(4, 2, device="meta")}, ValueError, "scale is on meta"),
        (INT4 | {"zero": 7}, ValueError, "zero is 7"),
        (INT4 | {"zero": torch.ones(4, 2)}, TypeError, "zero.*uint8"),
        (INT4 | {"zero": uint8(4, 1)}, ValueError, r"zero.*\[4, 2\]"),
        (INT4 | {"global_scale": 2.0}, ValueError, "global_scale is for 'nvfp4'"),
        (MXFP4 | {"zero": uint8(4, 4)}, ValueError, "zero is for 'int4'"),
        (MXFP4 | {"scale": uint8(4, 1)}, ValueError, "must be 32 for 'mxfp4'"),
        (NVFP4 | {"scale": uint8(4, 8)}, TypeError, "e4m3"),
        (NVFP4 | {"global_scale": None}, ValueError, "needs a global_scale"),
        (NVFP4 | {"global_scale": 1e39}, ValueError, "global_scale.*finite"),
        (NVFP4 | {"global_scale": torch.ones(4)}, ValueError, r"global_scale.*\[4\]"),
    ],
)
def test_the_constructor_refuses(given, error, words):
    with pytest.raises(error, match=words):
        Quantized4(**given)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: Quantized4.from_float(uint8(4, 128)), TypeError, "weight.*uint8"),
        (lambda: Quantized4.from_float(torch.ones(128)), ValueError, r"weight.*\[128\]"),
        (lambda: Quantized4.from_float(torch.ones(4, 2880)), ValueError, "K is 2880.*128"),
        (lambda: Quantized4.from_float(torch.ones(4, 96), group=48), ValueError, "group is 48"),
        (lambda: Quantized4.from_float(torch.ones(4, 64), "nvfp4", group=32), ValueError, "must be 16"),
        (lambda: Quantized4.from_float(torch.ones(4, 64), "mxfp4", symmetric=False), ValueError, "symmetric"),
        (lambda: Quantized4(**INT4)[0], IndexError, "leading axes"),
        (lambda: Quantized4(**INT4)[0, 1], TypeError, "tuple"),
        (lambda: Quantized4(**INT4).to(torch.half), TypeError, "takes a device"),
        (lambda: Quantized4(**INT4).dequantize(torch.int8), TypeError, "dtype"),
    ],
)
def test_methods_refuse(call, error, words):
    with pytest.raises(error, match=words):
        call()
