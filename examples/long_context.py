"""One layer's attention on a sequence that is split over ranks: `torchrun --nproc-per-node 2 examples/long_context.py`.

Each rank prefills its shard round the ring, keeps its own keys in its own cache, and then all decode a token.
"""

import os

import torch
import torch.distributed as dist

import octile
from octile.distributed import ring_attention, ring_positions, sharded_decode

LENGTH, HEADS, KV_HEADS, DIM, PAGE_SIZE = 1001, 4, 2, 64, 16


def main() -> None:
    gpus = torch.cuda.device_count()
    device, dtype = ("cuda", torch.float16) if gpus else ("cpu", torch.float32)
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")  # NCCL shares no GPU

    # A model would project only this rank's tokens. Here every rank draws them all, to check its results.
    torch.manual_seed(0)
    q, k, v = torch.randn(1, LENGTH, HEADS + 2 * KV_HEADS, DIM).to(device, dtype).split((HEADS, KV_HEADS, KV_HEADS), 2)
    mine = ring_positions(LENGTH, device=device)

    out = ring_attention(q[:, mine], k[:, mine], v[:, mine], causal=True, transfer_dtype=torch.int8)
    report("prefill", out, octile.attention(q, k, v, causal=True)[:, mine])

    pages = len(mine) // PAGE_SIZE + 1
    cache = octile.PagedCache.empty(pages, PAGE_SIZE, KV_HEADS, DIM, dtype=dtype, device=device)
    cache.write(k[0, mine], v[0, mine], torch.arange(len(mine), device=device))
    page_table, lengths = torch.arange(pages, device=device)[None], torch.tensor([len(mine)], device=device)
    report("decode", sharded_decode(q[:, -1:], cache, page_table, lengths), octile.attention(q[:, -1:], k, v))

    dist.destroy_process_group()


def report(name: str, result: torch.Tensor, expected: torch.Tensor) -> None:
    print(f"rank {dist.get_rank()}: {name} is within {(result - expected).abs().max():.1e} of one device's")


if __name__ == "__main__":
    main()
