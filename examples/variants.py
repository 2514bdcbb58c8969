"""Three attention variants for batched self-attention: `python examples/variants.py`.

Each hook is a `@triton.jit` function with a PyTorch reference function.
None creates a tensor, so all run in the Hopper kernel.
"""

import math

import torch
import triton
import triton.language as tl

import octile


def document_mask(ids: torch.Tensor) -> octile.Variant:
    """A token sees only its own document. `ids`, `[B, S]`, numbers each token's document."""
    return octile.Variant(mask=(_same_document, _same_document_reference), tensors=(ids, ids.shape[1]))


@triton.jit
def _same_document(b, h, i, j, ids, length):
    row = ids + b * length
    return tl.load(row + i) == tl.load(row + j)


def _same_document_reference(b, h, i, j, ids, length):
    return ids[b, i] == ids[b, j]


def prefix_lm_mask(prefix_lengths: torch.Tensor) -> octile.Variant:
    """Every token sees the first `prefix_lengths[b]` tokens, and the rest causally. Leave `causal` off."""
    return octile.Variant(mask=(_in_prefix_or_past, _in_prefix_or_past_reference), tensors=(prefix_lengths,))


@triton.jit
def _in_prefix_or_past(b, h, i, j, prefix_lengths):
    return (j < tl.load(prefix_lengths + b)) | (j <= i)


def _in_prefix_or_past_reference(b, h, i, j, prefix_lengths):
    return (j < prefix_lengths[b]) | (j <= i)


def t5_bias(table: torch.Tensor, *, bidirectional: bool = True, max_distance: int = 128) -> octile.Variant:
    """T5's relative-position bias, from its embedding `table`, `[buckets, H]`. T5 also needs `scale=1`.

    The variant holds a copy of the table, so build it once the weights are loaded.
    """
    # Some distances lie exactly on a bucket's boundary, where the last bit of a logarithm decides. So the buckets are
    # found here, on the CPU, and the kernel only looks a distance up. Past `max_distance` the bucket stays the same.
    distances = torch.arange(-max_distance, max_distance + 1, device="cpu")
    buckets = _t5_buckets(distances, len(table), bidirectional, max_distance)
    by_distance = table[buckets.to(table.device)].T.float().contiguous()
    return octile.Variant(score=(_add_by_distance, _add_by_distance_reference), tensors=(by_distance, max_distance))


def _t5_buckets(ahead: torch.Tensor, buckets: int, bidirectional: bool, max_distance: int) -> torch.Tensor:
    """The buckets of keys that are `ahead` of their queries. On each side, half hold one distance, and half widen."""
    per_side = buckets // 2 if bidirectional else buckets
    distance = ahead.abs() if bidirectional else (-ahead).clamp(min=0)
    exact = per_side // 2
    if not 0 < exact < max_distance:
        raise ValueError(f"{buckets} buckets give {exact} exact ones, which must be from 1 to max_distance - 1")
    share = (distance.clamp(min=exact).float() / exact).log() / math.log(max_distance / exact)
    widening = (exact + (share * (per_side - exact)).long()).clamp(max=per_side - 1)
    bucket = distance.where(distance < exact, widening)
    return bucket + per_side * (ahead > 0) if bidirectional else bucket


@triton.jit
def _add_by_distance(s, b, h, i, j, by_distance, reach):
    level = by_distance + h * (2 * reach + 1) + reach
    limit = reach.to(tl.int32)  # an int arrives as int64, which would double the work for each score
    return s + tl.load(level + tl.minimum(tl.maximum(j - i, -limit), limit))


def _add_by_distance_reference(s, b, h, i, j, by_distance, reach):
    return s + by_distance[h, (j - i).clamp(-reach, reach) + reach]


def main() -> None:
    """Run each variant, and compare it with the dense bias that it stands for."""
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    batch, length, heads = 2, 300, 4
    q, k, v = torch.randn(3, batch, length, heads, 64, device=device, dtype=dtype)
    positions = torch.arange(length, device=device)
    ahead = positions - positions[:, None]

    ids = torch.stack([positions // 70, positions // 200])
    prefix_lengths = torch.tensor([20, 150], device=device)
    table = torch.randn(32, heads, device=device)
    cases = {
        "document mask": (document_mask(ids), ids[:, None, :, None] == ids[:, None, None, :]),
        "prefix LM": (prefix_lm_mask(prefix_lengths), (positions < prefix_lengths[:, None, None, None]) | (ahead <= 0)),
        "T5 bias": (t5_bias(table), table[_t5_buckets(ahead.cpu(), len(table), True, 128)].permute(2, 0, 1)),
    }
    for name, (variant, dense_bias) in cases.items():
        with octile.trace() as calls:
            out = octile.attention(q, k, v, variant=variant)
        difference = (out - octile.attention(q, k, v, bias=dense_bias)).abs().max()
        print(f"{name}: {calls[0].name} is within {difference:.1e} of a dense bias")


if __name__ == "__main__":
    main()
