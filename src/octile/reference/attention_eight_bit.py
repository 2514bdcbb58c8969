"""Attention's 8-bit arithmetic: scales, operands that are quantized on the fly, and rounded probabilities."""

import torch

from octile.operands.calls import KEY_PAGE, MEAN_KEYS, AttentionCall
from octile.operands.scale_grid import count_blocks
from octile.reference.attention_block import Block
from octile.reference.quant import encode, round_rows


def _first_seen(block: Block) -> int:
    """By the first query of the block's sequence."""
    return 0 if block.call.left is None else min(max(block.shift - block.call.left, 0), block.k_length)


def key_mean(block: Block) -> torch.Tensor | None:
    """`[kv_heads, 1, dim]`, from a sample of the keys of the block's sequence, if the call takes it out of K."""
    call = block.call
    if not call.centers_keys:
        return None
    keys = block._replace(keys=range(_first_seen(block), block.k_length)).key_rows(call.k)
    sample = keys[:, :: max(count_blocks(keys.shape[1], MEAN_KEYS), 1)].float()
    return sample.nan_to_num(0, 0, 0).sum(1, keepdim=True) / max(sample.shape[1], 1)


def as_computed(call: AttentionCall, rows: torch.Tensor) -> torch.Tensor:
    """Rows of Q or K as they enter their product."""
    return rows if call.compute is None else round_rows(rows, call.compute)


def load_keys(block: Block, mean: torch.Tensor | None) -> torch.Tensor:
    call = block.call
    if call.pages_keys:
        return _rounded_by_page(block, mean)
    return as_computed(call, block.real_values("k"))


def _rounded_by_page(block: Block, mean: torch.Tensor | None) -> torch.Tensor:
    """Pages are laid from the first key that the sequence sees, so a block may begin and end inside one."""
    begin = block.keys.start - (block.keys.start - _first_seen(block)) % KEY_PAGE
    end = min(begin + count_blocks(block.keys.stop - begin, KEY_PAGE) * KEY_PAGE, block.k_length)
    keys = block._replace(keys=range(begin, end)).key_rows(block.call.k).to(block.dtype)
    pages = (keys if mean is None else keys - mean).split(KEY_PAGE, 1)
    rounded = torch.cat([as_computed(block.call, page.flatten(1)).view(page.shape) for page in pages], 1)
    return rounded[:, block.keys.start - begin : block.keys.stop - begin]


def probability_codes(call: AttentionCall, weights: torch.Tensor) -> torch.Tensor:
    """Weights in units of `probs_scale`, rounded to V's dtype."""
    assert call.probs_scale is not None
    return encode(weights / call.probs_scale, call.v.dtype).to(weights.dtype)
