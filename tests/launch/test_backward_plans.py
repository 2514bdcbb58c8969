"""A backward pass runs from a plan too, and a trace of it builds a pack."""

from functools import partial

import pytest
import torch
from support.attention import back_to_back, batched_qkv, packed_qkv
from support.blocks import random_blocks
from support.features import random_sinks, random_tree
from support.gradients import backward_call
from support.plans import assert_as_without_a_plan
from support.tensors import randn

import octile
from octile.cli import _calls
from octile.runtime.packs.requests import read_trace


def dense(length):
    return backward_call(*batched_qkv(length, length + 8, batch=2, heads=4, kv_heads=2), causal=True)


def learned(length):
    options = {"bias": randn(2, 1, length), "sinks": random_sinks(2), "wants_bias": True, "wants_sinks": True}
    seqs = back_to_back([length - 9, 9])
    return backward_call(*packed_qkv(length, length), q_seqs=seqs, k_seqs=seqs, deterministic=True, **options)


def sparse(length):
    blocks = random_blocks((1, 2, -(-length // 128)), 2)
    return backward_call(*batched_qkv(length, length, batch=2), blocks=blocks)


def biased(length):
    return backward_call(*batched_qkv(length, length, dim=128), bias=randn(length, length), deterministic=True)


@pytest.mark.parametrize("make", [dense, learned, sparse, biased])
def test_other_lengths_take_the_same_plan(fake, make):
    make(200)()
    assert_as_without_a_plan(fake, make(328))
    assert fake.plans == 0


def test_asking_for_determinism_takes_effect_at_once(fake):
    call = backward_call(*batched_qkv(20, 20, batch=4), bias=randn(20, 20), wants_bias=True)
    usual = [fake.watch(call)[1][-1] for _ in range(2)][-1]
    torch.use_deterministic_algorithms(True)
    try:
        assert fake.watch(call)[1][-1].programs == usual.programs // 8  # one CTA takes all heads and sequences
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("fused", [False, True])
def test_a_saved_trace_names_the_backward_kernels(fake, tmp_path, fused):
    qkv = randn(2, 100, 3, 2, 64).requires_grad_()
    attend = partial(octile.packed_attention, qkv) if fused else partial(octile.attention, *qkv.unbind(2))
    with octile.trace() as calls:
        attend(causal=True).sum().backward()
    assert calls[1].backend == "hopper"
    calls.save(tmp_path / "trace.json")
    kernels = [kernel for call in read_trace(tmp_path / "trace.json").calls for kernel, *_ in _calls.plan(*call)]
    assert [kernel.name for kernel in kernels if not kernel.helper][-1] == calls[1].name


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (lambda: {"tree": random_tree(200, 200)}, "tree"),
        (lambda: {"blocks": random_blocks((1, 2, 4), 2, 64)}, "blocks.size is 64"),
        (lambda: {"blocks": random_blocks((1, 2, 2), 2), "deterministic": True}, "fixed order"),
    ],
)
def test_what_hopper_declines_goes_to_the_portable_kernels(fake, options, reason):
    with octile.trace() as calls:
        backward_call(*batched_qkv(200, 200), backend="hopper", **options())()
    assert calls[0].backend == "portable"
    assert reason in calls[0].reason


@pytest.mark.parametrize(("keys", "parts"), [(1_024, 8), (16_384, 4), (65_536, 1)])
def test_few_tiles_of_keys_split_their_group(fake, keys, parts):
    launches = fake.watch(backward_call(*batched_qkv(20, keys, heads=8, kv_heads=1), backend="portable"))[1]
    assert len(launches) == (2 if parts == 1 else 4)
    assert launches[1].programs == parts * keys // 64
