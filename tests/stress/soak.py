"""200,000 calls with ever-changing sizes, from several threads, hold the host's and the GPU's memory flat."""

import gc
import mmap
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
from stress.launches import int8_matrix, random_cache
from support.gradients import backward_operator
from support.latent import FORMATS
from support.moe import layer
from support.tensors import indices, randn

import octile

CALLS, THREADS = 200_000, 4
MOST_TOKENS, MOST_SEQUENCES, PAGE_SIZE = 2048, 16, 16
FILLING_CALLS = 100_000  # that fill every bounded cache first
HOST_SLACK, GPU_SLACK = 8 << 20, 8 << 20  # bytes, so that a leak of 42 in each call would show


def operations(most):
    """Return functions that each make one call, of sizes from 1 to `most` that they draw with `size`."""
    x, weight, codes = randn(most, 512), randn(512, 512), int8_matrix(most, 512)
    qkv, lse = randn(3, 1, most, 4, 128), randn(1, 4, most, dtype=torch.float32).abs() + 5
    int8, int4 = int8_matrix(512, 512).T, octile.Quantized4.from_float(weight).T
    pages = most // PAGE_SIZE
    cache, latent = random_cache(torch.int8, pages, PAGE_SIZE, 4), FORMATS["fp16"].random_cache(pages, PAGE_SIZE)
    table, lengths = indices([list(range(pages))] * MOST_SEQUENCES), indices([PAGE_SIZE] * MOST_SEQUENCES)
    slots, latent_q, experts = indices(list(range(most))), FORMATS["fp16"].random_q(MOST_SEQUENCES, 1), layer(most)

    def attention(size):
        return octile.attention(qkv[0, :, : size()], *qkv[1:, :, : size()], causal=True)

    def backward(size):
        queries = size()
        q, (k, v) = qkv[0, :, :queries], qkv[1:, :, : size()]
        return backward_operator(q=q, k=k, v=v, output=q, lse=lse[..., :queries], d_output=q)

    def decode(q, cache, size):
        batch, width = size() % MOST_SEQUENCES + 1, size() % pages + 1
        return octile.paged_attention(q[:batch], cache, table[:batch, :width], lengths[:batch])

    def write(size):
        tokens = size()
        cache.write(*qkv[1:, 0, :tokens], slots[:tokens])

    def moe(size):
        tokens = size()
        chosen, weights = octile.route(x[:tokens, :4], 2)
        return octile.moe(**experts | {"x": experts["x"][:tokens], "experts": chosen, "weights": weights})

    return [
        *(attention, backward, write, moe),
        partial(decode, qkv[0, 0, :, None], cache),
        partial(decode, latent_q, latent),
        lambda size: octile.gemm(x[: size()], weight.T),
        lambda size: octile.gemm(x[: size()], int4),
        lambda size: octile.gemm(codes[: size()], int8, quant=octile.Quant(torch.int8)),
        lambda size: octile.rms_norm(x[: size()], weight[0], quant=octile.Quant(torch.int8)),
    ]


def call_at_random(functions, most, calls, seed):
    rng = random.Random(seed)
    for _ in range(calls):
        rng.choice(functions)(partial(rng.randint, 1, most))


def held_bytes():
    """This process's resident memory, and its tensors on the GPU. The allocator's spare blocks do not count."""
    gc.collect()
    torch.cuda.synchronize()
    _, resident, of_files, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - of_files) * mmap.PAGESIZE, torch.cuda.memory_allocated()


@pytest.mark.gpu
@pytest.mark.timeout(600, method="thread")
def test_memory_stays_flat():
    functions, streams = operations(MOST_TOKENS), [torch.cuda.Stream() for _ in range(THREADS)]
    torch.cuda.synchronize()

    def on_own_stream(calls, thread):
        with torch.cuda.stream(streams[thread]):
            call_at_random(functions, MOST_TOKENS, calls // THREADS, f"{calls}/{thread}")

    held = []
    with ThreadPoolExecutor(THREADS) as pool:
        for calls in (FILLING_CALLS, CALLS):
            list(pool.map(partial(on_own_stream, calls), range(THREADS)))
            held.append(held_bytes())
    host, gpu = (after - before for before, after in zip(*held, strict=True))
    print(f"The host's memory grew by {host:,} bytes, and the GPU's by {gpu:,}")
    assert host <= HOST_SLACK
    assert gpu <= GPU_SLACK
