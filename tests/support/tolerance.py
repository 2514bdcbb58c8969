"""How close is close enough."""

import torch

from support.guards import bits

# Relative to a row's magnitude. Wide types are summed in their own precision, so the order of the sum shows.
ROUNDING = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 2**-17, torch.float64: 2**-44}
HARDWARE_TANH = 2**-11  # its relative error; a GPU caps the scores of 16-bit inputs with it


def row_slack(dtype, exact, plain, spread=0):
    """The largest error of each row of a result in `dtype`: twice plain PyTorch's, plus a rounding floor.

    `exact` is the fp64 result, and `plain` is the same computation in the inputs' dtype. `spread` is the root sum of
    squares of the terms behind each value: rounding them leaves an error even where their sum cancels.
    """
    assert plain.isfinite().all(), "plain PyTorch overflowed, so it calibrates nothing"
    rounding = max(ROUNDING[dtype], ROUNDING[plain.dtype])
    magnitude = (exact.abs() + 2 * spread).amax(-1).clamp(min=torch.finfo(dtype).smallest_normal)
    return 2 * (plain.double() - exact).abs().amax(-1) + rounding * magnitude


def assert_rows_close(actual, exact, plain, spread=0):
    assert actual.shape == exact.shape
    allowed = row_slack(actual.dtype, exact, plain, spread)
    error = (actual.double() - exact).abs().amax(-1)
    wrong = ~(error <= allowed)  # NaN is wrong too
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.numel()} rows are wrong, from {wrong.nonzero()[0].tolist()} to "
        f"{wrong.nonzero()[-1].tolist()}; the first is off by {error[wrong][0]:.3g}, over {allowed[wrong][0]:.3g}"
    )


def assert_lse_close(actual, exact, softcap=None, slack=0):
    """`softcap` is that of a call on inputs of 16 bits or fewer, and `slack` is how far its logits may be off."""
    assert actual.dtype == torch.float32
    capping = HARDWARE_TANH * softcap if softcap and actual.is_cuda else 0
    torch.testing.assert_close(actual.double(), exact, atol=1e-4 + capping + slack, rtol=1e-5)


def assert_near(actual, expected):
    """For values worked out by hand."""
    expected = torch.as_tensor(expected, dtype=torch.float32, device=actual.device).expand(actual.shape)
    torch.testing.assert_close(actual.float(), expected, atol=1e-3, rtol=1e-3)


def assert_same_bits(actual, expected):
    """Two tensors, or two tuples of them, are identical."""
    if isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same_bits(*pair)
        return
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    differs = bits(actual) != bits(expected)
    assert not differs.any(), f"{differs.sum()} values differ, the first at {differs.nonzero()[0].tolist()}"
