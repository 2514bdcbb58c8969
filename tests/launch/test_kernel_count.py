"""1,000 calls of random lengths and batch sizes need only a few kernels."""

import random

import pytest
import torch
from compile.offline import SM_90, launches_of

import octile
from octile.runtime.arguments import flatten

CALLS, MOST_KERNELS = 1000, 7


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def up_to(rng, most):
    """As many small sizes as large ones."""
    return round(most ** rng.random())


def batched(rng):
    batch, queries, keys = up_to(rng, 64), up_to(rng, 8192), up_to(rng, 32768)
    octile.attention(empty(batch, queries, 32, 128), *[empty(batch, keys, 8, 128)] * 2, causal=True)


def starts(rng):
    batch, longest = up_to(rng, 256), up_to(rng, 4096)
    return rng.randint(longest, batch * longest), octile.Sequences(empty(batch + 1, dtype=torch.int32), None, longest)


def packed(rng):
    tokens, seqs = starts(rng)
    octile.attention(empty(tokens, 32, 128), *[empty(tokens, 8, 128)] * 2, q_seqs=seqs, causal=True)


def encoder(rng):
    tokens, seqs = starts(rng)
    octile.packed_attention(empty(tokens, 3, 12, 64), seqs)


def paged(rng):
    batch, cache = up_to(rng, 256), octile.PagedCache(*[empty(up_to(rng, 65536), 16, 8, 128)] * 2)
    table, lengths = empty(batch, up_to(rng, 8192), dtype=torch.int32), empty(batch, dtype=torch.int32)
    octile.paged_attention(empty(batch, up_to(rng, 2048), 32, 128), cache, table, lengths, causal=True)


def norm(rng):
    octile.rms_norm(empty(up_to(rng, 64), up_to(rng, 4096), 4096), empty(4096), quant=octile.Quant(torch.int8))


def gemm(rng, config=None):
    octile.gemm(empty(up_to(rng, 16384), 4096), empty(4096, 4096).T, config=config)


def gemm_of_one_tile(rng):
    gemm(rng, octile.GemmConfig(tile=(128, 128, 64)))


def kernels_of(draw):
    """The name of each binary. Plans that differ only in name share one."""
    rng = random.Random(0)
    launches = launches_of(lambda: [draw(rng) for _ in range(CALLS)], SM_90)
    return {(x.kernel.config, flatten(x.arguments, [])): x.kernel.name for x in launches if x.programs}


@pytest.mark.parametrize("draw", [batched, packed, encoder, paged, norm, gemm_of_one_tile])
def test_few_kernels_serve_every_size(draw):
    kernels = kernels_of(draw)
    assert len(kernels) <= MOST_KERNELS, sorted(kernels.values())


def test_gemm_that_chooses_its_tiles_has_a_kernel_for_each_that_wins():
    assert len(kernels_of(gemm)) <= 32
