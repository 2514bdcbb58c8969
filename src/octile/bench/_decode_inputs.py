"""Queries over a KV cache as a benchmark's inputs: dense, in shuffled pages, and as plain PyTorch attends to them."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from octile import PagedCache, paged_attention
from octile.bench._attention import TOLERANCE, row_error
from octile.bench._scaling import Scaling

HEADS, KV_HEADS, DIM = 32, 8, 128
DTYPE = torch.bfloat16

_SAMPLED_QUERIES = 24
_EIGHT_BIT_TOLERANCE = 0.04  # a kernel may round Q and the probabilities too; losing one key in a hundred gives 0.2
_DTYPE_NAMES = {torch.bfloat16: "bf16", torch.int8: "int8", torch.float8_e4m3fn: "e4m3"}


@dataclass(frozen=True)
class Batch:
    """Each sequence's keys, of which the last `queries` have a query."""

    lengths: tuple[int, ...]
    queries: int = 1

    @property
    def starts(self) -> list[int]:
        return [0, *itertools.accumulate(self.lengths)]

    @property
    def operations(self) -> int:
        return round(4 * HEADS * DIM * self.queries * sum(length - self.queries / 2 for length in self.lengths))

    def __str__(self) -> str:
        runs = " + ".join(f"{len(list(run))}×{length}" for length, run in itertools.groupby(self.lengths))
        return runs if self.queries == 1 else f"{runs} q{self.queries}"


@dataclass(frozen=True)
class Storage:
    """A kind of paged cache. One of 8 bits has a scale for each token and head."""

    dtype: torch.dtype = DTYPE
    layouts: tuple[str, str] | None = None  # K's and V's; by default, those that `PagedCache.empty` picks
    page_size: int = 16
    side_by_side: bool = False  # as in vLLM: each row of one buffer is a key and its value

    @property
    def quantized(self) -> bool:
        return self.dtype.itemsize == 1

    @property
    def token_bytes(self) -> int:
        return 2 * KV_HEADS * (DIM * self.dtype.itemsize + self.quantized * torch.float32.itemsize)

    @property
    def tolerance(self) -> float:
        return _EIGHT_BIT_TOLERANCE if self.quantized else TOLERANCE

    def empty(self, pages: int, device: torch.device) -> PagedCache:
        if self.side_by_side:
            k, v = torch.zeros(pages, KV_HEADS, self.page_size, 2 * DIM, dtype=self.dtype, device=device).chunk(2, -1)
            scales = torch.zeros(2, KV_HEADS, pages * self.page_size, device=device) if self.quantized else (None, None)
            return PagedCache(k, v, k_layout="phsd", v_layout="phsd", k_scale=scales[0], v_scale=scales[1])
        sizes = pages, self.page_size, KV_HEADS, DIM
        if self.layouts is None:
            return PagedCache.empty(*sizes, dtype=self.dtype, device=device)
        k_layout, v_layout = self.layouts
        return PagedCache.empty(*sizes, dtype=self.dtype, device=device, k_layout=k_layout, v_layout=v_layout)

    def as_stored(self, x: torch.Tensor) -> torch.Tensor:
        """Return the fp32 values that the cache holds in place of `[tokens, H, D]`."""
        if self.quantized:
            return Scaling(self.dtype, "token").quantize(x[None]).dequantize()[0]
        return x.to(self.dtype).float()

    def __str__(self) -> str:
        layouts = ["side by side"] if self.side_by_side else dict.fromkeys(self.layouts or ())
        page_size = [] if self.page_size == Storage.page_size else [f"pages of {self.page_size}"]
        return " ".join([_DTYPE_NAMES[self.dtype], *layouts, *page_size])


BF16 = Storage()


class Inputs(NamedTuple):
    batch: Batch
    q: torch.Tensor  # [B, queries, H, D]
    k: torch.Tensor  # [tokens, H, D], one sequence after another
    v: torch.Tensor

    def dense(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return K and V as `[B, S, H, D]`, where the lengths are equal."""
        return self.k.unflatten(0, (len(self.q), -1)), self.v.unflatten(0, (len(self.q), -1))


class Paged(NamedTuple):
    cache: PagedCache
    table: torch.Tensor
    lengths: torch.Tensor
    slots: torch.Tensor  # of each token

    def attend(self, q: torch.Tensor, backend: str | None = None) -> torch.Tensor:
        out: torch.Tensor = paged_attention(q, self.cache, self.table, self.lengths, causal=True, backend=backend)
        return out


def random_inputs(batch: Batch, device: torch.device) -> Inputs:
    q = torch.randn(len(batch.lengths), batch.queries, HEADS, DIM, dtype=DTYPE, device=device)
    k, v = torch.randn(2, sum(batch.lengths), KV_HEADS, DIM, dtype=DTYPE, device=device)
    return Inputs(batch, q, k, v)


def shuffled_pages(batch: Batch, storage: Storage, device: torch.device) -> Paged:
    """Return an empty cache with just enough pages, which are dealt to the sequences at random."""
    lengths = torch.tensor(batch.lengths, dtype=torch.int32, device=device)
    positions = torch.arange(max(batch.lengths), dtype=torch.int32, device=device)
    used = positions[:: storage.page_size] < lengths[:, None]
    pages = sum(-(-length // storage.page_size) for length in batch.lengths)
    order = torch.randperm(pages, dtype=torch.int32, device=device)
    table = torch.zeros_like(used, dtype=torch.int32).masked_scatter_(used, order)
    slots = table[:, positions // storage.page_size] * storage.page_size + positions % storage.page_size
    present = torch.cat([row[:length] for row, length in zip(slots, batch.lengths, strict=True)])
    return Paged(storage.empty(pages, device), table, lengths, present)


def written(inputs: Inputs, storage: Storage) -> Paged:
    paged = shuffled_pages(inputs.batch, storage, inputs.q.device)
    paged.cache.write(inputs.k, inputs.v, paged.slots)
    return paged


def sampled_error(inputs: Inputs, storage: Storage, out: torch.Tensor) -> float:
    """Return the largest relative error of one head's row, in the first, the middle and the last sequence."""
    batch, device = inputs.batch, out.device
    rows = torch.linspace(0, batch.queries - 1, min(batch.queries, _SAMPLED_QUERIES), device=device).round().long()
    errors = []
    for sequence in {0, len(out) // 2, len(out) - 1}:
        start, end = batch.starts[sequence : sequence + 2]
        k, v = (storage.as_stored(x[start:end]) for x in (inputs.k, inputs.v))
        q = inputs.q[sequence, rows].float().unflatten(1, (KV_HEADS, -1))
        ahead = torch.arange(len(k), device=device) > (rows + len(k) - batch.queries)[:, None]
        scores = torch.einsum("ihgd,jhd->hgij", q, k).masked_fill_(ahead, -torch.inf) * DIM**-0.5
        expected = torch.einsum("hgij,jhd->ihgd", scores.softmax(-1), v).flatten(1, 2)
        errors.append(row_error(out[sequence, rows], expected))
    return torch.stack(errors).max().item()
