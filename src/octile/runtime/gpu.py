"""What tile choices need to know of a GPU."""

import os
from functools import cache
from typing import Any, NamedTuple

import torch


class Gpu(NamedTuple):
    platform: str  # "cuda", "hip" or "interpreter"
    arch: int | str  # 90 for sm_90, or a name such as "gfx942"
    processors: int
    shared_bytes: int  # the most that one program may use
    l2_bytes: int
    warp_size: int = 32

    @property
    def label(self) -> str:
        return f"sm_{self.arch}" if self.platform == "cuda" else str(self.arch)


INTERPRETER = Gpu("interpreter", "Triton's interpreter", processors=4, shared_bytes=64 << 10, l2_bytes=1 << 20)


@cache
def gpu_of(device: torch.device) -> Gpu | None:
    """What would run a kernel on this device's tensors, if anything."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        return INTERPRETER
    if device.type != "cuda":
        return None
    card: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        name = card.gcnArchName.partition(":")[0]
        return Gpu("hip", name, card.multi_processor_count, 64 << 10, card.L2_cache_size, card.warp_size)
    arch = card.major * 10 + card.minor
    return Gpu("cuda", arch, card.multi_processor_count, card.shared_memory_per_block_optin, card.L2_cache_size)
