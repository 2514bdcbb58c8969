"""The tile scheduler runs as many work tiles as a tensor says, read when the kernel runs."""

import pytest
import torch
from support.device_count import count_tiles_on_device
from support.machine import needs_hopper

import octile

N = K = 64


def check_counts(monkeypatch, backend, device, tile, tiles, counts):
    """The output is one tile wide, so the first work tiles are its first rows."""
    a = torch.randint(-3, 4, (tiles * tile[0], K), device=device).half()
    b = torch.randint(-3, 4, (N, K), device=device).half().T
    exact = (a.float() @ b.float()).half()
    count = torch.zeros(1, dtype=torch.int32, device=device)
    count_tiles_on_device(monkeypatch, count)
    for value in counts:
        out = torch.full_like(exact, torch.nan)
        count.fill_(value)
        with octile.trace():  # so that no cached launch plan, which knows nothing of `count`, serves the call
            octile.gemm(a, b, out=out, split_k=1, config=octile.GemmConfig(tile=tile), backend=backend)
        rows = max(value, 0) * tile[0]
        assert torch.equal(out[:rows], exact[:rows])
        assert out[rows:].isnan().all()


def test_only_the_counted_tiles_are_written(monkeypatch, backend, device):
    if backend == "reference":
        pytest.skip("the reference has no tiles")
    check_counts(monkeypatch, backend, device, (64, N, K), tiles=5, counts=(3, 0, 5, -1, 2**31 - 1))


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("tile", [(64, N, K), (128, N, K)], ids=["ping-pong", "cooperative"])
def test_persistent_ctas_stop_in_any_wave(monkeypatch, device, tile):
    check_counts(monkeypatch, "hopper", device, tile, tiles=600, counts=(1, 131, 133, 265, 599, 0, 600))
