"""The decode suite: queries of 32 heads over a cache of 8 heads of 128, in shuffled pages.

Every contender in a case is credited with the bytes of our cache, so a ratio is one of times.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from octile import PagedCache, Rotary, attention, paged_attention
from octile.bench.harness.attention import TOLERANCE
from octile.bench.harness.numerics import Scaling, row_error
from octile.bench.harness.steps import Request, Step
from octile.bench.harness.suite import Case, Check, Contender, Group, Suite, Trial, Unit
from octile.bench.peers import vllm

HEADS, KV_HEADS, DIM = 32, 8, 128
DTYPE = torch.bfloat16

_ROTARY_BASE = 10_000
_PEER_BACKEND = SDPBackend.CUDNN_ATTENTION
_SAMPLED_QUERIES = 24
_EIGHT_BIT_TOLERANCE = 0.04  # a kernel may round Q and the probabilities too; losing one key in a hundred gives 0.2
_DTYPE_NAMES = {torch.bfloat16: "bf16", torch.int8: "int8", torch.float8_e4m3fn: "e4m3"}


@dataclass(frozen=True)
class Batch:
    """The KV length of each sequence, whose last `queries` tokens are the queries."""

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
    """Return an empty cache with just enough pages, which are assigned to the sequences at random."""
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


def _random_rotary(tokens: int, device: torch.device) -> Rotary:
    positions = torch.randperm(tokens, dtype=torch.int32, device=device)
    frequencies = _ROTARY_BASE ** -(torch.arange(0, DIM, 2, device=device) / DIM)
    angles = torch.arange(tokens, device=device)[:, None] * frequencies
    return Rotary(angles.cos(), angles.sin(), positions)


def _rotated(x: torch.Tensor, rotary: Rotary) -> torch.Tensor:
    cos, sin = (table[rotary.positions][:, None] for table in (rotary.cos, rotary.sin))
    first, second = x.float().chunk(2, -1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)


def write_case(storage: Storage, tokens: int = 8_192) -> Case:
    """Return the case that writes one sequence. Its check reads the cache back through attention."""
    q_bytes, table_bytes = HEADS * DIM * DTYPE.itemsize, DIM * torch.float32.itemsize
    input_bytes = tokens * (q_bytes + BF16.token_bytes + table_bytes)
    work = input_bytes + tokens * (q_bytes + storage.token_bytes)

    def prepare(device: torch.device) -> Trial:
        batch, probe, k, v = random_inputs(Batch((tokens,)), device)
        q = torch.randn(tokens, HEADS, DIM, dtype=DTYPE, device=device)
        paged, rotary = shuffled_pages(batch, storage, device), _random_rotary(tokens, device)

        def write() -> None:
            paged.cache.write(k, v, paged.slots, rotary=rotary, q=q)

        def error(_: None) -> float:
            expected_q = _rotated(q, rotary)  # each call turns Q further, so the check makes a call of its own
            write()
            cache_error = sampled_error(Inputs(batch, probe, _rotated(k, rotary), v), storage, paged.attend(probe))
            return row_error(q, expected_q).item() + cache_error

        source = torch.randn(work // (2 * DTYPE.itemsize), dtype=DTYPE, device=device)  # moves as many bytes
        peers = {"torch.mul": functools.partial(torch.mul, source, 2, out=torch.empty_like(source))}
        return Trial(write, peers, error, dict.fromkeys(peers, lambda _: 0.0))

    return Case(f"{tokens} tokens {storage}", work, input_bytes, storage.tolerance, prepare)


_Entry = tuple[Contender, Check]
_Ours = Callable[[Inputs, Storage], _Entry]
_Peers = Callable[[Inputs, Storage], dict[str, _Entry]]


def _paged(inputs: Inputs, storage: Storage, backend: str | None = None) -> _Entry:
    call = functools.partial(written(inputs, storage).attend, inputs.q, backend)
    return call, functools.partial(sampled_error, inputs, storage)


def _dense(inputs: Inputs, _: Storage) -> _Entry:
    call = functools.partial(attention, inputs.q, *inputs.dense(), causal=True)
    return call, functools.partial(sampled_error, inputs, BF16)


def _in_cudnn(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(_PEER_BACKEND):
        return scaled_dot_product_attention(q.transpose(1, 2), k, v, enable_gqa=True).transpose(1, 2)


def _cudnn(inputs: Inputs, _: Storage) -> dict[str, _Entry]:
    k, v = (x.transpose(1, 2) for x in inputs.dense())
    caches = {"cuDNN bshd": (k, v), "cuDNN bhsd": (k.contiguous(), v.contiguous())}
    check = functools.partial(sampled_error, inputs, BF16)
    return {name: (functools.partial(_in_cudnn, inputs.q, *cache), check) for name, cache in caches.items()}


def _even_batch(inputs: Inputs, storage: Storage) -> dict[str, _Entry]:
    sequences = len(inputs.q)
    return {"even batch": _paged(inputs._replace(batch=Batch((len(inputs.k) // sequences,) * sequences)), storage)}


def _one_query(inputs: Inputs, storage: Storage) -> dict[str, _Entry]:
    last = inputs._replace(batch=Batch(inputs.batch.lengths), q=inputs.q[:, -1:].contiguous())
    return {"one query": _paged(last, storage)}


def _dense_prefill(inputs: Inputs, storage: Storage) -> dict[str, _Entry]:
    return {"dense bf16": _dense(inputs, storage)}


def _case(batch: Batch, storage: Storage, peers: _Peers, ours: _Ours = _paged, unit: Unit = "GB/s") -> Case:
    def prepare(device: torch.device) -> Trial:
        inputs = random_inputs(batch, device)
        (call, check), others = ours(inputs, storage), peers(inputs, storage)
        calls, checks = {name: x[0] for name, x in others.items()}, {name: x[1] for name, x in others.items()}
        return Trial(call, calls, check, checks)

    cache_bytes = sum(batch.lengths) * storage.token_bytes
    work = cache_bytes if unit == "GB/s" else batch.operations
    return Case(f"{batch} {storage}", work, cache_bytes, storage.tolerance, prepare)


def _with_flash_attention(batch: Batch, storage: Storage) -> Case:
    """Return the case against cuDNN, with FlashAttention-3 too, over pages as wide as ours."""
    case = _case(batch, storage, _cudnn)
    requests = tuple(Request(batch.queries, length) for length in batch.lengths)
    step = Step(requests, HEADS, KV_HEADS, DIM, storage.page_size)

    def prepare(device: torch.device) -> Trial:
        return replace(case.prepare(device), optional_peers=vllm.paged_peers(step, storage.quantized, device))

    return replace(case, prepare=prepare)


def _standard_group(name: str, title: str, storage: Storage) -> Group:
    return Group(name, title, "GB/s", [_with_flash_attention(batch, storage) for batch in _STANDARD])


def _group(
    name: str,
    title: str,
    batches: Sequence[Batch],
    storages: Sequence[Storage],
    peers: _Peers = _cudnn,
    ours: _Ours = _paged,
    unit: Unit = "GB/s",
) -> Group:
    cases = [_case(batch, storage, peers, ours, unit) for storage in storages for batch in batches]
    return Group(name, title, unit, cases)


_INT8, _E4M3 = Storage(torch.int8), Storage(torch.float8_e4m3fn)
_ROWS = "pshd", "pshd"
_LAYOUTS = [
    storage
    for dtype in (torch.bfloat16, torch.int8)
    for storage in (
        Storage(dtype, _ROWS),
        Storage(dtype, ("phdsx", "phds")),
        Storage(dtype, side_by_side=True),
        Storage(dtype, _ROWS, page_size=1),
    )
]
_OTHER_CHUNK_STORAGES = [_INT8, _E4M3, Storage(layouts=_ROWS, page_size=1)]

_MIDDLE = Batch((4_096,) * 64)
_STANDARD = [Batch((131_072,)), _MIDDLE, Batch((1_024,) * 256)]
_RAGGED = [Batch((1_024,) * 32 + (65_536,) + (1_024,) * 31)]
_SPECULATIVE = [Batch(_MIDDLE.lengths, queries) for queries in (4, 16)]
_CHUNK = [Batch((16_384,), queries=2_048)]

_chunks = functools.partial(_group, batches=_CHUNK, peers=_dense_prefill, unit="TFLOP/s")
_portable = functools.partial(_paged, backend="portable")

SUITE = Suite(
    "decode",
    "Race attention over a paged cache against vLLM's FlashAttention-3, and cuDNN on a dense bf16 cache.",
    [
        _standard_group("bf16", "bf16 pages", BF16),
        _standard_group("int8", "int8 pages, scaled per token", _INT8),
        _standard_group("fp8", "e4m3 pages, scaled per token", _E4M3),
        _group("ragged", "One long sequence among short ones", _RAGGED, [BF16, _INT8], _even_batch),
        _chunks("chunk", "A chunk of prefill over bf16 pages", storages=[BF16]),
        _chunks("chunk-other", "A chunk of prefill over other caches", storages=_OTHER_CHUNK_STORAGES),
        _group("layouts", "Other engines' layouts", [_MIDDLE], _LAYOUTS),
        _group("speculative", "Several queries in each sequence", _SPECULATIVE, [BF16, _INT8], _one_query),
        _group("dense", "attention on a dense cache", _STANDARD, [BF16], ours=_dense),
        _group("portable", "The portable kernel", _STANDARD, [BF16, _INT8], ours=_portable),
        Group("write", "cache.write, rotating Q and K", "GB/s", [write_case(x) for x in (BF16, _INT8, _E4M3)]),
    ],
)
