import pytest

from octile.bench.harness import timing


@pytest.fixture
def raced(monkeypatch):
    """Stand in for the GPU's clock, and collect the contenders that reach it."""
    entered = {}

    def race(contenders, haste):
        entered.update(contenders)
        return dict.fromkeys(contenders, 1.0)

    monkeypatch.setattr(timing, "buffer_sets", lambda input_bytes, device: 2)
    monkeypatch.setattr(timing, "race", race)
    return entered
