"""V with its keys adjacent in memory, as Composable Kernel's `vlayout=c` has it."""

import pytest
import torch
from support.attention import assert_attention, attend, batched_qkv, check_attention
from support.features import each_ragged_call, keys_in_reach
from support.machine import rounded_rightly_here
from support.tensors import column_major, stored_as


@pytest.mark.parametrize(("queries", "keys"), [(1, 300), (20, 7), (140, 256)])
def test_lengths(backend, queries, keys):
    q, k, v = batched_qkv(queries, keys, batch=2, kv_batch=1, heads=4, kv_heads=2)
    check_attention(q, k, column_major(v), backend)


@pytest.mark.parametrize(("dtype", "dim", "v_dim"), [(torch.bfloat16, 192, 128), (torch.float16, 72, 72)], ids=str)
def test_head_sizes(backend, dtype, dim, v_dim):
    q, k, v = batched_qkv(140, 270, dim=dim, v_dim=v_dim, dtype=rounded_rightly_here(dtype))
    check_attention(q, k, column_major(v), backend, causal=True)


def test_misaligned_columns(backend):
    q, k, v = batched_qkv(20, 150, batch=2)
    check_attention(q, k, stored_as(v, (0, 2, 3, 1)), backend)


@each_ragged_call
@pytest.mark.parametrize("left", [77, 1000])
def test_garbage_outside_the_sequences_and_before_the_first_window(backend, ragged_call, left):
    (q, k, v), options, _ = ragged_call()
    options["window"] = left, 0
    dirty = column_major(v.masked_fill(~keys_in_reach(q, k, **options), torch.nan))
    assert_attention(attend(q, k, dirty, backend, **options), q, k, v, **options)
