"""FlashAttention-3's fp8 operands, whose scales have a value for each sequence and KV head.

A cache's scales cannot vary by sequence. So K's joins Q's, V's multiplies the output, and K and V keep a scale of 1.
"""

from typing import Any, NamedTuple

import torch

from octile import Quantized
from octile.operands.checks import check_shape, check_type
from octile.operands.quantized import FP8


def is_fp8(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.dtype in FP8


def unscaled(x: torch.Tensor) -> torch.Tensor | Quantized:
    return Quantized(x, 1.0) if is_fp8(x) else x


class Descales(NamedTuple):
    """Each is `[B, Hk]`, or None for 1. As in FlashAttention-3, they are ignored unless the operands are fp8."""

    q_descale: torch.Tensor | None
    k_descale: torch.Tensor | None
    v_descale: torch.Tensor | None

    def by_row(self, q: torch.Tensor, k: torch.Tensor, starts: torch.Tensor | None) -> "RowScales":
        """`starts` are those of a packed q."""
        if not is_fp8(q) and not is_fp8(k):
            return RowScales(None, None)
        sequences, kv_heads = q.shape[0] if starts is None else starts.shape[0] - 1, k.shape[-2]
        for name, scale in zip(self._fields, self, strict=True):
            check_type(name, scale, torch.Tensor, "a tensor", optional=True)
            if scale is not None:
                check_shape(name, scale, (sequences, kv_heads))
        if not is_fp8(q) or not is_fp8(k):
            raise TypeError(f"q is {q.dtype} but its keys are {k.dtype}; either both are fp8, or neither")

        def spread(scale: torch.Tensor | None) -> torch.Tensor | None:
            if scale is None:
                return None
            by_head = scale.repeat_interleave(q.shape[-2] // kv_heads, 1)[..., None]
            if starts is None:
                return by_head[:, None]
            tokens = torch.arange(q.shape[0], dtype=starts.dtype, device=starts.device)
            return by_head[torch.bucketize(tokens, starts[1:-1].contiguous(), right=True)]

        of_q, of_k, of_v = self
        return RowScales(spread(of_k if of_q is None else of_q if of_k is None else of_q * of_k), spread(of_v))


class RowScales(NamedTuple):
    """They broadcast to q and to the output."""

    of_queries: torch.Tensor | None
    of_output: torch.Tensor | None

    def queries(self, q: torch.Tensor) -> torch.Tensor | Quantized:
        return unscaled(q) if self.of_queries is None else Quantized(q, self.of_queries)

    def results(self, returned: Any) -> Any:
        """From an output, or an output and its LSE."""
        if self.of_output is None:
            return returned
        if isinstance(returned, tuple):
            return self.results(returned[0]), returned[1]
        return (returned * self.of_output).to(returned.dtype)
