"""Fixtures for folders that spend a GPU's time on the kernels, and run the reference only where there is no GPU."""

import pytest

from support.machine import BACKENDS, GPU_BACKENDS, HAS_GPU

TESTED = [pytest.param(name, marks=pytest.mark.kernels) for name in (GPU_BACKENDS if HAS_GPU else BACKENDS)]


@pytest.fixture(params=TESTED)
def backend(request):
    return request.param


@pytest.fixture(params=TESTED[:1])
def general_backend(request):
    return request.param


@pytest.fixture(params=TESTED[-1:])
def fastest_backend(request):
    """For what the interpreter can check in the portable kernels, which spares a Hopper GPU their compilation."""
    return request.param
