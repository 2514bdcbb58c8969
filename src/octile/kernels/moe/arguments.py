"""Checked calls of `route`, `grouped_gemm` and `moe`, in the one form that every back end reads."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from octile.kernels.common.arguments import Quantizing
from octile.kernels.gemm.arguments import GemmArgs
from octile.kernels.rows.arguments import RowsArgs
from octile.operands.sequences import Sequences
from octile.runtime.plans.slots import smaller

MAX_EXPERTS = 1024  # one CTA holds a number for each in its registers
MAX_TOP_K = 16
CHUNK_ASSIGNMENTS = 2**16  # pairs of a token and an expert that `moe` has scratch memory for


class RouteArgs(NamedTuple):
    logits: torch.Tensor  # [tokens, experts], any strides
    bias: torch.Tensor | None  # [experts]
    scoring: str
    renormalize: bool
    groups: int  # equal runs of experts
    kept: int  # of those runs
    scale: float
    experts: torch.Tensor  # [tokens, top_k] int32, contiguous, to write
    weights: torch.Tensor  # likewise, fp32


class GroupedArgs(NamedTuple):
    """A GEMM whose batch entries are groups. They share one a, of batch stride 0, and one `[1, M, N]` output."""

    gemm: GemmArgs
    groups: Sequences
    clears: bool  # rows of no group are set to 0


class MoeArgs(NamedTuple):
    """An assignment is one entry of `experts`. The two GEMMs write a row for each of a chunk's, sorted by expert."""

    quantize: RowsArgs | None  # makes the codes that `gate_up` reads
    gate_up: GemmArgs  # as in `GroupedArgs`, but a has a row for each token
    down: GemmArgs  # its a is `gate_up`'s output
    experts: torch.Tensor  # [tokens, top_k]
    weights: torch.Tensor  # likewise
    expert_map: torch.Tensor | None
    out: torch.Tensor  # [1, tokens, hidden]
    quant: Quantizing | None

    @property
    def local_experts(self) -> int:
        return self.down.b.data.shape[0]

    @property
    def all_experts(self) -> int:
        return self.local_experts if self.expert_map is None else self.expert_map.shape[0]

    def chunks(self) -> Iterator[tuple[int, int]]:
        """Each chunk's first token, and its number of tokens."""
        first, (tokens, top_k) = 0, self.experts.shape
        while first < tokens:  # `range` would tie a plan to this very number of tokens
            yield first, chunk_tokens(tokens - first, top_k)
            first += CHUNK_ASSIGNMENTS // top_k


def chunk_tokens(tokens: int, top_k: int) -> int:
    """How many of these tokens the next chunk takes."""
    return smaller(tokens, CHUNK_ASSIGNMENTS // top_k)
