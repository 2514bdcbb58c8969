"""What attention's options do to one block of scores, `[heads, queries, keys]`."""

import math
from typing import Literal, NamedTuple

import torch

from octile.kernels.attention.arguments import KEY_PAGE, MEAN_KEYS, AttentionArgs
from octile.operands.checks import check_broadcasts, check_type
from octile.operands.latent_tensors import LatentTensors
from octile.operands.scale_grid import count_blocks
from octile.ops.attention.philox import random_bytes
from octile.ops.core.reference import encode, hadamard, round_rows


class Block(NamedTuple):
    """Some queries and keys of one sequence, counted from its start."""

    args: AttentionArgs
    sequence: int
    q_start: int
    k_start: int
    k_length: int
    shift: int  # query i is level with key i + shift
    queries: range
    keys: range
    named: torch.Tensor | None = None  # with `indices`, the positions that one query sees, into which `keys` counts
    listed: torch.Tensor | None = None  # [heads, 1, 1], with `blocks`: which heads see these keys

    @property
    def batch(self) -> int:
        return 0 if self.args.packed else self.sequence

    @property
    def dtype(self) -> torch.dtype:
        """The one that the reference computes in."""
        return torch.float64 if torch.float64 in (self.args.q.dtype, self.args.v.dtype) else torch.float32

    @property
    def rows(self) -> slice:
        """Those of q that hold the queries."""
        return slice(self.q_start + self.queries.start, self.q_start + self.queries.stop)

    @property
    def positions(self) -> torch.Tensor:
        """Those of the keys in their sequence."""
        if self.named is not None:
            return self.named[self.keys.start : self.keys.stop]
        return torch.arange(self.keys.start, self.keys.stop, device=self.args.q.device)

    def key_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        """The block's part of k, of v or of their scales."""
        batch = self.batch // (self.args.q.shape[0] // tensor.shape[0])
        return tensor[batch, :, self.k_start + self.keys.start : self.k_start + self.keys.stop]

    def read(self, name: Literal["k", "v"], dtype: torch.dtype) -> torch.Tensor:
        """The block's keys or values as they are stored, `[kv_heads, keys, dim]`."""
        if (pages := self.args.pages) is None:
            return self.key_rows(getattr(self.args, name)).to(dtype)
        return _gather(getattr(pages, name), pages.table[self.sequence], self.positions, dtype)

    def real_values(self, name: Literal["k", "v"]) -> torch.Tensor:
        """The same under the scales that are tensors."""
        if self.args.latent is not None:
            return _latent_rows(self, self.args.latent)[..., : getattr(self.args, name).shape[3]]
        stored, pages = self.read(name, self.dtype), self.args.pages
        if pages is not None and (scale := getattr(pages, f"{name}_scale")) is not None:
            return stored * _gather(scale[:, :, None, :, None], pages.table[self.sequence], self.positions, self.dtype)
        scale = getattr(self.args.scales, name)
        return stored if scale is None else stored * self.key_rows(scale).to(self.dtype)

    def part_of(self, full: torch.Tensor) -> torch.Tensor:
        """The block's part of a bias or a record."""
        first_column = self.keys.start + (0 if self.args.packed else self.k_start)
        return full[self.batch, :, self.rows].narrow(-1, first_column, len(self.keys))

    def indices(self) -> tuple[torch.Tensor, ...]:
        """b, h, i and j, which broadcast against the scores."""
        spans = range(self.sequence, self.sequence + 1), range(self.args.q.shape[1]), self.queries
        b, h, i = (torch.arange(span.start, span.stop, device=self.args.q.device) for span in spans)
        return b[:, None, None], h[:, None, None], i[None, :, None], self.positions[None, None, :]

    def distances(self) -> torch.Tensor:
        """How far each key is ahead of each query's diagonal."""
        _, _, i, j = self.indices()
        return j - (i + self.shift)

    def in_band(self) -> torch.Tensor:
        ahead, left, right = self.distances(), self.args.left, self.args.right
        return (ahead >= (-math.inf if left is None else -left)) & (ahead <= (math.inf if right is None else right))


