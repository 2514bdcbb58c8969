"""A plain fp8 output is the quantizing epilogue under a static scale of 1."""

from concurrent.futures import ThreadPoolExecutor

import torch

from octile.operands.quantizing import Quantizing
from octile.runtime.launch_log import fixed_addresses

_ones: dict[torch.device, torch.Tensor] = {}


def saturating_cast(device: torch.device) -> Quantizing:
    return Quantizing(_one(device), static=True, smooth=None, group=None, truncate=False)


def _one(device: torch.device) -> torch.Tensor:
    """A GPU's is kept, because filling it would take as long as a short attention."""
    if device not in _ones:
        if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
            return torch.ones((), dtype=torch.float32, device=device)
        # While torch.compile warms up for a CUDA graph, all that this thread allocates belongs to the graph's pool.
        with ThreadPoolExecutor(1) as elsewhere:
            _ones.setdefault(device, elsewhere.submit(torch.tensor, 1.0, dtype=torch.float32, device=device).result())
        fixed_addresses.add(_ones[device].data_ptr())
    return _ones[device]
