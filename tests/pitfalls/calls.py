"""Calls whose tensors lie in several operands, and a way to replace each of those tensors."""

from functools import partial

import pytest
import torch
from support import common_calls as common
from support.attention import back_to_back, batched_qkv, packed_qkv
from support.four_bit import KINDS
from support.machine import rounded_rightly_here
from support.moe import expert_weights, layer
from support.rotary import random_rotary
from support.tensors import indices, randn

import octile
from octile.compat import flash_attn_interface


def mapped(value, change, in_weights=False):
    """A copy of a call with each tensor changed. Only `in_weights` reaches those that a `Quantized4` lays out."""
    again = partial(mapped, change=change, in_weights=in_weights)
    if isinstance(value, partial):
        return partial(value.func, *map(again, value.args), **again(value.keywords))
    if isinstance(value, dict):
        return {name: again(item) for name, item in value.items()}
    if type(value).__module__.startswith("octile.") and (in_weights or not isinstance(value, octile.Quantized4)):
        operand = object.__new__(type(value))
        vars(operand).update(again(vars(value)))
        return operand
    return change(value) if isinstance(value, torch.Tensor) else value


def latent_prefill():
    return common.latent_decode(queries=3, splits=1)


def under_bf16(call):
    """Hopper takes an 8-bit latent cache only under a Q in the dtype of its `rope`."""
    q, *others = call.args
    return partial(call.func, q.to(rounded_rightly_here(torch.bfloat16)), *others, **call.keywords)


def latent_decode_in_8_bits():
    return under_bf16(common.latent_decode(torch.int8))


def sparse_decode():
    return under_bf16(common.sparse_decode_in_8_bits())


def sparse_prefill():
    return under_bf16(partial(common.sparse_decode_in_8_bits(queries=3), splits=1))


def prefill_with_a_tree():
    return partial(octile.attention, *batched_qkv(20, 70, batch=2), tree=randn(2, 20, 20) > 0, splits=1)


def paged_prefill_with_hadamard():
    return partial(common.paged_decode_with_hadamard(), splits=1)


def write_with_hadamard():
    cache = common.pages(torch.int8, scale_layout="psh", hadamard=True)
    return partial(
        octile.PagedCache.write, cache, *randn(2, 3, 2, 64), indices([5, -1, 600]), rotary=random_rotary(3, 64)
    )


def compute_with_hadamard():
    return partial(octile.attention, *batched_qkv(20, 70, batch=2), compute=torch.int8, hadamard=True)


def prefill_of_512():
    return partial(octile.attention, *batched_qkv(3, 70, batch=2, dim=512), causal=True, splits=1)


def decode_of_512():
    cache = octile.PagedCache(*randn(2, 6, 16, 2, 512))
    return partial(
        octile.paged_attention, randn(2, 1, 4, 512), cache, indices([[5, 0, 2], [3, -1, -1]]), indices([40, 9])
    )


def split_gemm_in_4_bits():
    return partial(octile.gemm, randn(8, 1024) / 32, KINDS["int4 zeros"].weight(64, 1024).T, split_k=4)


def split_gated_gemm():
    operands = randn(8, 1024) / 32, randn(128, 1024).T, randn(8, 128)
    return partial(octile.gemm, *operands, bias=randn(128), activation=octile.Gated(), split_k=4)


def multiply_by_codes(a, **given):
    return octile.gemm(a, octile.Quantized4(**given).T)


def weight_from_codes():
    return partial(multiply_by_codes, randn(8, 64), **KINDS["int4 zeros"].given(64, 64))


def grouped_gemm_in_4_bits():
    return partial(octile.grouped_gemm, randn(40, 128), expert_weights("int4", 3, 128, 64), back_to_back([30, 0, 10]))


def moe_in_4_bits():
    arguments = layer(kind="mxfp4", width=64)
    return partial(octile.moe, arguments.pop("x"), **arguments)


def flash_with_qv():
    return partial(flash_attn_interface.flash_attn_func, *batched_qkv(3, 40, batch=2), qv=randn(2, 3, 2, 64))


def flash_varlen():
    starts = indices([0, 30, 40])
    return partial(flash_attn_interface.flash_attn_varlen_func, *packed_qkv(40, 40), starts, starts, 30, 30)


def flash_over_a_latent_cache():
    places = {"page_table": indices([[5, 0, 2], [3, -1, -1]]), "cache_seqlens": indices([40, 9])}
    tensors = randn(2, 1, 4, 64), randn(6, 16, 1, 64), randn(6, 16, 1, 512)
    return partial(flash_attn_interface.flash_attn_with_kvcache, *tensors, qv=randn(2, 1, 4, 512), **places)


WRITING_CALLS = common.latent_write, write_with_hadamard
OWN_CALLS = [
    *(latent_prefill, latent_decode_in_8_bits, sparse_decode, sparse_prefill),
    *(prefill_with_a_tree, prefill_of_512, decode_of_512),
    *(paged_prefill_with_hadamard, write_with_hadamard, compute_with_hadamard),
    *(split_gemm_in_4_bits, split_gated_gemm, weight_from_codes, grouped_gemm_in_4_bits, moe_in_4_bits),
    *(flash_with_qv, flash_varlen, flash_over_a_latent_cache),
]
CALLS = [
    *(common.latent_decode, common.latent_write, common.attention_in_blocks),
    *(common.attention_with_a_tree, common.paged_decode_with_hadamard),
    *(common.gemm_in_4_bits, common.gemm_of_4_bit_experts, common.gated_gemm, common.gated_quantize),
    *OWN_CALLS,
]


def each_call(but=()):
    return pytest.mark.parametrize("make", [make for make in CALLS if make not in but])
