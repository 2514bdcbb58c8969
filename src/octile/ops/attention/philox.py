"""Dropout's random bytes: Philox4x32-10, and which of its bytes belongs to which score."""

from collections.abc import Sequence

import torch

_WORD = 2**32 - 1
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10

# A patch of 16 × 64 scores takes 8 × 8 counters. One counter's 16 scores lie in one thread of a tensor-core fragment.
_PATCH_ROWS, _PATCH_KEYS, _COUNTERS_A_SIDE = 16, 64, 8


def philox(counter: Sequence[torch.Tensor], key: Sequence[int]) -> tuple[torch.Tensor, ...]:
    """Four random words from a counter of four and a key of two. An int64 holds each word, and tensors broadcast."""
    (c0, c1, c2, c3), (k0, k1) = counter, key
    for _ in range(_ROUNDS):
        first, second = c0 * _MULTIPLIERS[0], c2 * _MULTIPLIERS[1]  # they may wrap, which keeps all 64 bits
        c0, c1, c2, c3 = _high(second) ^ c1 ^ k0, second & _WORD, _high(first) ^ c3 ^ k1, first & _WORD
        k0, k1 = (k0 + _KEY_STEPS[0]) & _WORD, (k1 + _KEY_STEPS[1]) & _WORD
    return c0, c1, c2, c3


def random_bytes(seed: int, offset: int, b: torch.Tensor, h: torch.Tensor, queries: range, keys: range) -> torch.Tensor:
    """`[heads, queries, keys]` bytes for the heads `h`, `[heads, 1, 1]`, of sequence `b`."""
    key = _words(seed)
    w0, w1, _, _ = philox((*(b.new_tensor(word) for word in _words(offset)), b, h), key)
    across, down = _counters(keys, _PATCH_KEYS, b.device), _counters(queries, _PATCH_ROWS, b.device)
    words = torch.stack(philox((across, down[:, None], w0, w1), key), -1)
    drawn = (words[..., None] >> torch.arange(0, 32, 8, device=b.device)).to(torch.uint8)
    # [h, i // 16, i % 8, j // 64, j % 8, i // 8 % 2, j // 8 % 8]
    drawn = drawn.view(len(h), len(down) // 8, 8, len(across) // 8, 8, 2, 8)
    patches = drawn.permute(0, 1, 5, 2, 3, 6, 4).flatten(4).flatten(1, 3)
    return patches.narrow(1, queries.start % _PATCH_ROWS, len(queries)).narrow(2, keys.start % _PATCH_KEYS, len(keys))


def _high(product: torch.Tensor) -> torch.Tensor:
    return (product >> 32) & _WORD


def _words(value: int) -> tuple[int, int]:
    return value & _WORD, (value >> 32) & _WORD


def _counters(positions: range, patch: int, device: torch.device) -> torch.Tensor:
    """Those of all the patches that hold these positions, along one axis."""
    first, last = positions[0] // patch, positions[-1] // patch
    return torch.arange(first * _COUNTERS_A_SIDE, (last + 1) * _COUNTERS_A_SIDE, device=device)
