"""`Quant` from its definition in fp64, as the range of right codes and scales. It shares no code with Octile."""

import torch

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
LARGEST_CODE = {torch.int8: 127, E4M3: 448, E5M2: 57344}
FRACTION_BITS = {E4M3: 3, E5M2: 2}
FP64_EXPONENT = 0x7FF << 52
FP32_STEPS = 2**-22  # a few roundings: the product with smooth, the scale's inverse, and the product with that
SECOND_PASS_STEPS = 1 / 16  # how far the 16-bit values between two passes may move a code's argument


def step_at(x, dtype):
    """The distance between the two codes on either side of x."""
    if dtype == torch.int8:
        return torch.ones_like(x)
    power_of_two_below = (x.view(torch.int64) & FP64_EXPONENT).view(torch.float64)
    return power_of_two_below.clamp(min=torch.finfo(dtype).smallest_normal) / 2 ** FRACTION_BITS[dtype]


def encode(x, dtype, rounding="nearest"):
    """The values of the codes of the finite, fp64 x."""
    step, largest = step_at(x, dtype), LARGEST_CODE[dtype]
    steps = (x / step).round() if rounding == "nearest" else (x / step).trunc()
    return (steps * step).clamp(-128 if dtype == torch.int8 else -largest, largest)


def dynamic_scale(magnitudes, quant):
    columns = magnitudes.shape[-1]
    group = min(quant.group or columns, columns)
    largest = torch.nn.functional.pad(magnitudes, (0, -columns % group)).unflatten(-1, (-1, group)).amax(-1)
    scale = (largest / LARGEST_CODE[quant.dtype]).clamp(min=torch.finfo(quant.scale_dtype).tiny)
    return scale.to(quant.scale_dtype).double()


def assert_between(what, actual, low, high):
    wrong = ~((low <= actual) & (actual <= high))  # NaN is wrong too
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.numel()} {what} are wrong, from {wrong.nonzero()[0].tolist()} to "
        f"{wrong.nonzero()[-1].tolist()}; the first is {actual[wrong][0]:.9g}, "
        f"not in [{low[wrong][0]:.9g}, {high[wrong][0]:.9g}]"
    )


def assert_form(result, shape, quant):
    """Everything about a Quantized but its codes and its dynamic scales."""
    assert (result.data.shape, result.data.dtype) == (shape, quant.dtype)
    assert result.block == (quant.group and (1, quant.group))
    if quant.scale is None:
        groups = -(-shape[-1] // quant.group) if quant.group else 1
        assert (result.scale.shape, result.scale.dtype) == ((*shape[:-1], groups), quant.scale_dtype)
    else:
        assert result.scale.item() == torch.as_tensor(quant.scale).item()


def assert_quantized(result, exact, slack, quant, two_passes=False, rows=...):
    """`result` is `quant` of values within `slack` of the fp64 `exact`, in the rows that the mask `rows` selects.

    Codes are held against the result's own scales, which is what makes them dequantize rightly.
    """
    assert_form(result, exact.shape, quant)
    smooth = 1 if quant.smooth is None else quant.smooth.double()
    z, slack = (exact * smooth)[rows], ((slack + FP32_STEPS * exact.abs()) * abs(smooth))[rows]
    scale = result.scale.double()
    if quant.scale is None:
        scale = scale[rows]
        assert_between("scales", scale, dynamic_scale(z.abs() - slack, quant), dynamic_scale(z.abs() + slack, quant))
        if quant.group:
            scale = scale[..., torch.arange(z.shape[-1], device=z.device) // quant.group]

    x, slack = z / scale, slack / scale
    if two_passes:
        slack = slack + SECOND_PASS_STEPS * step_at(x, quant.dtype)
    low, high = (encode(bound, quant.dtype, quant.rounding) for bound in (x - slack, x + slack))
    assert_between("codes", result.data.double()[rows], low, high)
