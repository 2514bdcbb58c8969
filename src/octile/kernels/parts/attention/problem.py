"""What of an attention call may decide its kernel. Lengths, batch sizes and strides are not among it."""

from typing import NamedTuple

import torch

from octile.kernels.parts.quant import quant_name
from octile.operands.calls import AttentionCall
from octile.runtime.plan import short_name


class Problem(NamedTuple):
    dtype: torch.dtype
    out_dtype: torch.dtype
    dim: int
    v_dim: int
    packed: bool
    causal: bool
    window: bool
    lse: bool
    quant: str

    def kernel_name(self, backend: str, block_m: int, block_n: int) -> str:
        types = short_name(self.dtype) + ("" if self.out_dtype == self.dtype else f"_to_{short_name(self.out_dtype)}")
        dims = f"d{self.dim}" + ("" if self.v_dim == self.dim else f"v{self.v_dim}")
        features = [name for name, value in self._asdict().items() if value is True] + [self.quant] * bool(self.quant)
        return "_".join(("attention", backend, types, dims, f"{block_m}x{block_n}", *features))


def problem_of(call: AttentionCall) -> Problem:
    return Problem(
        call.q.dtype,
        call.out.dtype,
        call.q.shape[3],
        call.v.shape[3],
        call.packed,
        causal=call.right == 0,
        window=call.left is not None or bool(call.right),
        lse=call.lse is not None,
        quant=quant_name(call.quant),
    )
