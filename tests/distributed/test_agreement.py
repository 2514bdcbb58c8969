"""A call that is wrong on one rank raises on all of them, and leaves the group fit for the next."""

import pytest
import torch
import torch.distributed as dist
from support.attention import batched_qkv
from support.machine import HAS_GPU
from support.paged import filled
from support.paged_stores import FP16
from support.ranks import on_groups, place
from support.refusals import assert_refused

import octile
from octile.distributed import merge_ranks, ring_attention, ring_positions, sharded_decode

NEED_POSITIONS = ["window", "align", "bias", "alibi", "variant", "dropout", "q_seqs", "k_seqs", "skip_short"]
NOT_TAKEN = [*NEED_POSITIONS, "probs_scale", "out", "lse_out", "casual"]


def ring_call(**sizes):
    return dict(zip("qkv", batched_qkv(70, 70, **sizes), strict=True))


def decode_call():
    shard = filled(FP16)
    return {"q": FP16.random_q(4, 1), "cache": shard.cache, "page_table": shard.table, "lengths": shard.lengths}


def assert_all_raise(function, call, group, cases):
    """Each case is what the last rank alone changes, and a word of the error."""
    rank, size = place(group)
    for change, word in cases:
        with pytest.raises((ValueError, TypeError), match=rf"(?=.*\brank {size - 1}\b).*\b{word}\b"):
            function(**call | (change if rank == size - 1 else {}), group=group)
    assert function(**call, group=group)[0].isfinite().all()


@on_groups("2 ranks")
def test_options_that_cannot_be_honoured_are_named(group):
    for function, call in ((ring_attention, ring_call()), (sharded_decode, decode_call())):
        for name in NOT_TAKEN:
            assert_refused(function, call | {"group": group, name: 1}, function.__name__, name)


def test_ring_attention(group):
    call, int8 = ring_call(), torch.int8
    q, k = call["q"], call["k"]
    cases = [
        ({"window": (4, 0)}, "window"),
        ({"q": q[0]}, "q"),
        ({"k": octile.Quantized(k.to(int8), 1.0)}, "k"),
        ({"v": k[:, :5]}, "v"),
        ({"q": q[:, :5], "causal": True}, "causal"),
        ({"layout": "sbhd"}, "layout"),
        ({"sinks": q.new_ones(7)}, "sinks"),
        ({"transfer_dtype": torch.half}, "transfer_dtype"),
        ({"transfer_dtype": int8, "compute": int8}, "compute"),
        ({"out_dtype": torch.float8_e4m3fn}, "out_dtype"),
        ({"out_dtype": torch.float32, "quant": octile.Quant(int8)}, "quant"),
        ({"backend": "fastest"}, "backend"),
        # These would be right, if the other ranks did the same.
        ({"causal": True}, "causal"),
        ({"transfer_dtype": int8}, "transfer_dtype"),
        (ring_call(kv_heads=1), "k"),
        (ring_call(v_dim=32), "v"),
        (ring_call(dtype=torch.bfloat16), "dtype"),
    ]
    assert_all_raise(ring_attention, call, group, cases)


def test_sharded_decode(group):
    call = decode_call()
    cases = [
        ({"alibi": torch.ones(4)}, "alibi"),
        ({"q": call["q"][:, 0]}, "q"),
        ({"q": FP16.random_q(4, 2), "causal": True}, "causal"),
        ({"lengths": call["lengths"][:1]}, "lengths"),
        ({"sinks": call["q"].new_ones(7)}, "sinks"),
        ({"q": FP16.random_q(4, 2)}, "shape"),
    ]
    if not HAS_GPU:  # where values are not read
        cases.append(({"page_table": call["page_table"] + 1000}, "page_table"))
    assert_all_raise(sharded_decode, call, group, cases)


def test_merge_ranks(group):
    out, lse = octile.attention(**ring_call(), return_lse=True)
    cases = [({"lse": None}, "lse"), ({"lse": lse[..., :3]}, "lse"), ({"out": out.bfloat16()}, "dtype")]
    assert_all_raise(merge_ranks, {"out": out, "lse": lse}, group, cases)


@on_groups("4 ranks")
def test_a_process_outside_the_group(group):
    others = dist.new_group([0])
    if dist.get_rank():
        assert_refused(ring_attention, ring_call() | {"group": others}, "group")
        assert_refused(ring_positions, {"length": 5, "group": others}, "group")


def test_without_a_process_group():
    assert_refused(ring_attention, ring_call(), "init_process_group")
