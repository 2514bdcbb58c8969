"""`octile.LatentCache`. Pickles name this module, so the class stays in it."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from octile.operands import checks
from octile.operands.devices import moved
from octile.operands.latent_tensors import LatentTensors, check_row_sizes
from octile.operands.paged_tensors import CACHE_DTYPES
from octile.operands.quantized import EIGHT_BIT
from octile.operands.rotary import Rotary
from octile.ops.cache.api import write_latent
from octile.ops.core.plan_cache import planned

_LARGEST_GROUP = 128


@dataclass(frozen=True, eq=False)
class LatentCache(LatentTensors):
    """The cache of multi-head latent attention (MLA), for `paged_attention`. It wraps the caller's tensors.

    Slot `page * page_size + offset` holds one token's row, which all heads share. The row is the key, and its first
    `v_dim` values are the value.

    Attributes:
        kv: `[pages, page_size, D]`, with any strides: floats, or 8-bit codes whose real value is `code * scale`.
        v_dim: Up to 512. A row has at most 128 more values.
        scale: For 8 bits. One number, as a float or a tensor, is static. `[pages, page_size, G]` has a scale for each
            of G equal runs of a row's codes, which `write` computes.
        rope: `[pages, page_size, r]` in fp16 or bf16, which continues each row. No scale applies to it.

    >>> rows = torch.zeros(100, 64, 656, dtype=torch.uint8)  # as vLLM keeps them for DeepSeek-V3.2
    >>> codes, scale, rope = rows.split((512, 16, 128), 2)
    >>> kv = codes.view(torch.float8_e4m3fn)
    >>> LatentCache(kv, scale=scale.view(torch.float32), rope=rope.view(torch.bfloat16)).dim
    576
    """

    def to(self, device: Any) -> "LatentCache":
        """The same cache on another device. Tensors that are already there are not copied."""
        return moved(self, device)

    @staticmethod
    def empty(
        pages: int,
        page_size: int,
        dim: int = 576,
        *,
        v_dim: int = 512,
        rope_dim: int = 64,
        dtype: torch.dtype,
        device: Any = None,
    ) -> "LatentCache":
        """A cache of zeros, whose rows have `dim` values.

        With a float dtype, `kv` holds whole rows. With 8 bits, the last `rope_dim` values are a bf16 `rope`, and the
        others are codes with an fp32 scale for each 128, or for the largest power of two that divides them.

        >>> cache = LatentCache.empty(100, 16, dtype=torch.int8)
        >>> [part.shape[2] for part in (cache.kv, cache.scale, cache.rope)]
        [512, 4, 64]
        """
        for name, size in {"pages": pages, "page_size": page_size, "dim": dim}.items():
            checks.check_positive(name, size)
        checks.check_dtype("dtype", dtype, CACHE_DTYPES)
        check_row_sizes(dim, v_dim)

        def zeros(width: int, dtype: torch.dtype) -> torch.Tensor:
            return torch.zeros(pages, page_size, width, dtype=dtype, device=device)

        if dtype not in EIGHT_BIT:
            return LatentCache(zeros(dim, dtype), v_dim=v_dim)
        checks.check_int("rope_dim", rope_dim, 0, dim - 1)
        codes = dim - rope_dim
        # Three allocations, because PyTorch can neither save views of one in several dtypes nor compile writes to them.
        scale = zeros(codes // math.gcd(codes, _LARGEST_GROUP), torch.float32)
        rope = zeros(rope_dim, torch.bfloat16) if rope_dim else None
        return LatentCache(zeros(codes, dtype), v_dim=v_dim, scale=scale, rope=rope)

    @planned
    def write(
        self,
        kv: torch.Tensor,
        slots: torch.Tensor,
        *,
        rotary: Rotary | None = None,
        q: torch.Tensor | None = None,
        backend: str | None = None,
    ) -> None:
        """Rotate, quantize and store new tokens' rows, in one kernel.

        Args:
            kv: `[tokens, dim]`, a float tensor with any strides. It is not changed.
            slots: `[tokens]`, int32 or int64: `page * page_size + offset`, or −1 to skip a token.
            rotary: Rotates the last values of each row on their way in.
            q: `[tokens, heads, any size]`, whose last values `rotary` rotates in place, skipped tokens included.
            backend: `"hopper"`, `"portable"` or `"reference"`; by default the fastest that can run.

        >>> cache = LatentCache.empty(4, 16, 3, v_dim=2, rope_dim=1, dtype=torch.int8)
        >>> cache.write(torch.tensor([[254.0, -10.0, 0.5]]), torch.tensor([35]))
        >>> [part[2, 3].tolist() for part in (cache.kv, cache.scale, cache.rope)]
        [[127, -5], [2.0], [0.5]]
        """
        write_latent(self, kv=kv, slots=slots, rotary=rotary, q=q, backend=backend)