def load_queries(block: Block) -> torch.Tensor:
    """`[heads, queries, dim]`, in the dtype that the reference computes in."""
    args = block.args
    q = args.q[block.batch, :, block.rows].to(block.dtype, copy=True)
    if args.scales.q is not None:
        q *= args.scales.q[block.batch, :, block.rows].to(block.dtype)
    if args.hooks.query is None:
        return q
    changed = _run_hook(args, "query", q.shape, q, *block.indices()[:3])
    # It is rounded, as it is on its way into the tensor cores.
    return changed.to(torch.bfloat16 if args.q.itemsize == 1 else args.q.dtype).to(block.dtype)


def logits(block: Block, products: torch.Tensor) -> torch.Tensor:
    """From q·k to the softmax's input, which is −inf where a key is not visible."""
    args = block.args
    scores = args.scale * products
    if args.scores.softcap is not None:
        scores = args.scores.softcap * (scores / args.scores.softcap).tanh()
    if args.scores.bias is not None and args.scores.bias.dtype != torch.bool:
        scores += _saturated(block.part_of(args.scores.bias), scores.dtype)
    if args.scores.alibi is not None:
        scores -= args.scores.alibi[block.sequence, :, None, None].to(scores.dtype) * block.distances().abs()
    if args.hooks.score is not None:
        scores = _run_hook(args, "score", scores.shape, scores, *block.indices()).to(scores.dtype)
    return scores.where(_visible(block, scores.shape), -math.inf)


def logits_derivative(args: AttentionArgs, products: torch.Tensor) -> torch.Tensor | float:
    """That of `logits` by q·k, where a key is visible. Only the scale and the soft cap act on q·k."""
    if args.scores.softcap is None:
        return args.scale
    return args.scale * (1 - (args.scale * products / args.scores.softcap).tanh().square())


def drop(block: Block, weights: torch.Tensor) -> torch.Tensor:
    """The weights, unscaled, with the dropped ones at 0. This also writes the block's part of the record."""
    dropout = block.args.dropout
    if dropout is None:
        return weights
    b, h, _, _ = block.indices()
    drawn = random_bytes(int(dropout.seed), int(dropout.offset), b, h, block.queries, block.keys)
    if dropout.record is not None:
        record = block.part_of(dropout.record)
        record.copy_(drawn.where(block.in_band(), record))
    return weights.where(drawn <= dropout.threshold, 0)


def _visible(block: Block, shape: torch.Size) -> torch.Tensor:
    args, visible = block.args, block.in_band()
    if args.scores.bias is not None and args.scores.bias.dtype == torch.bool:
        visible = visible & block.part_of(args.scores.bias)
    if block.listed is not None:
        visible = visible & block.listed
    if args.scores.tree is not None:
        visible = visible & _in_tree(block, args.scores.tree)
    if args.hooks.mask is not None:
        visible = visible & _run_hook(args, "mask", shape, *block.indices()).bool()
    return visible


def _in_tree(block: Block, tree: torch.Tensor) -> torch.Tensor:
    """`[queries, keys]`. A draft for which the tree has no column is hidden, since on a GPU nothing has checked."""
    rows = tree[block.batch, block.rows if block.args.packed else slice(block.queries.start, block.queries.stop)]
    padded = torch.cat([rows.new_ones(len(rows), 1), rows, rows.new_zeros(len(rows), 1)], 1)
    drafts = block.indices()[3].flatten() - block.shift
    return padded[:, drafts.clamp(-1, rows.shape[1]) + 1]


