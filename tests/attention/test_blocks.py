"""`blocks`: each block of queries sees the blocks of keys that it lists, and no other is read."""

from functools import partial

import pytest
import torch
from support.attention import attend, batched_qkv, check_attention, guarded_outputs, packed_qkv, sequences
from support.blocks import check_blocks, random_blocks
from support.eight_bit import INT8, MIXES, all_three, with_garbage
from support.features import guarded_record, random_bias, random_sinks, random_slopes, random_tree
from support.machine import DEVICE, HAS_GPU, INTERPRETED, slow_case, thorough_case
from support.operators import assert_operator_passes_opcheck
from support.quant import PER_ROW
from support.refusals import assert_refused
from support.streams import capture
from support.tensors import column_major, indices, stored_as
from support.tolerance import assert_same_bits
from support.tracing import assert_same_as_eager, compiled

import octile

both_sizes = pytest.mark.parametrize("size", [64, 128])


@both_sizes
@pytest.mark.parametrize(("causal", "counted"), [(False, False), (True, True), thorough_case(False, True)])
def test_lists_in_any_order(backend, size, causal, counted):
    qkv = batched_qkv(2 * size + 9, 3 * size + 30, heads=2, kv_heads=1)
    check_blocks(qkv, backend, random_blocks((1, 2, 3), 4, size, counted), causal=causal, into=True)


@pytest.mark.parametrize("shape", [(1, 1), (2, 1), slow_case((2, 2))], ids=str)
def test_lists_broadcast_with_any_strides(backend, shape):
    given = random_blocks((*shape, 2), 2, dtype=torch.int64)
    blocks = octile.Blocks(stored_as(given.indices, (3, 1, 2, 0)), stored_as(given.counts, (2, 0, 1)))
    check_blocks(batched_qkv(130, 200, batch=2, dim=32), backend, blocks)


