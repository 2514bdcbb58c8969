"""`cache.write` as a benchmark case: it rotates Q and K, quantizes and scatters, against the GPU's bandwidth."""

import functools

import torch

from octile import Rotary
from octile.bench._attention import row_error
from octile.bench._decode_inputs import (
    BF16,
    DIM,
    DTYPE,
    HEADS,
    Batch,
    Inputs,
    Storage,
    random_inputs,
    sampled_error,
    shuffled_pages,
)
from octile.bench._suite import Case, Trial

_ROTARY_BASE = 10_000


def _random_rotary(tokens: int, device: torch.device) -> Rotary:
    positions = torch.randperm(tokens, dtype=torch.int32, device=device)
    frequencies = _ROTARY_BASE ** -(torch.arange(0, DIM, 2, device=device) / DIM)
    angles = torch.arange(tokens, device=device)[:, None] * frequencies
    return Rotary(angles.cos(), angles.sin(), positions)


def _rotated(x: torch.Tensor, rotary: Rotary) -> torch.Tensor:
    cos, sin = (table[rotary.positions][:, None] for table in (rotary.cos, rotary.sin))
    first, second = x.float().chunk(2, -1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)


def write_case(storage: Storage, tokens: int = 8_192) -> Case:
    """Return the case that writes one sequence. Its check reads the cache back through attention."""
    q_bytes, table_bytes = HEADS * DIM * DTYPE.itemsize, DIM * torch.float32.itemsize
    input_bytes = tokens * (q_bytes + BF16.token_bytes + table_bytes)
    work = input_bytes + tokens * (q_bytes + storage.token_bytes)

    def prepare(device: torch.device) -> Trial:
        batch, probe, k, v = random_inputs(Batch((tokens,)), device)
        q = torch.randn(tokens, HEADS, DIM, dtype=DTYPE, device=device)
        paged, rotary = shuffled_pages(batch, storage, device), _random_rotary(tokens, device)

        def write() -> None:
            paged.cache.write(k, v, paged.slots, rotary=rotary, q=q)

        def error(_: None) -> float:
            expected_q = _rotated(q, rotary)  # each call turns Q further, so the check makes a call of its own
            write()
            cache_error = sampled_error(Inputs(batch, probe, _rotated(k, rotary), v), storage, paged.attend(probe))
            return row_error(q, expected_q).item() + cache_error

        source = torch.randn(work // (2 * DTYPE.itemsize), dtype=DTYPE, device=device)  # moves as many bytes
        peers = {"torch.mul": functools.partial(torch.mul, source, 2, out=torch.empty_like(source))}
        return Trial(write, peers, error, dict.fromkeys(peers, lambda _: 0.0))

    return Case(f"{tokens} tokens {storage}", work, input_bytes, storage.tolerance, prepare)
