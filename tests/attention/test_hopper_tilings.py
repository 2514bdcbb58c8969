"""Long sequences of small heads get a third warpgroup and taller tiles. That must not change a bit."""

import random

import pytest
import torch
from support.attention import assert_attention, attend, batched_qkv, ragged, sequences
from support.machine import needs_hopper
from support.tolerance import assert_same_bits

import octile

pytestmark = [pytest.mark.gpu, needs_hopper]


def check_both_tilings(monkeypatch, qkv, **options):
    results = {}
    monkeypatch.setattr("octile.kernels.attention.fwd_sm90.plan._NARROW", 0)
    for threshold in (0, 2**30):
        monkeypatch.setattr("octile.kernels.attention.fwd_sm90.plan._SHORT", threshold)
        with octile.trace() as calls:
            result = attend(*qkv, "hopper", **options)
        results[calls[0].config.groups] = result
    assert_attention(results[3], *qkv, **options)
    assert_same_bits(results[3], results[2])


@pytest.mark.parametrize("mask", [{}, {"causal": True}, {"window": (150, 20), "align": "top_left"}], ids=str)
def test_packed(monkeypatch, mask):
    draw = random.Random(0)
    edges = [0, 1, 63, 64, 65, 128, 129, 191, 192, 193, 384, 385]
    q_lengths = edges + [draw.randint(0, 700) for _ in range(12)]
    qkv, seqs = ragged(q_lengths, draw.sample(q_lengths, len(q_lengths)), heads=8, kv_heads=2)
    check_both_tilings(monkeypatch, qkv, **mask, **seqs)


def test_rows_before_a_left_padded_sequence_are_neither_read_nor_written(monkeypatch):
    qkv = batched_qkv(400, 400, batch=2, dim=32, dtype=torch.bfloat16)
    for tensor in qkv:
        tensor[:, :150] = torch.nan
    seqs = sequences([150, 399])
    check_both_tilings(monkeypatch, qkv, q_seqs=seqs, k_seqs=seqs, causal=True)
