"""The serving suite: `paged_attention` on the steps that servers send, against vLLM's FlashAttention-3."""

import dataclasses
import functools
import random
from collections.abc import Callable, Iterable
from typing import Any

import torch

from octile import PagedCache, Sequences, paged_attention
from octile.bench.harness.steps import Inputs, Request, Rounding, Step, random_inputs, random_steps, sampled_check
from octile.bench.harness.suite import Case, Contender, Group, Suite, Trial
from octile.bench.peers import vllm
from octile.bench.suites.decode import BF16, Storage

STORAGES = {"bf16": BF16, "fp8": Storage(torch.float8_e4m3fn), "int8": Storage(torch.int8)}

_SEED = 0
_RANDOM_STEPS = 200
_RANDOM_HASTE = 12
_MOST_COPIES = 64  # the smallest steps would need thousands to outgrow the L2 cache

_Race = Callable[[Inputs, Storage], list[Trial]]  # one trial for each page table


def _written(inputs: Inputs, storage: Storage, **options: Any) -> PagedCache:
    step, device = inputs.step, inputs.q.device
    sizes = len(inputs.kv), step.page_size, step.kv_heads, step.dim
    cache = PagedCache.empty(*sizes, dtype=storage.dtype, device=device, **options)
    k, v = inputs.kv.flatten(end_dim=1).chunk(2, -1)
    cache.write(k, v, torch.arange(len(k), dtype=torch.int32, device=device))
    return cache


def _as_written(storage: Storage) -> Rounding:
    """A tie may round either way in `write`, and one fp8 code is 4% of a row that sees one key. So ask `write`."""

    def stored(x: torch.Tensor) -> torch.Tensor:
        cache = PagedCache.empty(1, *x.shape, dtype=storage.dtype, device=x.device)
        cache.write(x, x, torch.arange(len(x), dtype=torch.int32, device=x.device))
        assert isinstance(cache.k_scale, torch.Tensor)
        return (cache.k[0].float() * cache.k_scale[..., None]).transpose(0, 1)

    return stored if storage.dtype.is_floating_point and storage.quantized else storage.as_stored


def _calls(inputs: Inputs, q: torch.Tensor, cache: PagedCache, **options: Any) -> list[Contender]:
    attend = functools.partial(paged_attention, q, cache, window=inputs.step.band, **options)
    return [functools.partial(attend, table, inputs.lengths) for table in inputs.tables]


def _packed_calls(inputs: Inputs, cache: PagedCache) -> list[Contender]:
    q_seqs = Sequences(inputs.starts, max_length=inputs.step.most_queries)
    return _calls(inputs, inputs.q, cache, q_seqs=q_seqs, causal=True)


def _alone(inputs: Inputs, storage: Storage) -> list[Trial]:
    check = sampled_check(inputs, _as_written(storage))
    return [Trial(call, {}, check) for call in _packed_calls(inputs, _written(inputs, storage))]


def _against_flash_attention(inputs: Inputs, storage: Storage) -> list[Trial]:
    trials = _alone(inputs, storage)
    if vllm.obstacle():
        return trials
    if storage.quantized:
        dtype, check = vllm.FP8, sampled_check(inputs, vllm.as_fp8, vllm.as_fp8)
    else:
        dtype, check = storage.dtype, trials[0].error
    return [
        dataclasses.replace(trial, peers=peers, peer_errors=dict.fromkeys(peers, check))
        for trial, peers in zip(trials, vllm.flash_attention_3(inputs, dtype), strict=True)
    ]


def binary_tree(drafts: int) -> list[list[bool]]:
    """Return the mask in which each draft sees itself and its ancestors. Counting from 1, n's parent is n // 2."""
    nodes = range(1, drafts + 1)
    return [[any(node >> up == other for up in range(node.bit_length())) for other in nodes] for node in nodes]


def _tree_against_causal(inputs: Inputs, storage: Storage) -> list[Trial]:
    drafts, cache = inputs.step.most_queries, _written(inputs, storage)
    q, tree = inputs.q.unflatten(0, (-1, drafts)), torch.tensor(binary_tree(drafts), device=inputs.q.device)
    check, causal_check = (sampled_check(inputs, _as_written(storage), tree=mask) for mask in (tree, None))
    pairs = zip(_calls(inputs, q, cache, tree=tree), _calls(inputs, q, cache, causal=True), strict=True)
    return [Trial(ours, {"causal": causal}, check, {"causal": causal_check}) for ours, causal in pairs]


