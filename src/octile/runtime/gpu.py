"""What tile choices need to know of a GPU."""

import os
from functools import cache
from typing import Any, NamedTuple

import torch


class Gpu(NamedTuple):
    platform: str  # "cuda", "hip" or "interpreter"
    arch: int | str  # 90 for sm_90, or a name such as "gfx942"
    sms: int
    shared_bytes: int  # the most that one program may use
    l2_bytes: int
    warp_size: int = 32

    @property
    def label(self) -> str:
        return f"sm_{self.arch}" if self.platform == "cuda" else str(self.arch)

    def check_shared_memory(self, kernel: str, shared_bytes: int) -> None:
        if shared_bytes > self.shared_bytes:
            raise RuntimeError(
                f"{kernel} needs {shared_bytes} bytes of shared memory, and {self.label} has {self.shared_bytes}"
            )


INTERPRETER = Gpu("interpreter", "Triton's interpreter", sms=4, shared_bytes=64 << 10, l2_bytes=1 << 20)


# A card of each architecture that packs are built for. One of another size may pick other tilings.
NAMED = {
    gpu.label: gpu
    for gpu in (
        Gpu("cuda", 80, 108, 163 << 10, 40 << 20),  # A100
        Gpu("cuda", 86, 72, 99 << 10, 6 << 20),  # A10
        Gpu("cuda", 89, 142, 99 << 10, 96 << 20),  # L40S
        Gpu("cuda", 90, 132, 227 << 10, 50 << 20),  # H100 SXM
        Gpu("cuda", 100, 148, 227 << 10, 126 << 20),  # B200
        Gpu("cuda", 120, 170, 99 << 10, 96 << 20),  # RTX 5090
    )
}


def named_gpu(arch: str) -> Gpu:
    if arch not in NAMED:
        amd = "AMD's kernels are compiled and launched by Triton itself, so " if str(arch).startswith("gfx") else ""
        raise ValueError(f"the architecture is {arch!r}, but {amd}it must be one of {', '.join(NAMED)}")
    return NAMED[arch]


def is_interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@cache
def installed(device: torch.device) -> Gpu | None:
    """The GPU behind a device of this machine, or the interpreter."""
    if is_interpreting():
        return INTERPRETER
    if device.type != "cuda":
        return None
    card: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        name = card.gcnArchName.partition(":")[0]
        return Gpu("hip", name, card.multi_processor_count, 64 << 10, card.L2_cache_size, card.warp_size)
    arch = card.major * 10 + card.minor
    return Gpu("cuda", arch, card.multi_processor_count, card.shared_memory_per_block_optin, card.L2_cache_size)
