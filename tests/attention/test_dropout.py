"""Dropout. Each back end is held to the documented bytes, so all of them draw the same ones."""

import math

import pytest
import torch
from support.attention import (
    assert_attention,
    attend,
    batched_qkv,
    check_attention,
    one_hot_values,
    skip_if_unsupported,
)
from support.features import each_ragged_call, guarded_record, random_bias
from support.guards import Guarded
from support.machine import rounded_rightly_here
from support.philox import dropout_bytes
from support.streams import capture
from support.tensors import indices
from support.tolerance import assert_near, assert_same_bits

import octile


def check_recorded(qkv, backend, record, p=0.3, seed=7, offset=0, **options):
    """The result and the guarded `record` are right. Returns the bytes."""
    check_attention(*qkv, backend, dropout=octile.Dropout(p, seed, offset, record.tensor), **options)
    record.assert_guards_intact()
    return record.tensor


@pytest.mark.parametrize(("p", "threshold"), [(0.0, 255), (0.001, 254), (0.25, 191), (0.5, 127), (0.999, 0)])
def test_scores_up_to_the_threshold_are_kept_and_scaled(backend, p, threshold):
    record = guarded_record(1, 1, 60, 64).tensor
    out, lse = attend(*one_hot_values(60, 64), backend, dropout=octile.Dropout(p, 7, record=record))
    assert (record == threshold).any()
    assert_near(out[0, :, 0], (record[0, 0] <= threshold) / 64 / (1 - p))
    assert_near(lse, math.log(64))


@pytest.mark.parametrize(("queries", "keys"), [(1, 300), (17, 65), (200, 270)])
def test_bytes_follow_the_documented_layout(backend, queries, keys):
    qkv = batched_qkv(queries, keys, batch=2, kv_batch=1, kv_heads=1)
    check_recorded(qkv, backend, guarded_record(2, 2, queries, keys))


@pytest.mark.parametrize(("dtype", "dim"), [(torch.bfloat16, 128), (torch.float16, 256), (torch.float32, 32)], ids=str)
def test_bytes_do_not_depend_on_the_tiles(backend, dtype, dim):
    dtype = rounded_rightly_here(dtype)
    skip_if_unsupported(backend, dtype, dim)
    qkv = batched_qkv(140, 270, heads=1, dim=dim, dtype=dtype)
    check_recorded(qkv, backend, guarded_record(1, 1, 140, 270), window=(45, 9))


@each_ragged_call
@pytest.mark.parametrize("left", [0, 77, 1000])
def test_bytes_count_from_the_sequences_start_not_the_windows(backend, ragged_call, left):
    qkv, options, shape = ragged_call(heads=1)
    check_recorded(qkv, backend, guarded_record(*shape), **options | {"window": (left, 0)})


def test_record_may_have_any_strides(backend):
    record = Guarded((75, 2, 23, 2), torch.uint8, lambda tensor: tensor[1:71, :, 2:22].permute(3, 1, 2, 0))
    check_recorded(batched_qkv(20, 70, batch=2), backend, record)


def test_record_does_not_heed_a_mask(backend):
    mask = random_bias(20, 300, dtype=torch.bool)
    mask[:, 64:256] = False
    check_recorded(batched_qkv(20, 300), backend, guarded_record(1, 2, 20, 300), bias=mask)


@pytest.mark.parametrize(
    ("seed", "offset"),
    [(0, 0), (2**31, 2**32 - 1), (2**32 + 5, 2**40 + 3), (-1, -(2**63)), (2**64 - 1, 2**63), (-(2**63), 2**64 - 1)],
)
def test_all_64_bits_of_seed_and_offset_count(backend, seed, offset):
    check_attention(*batched_qkv(20, 70), backend, dropout=octile.Dropout(0.3, seed, offset))


ON_THE_DEVICE = {
    "both": lambda: (indices([-(2**40) - 3], torch.int64), indices(2**33 + 1, torch.int64)),
    "seed": lambda: (indices([9, 2**35 + 7], torch.int64)[1:], 5),
    "32-bit offset": lambda: (11, indices([-6])),
}


@pytest.mark.parametrize("case", ON_THE_DEVICE)
def test_seed_and_offset_from_tensors(backend, case):
    check_recorded(batched_qkv(20, 70), backend, guarded_record(1, 2, 20, 70), 0.3, *ON_THE_DEVICE[case]())


def test_without_a_seed_each_call_draws_from_torchs_generator(backend):
    qkv = batched_qkv(20, 70)

    def two_patterns(name):
        torch.manual_seed(3)
        return tuple(check_recorded(qkv, name, guarded_record(1, 2, 20, 70), seed=None) for _ in range(2))

    first, second = two_patterns(backend)
    assert (first != second).float().mean() > 0.98
    assert_same_bits(two_patterns("reference"), (first, second))


def test_a_given_seed_leaves_torchs_generator_alone(backend, device):
    qkv = batched_qkv(20, 70)
    torch.manual_seed(3)
    expected = torch.rand(4, device=device)
    torch.manual_seed(3)
    attend(*qkv, backend, dropout=octile.Dropout(0.3, 7))
    assert_same_bits(torch.rand(4, device=device), expected)


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_keep_rate(backend, p):
    q, k, v = batched_qkv(128, 512)
    out, _ = attend(q.zero_(), k, v.fill_(1), backend, dropout=octile.Dropout(p, 7))
    rates, expected = out[..., 0].float() * (1 - p), (math.floor(255 * (1 - p)) + 1) / 256
    deviation = math.sqrt(expected * (1 - expected) / 512)
    assert rates.mean().item() == pytest.approx(expected, abs=4 * deviation / 16)
    assert rates.std().item() == pytest.approx(deviation, rel=0.2), "a row's scores are not dropped independently"


def captured_with(backend, qkv, dropout):
    """A function that replays a graph of the call, checks its result and returns its bytes."""
    graph, result = capture(lambda: octile.attention(*qkv, dropout=dropout, return_lse=True, backend=backend))

    def replay():
        graph.replay()
        assert_attention(result, *qkv, dropout=dropout)
        return dropout.record.cpu()

    return replay


def test_each_replay_of_a_graph_draws_a_new_seed(gpu_backend):
    dropout = octile.Dropout(0.3, record=guarded_record(1, 2, 20, 70).tensor)
    replay = captured_with(gpu_backend, batched_qkv(20, 70), dropout)
    torch.manual_seed(3)
    first, second = replay(), replay()
    assert (first != second).float().mean() > 0.98
    torch.manual_seed(3)
    assert_same_bits(replay(), first)


def test_graph_reads_a_new_seed_and_offset(gpu_backend):
    seed, offset = indices([1], torch.int64), indices([2], torch.int64)
    dropout = octile.Dropout(0.3, seed, offset, guarded_record(1, 2, 20, 70).tensor)
    replay = captured_with(gpu_backend, batched_qkv(20, 70), dropout)
    seed.fill_(2**40)
    offset.fill_(9)
    assert_same_bits(replay(), dropout_bytes(2**40, 9, [0], 2, 20, 70))
