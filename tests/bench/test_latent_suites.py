"""The latent and sparse suites check their results, and give FlashMLA the same keys."""

import sys
from types import SimpleNamespace

import pytest
import torch
from support.machine import DEVICE

from octile.bench.harness.attention import TOLERANCE
from octile.bench.harness.latent import V_DIM, Shape, random_inputs
from octile.bench.peers import flash_mla

SHAPES = [Shape(2, 100, 4, 3), Shape(2, 70, 4, dtype=torch.int8), Shape(2, 130, 4, 5, top=9)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_check_passes_our_result_and_fails_another_heads(shape):
    inputs = random_inputs(shape, DEVICE)
    out = inputs.attend()
    assert inputs.error(out) < TOLERANCE < inputs.error(out.roll(1, 2))


def test_the_sparse_peers_slots_name_the_same_keys(monkeypatch):
    def by_slots(q, rows, slots, scale):
        keys = rows[slots[:, 0], 0].float()
        return ((q.float() @ keys.mT * scale).softmax(2) @ keys[..., :V_DIM],)

    monkeypatch.setitem(sys.modules, flash_mla._INTERFACE, SimpleNamespace(flash_mla_sparse_fwd=by_slots))
    inputs = random_inputs(SHAPES[2], DEVICE)
    assert inputs.error(flash_mla.SPARSE["FlashMLA sparse"](inputs).call()) < 1e-4
