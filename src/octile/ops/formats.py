"""Which 8-bit formats a GPU's kernels can read and write."""

import torch

from octile.operands.quantized import FP8_FNUZ
from octile.runtime.gpu import Gpu, gpu_of


def check_format(name: str, dtype: torch.dtype | None, device: torch.device, backend: str | None) -> None:
    """Refuse a dtype that this GPU lacks, rather than fall back to the slow reference in silence."""
    if dtype is None or backend == "reference" or (gpu := gpu_of(device)) is None:
        return
    if obstacle := format_obstacle(name, dtype, gpu):
        raise ValueError(obstacle)


def format_obstacle(name: str, dtype: torch.dtype, gpu: Gpu) -> str | None:
    if dtype == torch.float8_e4m3fn and isinstance(gpu.arch, int) and gpu.arch < 89:
        return f"{name} is {dtype}, which needs sm_89 or later, and this is {gpu.label}; use int8 or float8_e5m2"
    if dtype in FP8_FNUZ and gpu.platform != "hip":
        return f"{name} is {dtype}, which needs an AMD GPU, and this is {gpu.label}; use a type without fnuz"
    return None
