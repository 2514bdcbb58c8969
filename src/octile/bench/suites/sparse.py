"""The sparse suite: lists of keys over a latent cache, and lists of blocks over dense keys."""

import functools
from dataclasses import replace

import torch

from octile import Blocks, attention
from octile.bench.harness.attention import TOLERANCE
from octile.bench.harness.latent import DTYPE, Shape, latent_case
from octile.bench.harness.numerics import row_error
from octile.bench.harness.suite import Case, Group, Suite, Trial
from octile.bench.peers import flash_mla
from octile.bench.peers.attention import block_sparse_flex

_LENGTH, _HEADS, _DIM, _BLOCK = 16_384, 16, 128, 128
_BLOCKS = _LENGTH // _BLOCK


def _error(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor, out: torch.Tensor) -> float:
    """Return the largest relative error of a head, in the first, a middle and the last query."""
    rows = torch.tensor([0, _LENGTH // 2 + 1, _LENGTH - 1], device=q.device)
    scores = torch.einsum("ihd,jhd->hij", q[0, rows].float(), k[0].float()) * _DIM**-0.5
    seen = mask[0][:, rows // _BLOCK].repeat_interleave(_BLOCK, 2)
    expected = torch.einsum("hij,jhd->ihd", scores.masked_fill_(~seen, -torch.inf).softmax(2), v[0].float())
    return float(row_error(out[0, rows], expected))


def _blocks_case(share: float) -> Case:
    """Each head lists each block with that chance, and always the diagonal's. So the lists are uneven."""

    def draw(device: torch.device) -> tuple[torch.Tensor, ...]:
        mask = torch.rand(1, _HEADS, _BLOCKS, _BLOCKS, device=device) < (share * _BLOCKS - 1) / (_BLOCKS - 1)
        mask |= torch.eye(_BLOCKS, dtype=torch.bool, device=device)
        return *torch.randn(3, 1, _LENGTH, _HEADS, _DIM, dtype=DTYPE, device=device), mask

    def ours(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor) -> Trial:
        call = functools.partial(attention, q, k, v, blocks=Blocks.from_mask(mask, _BLOCK))
        return Trial(call, {}, functools.partial(_error, q, k, v, mask))

    def prepare(device: torch.device) -> Trial:
        q, k, v, mask = draw(device)
        return replace(ours(q, k, v, mask), peers={"FlexAttention": block_sparse_flex(q, k, v, mask)})

    operations, input_bytes = 4 * _HEADS * _DIM * _LENGTH**2 * share, 3 * _LENGTH * _HEADS * _DIM * DTYPE.itemsize
    return Case(f"{share:.0%}", operations, input_bytes, TOLERANCE, prepare, lambda device: ours(*draw(device)))


SUITE = Suite(
    "sparse",
    "Race indices against FlashMLA's sparse kernel, and blocks against FlexAttention.",
    [
        Group(
            "indices",
            "The top 2,048 keys of each query, over a bf16 latent cache",
            "TFLOP/s",
            [latent_case(Shape(1, 8_192, heads, 4_096, 2_048), "TFLOP/s", flash_mla.SPARSE) for heads in (64, 128)],
        ),
        Group(
            "blocks",
            f"A share of the blocks, at length {_LENGTH:,} with {_HEADS} heads of {_DIM}",
            "TFLOP/s",
            [_blocks_case(share) for share in (0.1, 0.25)],
        ),
    ],
)