def _saturated(bias: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A cast under which what is finite stays so."""
    if bias.itemsize > dtype.itemsize:
        bias = bias.where(bias.isinf(), bias.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max))
    return bias.to(dtype)


def _run_hook(args: AttentionArgs, hook: str, shape: torch.Size, *arguments: torch.Tensor) -> torch.Tensor:
    name, returned = f"the result of variant.{hook}", getattr(args.hooks, hook).twin(*arguments, *args.hooks.tensors)
    check_type(name, returned, (torch.Tensor, int, float), "a tensor")
    result = torch.as_tensor(returned, device=args.q.device)
    check_broadcasts(name, result.shape, shape, "the block's shape")
    return result.expand(shape)


def _gather(paged: torch.Tensor, ids: torch.Tensor, positions: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`[heads, keys, dim]`, from `[pages, heads, panels, page size, dim / panels]` and the sequence's page ids.

    No other slot is touched. A page that does not exist reads as zeros.
    """
    count, _, _, page_size, _ = paged.shape
    pages = ids[positions // page_size].long()
    nearest = pages.clamp(0, count - 1)
    tokens = paged[nearest, :, :, positions % page_size].flatten(2).to(dtype)
    return tokens.masked_fill((pages != nearest)[:, None, None], 0).transpose(0, 1)


def _latent_rows(block: Block, cache: LatentTensors) -> torch.Tensor:
    """The real values of the block's rows, `[1, keys, dim]`."""
    assert block.args.pages is not None
    ids = block.args.pages.table[block.sequence]

    def gathered(part: torch.Tensor) -> torch.Tensor:
        return _gather(part[:, None, None], ids, block.positions, block.dtype)

    rows = gathered(cache.kv)
    if (scales := cache.group_scales) is not None:
        rows = rows * gathered(scales).repeat_interleave(rows.shape[2] // scales.shape[2], 2)
    elif cache.scale is not None:
        rows = rows * torch.as_tensor(cache.scale, dtype=block.dtype, device=rows.device)
    return rows if cache.rope is None else torch.cat([rows, gathered(cache.rope)], 2)


def _first_seen(block: Block) -> int:
    """By the first query of the block's sequence."""
    return 0 if block.args.left is None else min(max(block.shift - block.args.left, 0), block.k_length)


def key_mean(block: Block) -> torch.Tensor | None:
    """`[kv_heads, 1, dim]`, from a sample of the keys of the block's sequence, if the call takes it out of K."""
    args = block.args
    if not args.centers_keys:
        return None
    keys = block._replace(keys=range(_first_seen(block), block.k_length)).key_rows(args.k)
    sample = keys[:, :: max(count_blocks(keys.shape[1], MEAN_KEYS), 1)].float()
    return sample.nan_to_num(0, 0, 0).sum(1, keepdim=True) / max(sample.shape[1], 1)


def transformed(args: AttentionArgs, heads: torch.Tensor) -> torch.Tensor:
    return hadamard(heads) if args.hadamard else heads


def as_computed(args: AttentionArgs, rows: torch.Tensor) -> torch.Tensor:
    """Rows of Q or K as they enter their product."""
    return rows if args.compute is None else round_rows(rows, args.compute)


def load_keys(block: Block, mean: torch.Tensor | None) -> torch.Tensor:
    args = block.args
    if args.pages_keys:
        return _rounded_by_page(block, mean)
    keys = block.real_values("k")
    return keys if args.compute is None else as_computed(args, transformed(args, keys))


def _rounded_by_page(block: Block, mean: torch.Tensor | None) -> torch.Tensor:
    """Pages are laid from the first key that the sequence sees, so a block may begin and end inside one."""
    begin = block.keys.start - (block.keys.start - _first_seen(block)) % KEY_PAGE
    end = min(begin + count_blocks(block.keys.stop - begin, KEY_PAGE) * KEY_PAGE, block.k_length)
    keys = block._replace(keys=range(begin, end)).key_rows(block.args.k).to(block.dtype)
    pages = transformed(block.args, keys if mean is None else keys - mean).split(KEY_PAGE, 1)
    rounded = torch.cat([as_computed(block.args, page.flatten(1)).view(page.shape) for page in pages], 1)
    return rounded[:, block.keys.start - begin : block.keys.stop - begin]


def probability_codes(args: AttentionArgs, weights: torch.Tensor) -> torch.Tensor:
    """Weights in units of `probs_scale`, rounded to V's dtype."""
    assert args.probs_scale is not None
    return encode(weights / args.probs_scale, args.v.dtype).to(weights.dtype)
