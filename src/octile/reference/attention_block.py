"""What attention's options do to one block of scores, `[heads, queries, keys]`."""

import math
from typing import Literal, NamedTuple

import torch

from octile.operands.calls import AttentionCall
from octile.operands.checks import check_broadcasts, check_type
from octile.reference.pages import gather
from octile.reference.philox import random_bytes


class Block(NamedTuple):
    """Some queries and keys of one sequence, counted from its start."""

    call: AttentionCall
    sequence: int
    q_start: int
    k_start: int
    k_length: int
    shift: int  # query i is level with key i + shift
    queries: range
    keys: range

    @property
    def batch(self) -> int:
        return 0 if self.call.packed else self.sequence

    @property
    def dtype(self) -> torch.dtype:
        """The one that the reference computes in."""
        return torch.float64 if torch.float64 in (self.call.q.dtype, self.call.v.dtype) else torch.float32

    @property
    def rows(self) -> slice:
        """Those of q that hold the queries."""
        return slice(self.q_start + self.queries.start, self.q_start + self.queries.stop)

    def key_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        """The block's part of k, of v or of their scales."""
        batch = self.batch // (self.call.q.shape[0] // tensor.shape[0])
        return tensor[batch, :, self.k_start + self.keys.start : self.k_start + self.keys.stop]

    def read(self, name: Literal["k", "v"], dtype: torch.dtype) -> torch.Tensor:
        """The block's keys or values as they are stored, `[kv_heads, keys, dim]`."""
        if (pages := self.call.pages) is None:
            return self.key_rows(getattr(self.call, name)).to(dtype)
        return gather(getattr(pages, name), pages.table[self.sequence], self.keys, dtype)

    def real_values(self, name: Literal["k", "v"]) -> torch.Tensor:
        """The same under the scales that are tensors."""
        stored, pages = self.read(name, self.dtype), self.call.pages
        if pages is not None and (scale := getattr(pages, f"{name}_scale")) is not None:
            return stored * gather(scale[:, :, None, :, None], pages.table[self.sequence], self.keys, self.dtype)
        scale = getattr(self.call.scales, name)
        return stored if scale is None else stored * self.key_rows(scale).to(self.dtype)

    def part_of(self, full: torch.Tensor) -> torch.Tensor:
        """The block's part of a bias or a record."""
        first_column = self.keys.start + (0 if self.call.packed else self.k_start)
        return full[self.batch, :, self.rows].narrow(-1, first_column, len(self.keys))

    def indices(self) -> tuple[torch.Tensor, ...]:
        """b, h, i and j, which broadcast against the scores."""
        spans = range(self.sequence, self.sequence + 1), range(self.call.q.shape[1]), self.queries, self.keys
        b, h, i, j = (torch.arange(span.start, span.stop, device=self.call.q.device) for span in spans)
        return b[:, None, None], h[:, None, None], i[None, :, None], j[None, None, :]

    def distances(self) -> torch.Tensor:
        """How far each key is ahead of each query's diagonal."""
        _, _, i, j = self.indices()
        return j - (i + self.shift)

    def in_band(self) -> torch.Tensor:
        ahead, left, right = self.distances(), self.call.left, self.call.right
        return (ahead >= (-math.inf if left is None else -left)) & (ahead <= (math.inf if right is None else right))


def load_queries(block: Block) -> torch.Tensor:
    """`[heads, queries, dim]`, in the dtype that the reference computes in."""
    call = block.call
    q = call.q[block.batch, :, block.rows].to(block.dtype, copy=True)
    if call.scales.q is not None:
        q *= call.scales.q[block.batch, :, block.rows].to(block.dtype)
    if call.hooks.query is None:
        return q
    changed = _run_twin(call, "query", q.shape, q, *block.indices()[:3])
    # It is rounded, as it is on its way into the tensor cores.
    return changed.to(torch.bfloat16 if call.q.itemsize == 1 else call.q.dtype).to(block.dtype)


def logits(block: Block, products: torch.Tensor) -> torch.Tensor:
    """From q·k to the softmax's input, which is −inf where a key is not visible."""
    call = block.call
    scores = call.scale * products
    if call.softcap is not None:
        scores = call.softcap * (scores / call.softcap).tanh()
    if call.bias is not None and call.bias.dtype != torch.bool:
        scores += _saturated(block.part_of(call.bias), scores.dtype)
    if call.alibi is not None:
        scores -= call.alibi[block.sequence, :, None, None].to(scores.dtype) * block.distances().abs()
    if call.hooks.score is not None:
        scores = _run_twin(call, "score", scores.shape, scores, *block.indices()).to(scores.dtype)
    return scores.where(_visible(block, scores.shape), -math.inf)


def drop(block: Block, weights: torch.Tensor) -> torch.Tensor:
    """The weights, unscaled, with the dropped ones at 0. This also writes the block's part of the record."""
    dropout = block.call.dropout
    if dropout is None:
        return weights
    b, h, _, _ = block.indices()
    drawn = random_bytes(int(dropout.seed), int(dropout.offset), b, h, block.queries, block.keys)
    if dropout.record is not None:
        record = block.part_of(dropout.record)
        record.copy_(drawn.where(block.in_band(), record))
    return weights.where(drawn <= dropout.threshold, 0)


def _visible(block: Block, shape: torch.Size) -> torch.Tensor:
    call, visible = block.call, block.in_band()
    if call.bias is not None and call.bias.dtype == torch.bool:
        visible = visible & block.part_of(call.bias)
    if call.hooks.mask is not None:
        visible = visible & _run_twin(call, "mask", shape, *block.indices()).bool()
    return visible


def _saturated(bias: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A cast under which what is finite stays so."""
    if bias.itemsize > dtype.itemsize:
        bias = bias.where(bias.isinf(), bias.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max))
    return bias.to(dtype)


def _run_twin(call: AttentionCall, hook: str, shape: torch.Size, *arguments: torch.Tensor) -> torch.Tensor:
    name, returned = f"the result of variant.{hook}", getattr(call.hooks, hook).twin(*arguments, *call.hooks.tensors)
    check_type(name, returned, (torch.Tensor, int, float), "a tensor")
    result = torch.as_tensor(returned, device=call.q.device)
    check_broadcasts(name, result.shape, shape, "the block's shape")
    return result.expand(shape)
