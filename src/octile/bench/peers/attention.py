"""PyTorch's attention: SDPA on cuDNN or FlashAttention-2, `varlen_attn` and FlexAttention."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from octile.bench.harness.attention import Inputs, Peers
from octile.bench.harness.suite import Contender


def _sdpa(backend: SDPBackend, inputs: Inputs, **options: Any) -> torch.Tensor:
    shape = inputs.shape
    q, k, v = (tensor.transpose(1, 2) for tensor in (inputs.q, inputs.k, inputs.v))
    with sdpa_kernel(backend):
        out = scaled_dot_product_attention(
            q, k, v, is_causal=shape.causal, enable_gqa=shape.heads != shape.kv_heads, **options
        )
    return out.transpose(1, 2)


def in_varlen(inputs: Inputs) -> torch.Tensor:
    shape, longest = inputs.shape, max(inputs.shape.lengths)
    options: dict[str, Any] = {"window_size": (-1, 0 if shape.causal else -1)}
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:  # PyTorch 2.11 takes grouped heads unasked
        options["enable_gqa"] = shape.heads != shape.kv_heads
    out = varlen_attn(inputs.q, inputs.k, inputs.v, inputs.starts, inputs.starts, longest, longest, **options)
    assert isinstance(out, torch.Tensor)
    return out


def causal_flex(inputs: Inputs, cap: float | None, slopes: torch.Tensor | None) -> Contender:
    """Return a call of compiled FlexAttention with a soft cap and ALiBi, whose block mask is made beforehand."""
    window, length = inputs.shape.window, inputs.shape.lengths[0]

    def visible(batch: torch.Tensor, head: torch.Tensor, row: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return key <= row if window is None else (key <= row) & (row - key <= window)

    def score_mod(
        score: torch.Tensor, batch: torch.Tensor, head: torch.Tensor, row: torch.Tensor, key: torch.Tensor
    ) -> torch.Tensor:
        if cap is not None:
            score = cap * torch.tanh(score / cap)
        if slopes is not None:
            score = score + slopes[head] * (key - row)  # no visible key is ahead, which saves it the absolute value
        return score

    block_mask = create_block_mask(visible, None, None, length, length, device=inputs.q.device)
    q, k, v = (tensor.transpose(1, 2).contiguous() for tensor in (inputs.q, inputs.k, inputs.v))  # its own layout
    compiled: Callable[..., Any] = torch.compile(flex_attention, fullgraph=True, dynamic=False)
    return lambda: compiled(q, k, v, score_mod, block_mask).transpose(1, 2)


def block_sparse_flex(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor) -> Contender:
    """Return a call of compiled FlexAttention on the blocks of `mask`. They are listed as full, so it masks nothing."""
    counts, lists = mask.sum(3, dtype=torch.int32), (~mask).int().argsort(dim=3, stable=True).int()
    size = q.shape[1] // mask.shape[2]
    block_mask = BlockMask.from_kv_blocks(torch.zeros_like(counts), lists, counts, lists, size)
    q, k, v = (tensor.transpose(1, 2).contiguous() for tensor in (q, k, v))
    compiled: Callable[..., Any] = torch.compile(flex_attention, fullgraph=True, dynamic=False)
    return lambda: compiled(q, k, v, block_mask=block_mask).transpose(1, 2)


in_cudnn = functools.partial(_sdpa, SDPBackend.CUDNN_ATTENTION)

CUDNN: Peers = {"cuDNN": in_cudnn}
FLASH_ATTENTION_2: Peers = {"FlashAttention-2": functools.partial(_sdpa, SDPBackend.FLASH_ATTENTION)}
VARLEN: Peers = {"varlen_attn": in_varlen}
