"""Each rank's result is its rows of attention on the whole sequence."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.attention import assert_matches, batched_qkv
from support.eight_bit_oracle import DEQUANTIZED, assert_expected, expect, largest_logit
from support.features import random_sinks
from support.guards import poisoned_allocations
from support.machine import DEVICE, GPU_BACKENDS, HAS_GPU
from support.oracle import naive_attention
from support.quant_oracle import E4M3
from support.ranks import GROUPS, NCCL, on_groups, place
from support.tolerance import assert_lse_close, assert_rows_close, assert_same_bits

import octile
from octile.distributed import _ring, ring_attention, ring_positions

SIZES = {"batch": 2, "heads": 4, "kv_heads": 2}
LONG = 140 if HAS_GPU else 20  # tokens; a kernel should meet more than one tile
SHARDS = {"even": [LONG] * 4, "uneven": [LONG + 61, 1, 36, 33], "some empty": [0, LONG + 5, 0, 2], "all empty": [0] * 4}

both_masks = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
each_backend = pytest.mark.parametrize("name", GPU_BACKENDS if HAS_GPU else ["reference"])


def own_rows(counts, group):
    """Straight from the documented order: first halves by rank, then second halves in reverse."""
    rank, size = place(group)
    fronts = [owner for owner in range(size) for _ in range(-(-counts[owner] // 2))]
    backs = [owner for owner in reversed(range(size)) for _ in range(counts[owner] // 2)]
    return (torch.tensor(fronts + backs, device=DEVICE) == rank).nonzero()[:, 0]


def whole_sequence(counts, group, **sizes):
    length = sum(counts[: place(group)[1]])
    return batched_qkv(length, length, **SIZES | sizes), own_rows(counts, group)


def attend(qkv, rows, group, **options):
    with poisoned_allocations():
        return ring_attention(*(x[:, rows] for x in qkv), group=group, return_lse=True, **options)


def oracle_rows(qkv, rows, dtype, **options):
    whole = naive_attention(*qkv, dtype, **options)
    return whole._replace(out=whole.out[:, rows], lse=whole.lse[..., rows], spread=whole.spread[:, rows])


def assert_rows(result, qkv, rows, **options):
    exact, plain = (oracle_rows(qkv, rows, dtype, **options) for dtype in (torch.float64, qkv[0].dtype))
    assert_matches(result, exact, plain, softcap=options.get("softcap"))


def expected_rows(qkv, rows, dtype, **options):
    whole = expect(*qkv, "reference", dtype, causal=True, **options)
    by_row = {"out": whole.out[:, rows], "slack": whole.slack[:, rows], "lse": whole.lse[..., rows]}
    return whole._replace(**by_row, in_sequence=whole.in_sequence[..., rows])


@each_backend
@both_masks
@pytest.mark.parametrize("shards", SHARDS)
def test_shards_of_any_size(group, shards, causal, name):
    qkv, rows = whole_sequence(SHARDS[shards], group)
    with octile.trace() as calls:
        result = attend(qkv, rows, group, causal=causal, backend=name)
    assert_rows(result, qkv, rows, causal=causal)
    assert all(call.backend == name for call in calls if "attention" in call.name)


@on_groups("1 rank", *NCCL)
def test_one_rank_alone(group):
    qkv, rows = whole_sequence([150], group)
    assert_rows(attend(qkv, rows, group, causal=True), qkv, rows, causal=True)


def test_without_a_mask_a_rank_may_hold_only_queries_or_only_keys(group):
    rank, size = place(group)
    q, k, v = batched_qkv(90, 70 * (size - 1), **SIZES)
    rows, keys = slice(0, 90 * (rank % 2 == 0)), slice(70 * max(rank - 1, 0), 70 * rank)
    assert_rows(ring_attention(q[:, rows], k[:, keys], v[:, keys], group=group, return_lse=True), (q, k, v), rows)


def test_options_reach_every_step_and_sinks_count_once(group):
    qkv, rows = whole_sequence(SHARDS["even"], group, v_dim=32, kv_batch=1)
    options = {"causal": True, "scale": 0.3, "softcap": 4.0, "sinks": random_sinks(4)}
    result = attend(qkv, rows, group, out_dtype=torch.float32, splits=1, **options)
    assert result[0].dtype == torch.float32
    assert_rows(result, qkv, rows, **options)


def test_heads_first_and_views_of_one_projection(group):
    qkv, rows = whole_sequence(SHARDS["even"], group)
    views = torch.cat(qkv, 2)[:, rows].transpose(1, 2).split((4, 2, 2), 1)
    with torch.inference_mode():
        results = [ring_attention(*views, group=group, layout="bhsd", causal=True, return_lse=True) for _ in range(3)]
    assert_same_bits(results[2], results[0])  # on a GPU the third call runs from cached plans
    assert_rows((results[0][0].transpose(1, 2), results[0][1]), qkv, rows, causal=True)


@on_groups("4 ranks")
def test_a_long_ring_merges_on_the_way(group):
    qkv, rows = whole_sequence(SHARDS["even"], group)
    sinks = random_sinks(4)
    with mock.patch.object(_ring, "_MOST_PARTS", 2), octile.trace() as calls:
        result = attend(qkv, rows, group, causal=True, sinks=sinks)
    assert sum("merge" in call.name for call in calls) == 3
    assert_rows(result, qkv, rows, causal=True, sinks=sinks)


@on_groups("2 ranks")
@pytest.mark.parametrize("option", ["quant", "compute"])
def test_eight_bit_output_and_products(group, option):
    qkv, rows = whole_sequence(SHARDS["even"], group)
    quant, compute = (octile.Quant(torch.int8, group=64), None) if option == "quant" else (None, torch.int8)
    result = attend(qkv, rows, group, causal=True, quant=quant, compute=compute)
    assert_expected(result, expected_rows(qkv, rows, None if quant else torch.half, compute=compute), quant)


@pytest.mark.parametrize(("dtype", "shards"), [(torch.int8, "some empty"), (E4M3, "uneven")], ids=["int8", "e4m3"])
def test_other_ranks_keys_and_values_arrive_in_8_bits(group, dtype, shards):
    (q, *kv), rows = whole_sequence(SHARDS[shards], group)
    out, lse = attend((q, *kv), rows, group, causal=True, transfer_dtype=dtype)
    seen = [octile.quantize(x, octile.Quant(dtype)).dequantize().index_copy(1, rows, x[:, rows].float()) for x in kv]
    exact, plain = (oracle_rows((q, *seen), rows, wide, causal=True) for wide in (torch.float64, torch.bfloat16))
    assert_rows_close(out, exact.out, plain.out, exact.spread)
    assert_lse_close(lse, exact.lse, slack=DEQUANTIZED * HAS_GPU * largest_logit(q.float(), seen[0], None))


@pytest.mark.parametrize(("dtype", "head_bytes"), [(None, 128), (torch.int8, 64 + 4)], ids=["fp16", "int8"])
def test_each_transfer_starts_before_a_step_and_is_awaited_after_it(group, dtype, head_bytes):
    qkv, rows = whole_sequence(SHARDS["even"], group)
    events, start = [], dist.batch_isend_irecv

    def logged_start(operations):
        events.append(f"send {operations[0].tensor.nbytes}")
        transfers = start(operations)
        return [mock.Mock(wait=lambda: ([transfer.wait() for transfer in transfers], events.append("wait")))]

    def logged_attention(q, *kv, **options):
        events.extend(["attend"] * bool(q.numel()))
        return octile.attention(q, *kv, **options)

    with mock.patch.object(dist, "batch_isend_irecv", logged_start), mock.patch.object(_ring, "attention") as attention:
        attention.side_effect = logged_attention
        attend(qkv, rows, group, causal=True, transfer_dtype=dtype)
    parcel = 2 * qkv[1][:, rows, :, 0].numel() * head_bytes
    assert events == [f"send {parcel}", "attend", "wait"] * (place(group)[1] - 1) + ["attend"]


def test_every_causal_step_is_half_a_block_on_every_rank(group):
    qkv, rows = whole_sequence(SHARDS["even"], group)
    with mock.patch.object(_ring, "attention", wraps=octile.attention) as attention:
        attend(qkv, rows, group, causal=True)
    steps = [(*call.args, call.kwargs.get("causal", False)) for call in attention.call_args_list]
    scores = [q.shape[1] * k.shape[1] // (1 + causal) for q, k, _, causal in steps if q.numel()]
    assert scores == [LONG * LONG // 2] * place(group)[1]


@on_groups(*GROUPS)
def test_positions_deal_a_sequence_evenly_in_the_rings_order(group):
    _, size = place(group)
    for length in itertools.chain(range(20), [1001]):
        counts = [len(range(rank, length, size)) for rank in range(size)]
        assert_same_bits(ring_positions(length, group=group, device=DEVICE), own_rows(counts, group))


@on_groups("2 ranks")
def test_inputs_that_need_gradients_run_forward_only(group):
    qkv, rows = whole_sequence(SHARDS["even"], group)
    out, _ = attend([x.requires_grad_() for x in qkv], rows, group, causal=True)
    with pytest.raises(RuntimeError, match="forward-only"):
        out.sum().backward()
