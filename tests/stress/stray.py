"""A kernel that reads one value past its tensor. If memcheck misses it, a clean report means nothing."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octile.runtime.kernel import Kernel, Launch
from octile.runtime.launch import registry


class Config(NamedTuple):
    size: int


@triton.jit
def stray_kernel(x, config):
    offsets = tl.arange(0, config.size)
    tl.store(x + offsets, tl.load(x + offsets + 1))


def stray_launch(device):
    return Launch(Kernel("stray", stray_kernel, Config(32), warps=1), 1, (torch.zeros(32, device=device),))


if __name__ == "__main__":
    registry.run([stray_launch("cuda")], torch.device("cuda", 0), stream=0)
    torch.cuda.synchronize()
