"""Dropout's random bytes, from Salmon and others' Philox4x32-10 and the documented layout of its counters."""

import numpy as np
import torch

WORD = 2**32 - 1


def philox(counter, key):
    """Four words from four, which are ints or arrays that broadcast together."""
    c0, c1, c2, c3 = np.broadcast_arrays(*(np.asarray(word, np.uint64) for word in counter))
    k0, k1 = key
    for _ in range(10):
        first, second = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = (second >> 32) ^ c1 ^ k0, second & WORD, (first >> 32) ^ c3 ^ k1, first & WORD
        k0, k1 = (k0 + 0x9E3779B9) & WORD, (k1 + 0xBB67AE85) & WORD
    return c0, c1, c2, c3


def low_and_high(value):
    return value & WORD, (value >> 32) & WORD


def dropout_bytes(seed, offset, sequences, heads, queries, keys):
    """uint8 `[len(sequences), heads, queries, keys]`."""
    b, h, i, j = np.ix_(sequences, *map(np.arange, (heads, queries, keys)))
    key = low_and_high(seed)
    w0, w1, _, _ = philox((*low_and_high(offset), b, h), key)
    words = philox((j // 64 * 8 + j % 8, i // 16 * 8 + i % 8, w0, w1), key)
    sixteen = np.stack(words, -1).astype("<u4").view(np.uint8)
    number = 8 * (i // 8 % 2) + j // 8 % 8
    return torch.from_numpy(np.take_along_axis(sixteen, number[..., None], -1)[..., 0])
