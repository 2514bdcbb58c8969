"""Every way to reach an attention kernel, behind one signature. Shapes alone would send few queries to just one.

Each takes batched Q, K and V, and returns the output and the LSE. `lengths` counts each sequence's keys.
"""

from functools import partial

import pytest
import torch
from support.attention import attend, batched_qkv
from support.gemm_oracle import codes
from support.guards import poisoned_allocations
from support.machine import INTERPRETED

import octile
from octile.compat import flash_attn_interface

PAGE_SIZE = 2
WIDE, LATENT = 512, 128  # a head that takes Hopper's latent kernel, and the smallest latent value that it takes


def dense(q, k, v, backend, lengths=None, **options):
    return attend(q, k, v, backend, k_seqs=None if lengths is None else octile.Sequences(None, lengths), **options)


def in_blocks(q, k, v, backend, **options):
    """Each list names every block."""
    lists = backwards(-(-k.shape[1] // 128), q).expand(1, 1, -(-q.shape[1] // 128), -1)
    return dense(
        q, k, v, backend, blocks=octile.Blocks(lists, torch.full_like(lists[..., 0], lists.shape[3])), **options
    )


def backwards(count, beside):
    """A list of all the numbers under `count`, with one at each end that names nothing."""
    return torch.arange(count, -2, -1, dtype=torch.int32, device=codes(beside).device)


def with_tree(entry, q, k, v, backend, causal=False, **options):
    tree = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool, device=codes(q).device)
    return entry(q, k, v, backend, tree=tree.tril() if causal else tree, **options)


def pages_of(x):
    """A view in pages of 2 if they divide the keys, and otherwise of 1. A cache needs a page even for no batch."""
    x = x if len(x) else x.new_zeros(1, *x.shape[1:])
    return x.flatten(0, 1).unflatten(0, (-1, 1 if x.shape[1] % PAGE_SIZE else PAGE_SIZE))


def table_and_lengths(k, lengths):
    """For `pages_of`. Past a sequence's end, the table holds −1 and 2³⁰."""
    (batch, keys), page_size = k.shape[:2], pages_of(k).shape[1]
    table = torch.arange(batch * keys // page_size, dtype=torch.int32, device=k.device).view(batch, keys // page_size)
    lengths = table.new_full((batch,), keys) if lengths is None else lengths
    is_used = torch.arange(0, keys, page_size, device=k.device) < lengths[:, None]
    return table.where(is_used, table % 2 * (2**30 + 1) - 1), lengths


def over_cache(q, cache, k, backend, lengths=None, **options):
    places = table_and_lengths(codes(k), lengths)
    with poisoned_allocations():
        return octile.paged_attention(q, cache, *places, return_lse=True, backend=backend, **options)


def paged(q, k, v, backend, **options):
    scales = {"k_scale": k.scale, "v_scale": v.scale} if isinstance(k, octile.Quantized) else {}
    return over_cache(q, octile.PagedCache(pages_of(codes(k)), pages_of(codes(v)), **scales), k, backend, **options)


def in_floats(x):
    return x.dequantize(torch.half) if isinstance(x, octile.Quantized) else x


def transformed(q, k, v, backend, **options):
    """A cache with `hadamard`, which `write` fills."""
    cache = octile.PagedCache(*(x.new_empty(pages_of(x).shape) for x in (k, v)), hadamard=True)
    cache.write(k.flatten(0, 1), v.flatten(0, 1), torch.arange(k.shape[:2].numel(), device=k.device))
    return over_cache(q, cache, k, backend, **options)


def padded(x, before=0, after=0):
    """Zeros round each head."""
    if isinstance(x, octile.Quantized):
        return octile.Quantized(padded(x.data.view(torch.uint8), before, after).view(x.dtype), x.scale)
    return torch.nn.functional.pad(x, (before, after))


def narrowed(result, dim):
    """Drop what padding V added. A quantized result must have one head."""
    out, lse = result
    return octile.Quantized(out.data[..., :dim], out.scale) if isinstance(out, octile.Quantized) else out[
        ..., :dim
    ], lse


def wide(entry, q, k, v, backend, scale=None, **options):
    dim = q.shape[3]
    qkv = (padded(x, after=WIDE - dim) for x in (in_floats(q), k, v))
    return narrowed(entry(*qkv, backend, scale=scale or dim**-0.5, **options), dim)


def latent(q, k, v, backend, scale=None, **options):
    """A row is V and then K, of which there must be one head. Q is 0 beside V."""
    dim, scales = q.shape[3], None
    rows = pages_of(torch.cat((codes(padded(v, after=LATENT - dim)), codes(k)), 3))[:, :, 0]
    if isinstance(k, octile.Quantized):
        scales = torch.empty(*rows.shape[:2], rows.shape[2] // dim, device=rows.device)
        scales[..., :-1], scales[..., -1] = v.scale, k.scale
    cache, q = octile.LatentCache(rows, v_dim=LATENT, scale=scales), padded(in_floats(q), before=LATENT)
    return narrowed(over_cache(q, cache, k, backend, scale=scale or dim**-0.5, **options), dim)


def sparse(q, k, v, backend, **options):
    """Each list names every key."""
    return latent(q, k, v, backend, indices=backwards(k.shape[1], q).expand(*q.shape[:2], -1), **options)


def encoder(q, k, v, backend, **options):
    with poisoned_allocations():
        return octile.packed_attention(torch.stack((q, k, v), 2), return_lse=True, backend=backend, **options)


def flash(function, q, k, v, backend, scale=None, window=(-1, -1), **options):
    """FlashAttention-3's functions choose their own back end, and take fp8 in all three operands or in none."""
    if isinstance(k, octile.Quantized):
        q = q if isinstance(q, octile.Quantized) else octile.Quantized(q.to(k.dtype), 1.0)
        ones = torch.ones(k.shape[0], k.shape[2], device=k.data.device)
        options |= {f"{name}_descale": ones * x.scale for name, x in zip("qkv", (q, k, v), strict=True)}
    with poisoned_allocations():
        return function(*map(codes, (q, k, v)), softmax_scale=scale, window_size=window, **options)


def flash_varlen(q, k, v, lengths=None, **options):
    starts = [torch.arange(len(q) + 1, dtype=torch.int32, device=q.device) * x.shape[1] for x in (q, k)]
    arguments = *(x.flatten(0, 1) for x in (q, k, v)), *starts, q.shape[1], k.shape[1]
    out, lse = flash_attn_interface.flash_attn_varlen_func(*arguments, None, lengths, return_attn_probs=True, **options)
    return out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1)


def flash_kvcache(q, k, v, lengths=None, **options):
    table, lengths = table_and_lengths(k, lengths)
    places = {"page_table": table, "cache_seqlens": lengths, "return_softmax_lse": True}
    return flash_attn_interface.flash_attn_with_kvcache(q, pages_of(k), pages_of(v), **places, **options)


def in_both_kernels(name, entry, lacks=""):
    return {
        f"{name} prefill": (partial(entry, splits=1), lacks),
        f"{name} decode": (partial(entry, splits=3), lacks),
    }


# Each entry point, and what it lacks. Beside options, that may be:
#   cross  more or fewer queries than keys
#   codes  a K and V in 8 bits
#   exact  logits that are only rounded as 16-bit ones are
#   heads  several KV heads, of any size
#   views  reading the tensors that it is given here, rather than copies
NOT_IN_FLASH = "bias dropout quant"
ENTRIES = {
    **in_both_kernels("dense", dense),
    **in_both_kernels("paged", paged),
    "encoder": (encoder, "cross codes lengths views"),
    "blocks": (in_blocks, ""),
    "tree prefill": (partial(with_tree, dense, splits=1), ""),
    "tree decode": (partial(with_tree, paged, splits=3), ""),
    **in_both_kernels("hadamard", transformed, "codes exact"),
    "hadamard compute": (partial(dense, compute=torch.int8, hadamard=True), "codes exact"),
    **in_both_kernels("512", partial(wide, dense), "codes heads views"),
    **in_both_kernels("paged 512", partial(wide, paged), "heads views"),
    **in_both_kernels("latent", latent, "heads views"),
    **in_both_kernels("indices", sparse, "bias dropout heads views"),
    "flash": (
        partial(flash, partial(flash_attn_interface.flash_attn_func, return_attn_probs=True)),
        f"{NOT_IN_FLASH} lengths",
    ),
    "flash varlen": (partial(flash, flash_varlen), NOT_IN_FLASH),
    "flash kvcache": (partial(flash, flash_kvcache), NOT_IN_FLASH),
}
ALWAYS_INTERPRETED = "dense prefill", "dense decode", "paged prefill", "paged decode", "encoder"


def each_entry(*needs, always=None):
    """The entry points that have all of `needs`. Given `always`, only those that it names are in `make test`."""
    always = always or (ALWAYS_INTERPRETED if INTERPRETED else ENTRIES)
    cases = [
        pytest.param(entry, id=name, marks=() if name in always else pytest.mark.thorough)
        for name, (entry, lacks) in ENTRIES.items()
        if not set(needs) & set(lacks.split())
    ]
    return pytest.mark.parametrize("entry", cases)


def random_qkv(entry, queries, keys, **sizes):
    """Inputs for which the usual tolerance holds, with one head by default.

    An entry point that rounds more gets a Q of 0, and quarters, whose Hadamard transform is exact in heads of 64.
    """
    q, k, v = batched_qkv(queries, keys, **{"heads": 1} | sizes)
    return (q, k, v) if has(entry, "exact") else (q.zero_(), k, v.mul(4).round() / 4)


def has(entry, feature):
    return feature not in dict(ENTRIES.values())[entry].split()
