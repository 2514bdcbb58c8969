"""Where there is a GPU these tests spend its time on the kernels; test_gemm_backends runs the reference there."""

import pytest
from support.machine import BACKENDS, GPU_BACKENDS, HAS_GPU

TESTED = [pytest.param(name, marks=pytest.mark.kernels) for name in (GPU_BACKENDS if HAS_GPU else BACKENDS)]


@pytest.fixture(params=TESTED)
def backend(request):
    return request.param


@pytest.fixture(params=TESTED[:1])
def general_backend(request):
    return request.param