@both_sizes
def test_blocks_count_from_each_sequences_start(backend, size):
    spans = {"q_seqs": sequences([3, 130], [140, 9]), "k_seqs": sequences([5, 19], [270, 213])}
    qkv, query_blocks = batched_qkv(150, 290, batch=2, heads=1), -(-150 // size)
    check_blocks(qkv, backend, random_blocks((2, 1, query_blocks), 290 // size + 1, size), causal=True, **spans)
    spans = {"q_seqs": sequences([3, 143, 143, 182]), "k_seqs": sequences([5, 195, 208, 408])}
    blocks = random_blocks((3, 1, query_blocks + 1), 200 // size + 1, size)
    check_blocks(packed_qkv(200, 450, heads=1), backend, blocks, into=True, **spans)


@both_sizes
def test_unlisted_keys_and_those_before_the_window_may_hold_nan(backend, size):
    """The window begins inside block 0, and block 2 is listed only for the second head."""
    q, k, v = clean = batched_qkv(20, 4 * size)
    blocks, keys = octile.Blocks(indices([[[[3, 0]], [[2, 0]]]]), size=size), torch.arange(4 * size, device=DEVICE)
    kept = torch.stack([(keys // size == 0) | (keys // size == block) for block in (3, 2)], 1) & (keys >= 13)[:, None]
    garbage = q, *(with_garbage(x, kept[None, :, :, None]) for x in (k, v))
    check_blocks(garbage, backend, blocks, clean=clean, window=(4 * size - 20 - 13, 0))


def score_terms():
    return {"softcap": 4.0, "alibi": random_slopes(2), "sinks": random_sinks(2), "window": (150, 40)}


def bias_and_dropout():
    dropout = octile.Dropout(0.3, seed=11, record=guarded_record(1, 2, 140, 304).tensor)
    return {"bias": random_bias(140, 304), "dropout": dropout}


def tree_and_quant():
    return {"tree": random_tree(140, 140), "quant": PER_ROW.quant(128)}


def hooks():
    return {"variant": pytest.importorskip("support.hooks").random_variant(1), "align": "top_left", "causal": True}


@pytest.mark.parametrize("features", [score_terms, bias_and_dropout, tree_and_quant, hooks])
def test_other_options_apply_inside_the_blocks(backend, features):
    check_blocks(batched_qkv(140, 304), backend, random_blocks((1, 2, 2), 3), **features())


@pytest.mark.parametrize("name", ["int8 by token", "int8 k and v", "int8 q and k", slow_case("e4m3 by tensor")])
def test_operands_in_8_bits(backend, name):
    mix = MIXES[name]
    check_blocks(mix.batched(20, 300), backend, random_blocks((1, 2, 1), 3), window=(200, 0), out_dtype=torch.half)


def test_int8_probabilities(general_backend):
    qkv = all_three(INT8, "tensor").batched(20, 200)
    check_blocks(qkv, general_backend, random_blocks((1, 2, 1), 4, 64), probs_scale=1 / 127, out_dtype=torch.half)


def test_compute_ignores_unlisted_keys(backend):
    q, k, v = clean = batched_qkv(20, 384)
    kept = (torch.arange(384, device=DEVICE) // 128 != 1)[None, :, None, None]
    garbage = q, k.masked_fill(~kept, 60_000), with_garbage(v, kept)
    check_blocks(garbage, backend, octile.Blocks(indices([[[[2, 0]]]])), clean=clean, compute=INT8, window=(300, 0))


@pytest.mark.parametrize("entries", [[], [-1, -1, 2, 2**31 - 1, -(2**31), 2**32, 2**57]], ids=["empty", "bad"])
def test_a_list_that_names_no_block_gives_zeros(backend, entries):
    out, lse = attend(*batched_qkv(1, 200), backend, blocks=octile.Blocks(indices([[[entries]]], torch.int64)))
    assert (out == 0).all()
    assert lse.isneginf().all()


def test_listing_every_block_is_dense_attention(backend):
    qkv, every = batched_qkv(130, 256), torch.ones(1, 1, 2, 2, dtype=torch.bool, device=DEVICE)
    out = guarded_outputs(qkv[0], qkv[2])
    check_attention(*qkv, backend, outputs=out, causal=True)
    listed = attend(*qkv, backend, blocks=octile.Blocks.from_mask(every), causal=True)
    torch.testing.assert_close(listed, (out[0].tensor, out[1].tensor), atol=2e-3, rtol=0)


@pytest.mark.kernels
@pytest.mark.skipif(not (HAS_GPU or INTERPRETED), reason="the reference has no tiles")
def test_long_lists_are_taken_first_and_the_others_keep_their_order(monkeypatch):
    from octile.kernels.attention import fwd_triton, tile_order

    orders = []

    def spy(*arguments):
        mods, launches = tile_order.with_long_lists_first(*arguments)
        orders.append(mods.lists.order[0])
        return mods, launches

    monkeypatch.setattr(fwd_triton, "with_long_lists_first", spy)
    if INTERPRETED:  # so that a few tiles take several turns of each loop
        monkeypatch.setattr(tile_order, "_LANES", type(tile_order._LANES)(4))
    counts = indices([[[1], [0], [1], [6], [2], [1], [1], [1], [7], [1]]])
    blocks = octile.Blocks(torch.arange(7, device=DEVICE).expand(1, 10, 1, 7), counts, 64)
    check_blocks(batched_qkv(9, 448, heads=10, dim=16), "portable", blocks)
    assert orders[0].tolist() == [3, 8, 0, 1, 2, 4, 5, 6, 7, 9]


def test_a_column_major_v(backend):
    q, k, v = clean = batched_qkv(20, 256)
    garbage = q, k, column_major(v.index_fill(1, torch.arange(128, device=DEVICE), torch.nan))
    check_blocks(garbage, backend, octile.Blocks(indices([[[[1, -1]]]])), clean=clean)


def test_from_mask_lists_the_true_entries():
    mask = torch.rand(2, 3, 5, 40, device=DEVICE) < 0.3
    blocks = octile.Blocks.from_mask(mask, 64)
    assert (blocks.size, blocks.indices.dtype) == (64, torch.int32)
    assert_same_bits(blocks.counts, mask.sum(3).int())
    for row, listed in zip(mask.flatten(0, 2), blocks.indices.flatten(0, 2).tolist(), strict=True):
        assert listed == row.nonzero().flatten().tolist() + [-1] * int((~row).sum())


@pytest.mark.usefixtures("_checked")
@pytest.mark.parametrize(
    ("lists", "counts", "words"),
    [
        ([[0, 1], [1, 0]], [2, 3], r"blocks\.counts\[0, 0, 1\] is 3"),
        ([[0, 1], [1, 0]], [-1, 0], r"blocks\.counts\[0, 0, 0\] is -1"),
        ([[0, 0], [1, 1]], [1, 2], "names block 1 twice for query block 1"),
        ([[0, 1]], [2], "has 1 query blocks but sequence 0 has 2"),
    ],
)
def test_checked_values_raise(lists, counts, words):
    blocks = octile.Blocks(indices([[lists]]), indices([[counts]]))
    with pytest.raises(ValueError, match=words):
        octile.attention(*packed_qkv(200, 200), q_seqs=sequences([0, 200]), blocks=blocks)


@pytest.mark.kernels
def test_unchecked_counts_are_clamped_and_a_missing_list_is_empty(backend, monkeypatch):
    monkeypatch.setattr("octile.operands.checks.checks_values", lambda device: False)
    run = partial(
        attend, *packed_qkv(300, 200, heads=1), backend, q_seqs=sequences([0, 300]), k_seqs=sequences([0, 200])
    )
    lists = indices([[[[1, 0], [0, 1], [0, 1]]]])
    expected = run(blocks=octile.Blocks(lists, indices([[[2, 0, 0]]])))
    assert_same_bits(run(blocks=octile.Blocks(lists[:, :, :2], indices([[[2**32, -5]]], torch.int64))), expected)


@pytest.mark.parametrize("into", [False, True], ids=["functional", "out"])
def test_opcheck(into):
    qkv = batched_qkv(9, 70)
    options = {"blocks": random_blocks((1, 2, 1), 2, 64), "out": qkv[0].clone() if into else None}
    assert_operator_passes_opcheck(lambda: octile.attention(*qkv, backend="reference", **options))


@pytest.mark.usefixtures("_forget_compiled_functions")
@pytest.mark.parametrize("inside", [False, True], ids=["built outside", "built inside"])
def test_one_compiled_graph_serves_any_lengths(inside):
    def function(q, k, v, given):
        blocks = octile.Blocks.from_mask(given) if inside else given
        return octile.attention(q, k, v, blocks=blocks, return_lse=True)

    fast = compiled(function)
    for query_blocks, key_blocks, stance in [(3, 5, "default"), (4, 7, "fail_on_recompile")]:
        mask = torch.rand(1, 2, query_blocks, key_blocks, device=DEVICE) < 0.5
        qkv = batched_qkv(128 * query_blocks - 5, 128 * key_blocks - 9)
        with torch.compiler.set_stance(stance):
            assert_same_as_eager(fast, function, *qkv, mask if inside else octile.Blocks.from_mask(mask))


def test_a_replay_reads_a_new_mask(gpu_backend):
    qkv, mask = batched_qkv(500, 900), torch.zeros(1, 2, 4, 8, dtype=torch.bool, device=DEVICE)

    def call():
        return octile.attention(*qkv, blocks=octile.Blocks.from_mask(mask), return_lse=True, backend=gpu_backend)

    graph, result = capture(call)
    for share in (0.2, 0.9):
        mask.copy_(torch.rand(mask.shape) < share)
        graph.replay()
        assert_same_bits(result, call())


def test_wrong_arguments_are_refused():
    (q, k, v), lists = (
        batched_qkv(130, 200, batch=2, heads=4),
        torch.zeros(2, 4, 2, 1, dtype=torch.int32, device=DEVICE),
    )
    call = partial(octile.attention, q, k, v)
    for wrong in (lists[:, :2], lists[:, :, :1], torch.cat([lists, lists])):
        assert_refused(call, {"blocks": octile.Blocks(wrong)}, r"blocks\.indices")
    assert_refused(call, {"blocks": octile.Blocks(lists, size=64)}, "blocks of 64")
    assert_refused(call, {"blocks": octile.Blocks(lists), "splits": 2}, "splits", "blocks")
    assert_refused(call, {"blocks": lists}, r"octile\.Blocks")
    assert_refused(octile.Blocks, {"indices": lists[0]}, r"blocks\.indices")
    assert_refused(octile.Blocks, {"indices": lists.float()}, r"blocks\.indices")
    assert_refused(octile.Blocks, {"indices": lists, "counts": lists}, r"blocks\.counts")
    assert_refused(octile.Blocks, {"indices": lists, "size": 32}, r"blocks\.size")
    assert_refused(octile.Blocks.from_mask, {"mask": lists}, "mask")
    assert_refused(octile.Blocks.from_mask, {"mask": lists[0].bool()}, "mask")
