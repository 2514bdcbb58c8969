"""What of an attention call may decide its kernel. Lengths, batch sizes and strides are not among it."""

from typing import NamedTuple

import torch

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.parts.attention.scales import varies
from octile.kernels.parts.quant import quant_name
from octile.runtime.kernel import short_name


class Problem(NamedTuple):
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype]  # of Q, K and V
    out_dtype: torch.dtype
    dim: int
    v_dim: int
    packed: bool
    paged: bool
    causal: bool
    window: bool
    softcap: bool
    bias: bool
    mask: bool  # a bool bias
    alibi: bool
    sinks: bool
    query_hook: bool
    score_hook: bool
    mask_hook: bool
    dropout: bool
    column_major_v: bool
    key_scales: bool  # one for each token
    int8_probs: bool
    interleaved: bool
    lse: bool
    quant: str
    bias_bytes: int  # of one element; 0 with no bias or mask

    @property
    def bytes_by_score(self) -> int:
        """What the main loop may read from memory for each score, and so needs room for."""
        return self.bias_bytes + 4 * (self.score_hook or self.mask_hook)

    def kernel_name(self, family: str, block_m: int, block_n: int) -> str:
        types = "x".join(dict.fromkeys(map(short_name, self.dtypes)))
        types += "" if self.out_dtype == self.dtypes[0] else f"_to_{short_name(self.out_dtype)}"
        dims = f"d{self.dim}" + ("" if self.v_dim == self.dim else f"v{self.v_dim}")
        features = [name for name, value in self._asdict().items() if value is True] + [self.quant] * bool(self.quant)
        return "_".join((family, types, dims, f"{block_m}x{block_n}", *features))


def has_column_major_v(args: AttentionArgs) -> bool:
    return args.v.stride(2) == 1 and args.v.stride(3) != 1 and args.v.shape[3] > 1 and args.v.numel() > 0


def problem_of(args: AttentionArgs) -> Problem:
    return Problem(
        (args.q.dtype, args.k.dtype, args.v.dtype),
        args.out.dtype,
        args.q.shape[3],
        args.v.shape[3],
        args.packed,
        paged=args.pages is not None,
        causal=args.right == 0,
        window=args.left is not None or bool(args.right),
        softcap=args.scores.softcap is not None,
        bias=args.scores.bias is not None and args.scores.bias.dtype != torch.bool,
        mask=args.scores.bias is not None and args.scores.bias.dtype == torch.bool,
        alibi=args.scores.alibi is not None,
        sinks=args.scores.sinks is not None,
        query_hook=args.hooks.query is not None,
        score_hook=args.hooks.score is not None,
        mask_hook=args.hooks.mask is not None,
        dropout=args.dropout is not None,
        column_major_v=has_column_major_v(args),
        key_scales=varies(args.scales.k, 2) and not args.pages_keys,
        int8_probs=args.int8_probs,
        interleaved=args.panels is not None,
        lse=args.lse is not None,
        quant=quant_name(args.quant),
        bias_bytes=0 if args.scores.bias is None else args.scores.bias.itemsize,
    )
