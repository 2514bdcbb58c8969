"""Casting as PyTorch's own attention does under `torch.autocast`."""

import torch


def autocast(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Rotary embeddings, for one, leave Q and K in fp32 beside a 16-bit V."""
    device = tensors[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in tensors)
