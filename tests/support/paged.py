"""Fill a paged cache by hand, call attention on it, and hold the result against the oracle on dense keys.

Every slot and scale that no sequence uses holds NaN, and the table is padded with −1, 2³⁰ and a page of NaN.
"""

import itertools
from typing import Any, NamedTuple

import torch

import octile
from support.attention import guarded_outputs
from support.eight_bit import check_given_outputs, check_new_outputs, default_out_dtype
from support.eight_bit_oracle import DEQUANTIZED, expect, is_quantized, largest_logit
from support.gemm_oracle import codes, real_values
from support.guards import POISON, bits, poisoned_allocations
from support.hadamard import naive_hadamard
from support.machine import DEVICE
from support.paged_stores import Store, laid_out, shuffled
from support.tensors import indices
from support.tolerance import assert_same_bits

LENGTHS = [17, 0, 150, 1]  # for tests that are about something else
CHUNK = 40  # more queries than the decode kernel takes unasked


def as_packed(operand):
    if isinstance(operand, torch.Tensor):
        return operand.flatten(0, 1)
    return octile.Quantized(
        operand.data.flatten(0, 1), operand.scale.flatten(0, 1) if operand.scale.ndim else operand.scale
    )


class Filled(NamedTuple):
    store: Store
    cache: Any
    table: torch.Tensor
    lengths: torch.Tensor
    k: Any  # the same keys, dense: [batch, keys, heads, dim]
    v: Any

    def run(self, q, **options):
        return octile.paged_attention(q, self.cache, self.table, self.lengths, **{"causal": True} | options)

    def attend(self, q, backend, **options):
        """(out, lse), in tensors that Octile allocates."""
        with poisoned_allocations():
            return self.run(q, return_lse=True, backend=backend, **options)

    def expected(self, q, backend, dtype, *, splits=None, **options):
        k, v, (batch, keys) = self.k, self.v, self.k.shape[:2]
        if self.store.hadamard:  # the pages hold the transform of what attention sees
            k, v = (naive_hadamard(real_values(x)) for x in (k, v))
        starts = None
        if codes(q).ndim == 3:
            k, v, starts = as_packed(k), as_packed(v), torch.arange(batch + 1) * keys
        elif "bias" in options:
            options["bias"] = options["bias"][..., :keys]
        options = {"causal": True, "k_seqs": octile.Sequences(starts, self.lengths.cpu())} | options
        q = q.nan_to_num() if isinstance(q, torch.Tensor) else q  # the gaps between sequences
        expected = expect(q, k, v, backend, dtype, **options)
        # Q or K is rounded again after a channel's scale or a transform; Hopper's prefill dequantizes both.
        rounded_again = self.store.scales == "channel" or self.store.hadamard
        if (rounded_again and backend != "reference") or (backend == "hopper" and is_quantized(q)):
            rounding = DEQUANTIZED * largest_logit(real_values(q), real_values(k), options.get("scale"))
            return expected._replace(logit_slack=rounding)
        return expected

    def check(self, q, backend, *, into=False, out_dtype=None, quant=None, **options):
        """Causal unless told otherwise. `into` passes guarded outputs, whose rows in no sequence must be left alone."""
        dtype = quant.dtype if quant else out_dtype or default_out_dtype(q)
        expected = self.expected(q, backend, None if quant else dtype, **options)

        def call(**outputs):
            return self.run(q, out_dtype=None if into else out_dtype, quant=quant, **options, **outputs)

        if into:
            check_given_outputs(
                call, expected, backend, guarded_outputs(codes(q), codes(self.v), expected.layout, dtype)
            )
        else:
            check_new_outputs(call, expected, backend, dtype, quant)
        if expected.record is not None:
            assert_same_bits(options["dropout"].record, expected.record)


def dealt_pages(lengths, page_size):
    """A padded table, the number of pages (of which two are spare), and each dense key's slot."""
    counts = -(-indices(lengths, torch.int64) // page_size)
    keys, pages = max(2, *lengths), int(counts.sum()) + 2
    columns = torch.arange(-(-keys // page_size) + 1, device=DEVICE)
    order = shuffled(pages)
    padding = indices([int(order[0]), -1, 2**30], torch.int64)
    table = padding[(columns + torch.arange(len(lengths), device=DEVICE)[:, None]) % 3]
    table[columns < counts[:, None]] = order[2:]
    positions = torch.arange(keys, device=DEVICE)
    return table, pages, table[:, positions // page_size] * page_size + positions % page_size


def filled(store, lengths=LENGTHS, page_size=16, *, kv_heads=2, kv=None, first_keys=None, index_dtype=torch.int32):
    """`kv` is two dense operands. Each sequence's keys before its entry of `first_keys` hold NaN too."""
    table, pages, slots = dealt_pages(lengths, page_size)
    kv = kv or store.random_kv(*slots.shape, kv_heads)
    heads, positions = kv[0].shape[2], torch.arange(slots.shape[1], device=DEVICE)
    present = (positions >= indices(first_keys or [0])[:, None]) & (positions < indices(lengths)[:, None])

    static = [store.static_scale(x) for x in kv] if store.scales and not store.by_token else []
    cache, _ = store.poisoned(pages, page_size, heads, static)
    for name, operand, layout in zip("kv", kv, store.layouts, strict=True):
        dense = bits(codes(operand))
        rows = dense.new_full((pages * page_size, *dense.shape[2:]), POISON)
        rows[slots[present]] = dense[present]
        bits(getattr(cache, name)).copy_(laid_out(rows, layout, page_size))
        if store.by_token:
            scales = store.heads_last(getattr(cache, f"{name}_scale"))
            scales[torch.unravel_index(slots[present], scales.shape[:-1])] = operand.scale[present][..., 0]
    return Filled(store, cache, table.to(index_dtype), indices(lengths, index_dtype), *kv)


def packed_queries(store, lengths, gaps=None, *, heads=4, max_length=None, index_dtype=torch.int32):
    """A packed Q and its sequences. Each of `gaps` counts the rows of NaN after a sequence."""
    spans = lengths if gaps is None else [length + gap for length, gap in zip(lengths, gaps, strict=True)]
    starts = [0, *itertools.accumulate(spans)]
    q = store.random_q(starts[-1], heads=heads)
    for start, length, end in zip(starts, lengths, starts[1:], strict=False):
        q[start + length : end] = torch.nan
    given = None if gaps is None else indices(lengths, index_dtype)
    return q, octile.Sequences(indices(starts, index_dtype), given, max_length)


def mixed_batch(store, page_size=16, gaps=None, **sizes):
    """Prefill and decode together: the cache, a packed Q and its sequences."""
    return filled(store, [150, 70, 9, 33, 0, 20], page_size), *packed_queries(
        store, [1, 70, 0, 16, 2, 17], gaps, **sizes
    )
