"""A script that times a new process's first call. It takes a pack and a call's name, and prints JSON.

It is run as text, because importing it from `octile.bench` would warm up the modules that it means to time.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

CALLS = "attention", "packed_attention", "gemm"  # each is in a preset


def _seconds(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _measure(pack: str, name: str) -> dict[str, float] | None:
    """None if the pack lacks the call's kernels."""
    q = torch.randn(2, 2048, 8, 128, dtype=torch.bfloat16, device="cuda")
    qkv = torch.randn(128, 3, 12, 64, dtype=torch.float16, device="cuda")
    starts = torch.tensor([0, 128], dtype=torch.int32, device="cuda")
    x = torch.randn(4096, 4096, dtype=torch.bfloat16, device="cuda")
    torch.cuda.synchronize()

    seconds = {"import": _seconds(lambda: __import__("octile"))}
    octile: Any = sys.modules["octile"]
    seconds["load_kernels"] = _seconds(lambda: octile.load_kernels(pack, strict=True))
    call = {
        "attention": lambda: octile.attention(q, q, q, causal=True),
        "packed_attention": lambda: octile.packed_attention(qkv, octile.Sequences(starts, max_length=128)),
        "gemm": lambda: octile.gemm(x, x.T),
    }[name]
    try:
        return seconds | {"first call": _seconds(call), "second call": _seconds(call)}
    except RuntimeError:
        if octile.support(call).precompiled:
            raise
        return None


if __name__ == "__main__":
    print(json.dumps(_measure(*sys.argv[1:])))
