"""Block-sparse lists, and the oracle's view of them as a mask with an entry for each score."""

import pytest
import torch

import octile
from support.attention import guarded_outputs
from support.eight_bit import check_given_outputs, check_new_outputs, default_out_dtype
from support.eight_bit_oracle import expect
from support.gemm_oracle import codes
from support.latent import as_mask, random_lists
from support.machine import DEVICE
from support.oracle import as_bhsd, sequence_rows
from support.tolerance import assert_same_bits


def random_blocks(shape, key_blocks, size=128, counted=True, dtype=torch.int32):
    """Uneven lists, in which some entries name no block. About half of the blocks are listed."""
    entries = key_blocks + 3
    counts = torch.randint(entries // 2, entries + 1, shape, dtype=dtype, device=DEVICE) if counted else None
    return octile.Blocks(random_lists(shape, key_blocks, entries, dtype), counts, size)


def scores_in_blocks(blocks, q, k, q_seqs=None, k_seqs=None):
    """A bool bias that hides what `blocks` does."""
    packed, q, k = q.ndim == 3, as_bhsd(q), as_bhsd(k)
    batch, listed = None if packed else len(q), blocks.indices
    if blocks.counts is not None:
        listed = listed.masked_fill(torch.arange(listed.shape[3], device=DEVICE) >= blocks.counts[..., None], -1)
    by_block = as_mask(listed, k.shape[2] // blocks.size + 1)
    by_score = by_block.repeat_interleave(blocks.size, 2).repeat_interleave(blocks.size, 3)
    visible = torch.zeros(*q.shape[:3], k.shape[2], dtype=torch.bool, device=DEVICE)
    spans = zip(sequence_rows(q_seqs, q, batch), sequence_rows(k_seqs, k, batch), strict=True)
    for b, (queries, (_, _, keys)) in enumerate(spans):
        own = visible[queries][..., slice(keys.stop - keys.start) if packed else keys]
        own[:] = by_score[b % len(by_score), :, : own.shape[2], : own.shape[3]]
    return visible[0] if packed else visible


def skip_if_hopper_declines(backend, blocks):
    if backend == "hopper" and blocks.size != 128:
        pytest.skip("the Hopper kernel takes blocks of 128")


def check_blocks(qkv, backend, blocks, *, clean=None, into=False, out_dtype=None, quant=None, **options):
    """`clean` is what the oracle reads in place of operands that hold garbage."""
    skip_if_hopper_declines(backend, blocks)
    q, k, v = qkv
    visible = scores_in_blocks(blocks, codes(q), codes(k), options.get("q_seqs"), options.get("k_seqs"))
    bias = options["bias"].where(visible, -torch.inf) if "bias" in options else visible
    dtype = quant.dtype if quant else out_dtype or default_out_dtype(q)
    expected = expect(*clean or qkv, backend, None if quant else dtype, **options | {"bias": bias})

    def call(**outputs):
        return octile.attention(*qkv, blocks=blocks, out_dtype=out_dtype, quant=quant, **options, **outputs)

    if into:
        check_given_outputs(call, expected, backend, guarded_outputs(codes(q), codes(v), dtype=dtype))
    else:
        check_new_outputs(call, expected, backend, dtype, quant)
    if expected.record is not None:
        assert_same_bits(options["dropout"].record, expected.record)
