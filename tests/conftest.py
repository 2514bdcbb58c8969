import os

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # the workers already fill the cores; NumPy reads this as it loads

import torch

pytest.register_assert_rewrite("support")

from support.machine import BACKENDS, DEVICE, GPU_BACKENDS, HAS_GPU, IGNORED_WARNINGS, INTERPRETED  # noqa: E402

if INTERPRETED:
    from support.interpreter import speed_up_interpreter

    speed_up_interpreter()


def pytest_configure(config):
    for rule in IGNORED_WARNINGS:
        config.addinivalue_line("filterwarnings", rule)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if INTERPRETED and "_forget_compiled_functions" in item.fixturenames:
            item.add_marker(pytest.mark.thorough)  # torch.compile sees the same operators on the reference
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def kernel_params(names):
    return [pytest.param(name, marks=pytest.mark.kernels) for name in names]


@pytest.fixture(params=kernel_params(BACKENDS))
def backend(request):
    """Each back end that this process can run."""
    return request.param


@pytest.fixture(params=kernel_params(name for name in BACKENDS if name != "hopper"))
def general_backend(request):
    """Each back end that takes any strides and alignment."""
    return request.param


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.gpu) for name in GPU_BACKENDS])
def gpu_backend(request):
    """Each back end that launches kernels on a real GPU."""
    return request.param


@pytest.fixture
def device():
    return DEVICE


@pytest.fixture
def huge_buffer():
    """An fp16 buffer whose last elements lie beyond a 32-bit offset."""
    return torch.empty(2**31 + 2**27, dtype=torch.float16, device=DEVICE)


@pytest.fixture
def _checked(device, monkeypatch):
    """Index values are checked: on a GPU by request, and on the CPU whatever the variable says."""
    monkeypatch.setenv("OCTILE_CHECK", "0" if device.type == "cpu" else "1")


@pytest.fixture
def _unchecked(monkeypatch):
    monkeypatch.delenv("OCTILE_CHECK", raising=False)


@pytest.fixture
def _forget_compiled_functions():
    yield
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def _leave_gpu_memory_for_other_workers():
    if HAS_GPU and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def _same_random_numbers():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_plans_from_other_tests():
    """A plan keeps the choices that it was made with, whatever a test has patched since."""
    from octile.ops.core import plan_cache

    plan_cache.cache.clear()
