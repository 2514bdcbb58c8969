import pytest
from support.machine import HAS_GPU, INTERPRETED


@pytest.fixture
def fake(monkeypatch):
    if HAS_GPU or INTERPRETED:
        pytest.skip("the fake driver is for a process that runs no kernels")
    from support.fake_driver import FakeDriver

    FakeDriver.forget()
    yield FakeDriver(monkeypatch)
    FakeDriver.forget()
