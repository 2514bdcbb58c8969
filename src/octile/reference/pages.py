"""Reading a run of one sequence's tokens out of a paged cache."""

import torch


def gather(paged: torch.Tensor, ids: torch.Tensor, keys: range, dtype: torch.dtype) -> torch.Tensor:
    """`[heads, keys, dim]`, from `[pages, heads, panels, page size, dim / panels]` and the sequence's page ids.

    No other slot is touched. A page that does not exist reads as zeros.
    """
    count, _, _, page_size, _ = paged.shape
    positions = torch.arange(keys.start, keys.stop, device=paged.device)
    pages = ids[positions // page_size].long()
    nearest = pages.clamp(0, count - 1)
    tokens = paged[nearest, :, :, positions % page_size].flatten(2).to(dtype)
    return tokens.masked_fill((pages != nearest)[:, None, None], 0).transpose(0, 1)
