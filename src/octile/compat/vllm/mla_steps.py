"""How one step of an MLA model is divided into calls. All layers share the result.

A batch is cut into three runs of sequences, any of which may be empty:

1. Those with few queries are *absorbed*: Q has taken in K's up-projection, and the decode kernel reads the cache.
2. Longer ones that need `indices` are absorbed too. They have a call of their own, so that the first run's keys can
   still be split.
3. The rest are *expanded*: their keys and values are projected up for each head, and a score then costs under a third.

vLLM sorts a batch so that short queries come first. Any other order gives the same result, more slowly.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, pairwise
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from octile.compat.vllm.steps import Limits, Step, sweep
from octile.kernels.attention.problem import FEW_QUERIES
from octile.operands.scale_grid import count_blocks
from octile.operands.sequences import Sequences

_SOME_SEQUENCES = 32  # under `indices`, the fewest and the most both miss the kernel that combines few splits


class Absorbed(NamedTuple):
    rows: slice  # of the step's Q
    step: Step
    splits: int | None


class Keys(NamedTuple):
    """Keys that are expanded at once."""

    pages: Tensor | None  # that hold them, or None if they are the queries' own tokens
    sequences: Sequences


class Expanded(NamedTuple):
    """Sequences whose keys can be expanded at once, or a single one whose keys take several turns."""

    rows: slice  # counted from the first that is not absorbed
    queries: Sequences
    keys: list[Keys]  # only the last hold any of the queries' own tokens


@dataclass(slots=True)
class LatentStep:
    """vLLM's attention metadata. Its layer gives the first `num_decode_tokens` rows to `forward_mqa`."""

    decode: list[Absorbed]
    expanded: list[Expanded]
    num_decode_tokens: int
    num_actual_tokens: int
    prefill: Any = None  # what a sparse layer of vLLM 0.36 needs before it calls `forward_mha`

    # vLLM's layer only checks that it has these.
    num_decodes: ClassVar = 0
    num_prefills: ClassVar = 0
    # A sparse layer of vLLM 0.26 calls `forward_mha` unless the first exceeds the second. `divide` has seen to that.
    prefill_max_seq_len: ClassVar = 0
    topk_tokens: ClassVar = 0
    shardq: ClassVar = None  # in vLLM 0.36, queries that are shared out among ranks


class Rules(NamedTuple):
    few_queries: int
    longest_expanded: float  # a sequence with more keys needs its `indices`
    page_size: int
    pages_at_once: int  # that may be expanded. They hold any one sequence's queries, however those lie in them


def all_absorbed(step: Step, rows: int) -> LatentStep:
    """This holds only vLLM's own buffers, so a CUDA graph can replay it."""
    return LatentStep([Absorbed(slice(rows), step, None)], [], rows, rows)


def divide(step: Step, starts: list[int], most_keys: list[int], rules: Rules) -> LatentStep:
    """Divide a step by the host's copies of its sizes, so that nothing waits for the device.

    Args:
        most_keys: Bounds on the lengths. While drafts are being verified, only the device knows the exact ones.
    """
    queries = [end - start for start, end in pairwise(starts)]
    most_keys = [keys if count else 0 for count, keys in zip(queries, most_keys, strict=True)]  # padding has neither
    short = next((b for b, count in enumerate(queries) if count > rules.few_queries), len(queries))
    absorbed = max([short, *(b + 1 for b, keys in enumerate(most_keys) if keys > rules.longest_expanded)])

    def part(first: int, end: int) -> Step:
        own = step.queries.starts[first : end + 1]  # type: ignore[index]
        sequences = Sequences(own - starts[first] if first else own, max_length=max(queries[first:end]))
        return Step(sequences, step.page_table[first:end], step.lengths[first:end], step.causal)

    decode = [
        Absorbed(slice(starts[first], starts[end]), part(first, end), splits)
        for first, end, splits in ((0, short, None), (short, absorbed, 1))
        if starts[first] < starts[end]
    ]
    is_fresh = queries[absorbed:] == most_keys[absorbed:]  # no sequence has keys from an earlier step
    pages = [0 if is_fresh else count_blocks(keys, rules.page_size) for keys in most_keys]
    expanded = []
    for first, end in _runs(pages, absorbed, rules.pages_at_once):
        if starts[first] < starts[end]:
            own = part(first, end)
            keys = [_own_keys(own)] if is_fresh else list(_cached_keys(own, pages[first:end], rules))
            rows = slice(starts[first] - starts[absorbed], starts[end] - starts[absorbed])
            expanded.append(Expanded(rows, own.queries, keys))
    return LatentStep(decode, expanded, starts[absorbed], starts[-1])


