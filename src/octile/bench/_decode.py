"""The decode suite: queries of 32 heads over a cache of 8 heads of 128, in shuffled pages.

Every contender in a case is credited with the bytes of our cache, so a ratio is one of times.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from octile import attention
from octile.bench._decode_inputs import BF16, Batch, Inputs, Storage, random_inputs, sampled_error, written
from octile.bench._decode_write import write_case
from octile.bench._suite import Case, Check, Contender, Group, Suite, Trial, Unit

_PEER_BACKEND = SDPBackend.CUDNN_ATTENTION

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
    "Race attention over a paged cache against cuDNN on a dense bf16 one.",
    [
        _group("bf16", "bf16 pages", _STANDARD, [BF16]),
        _group("int8", "int8 pages, scaled per token", _STANDARD, [_INT8]),
        _group("fp8", "e4m3 pages, scaled per token", _STANDARD, [_E4M3]),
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
