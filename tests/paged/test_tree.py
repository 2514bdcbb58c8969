"""`tree=`: a mask over each sequence's last keys, in all three attention functions."""

import pytest
import torch
from support.attention import back_to_back, batched_qkv, check_attention, sequences
from support.eight_bit import INT8, MIXES, check_eight_bit
from support.eight_bit_oracle import assert_expected
from support.features import each_ragged_call, random_tree
from support.machine import DEVICE, HAS_GPU, INTERPRETED
from support.oracle import naive_attention
from support.paged import CHUNK, filled, mixed_batch, packed_queries
from support.paged_stores import FP16, both_widths
from support.streams import capture
from support.tensors import randn
from support.tolerance import assert_near, assert_same_bits
from support.tracing import assert_same_as_eager, compiled

import octile


@both_widths
@pytest.mark.parametrize(("drafts", "splits"), [(2, None), (11, 3), (CHUNK, None)])
def test_over_pages(backend, store, drafts, splits):
    """The drafts straddle two blocks of keys in one sequence, and outnumber the keys in others."""
    paged, q = filled(store, [129, 0, 70, 1]), store.random_q(4, drafts)
    paged.check(q, backend, causal=False, tree=random_tree(4, drafts, drafts), splits=splits)


def test_one_transposed_tree_for_the_batch_under_a_window(backend):
    filled(FP16).check(FP16.random_q(4, 5), backend, causal=False, tree=random_tree(5, 5).T, window=(20, None))


def test_mixed_batch(backend):
    paged, q, q_seqs = mixed_batch(FP16, gaps=[2, 0, 1, 0, 3, 0], heads=2)
    paged.check(q, backend, q_seqs=q_seqs, causal=False, tree=random_tree(len(q), 70), into=True)


@each_ragged_call
def test_dense_sequences(backend, ragged_call):
    (q, k, v), options, _ = ragged_call(heads=1)
    check_attention(q, k, v, backend, tree=random_tree(*q.shape[:-2], 150), **options)


def test_in_8_bits(backend):
    tree, mix = random_tree(20, 20), MIXES["int8 q and k"]
    q, k, v = mix.batched(20, 140)
    mix.check((octile.Quantized(q.data, -q.scale), k, v), backend, tree=tree)
    q, k, v = batched_qkv(20, 140)
    check_eight_bit(q, k + 30, v, backend, tree=tree, compute=INT8)


@pytest.mark.parametrize("seqs", [None, [30, 0, 40]], ids=["one", "three"])
def test_packed_attention(backend, seqs):
    qkv, tree = randn(70, 3, 2, 64), random_tree(70, 70)
    out = octile.packed_attention(qkv, seqs and back_to_back(seqs), tree=tree, backend=backend)
    exact = naive_attention(*qkv.unbind(1), q_seqs=back_to_back(seqs or [70]), tree=tree)
    torch.testing.assert_close(out.double(), exact.out, atol=4e-3, rtol=0)


@pytest.mark.parametrize("drafts", [4, CHUNK])
def test_a_triangle_is_causal(backend, drafts):
    paged, q = filled(FP16), FP16.random_q(4, drafts)
    triangle = torch.ones(drafts, drafts, dtype=torch.bool, device=DEVICE).tril()
    assert_near(paged.attend(q, backend, causal=False, tree=triangle)[0], paged.attend(q, backend)[0])


def test_a_hidden_draft_may_have_a_key_of_nan(backend):
    (q, k, v), tree = batched_qkv(4, 100), random_tree(4, 4)
    tree[:, 2] = False
    clean = octile.attention(q, k, v, tree=tree, backend=backend)
    k[:, -2] = torch.nan
    assert_same_bits(octile.attention(q, k, v, tree=tree, backend=backend), clean)


@pytest.mark.skipif(not (HAS_GPU or INTERPRETED), reason="the CPU checks the columns")
@pytest.mark.parametrize("queries", [9, CHUNK])
def test_drafts_without_a_column_are_hidden_and_not_read(backend, queries, monkeypatch):
    monkeypatch.setattr("octile.ops.attention.plan.checks_values", lambda device: False)
    paged, (q, q_seqs) = filled(FP16, [150]), packed_queries(FP16, [queries])
    wide = torch.ones(queries, queries, dtype=torch.bool, device=DEVICE)
    result = paged.attend(q, backend, q_seqs=q_seqs, causal=False, tree=wide[:, :3])
    wide[:, 3:] = False
    assert_same_bits(result, paged.attend(q, backend, q_seqs=q_seqs, causal=False, tree=wide))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((3, 3), {"causal": True}, "tree conflicts with causal"),
        ((3, 3), {"align": "top_left"}, "tree conflicts with align"),
        *((shape, {}, "tree must have shape") for shape in [(), (3,), (3, 4), (1, 3), (3, 3, 3), (2, 1, 3, 3)]),
    ],
)
def test_bad_batched_trees(shape, options, message):
    with pytest.raises(ValueError, match=message):
        octile.attention(*batched_qkv(3, 9, batch=2), tree=random_tree(*shape), **options)


@pytest.mark.usefixtures("_checked")
def test_bad_packed_trees():
    qkv, seqs = randn(7, 3, 2, 64), sequences([0, 2, 7])
    with pytest.raises(TypeError, match="tree"):
        octile.packed_attention(qkv, seqs, tree=random_tree(7, 5).int())
    with pytest.raises(ValueError, match=r"tree must have shape \[tokens, n\]"):
        octile.packed_attention(qkv, seqs, tree=random_tree(5, 5))
    with pytest.raises(ValueError, match="tree has 4 columns but sequence 1 has 5 queries"):
        octile.packed_attention(qkv, seqs, tree=random_tree(7, 4))
    with pytest.raises(ValueError, match="tree has 6 columns but sequence 0 has 7 queries"):
        octile.packed_attention(qkv, tree=random_tree(7, 6))


@pytest.mark.usefixtures("_forget_compiled_functions")
def test_compile():
    def function(q, cache, table, lengths, tree):
        return octile.paged_attention(q, cache, table, lengths, tree=tree, return_lse=True)

    assert_same_as_eager(compiled(function), function, FP16.random_q(4, 5), *filled(FP16)[1:4], random_tree(5, 5))


def test_a_graph_replays_with_a_new_tree(gpu_backend):
    paged, q, tree = filled(FP16, [5_000, 300]), FP16.random_q(2, 11), random_tree(2, 11, 11)
    graph, result = capture(lambda: paged.run(q, causal=False, tree=tree, return_lse=True, backend=gpu_backend))
    tree.logical_not_()
    paged.lengths.sub_(123)
    graph.replay()
    assert_expected(result, paged.expected(q, gpu_backend, q.dtype, causal=False, tree=tree))