def _hadamard_against_plain(inputs: Inputs, storage: Storage) -> list[Trial]:
    check = sampled_check(inputs, BF16.as_stored)  # its codes round other values, so it is held to the unrounded ones
    pairs = zip(_packed_calls(inputs, _written(inputs, storage, hadamard=True)), _alone(inputs, storage), strict=True)
    return [Trial(ours, {"plain": plain.ours}, check, {"plain": plain.error}) for ours, plain in pairs]


def _case(name: str, step: Step, storage: Storage, race: _Race = _against_flash_attention, haste: float = 1) -> Case:
    def rotation(device: torch.device, copies: int) -> list[Trial]:
        return race(random_inputs(step, device, min(copies, _MOST_COPIES)), storage)

    has_vllm = race is _against_flash_attention
    return Case(
        name,
        step.operations,
        step.cache_values * storage.dtype.itemsize,
        storage.tolerance,
        prepare=lambda device: rotation(device, 1)[0],
        without_peers=(lambda device: _alone(random_inputs(step, device), storage)[0]) if has_vllm else None,
        rotation=rotation,
        peer_tolerance=vllm.FP8_TOLERANCE if has_vllm and storage.quantized else None,
        haste=haste,
    )


def _groups(name: str, title: str, steps: dict[str, Step], haste: float = 1) -> Iterable[Group]:
    for suffix, storage in STORAGES.items():
        cases = [_case(label, step, storage, haste=haste) for label, step in steps.items()]
        yield Group(f"{name}-{suffix}", f"{title}, over {storage} pages", "µs", cases, _missing_peer)


def _missing_peer() -> str | None:
    reason = vllm.obstacle()
    return reason and f"FlashAttention-3 is not raced, so only Octile's times follow: {reason}."


def _own_group(name: str, title: str, steps: dict[str, Step], storages: Iterable[Storage], race: _Race) -> Group:
    cases = [_case(f"{label} {each}", step, each, race) for each in storages for label, step in steps.items()]
    return Group(name, title, "µs", cases)


def _even(*shapes: tuple[int, int, int]) -> dict[str, Step]:
    return {f"{count}×{queries}/{keys}": Step((Request(queries, keys),) * count) for count, queries, keys in shapes}


def _chunk_among_decodes() -> Step:
    rng = random.Random(_SEED)
    lengths = [rng.randint(100, 3_900) for _ in range(60)]
    lengths += [4_000 - length for length in lengths]  # so that the mean is 2,000
    return Step((*(Request(1, length) for length in lengths), Request(1_900, 3_000)))


DECODE = _even((64, 1, 4_096), (32, 1, 512))
DRAFTS = _even(*((32, drafts, 4_096) for drafts in (2, 4, 8, 16)))
MIXED = _even((8, 1_024, 1_024), (1, 2_048, 16_384), (16, 64, 8_192), (4, 24, 32_768), (1, 64, 65_536))
MIXED["1×1900/3000 + 120 decodes"] = _chunk_among_decodes()
RANDOM = {f"#{n} {kind} {step}": step for n, (kind, step) in enumerate(random_steps(_RANDOM_STEPS, _SEED))}

SUITE = Suite(
    "serving",
    "Race attention over a paged cache against vLLM's FlashAttention-3, on the steps that servers send.",
    [
        *_groups("decode", "One new token", DECODE),
        *_groups("drafts", "2 to 16 drafts", DRAFTS),
        *_groups("mixed", "More than 16 new tokens, and mixed batches", MIXED),
        *_groups("random", "Random steps", RANDOM, _RANDOM_HASTE),
        _own_group("tree", "A tree of drafts", DRAFTS, STORAGES.values(), _tree_against_causal),
        _own_group("hadamard", "Decode with hadamard=True", DECODE, [STORAGES["int8"]], _hadamard_against_plain),
    ],
)
