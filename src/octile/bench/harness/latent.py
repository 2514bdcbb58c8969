"""Attention over a latent cache as a benchmark case: DeepSeek's rows of 576, in shuffled pages of 64."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from octile import LatentCache, paged_attention
from octile.bench.harness.attention import TOLERANCE
from octile.bench.harness.numerics import row_error
from octile.bench.harness.suite import Case, Peer, Trial, Unit, bound
from octile.runtime.kernel import short_name

DIM, V_DIM, PAGE = 576, 512, 64
SCALE = 192**-0.5  # DeepSeek's heads have that size before absorption
DTYPE = torch.bfloat16

_EIGHT_BIT_ROW_BYTES = 656
_SAMPLED_QUERIES = 4


class Shape(NamedTuple):
    """Each sequence's last `queries` tokens are its queries. With `top`, each sees only so many random keys."""

    batch: int
    length: int
    heads: int
    queries: int = 1
    top: int | None = None
    dtype: torch.dtype = DTYPE

    def __str__(self) -> str:
        queries = f" q{self.queries}" * (self.queries > 1) + f" top {self.top}" * (self.top is not None)
        return f"{self.batch}×{self.length}{queries}, {self.heads} heads, {short_name(self.dtype)}"


@dataclass(frozen=True, eq=False)
class Inputs:
    shape: Shape
    q: torch.Tensor  # [batch, queries, heads, DIM]
    cache: LatentCache
    table: torch.Tensor
    lengths: torch.Tensor
    indices: torch.Tensor | None  # [batch, queries, top]

    @functools.cached_property
    def pages(self) -> torch.Tensor:
        """The cache's real values in bf16, as `[pages, PAGE, DIM]`."""
        kv, scale, rope = self.cache.kv, self.cache.scale, self.cache.rope
        if not isinstance(scale, torch.Tensor) or rope is None:
            return kv
        values = (kv.float().unflatten(2, (scale.shape[2], -1)) * scale[..., None]).flatten(2)
        return torch.cat((values.to(DTYPE), rope), 2)

    def attend(self, backend: str | None = None) -> torch.Tensor:
        arguments, causal = (self.q, self.cache, self.table, self.lengths), self.indices is None
        return paged_attention(*arguments, scale=SCALE, causal=causal, indices=self.indices, backend=backend)

    def error(self, out: torch.Tensor) -> float:
        """Return the largest relative error of a head, among a few queries of the first and the last sequence."""
        batch, length, _, queries, *_ = self.shape
        errors = []
        for sequence in {0, batch - 1}:
            rows = self.pages[self.table[sequence]].flatten(0, 1)
            for query in {*range(0, queries, -(-queries // _SAMPLED_QUERIES)), queries - 1}:
                seen = slice(length - queries + query + 1) if self.indices is None else self.indices[sequence, query]
                keys = rows[seen].float()
                expected = (self.q[sequence, query].float() @ keys.T * SCALE).softmax(1) @ keys[:, :V_DIM]
                errors.append(row_error(out[sequence, query], expected))
        return float(torch.stack(errors).max())


OptionalPeers = Mapping[str, Callable[[Inputs], Peer]]
_PORTABLE: OptionalPeers = {"Octile portable": lambda inputs: Peer(functools.partial(inputs.attend, "portable"))}


def random_inputs(shape: Shape, device: torch.device) -> Inputs:
    batch, length, heads, queries, top, dtype = shape
    pages = batch * -(-length // PAGE)
    cache = LatentCache.empty(pages, PAGE, dtype=dtype, device=device)
    cache.write(torch.randn(pages * PAGE, DIM, dtype=DTYPE, device=device), torch.arange(pages * PAGE, device=device))
    table = torch.randperm(pages, dtype=torch.int32, device=device).view(batch, -1)
    indices = None if top is None else torch.rand(batch, queries, length, device=device).topk(top)[1].int()
    q = torch.randn(batch, queries, heads, DIM, dtype=DTYPE, device=device)
    return Inputs(shape, q, cache, table, torch.full((batch,), length, dtype=torch.int32, device=device), indices)


def latent_case(shape: Shape, unit: Unit, peers: OptionalPeers) -> Case:
    """Return the case that races `paged_attention`. In GB/s, every contender is credited with our cache's bytes."""

    def prepare(device: torch.device) -> Trial:
        inputs = random_inputs(shape, device)
        others = bound(peers, inputs), bound(_PORTABLE, inputs)
        return Trial(inputs.attend, {}, inputs.error, optional_peers=others[0], fallback_peers=others[1])

    keys = shape.top or shape.length - (shape.queries - 1) / 2
    operations = 2 * (DIM + V_DIM) * shape.batch * shape.queries * shape.heads * keys
    cache_bytes = shape.batch * shape.length * (DIM * DTYPE.itemsize if shape.dtype == DTYPE else _EIGHT_BIT_ROW_BYTES)
    input_bytes = cache_bytes + shape.batch * shape.queries * shape.heads * DIM * DTYPE.itemsize
    return Case(str(shape), cache_bytes if unit == "GB/s" else operations, input_bytes, TOLERANCE, prepare)