def _runs(sizes: Sequence[int], first: int, most: int) -> Iterator[tuple[int, int]]:
    """Cut the sizes from `first` on into runs that add up to no more than `most`. A larger size is a run of its own."""
    total = 0
    for index in range(first, len(sizes)):
        if index > first and total + sizes[index] > most:
            yield first, index
            first, total = index, 0
        total += sizes[index]
    yield first, len(sizes)


def _own_keys(step: Step) -> Keys:
    """The lengths add nothing, but with them the kernels are those of `_cached_keys`."""
    return Keys(None, replace(step.queries, lengths=step.lengths))


def _cached_keys(step: Step, pages: list[int], rules: Rules) -> Iterator[Keys]:
    """Whole pages are gathered, the step's own tokens among them, so most sequences need one call and no merge."""
    size, most, device = rules.page_size, rules.pages_at_once, step.lengths.device
    earlier = max(sum(pages) - most, 0)  # pages of a single sequence. Its last `most` hold all of its queries
    for first in range(0, earlier, most):
        ids = step.page_table[0, first : min(first + most, earlier)]
        yield Keys(ids, Sequences(_uploaded([0, len(ids) * size], device), max_length=len(ids) * size))
    ids = torch.cat([step.page_table[b, earlier:count] for b, count in enumerate(pages)])
    starts = _uploaded([0, *accumulate((count - earlier) * size for count in pages)], device)
    lengths = step.lengths - earlier * size if earlier else step.lengths
    yield Keys(ids, Sequences(starts, lengths, max_length=(max(pages) - earlier) * size))


def _uploaded(values: list[int], device: torch.device) -> Tensor:
    """A copy from memory that is not pinned would wait for the device."""
    on_host = torch.tensor(values, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
    return on_host.to(device, non_blocking=True)


def latent_sweep(limits: Limits, rules: Rules) -> Iterator[LatentStep]:
    """Yield steps on the meta device that between them need every kernel that any step can.

    The number of keys that are expanded only passes thresholds, so its extremes are enough.
    """
    steps = sweep(limits, causal=True)
    if rules.longest_expanded < math.inf and limits.sequences > _SOME_SEQUENCES:
        steps = chain(steps, sweep(limits._replace(sequences=_SOME_SEQUENCES), causal=True))
    for rows, step in steps:
        longest = step.queries.max_length or 0
        if longest <= rules.few_queries:
            yield all_absorbed(step, rows)
        if 1 < longest <= FEW_QUERIES:  # no other call tells these from a single query
            continue
        if rules.longest_expanded < math.inf:
            yield LatentStep([Absorbed(slice(rows), step, 1)], [], rows, rows)
        for pages in (1, rules.pages_at_once) if rules.longest_expanded else ():
            ids = step.page_table.new_empty(pages)
            earlier = Sequences(step.queries.starts, max_length=pages * rules.page_size)
            last = Keys(ids, replace(earlier, lengths=step.lengths))
            yield LatentStep([], [Expanded(slice(rows), step.queries, [last])], 0, rows)
            if min(limits.pages, rules.longest_expanded / rules.page_size) > rules.pages_at_once:
                yield LatentStep([], [Expanded(slice(rows), step.queries, [Keys(ids, earlier), last])], 0, rows)
