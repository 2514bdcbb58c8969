"""Strides, offsets, grids and streams that break kernels, in the operations whose own tests do not meet them."""

from functools import partial

import pytest
import torch
from attention.test_merge import check_merge, random_parts
from compile.offline import SM_90, launches_of
from paged.test_cache_write import HEADS, TOKENS, check_write
from paged.test_rotate import check_rotate
from pitfalls.calls import OWN_CALLS, WRITING_CALLS
from pitfalls.entry_points import each_entry, encoder, has, random_qkv
from support.attention import assert_attention
from support.common_calls import COMMON_CALLS, cache_write, tensors_in
from support.machine import HAS_GPU
from support.paged_stores import FP16
from support.rotary import random_rotary
from support.streams import capture, stall_current_stream
from support.tensors import indices, misaligned, randn, spread_over, with_row_pitch
from support.tolerance import assert_near, assert_same_bits
from support.tracing import assert_same_as_eager, compiled

import octile
from octile.runtime.arguments import flatten

# Each layout comes often enough to run from a cached plan before the next one, of the same shape, follows.
REPEATS = 3 if HAS_GPU else 1


def layouts_in_turn(*tensors, axis=-3):
    """The same shapes: contiguous, as views of one buffer, with stride 0 along `axis`, and not aligned."""
    layouts = [
        tensors,
        torch.stack(tensors, -2).unbind(-2),
        [x.narrow(axis, 0, 1).expand_as(x) for x in tensors],
        [misaligned(x, offset) for offset, x in enumerate(tensors, 1)],
        [with_row_pitch(x, pitch) for pitch, x in zip((68, 577, 68, 577), tensors, strict=False)],
        tensors,
    ]
    return [layout for layout in layouts for _ in range(REPEATS)]


@each_entry("views")
def test_attention_on_each_layout_in_turn(entry):
    for q, k, v in layouts_in_turn(*random_qkv(entry, 8, 8, heads=2)):
        assert_attention(entry(q, k, v, None, causal=True), q, k, v, causal=True)


def test_other_operations_on_each_layout_in_turn(general_backend):
    lses, rotary = random_parts(2, (TOKENS, HEADS, 64))[1], random_rotary(TOKENS, 64)
    for pair in layouts_in_turn(*randn(2, TOKENS, HEADS, 64)):
        check_merge(pair, lses, general_backend)
        check_rotate(pair[0], rotary, general_backend)
        check_write(FP16, general_backend, kv=pair)


def test_the_encoder_on_each_layout_in_turn():
    for fused, _ in layouts_in_turn(*randn(2, 1, 20, 3, 2, 64)):
        assert_attention(octile.packed_attention(fused, return_lse=True, causal=True), *fused.unbind(2), causal=True)


@pytest.mark.parametrize("axis", [0, 1, 2, 3], ids=["batch", "tokens", "operands", "heads"])
def test_encoder_offsets_past_32_bits(gpu_backend, axis, huge_buffer):
    fused, attend = randn(3, 70, 3, 3, 64), partial(octile.packed_attention, causal=True, return_lse=True)
    far = spread_over(huge_buffer, fused, axis)
    assert_same_bits(attend(far, backend=gpu_backend), attend(fused, backend=gpu_backend))


@pytest.mark.gpu
@each_entry("bias")
def test_bias_offsets_past_32_bits(entry, huge_buffer):
    queries = 72 if entry is encoder else 2
    kv_heads = 2 if has(entry, "heads") else 1
    qkv, bias = random_qkv(entry, queries, 72, heads=2, kv_heads=kv_heads), randn(2, queries, 72)
    for axis in (0, 1):
        assert_attention(entry(*qkv, None, bias=spread_over(huge_buffer, bias, axis)), *qkv, bias=bias)


@each_entry()
def test_more_sequences_than_a_grids_side(gpu_backend, entry):
    """Each sequence has one key, which is therefore its result."""
    q, k, v = random_qkv(entry, 1, 1, batch=66_000, heads=2 if has(entry, "heads") else 1)
    assert_near(entry(q, k, v, gpu_backend)[0], v)


@each_entry("cross", "lengths")
def test_captured_at_one_key_and_replayed_at_100k(gpu_backend, entry):
    """The last key outweighs all the others, so a replay that stops short of it shows."""
    q, k, v = random_qkv(entry, 1, 100_000)
    q[:], k[:, -1], lengths = 1, 8, indices([1])
    graph, (out, _) = capture(lambda: entry(q, k, v, gpu_backend, lengths=lengths))
    for length in (100_000, 1):
        lengths.fill_(length)
        graph.replay()
        assert_near(out[:, 0], v[:, length - 1])


@pytest.mark.gpu
@pytest.mark.parametrize("make_call", COMMON_CALLS + OWN_CALLS)
def test_each_operation_runs_on_the_current_stream(make_call):
    """Its first input is written late, on a side stream. On any other, the call would read zeros."""

    def results(late):
        torch.manual_seed(0)
        make_call()()  # a stream's first allocation may synchronise, which would hide the fault
        call = make_call()
        first = call.args[1] if make_call in (cache_write, *WRITING_CALLS) else tensors_in(call)[0]
        values = first.clone()
        if late:
            first.zero_()
            torch.cuda.synchronize()
            stall_current_stream()
            first.copy_(values)
        found = tensors_in((call(), call))
        torch.cuda.synchronize()
        return found

    expected = results(late=False)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_same_bits(results(late=True), expected)


@pytest.mark.usefixtures("_forget_compiled_functions")
def test_compiled_calls_on_transposed_views():
    rotary = random_rotary(20, 64)

    def layer(fused):
        fused = fused.transpose(0, 2)
        out = octile.packed_attention(fused)
        return out, octile.rotate(fused[:, 0], rotary), octile.rms_norm(fused[:, 1], fused[0, 0, 0])

    assert_same_as_eager(compiled(layer), layer, randn(2, 3, 20, 64))


def count_kernels(calls):
    return len({(x.kernel, flatten(x.arguments, [])) for x in launches_of(calls, SM_90)})


@each_entry()
def test_lengths_from_1_to_200_need_a_handful_of_kernels(entry):
    def calls():
        for length in range(1, 201):
            entry(*torch.empty(3, 1, length, 1, 64, dtype=torch.half, device="meta"), None)

    assert count_kernels(calls) <= 6


def test_lengths_from_1_to_200_need_a_handful_of_kernels_to_write_rotate_and_merge():
    cache = octile.PagedCache.empty(20, 16, 2, 64, dtype=torch.int8, device="meta")
    latent = octile.LatentCache.empty(20, 16, dtype=torch.int8, device="meta")

    def calls():
        for tokens in range(1, 201):
            x, lse = torch.empty(tokens, 2, 64, dtype=torch.half, device="meta"), torch.empty(2, tokens, device="meta")
            cache.write(x, x, x.new_empty(tokens, dtype=torch.int32))
            latent.write(x.new_empty(tokens, 576), x.new_empty(tokens, dtype=torch.int32))
            octile.rotate(x, octile.Rotary(*x.new_empty(2, 200, 32)))
            octile.merge_attention([x, x], [lse, lse])

    assert count_kernels(calls) <= 7
