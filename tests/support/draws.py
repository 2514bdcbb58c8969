"""Random shapes, sequences and strides for attention. None of these draws changes which kernel runs."""

import itertools

from support.attention import batched_qkv, packed_qkv, sequences
from support.tensors import stored_as


def random_length(rng):
    near_a_tile_edge = rng.choice([16, 64, 128, 192, 256]) + rng.randint(-1, 1)
    return rng.choice([rng.randint(0, 3), rng.randint(1, 300), near_a_tile_edge])


def random_heads(rng):
    heads, kv_heads = rng.choice([(1, 1), (2, 1), (2, 2), (3, 1), (4, 2)])
    return {"heads": heads, "kv_heads": kv_heads}


def in_random_order(rng, tensor):
    outer = tensor.ndim - 1
    return stored_as(tensor, (*rng.sample(range(outer), outer), outer))


def random_packed(rng, **sizes):
    """Q, K and V with gaps between their sequences, and the options that describe them."""
    count = rng.randint(1, 4)

    def side():
        lengths = [random_length(rng) for _ in range(count)]
        slots = (length + rng.choice([0, 1, 50]) for length in lengths)
        starts = list(itertools.accumulate(slots, initial=rng.choice([0, 3])))
        return starts[-1] + rng.choice([2, 70]), sequences(starts, lengths)

    (queries, q_seqs), (keys, k_seqs) = side(), side()
    qkv = [in_random_order(rng, x) for x in packed_qkv(queries, keys, **random_heads(rng) | sizes)]
    return qkv, {"q_seqs": q_seqs, "k_seqs": k_seqs}


def random_batched(rng, padded=True, **sizes):
    """The same with padding on both sides, or with none."""
    batch, kv_batch = rng.choice([(1, 1), (2, 1), (3, 3), (4, 2)])

    def side():
        lengths = [random_length(rng) for _ in range(batch)]
        rows = max(2, *lengths) + rng.choice([0, 1, 70])
        return rows, sequences([rng.randint(0, rows - length) for length in lengths], lengths) if padded else None

    (queries, q_seqs), (keys, k_seqs) = side(), side()
    layout = rng.choice(["bshd", "bhsd"])
    qkv = batched_qkv(queries, keys, batch=batch, kv_batch=kv_batch, **random_heads(rng) | sizes)
    qkv = [in_random_order(rng, x if layout == "bshd" else x.transpose(1, 2)) for x in qkv]
    return qkv, {"layout": layout, "q_seqs": q_seqs, "k_seqs": k_seqs}
