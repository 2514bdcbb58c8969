"""What this process can run, and every allowance made for Triton's interpreter."""

import os

import pytest
import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
HAS_GPU = torch.cuda.is_available() and not INTERPRETED
HAS_HOPPER = HAS_GPU and torch.version.hip is None and torch.cuda.get_device_capability() == (9, 0)
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")

GPU_BACKENDS = ("portable", "hopper") if HAS_HOPPER else ("portable",)
if HAS_GPU:
    BACKENDS = ("reference", *GPU_BACKENDS)
elif INTERPRETED:
    BACKENDS = ("portable",)
else:
    BACKENDS = ("reference",)

# The interpreter computes with NumPy, which warns of the infinities and NaNs that kernels mask out.
IGNORED_WARNINGS = ("ignore::RuntimeWarning",) if INTERPRETED else ()

needs_hopper = pytest.mark.skipif(not HAS_HOPPER, reason="needs a GPU of compute capability 9.0")
too_slow_to_interpret = pytest.mark.skipif(INTERPRETED, reason="the interpreter runs one program at a time")
thorough_to_interpret = [pytest.mark.thorough] * INTERPRETED  # marks
rounds_to_fp8 = pytest.mark.skipif(INTERPRETED, reason="the interpreter does not round to fp8 as a GPU does")


def slow_case(*values, **named):
    """A test's parameters that the interpreter, being slow, leaves to the other back ends."""
    return pytest.param(*values, marks=too_slow_to_interpret, **named)


def thorough_case(*values, **named):
    """A test's parameters that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.thorough, **named)


def skip_if_inexact_here(*dtypes):
    if INTERPRETED and torch.bfloat16 in dtypes:
        pytest.skip("the interpreter neither multiplies nor rounds bf16 as a GPU does")


def rounding_in_ulps(dtype):
    """How far a cast from fp32 may land from the true value. The interpreter truncates to bf16."""
    return 1 if INTERPRETED and dtype == torch.bfloat16 else 0.5


def rounded_rightly_here(dtype):
    """`dtype`, or one of its size that the interpreter rounds as a GPU does, so that the rest of a test still runs."""
    stand_ins = {torch.bfloat16: torch.float16, torch.float8_e4m3fn: torch.int8, torch.float8_e5m2: torch.int8}
    return stand_ins.get(dtype, dtype) if INTERPRETED else dtype
