"""Calling a user's hooks. They only ever see positions inside their sequence, so they may index by them unmasked."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.attention.arguments import Hooks
from octile.kernels.parts.attention.block import Block
from octile.kernels.parts.attention.mask import hide
from octile.kernels.parts.attention.tiles import Tile
from octile.runtime.arguments import Const, Int64


class Variant(NamedTuple):
    tensors: Any
    query: Any  # a function or None, as are the others
    score: Any
    mask: Any


def variant_of(hooks: Hooks) -> Variant:
    tensors = tuple(x if isinstance(x, torch.Tensor) else Int64(x) for x in hooks.tensors)
    return Variant(tensors, *(hook and Const(hook.kernel) for hook in (hooks.query, hooks.score, hooks.mask)))


@triton.jit
def _queries(tile: Tile, rows: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum(rows, tile.row_end - 1), 0)


@triton.jit
def hook_query(
    q: tl.tensor, variant: Variant, tile: Tile, rows: tl.tensor, columns: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """`q` is the whole head, and zeros after it."""
    if variant.query is not None:  # noqa: SIM102  (the first is decided while compiling)
        if tile.row_end > 0:
            hooked = variant.query(q.to(tl.float32), tile.sequence, tile.head, _queries(tile, rows), *variant.tensors)
            q = tl.where(columns < DIM, hooked.to(q.dtype), q)
    return q


@triton.jit
def hook_scores(scores: tl.tensor, variant: Variant, tile: Tile, block: Block) -> tl.tensor:
    if variant.score is not None or variant.mask is not None:  # noqa: SIM102
        if block.key < tile.key_end:
            i, j = _queries(tile, block.row + block.rows), tl.minimum(block.key + block.columns, tile.key_end - 1)
            if variant.score is not None:
                hooked = variant.score(scores, tile.sequence, tile.head, i, j, *variant.tensors)
                scores, _ = tl.broadcast(tl.cast(hooked, tl.float32), scores)
            if variant.mask is not None:
                scores = hide(scores, variant.mask(tile.sequence, tile.head, i, j, *variant.tensors) != 0)
    return scores
