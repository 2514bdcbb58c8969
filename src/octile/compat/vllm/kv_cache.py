"""vLLM's KV cache as a `PagedCache`. vLLM allocates `[pages, H, page_size, width]` for each layer."""

from typing import NamedTuple

import torch

from octile.ops.paged_cache import PagedCache

_SCALE = torch.float32


class CacheFormat(NamedTuple):
    codes: torch.dtype | None = None  # None keeps the model's floats
    per_token: bool = False  # each token and head has scales of its own; otherwise the layer has static ones

    def width(self, dim: int) -> int:
        """The elements that one token takes for one head. vLLM budgets two fp32 scales for a per-token format."""
        return 2 * (dim + _SCALE.itemsize * self.per_token)

    def wrap(self, kv: torch.Tensor, k_scale: torch.Tensor, v_scale: torch.Tensor) -> PagedCache:
        """Return views of `kv`. Only an 8-bit format that is not per token uses the scales."""
        if self.codes is None:
            return PagedCache(*kv.chunk(2, -1), k_layout="phsd", v_layout="phsd")
        if self.per_token:
            (k, v, k_scale, v_scale), scale_layout = _split_pages(kv, self.codes), "phs"
        else:
            (k, v), scale_layout = kv.view(self.codes).chunk(2, -1), "head"
        return PagedCache(
            k,
            v,
            k_layout="phsd",
            v_layout="phsd",
            k_scale=k_scale,
            v_scale=v_scale,
            scale_layout=scale_layout,
            hadamard=self.codes == torch.int8,  # fp8's exponent already copes with outliers
        )


FORMATS = {  # by the value of `--kv-cache-dtype`
    "auto": CacheFormat(),
    "float16": CacheFormat(),
    "bfloat16": CacheFormat(),
    "fp8": CacheFormat(torch.float8_e4m3fn),
    "fp8_e4m3": CacheFormat(torch.float8_e4m3fn),
    "fp8_e5m2": CacheFormat(torch.float8_e5m2),
    "int8_per_token_head": CacheFormat(torch.int8, per_token=True),
    "fp8_per_token_head": CacheFormat(torch.float8_e4m3fn, per_token=True),
}


def _split_pages(kv: torch.Tensor, codes: torch.dtype) -> list[torch.Tensor]:
    """Divide each page's bytes into K, V, K's scales and V's.

    A scale after each head, as the shape suggests, would take heads off the 16-byte boundaries that TMA needs. vLLM
    copies and clears only whole pages, so the order inside one is ours to choose.
    """
    pages, heads, page_size, width = kv.shape
    dim, entries = width // 2 - _SCALE.itemsize, heads * page_size
    in_memory_order = kv if kv.stride(1) > kv.stride(2) else kv.transpose(1, 2)
    k, v, *scales = in_memory_order.view(pages, -1).split([entries * dim] * 2 + [entries * _SCALE.itemsize] * 2, 1)
    return [
        *(x.view(codes).unflatten(1, (heads, page_size, dim)) for x in (k, v)),
        *(x.view(_SCALE).unflatten(1, (heads, page_size)) for x in scales),
    ]
