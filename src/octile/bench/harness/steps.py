"""One step of a server, as a layer's attention sees it: its sizes, its random inputs and its check."""

import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from octile.bench.harness.numerics import row_error
from octile.bench.harness.suite import Check

DTYPE = torch.bfloat16

MOST_SEQUENCES, MOST_TOKENS, MOST_KEYS = 256, 8_192, 131_072
MOST_BYTES, MOST_OPERATIONS = 2**31, 10**12  # either takes a Hopper card a millisecond or two

_MOST_DRAFTS = 16
_GROUPS = 1, 2, 3, 4, 5, 6, 7, 8, 12, 16  # query heads for each KV head
_SAMPLED_QUERIES = 16

Rounding = Callable[[torch.Tensor], torch.Tensor]  # the fp32 values that a contender holds for `[tokens, H, D]`


class Request(NamedTuple):
    queries: int
    keys: int  # the new tokens included


@dataclass(frozen=True)
class Step:
    """The sequences of one causal call, and the layer that they pass through."""

    requests: tuple[Request, ...]
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    page_size: int = 16
    window: int | None = None  # how many keys a query sees, its own included

    @property
    def starts(self) -> list[int]:
        return [0, *itertools.accumulate(request.queries for request in self.requests)]

    @property
    def most_queries(self) -> int:
        return max(request.queries for request in self.requests)

    @property
    def most_keys(self) -> int:
        return max(request.keys for request in self.requests)

    @property
    def band(self) -> tuple[int, int] | None:
        """The window as kernels take it."""
        return None if self.window is None else (self.window - 1, 0)

    def first_key(self, request: Request) -> int:
        """The earliest one that any of its queries sees."""
        return 0 if self.window is None else max(0, request.keys - request.queries + 1 - self.window)

    def live_pages(self, request: Request) -> range:
        """The columns of the page table that hold a visible key. A server has freed the earlier ones."""
        return range(self.first_key(request) // self.page_size, -(-request.keys // self.page_size))

    @functools.cached_property
    def cache_values(self) -> int:
        """How many numbers of K and V the call has to read."""
        return 2 * self.kv_heads * self.dim * sum(request.keys - self.first_key(request) for request in self.requests)

    @functools.cached_property
    def operations(self) -> int:
        return 4 * self.heads * self.dim * sum(self._scores(k) - self._scores(k - q) for q, k in self.requests)

    def _scores(self, length: int) -> int:
        widest = min(self.window or length, length)
        return length * widest - widest * (widest - 1) // 2

    def __str__(self) -> str:
        queries, keys = (_span(sizes) for sizes in zip(*self.requests, strict=True))
        layer = f"h{self.heads}/{self.kv_heads} d{self.dim} p{self.page_size}"
        return f"{len(self.requests)}×{queries}/{keys} {layer}" + (f" w{self.window}" if self.window else "")


def _span(sizes: tuple[int, ...]) -> str:
    return "–".join(map(str, sorted({min(sizes), max(sizes)})))


def random_steps(count: int, seed: int) -> Iterator[tuple[str, Step]]:
    """Yield steps of each kind in turn, with the kind's name."""
    rng = random.Random(seed)
    for name, draw in itertools.islice(itertools.cycle(_KINDS.items()), count):
        kv_heads, group = rng.choice((1, 2, 4, 8)), rng.choice(_GROUPS)
        layer = kv_heads * group, kv_heads, rng.choice((64, 128, 256)), rng.choice((16, 64))
        window = rng.choice((128, 1_024, 4_096)) if rng.random() < 1 / 3 else None
        # Only the sequences are drawn again, so that the limits do not make large layers rare.
        while not _is_within_limits(step := Step(tuple(draw(rng)), *layer, window)):
            pass
        yield name, step


def _is_within_limits(step: Step) -> bool:
    return (
        len(step.requests) <= MOST_SEQUENCES
        and step.starts[-1] <= MOST_TOKENS
        and step.cache_values * DTYPE.itemsize <= MOST_BYTES
        and step.operations <= MOST_OPERATIONS
    )


def _log_uniform(rng: random.Random, least: int, most: int) -> int:
    return min(most, int(least * math.pow((most + 1) / least, rng.random())))


def _after_prefixes(rng: random.Random, queries: list[int], least_ceiling: int = 1_024) -> list[Request]:
    """The sequences of one workload have lengths of one order, so they share a ceiling."""
    ceiling = _log_uniform(rng, least_ceiling, MOST_KEYS)
    return [Request(new, min(MOST_KEYS, new + _log_uniform(rng, ceiling // 8, ceiling))) for new in queries]


def _decodes(rng: random.Random, queries: int = 1) -> list[Request]:
    return _after_prefixes(rng, [queries] * _log_uniform(rng, 1, MOST_SEQUENCES))


def _drafts(rng: random.Random) -> list[Request]:
    return _decodes(rng, _log_uniform(rng, 2, _MOST_DRAFTS))


def _turns(rng: random.Random) -> list[Request]:
    queries = [_log_uniform(rng, _MOST_DRAFTS + 1, 256) for _ in range(_log_uniform(rng, 1, 32))]
    return _after_prefixes(rng, queries, least_ceiling=4_096)


def _chunks(rng: random.Random) -> list[Request]:
    queries = [_log_uniform(rng, 256, MOST_TOKENS) for _ in range(_log_uniform(rng, 1, 8))]
    return [rng.choice((later, Request(later.queries, later.queries))) for later in _after_prefixes(rng, queries)]


def _mixture(rng: random.Random) -> list[Request]:
    return rng.choice((_decodes, _drafts))(rng) + rng.choice((_turns, _chunks))(rng)


_KINDS: dict[str, Callable[[random.Random], list[Request]]] = {
    "decode": _decodes,
    "drafts": _drafts,
    "turns": _turns,
    "chunks": _chunks,
    "mixture": _mixture,
}


@dataclass(frozen=True)
class Inputs:
    """What every contender's cache is made from. Each table names pages of its own, as another layer's would."""

    step: Step
    q: torch.Tensor  # [tokens, H, D]
    kv: torch.Tensor  # [pages, page_size, H, 2 * D]: each key, and then its value
    starts: torch.Tensor
    lengths: torch.Tensor
    tables: list[torch.Tensor]


def random_inputs(step: Step, device: torch.device, copies: int = 1) -> Inputs:
    live = [step.live_pages(request) for request in step.requests]
    pages, width = copies * sum(map(len, live)), max(columns.stop for columns in live)
    integers = functools.partial(torch.tensor, dtype=torch.int32, device=device)
    q = torch.empty(step.starts[-1], step.heads, step.dim, dtype=DTYPE, device=device)
    kv = q.new_empty(pages, step.page_size, step.kv_heads, 2 * step.dim)
    tables = torch.zeros(copies, len(live), width, dtype=torch.int32, device=device)
    if device.type != "meta":  # arithmetic on meta tensors would take longer than planning does
        q.normal_()
        kv.normal_()
        first, stop = integers([[[columns.start] for columns in live], [[columns.stop] for columns in live]])
        column = torch.arange(width, device=device)
        tables.masked_scatter_((first <= column) & (column < stop), torch.randperm(pages, device=device).int())
    lengths = integers([request.keys for request in step.requests])
    aligned = [table.clone() for table in tables] if copies > 1 else [tables[0]]
    return Inputs(step, q, kv, integers(step.starts), lengths, aligned)


def sampled_check(
    inputs: Inputs, stored: Rounding, queried: Rounding = torch.Tensor.float, tree: torch.Tensor | None = None
) -> Check:
    """Return the check of a result on the first table: the largest relative error of one head's sampled row."""
    step = inputs.step
    queries, keys = zip(*step.requests, strict=True)
    sequences = {0, len(keys) - 1, queries.index(step.most_queries), keys.index(step.most_keys)}

    @functools.cache  # several contenders may share a check
    def reference() -> tuple[torch.Tensor, torch.Tensor]:
        rows, outs = zip(*(_sampled_rows(inputs, each, stored, queried, tree) for each in sequences), strict=True)
        return torch.cat(rows), torch.cat(outs)

    def error(out: torch.Tensor) -> float:
        rows, expected = reference()
        by_kv_head = out.reshape(len(inputs.q), step.kv_heads, -1, step.dim)
        return row_error(_outer_heads(by_kv_head)[rows], expected).item()

    return error


def _outer_heads(x: torch.Tensor, axis: int = 1) -> torch.Tensor:
    """Return a view of the first KV head and the last."""
    return x.movedim(axis, 0)[:: max(1, x.shape[axis] - 1)].movedim(0, axis)


def _sampled_rows(
    inputs: Inputs, sequence: int, stored: Rounding, queried: Rounding, tree: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return some of a sequence's tokens, from its first to its last, and their fp32 `[rows, KV heads, group, D]`."""
    step, device = inputs.step, inputs.q.device
    queries, keys = request = step.requests[sequence]
    picked = torch.linspace(0, queries - 1, min(queries, _SAMPLED_QUERIES), device=device).round().long()
    rows, positions = picked + step.starts[sequence], torch.arange(step.first_key(request), keys, device=device)
    pages = inputs.tables[0][sequence, positions // step.page_size]
    k, v = map(stored, _outer_heads(inputs.kv, 2)[pages, positions % step.page_size].chunk(2, -1))
    q = _outer_heads(queried(inputs.q[rows]).unflatten(1, (step.kv_heads, -1)))
    behind = (picked + keys - queries)[:, None] - positions
    hidden = (behind < 0) | (behind >= (step.window or keys))
    if tree is not None:
        hidden[:, -queries:] = ~tree[picked]
    scores = torch.einsum("ihgd,jhd->hgij", q * step.dim**-0.5, k).masked_fill_(hidden, -torch.inf)
    return rows, torch.einsum("hgij,jhd->ihgd", scores.softmax(-1), v)
