"""The launch suite: the host's time for one small eager call, which allocates its own output.

It calls only Octile's public API, so that the same suite can time an older release.
"""

import dataclasses
import functools
import itertools
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from octile import PagedCache, Sequences, attention, gemm, packed_attention, paged_attention, rms_norm
from octile.bench.harness.attention import TOLERANCE
from octile.bench.harness.gemm import Peers, Recipe, Shape, matmul_case
from octile.bench.harness.numerics import row_error
from octile.bench.harness.suite import Case, Check, Contender, Context, Group, Suite, Trial
from octile.bench.peers.gemm import INT_MM
from octile.bench.suites import decode

_DTYPE = torch.bfloat16
_HEADS, _TOKENS, _DIM = 8, 128, 64
_NEW_LENGTHS = range(1024, 4096)  # more than a race has calls, so none comes twice
_GEMM_SHAPE = Shape(128, 256, 256)
_MM: Peers = {"torch.mm": lambda inputs: functools.partial(torch.mm, inputs.a, inputs.b)}
_BF16 = Recipe("bf16", _DTYPE, _DTYPE)
_NORM_WIDTH, _EPS = 4096, 1e-6

# Each step has a size of its own, from 1 to this: its tokens, its keys, or the number of its page table's shape.
_MOST_SIZE = 4096
_WARM_UP_SIZES = sorted({*(round(2 ** (step / 4)) for step in range(49)), *range(1, _MOST_SIZE, 37)})
_UNSEEN_STEPS = 2_300  # more than a race and its checks have calls
_CHECKED_STEPS = 8
_LONGEST_QUERY = 256
_MOST_SEQUENCES = 64
_KV_HEADS, _CACHE_DIM, _PAGE_SIZE = 2, 128, 16
_LAYER_WIDTH = 512


def _random(device: torch.device, *shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=_DTYPE, device=device)


def _attention_error(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor) -> float:
    """Return the largest relative error of a row of `out`. All four tensors are `[B, H, S, D]`."""
    return row_error(out, attention(q, k, v, layout="bhsd", out_dtype=torch.float32, backend="reference")).item()


def _sdpa(*qkv: torch.Tensor, **options: bool) -> Callable[[], torch.Tensor]:
    return functools.partial(functional.scaled_dot_product_attention, *qkv, **options)  # type: ignore[arg-type]


def _attention(device: torch.device) -> Trial:
    qkv = [_random(device, 1, _HEADS, _TOKENS, _DIM) for _ in "qkv"]
    ours = functools.partial(attention, *qkv, layout="bhsd")
    return Trial(ours, {"SDPA": _sdpa(*qkv)}, functools.partial(_attention_error, *qkv))


def _packed_attention(device: torch.device) -> Trial:
    fused = _random(device, 2, _TOKENS, 3, _HEADS, _DIM)
    q, k, v = fused.permute(2, 0, 3, 1, 4)
    seqs = Sequences(torch.arange(3, dtype=torch.int32, device=device) * _TOKENS, max_length=_TOKENS)
    error = functools.partial(_attention_error, q, k, v)
    return Trial(
        functools.partial(packed_attention, fused.flatten(0, 1), seqs),
        {"SDPA": _sdpa(q, k, v)},
        lambda out: error(out.unflatten(0, (2, _TOKENS)).transpose(1, 2)),
        {"SDPA": error},
    )


def _paged_decode(device: torch.device) -> Trial:
    inputs = decode.random_inputs(decode.Batch((_TOKENS,) * 2), device)
    q, k, v = (tensor.transpose(1, 2) for tensor in (inputs.q, *inputs.dense()))
    error = functools.partial(_attention_error, q, k, v)
    return Trial(
        functools.partial(decode.written(inputs, decode.BF16).attend, inputs.q),
        {"SDPA": _sdpa(q, k, v, enable_gqa=True)},
        lambda out: error(out.transpose(1, 2)),
        {"SDPA": error},
    )


def _new_lengths(device: torch.device) -> Trial:
    """SDPA keeps one length, because cuDNN would spend milliseconds on each new one."""
    q, (k, v) = _random(device, 1, _HEADS, 1, _DIM), _random(device, 2, 1, _HEADS, _NEW_LENGTHS.stop, _DIM)
    views = itertools.cycle([(k[:, :, :length], v[:, :, :length]) for length in _NEW_LENGTHS])

    def ours() -> tuple[torch.Tensor, ...]:
        keys, values = next(views)
        return keys, values, attention(q, keys, values, layout="bhsd")

    error = functools.partial(_attention_error, q)
    return Trial(ours, {"SDPA": _sdpa(q, k, v)}, lambda result: error(*result), {"SDPA": lambda out: error(k, v, out)})


def _norm_error(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> float:
    return row_error(out, functional.rms_norm(x.float(), [len(weight)], weight.float(), _EPS)).item()


def _rms_norm(device: torch.device) -> Trial:
    x, weight = _random(device, 16, _NORM_WIDTH), _random(device, _NORM_WIDTH)
    return Trial(
        functools.partial(rms_norm, x, weight, eps=_EPS),
        {"F.rms_norm": functools.partial(functional.rms_norm, x, [len(weight)], weight, _EPS)},
        functools.partial(_norm_error, x, weight),
    )


class _Step(NamedTuple):
    """One call of a server's step, whose arguments are ready, and the check of its result."""

    call: Contender
    error: Check


_Steps = Callable[[int], _Step]  # takes a size, and makes views of buffers that all steps share
_Workload = Callable[[torch.device], _Steps]


def _checked_by_reference(function: Callable[..., Any], *args: Any, **options: Any) -> _Step:
    call = functools.partial(function, *args, **options)
    return _Step(call, lambda out: row_error(out, call(out_dtype=torch.float32, backend="reference")).item())


def _attention_steps(device: torch.device) -> _Steps:
    """A chunk of queries attends to `size` keys."""
    q, k, v = _random(device, 3, 1, _MOST_SIZE, _HEADS, _DIM)

    def step(size: int) -> _Step:
        queries = random.Random(size).randint(1, min(size, _LONGEST_QUERY))
        return _checked_by_reference(attention, q[:, :queries], k[:, :size], v[:, :size], causal=True)

    return step


def _varlen_steps(device: torch.device) -> _Steps:
    """`size` tokens are cut at random into prompts, which are prefilled together."""
    q, k, v = _random(device, 3, _MOST_SIZE, _HEADS, _DIM)

    def step(size: int) -> _Step:
        generator, starts = random.Random(size), [0]
        while starts[-1] < size:
            starts.append(min(starts[-1] + generator.randint(1, _LONGEST_QUERY), size))
        longest = max(end - start for start, end in itertools.pairwise(starts))
        seqs = Sequences(torch.tensor(starts, dtype=torch.int32, device=device), max_length=longest)
        return _checked_by_reference(attention, q[:size], k[:size], v[:size], q_seqs=seqs, causal=True)

    return step


def _empty_cache(pages: int, device: torch.device) -> PagedCache:
    return PagedCache.empty(pages, _PAGE_SIZE, _KV_HEADS, _CACHE_DIM, dtype=_DTYPE, device=device)


def _paged_steps(device: torch.device) -> _Steps:
    """A decode step, in which `size` picks both the number of sequences and the width of their page table."""
    cache, q = _empty_cache(_MOST_SIZE, device), _random(device, _MOST_SEQUENCES, 1, _HEADS, _CACHE_DIM)
    cache.k.normal_()
    cache.v.normal_()
    table = torch.randperm(_MOST_SIZE, dtype=torch.int32, device=device).view(_MOST_SEQUENCES, -1)

    def step(size: int) -> _Step:
        width, batch = (count + 1 for count in divmod(size - 1, _MOST_SEQUENCES))
        lengths = torch.randint(1, width * _PAGE_SIZE + 1, (batch,), dtype=torch.int32, device=device)
        return _checked_by_reference(paged_attention, q[:batch], cache, table[:batch, :width], lengths, causal=True)

    return step


def _write_steps(device: torch.device) -> _Steps:
    """`size` tokens are scattered to random slots."""
    cache = _empty_cache(_MOST_SIZE // _PAGE_SIZE, device)
    k, v = _random(device, 2, _MOST_SIZE, _KV_HEADS, _CACHE_DIM)
    slots = torch.randperm(_MOST_SIZE, dtype=torch.int32, device=device)

    def step(size: int) -> _Step:
        write = functools.partial(cache.write, k[:size], v[:size], slots[:size])

        def error(_: None) -> float:
            cache.k.zero_()  # other steps have written the same values, so the check makes a call of its own
            cache.v.zero_()
            write()
            stored = torch.stack([cache.k, cache.v]).transpose(2, 3).flatten(1, 2)[:, slots[:size]]  # from "phsd"
            return row_error(stored, torch.stack([k[:size], v[:size]]).float()).item()

        return _Step(write, error)

    return step


def _gemm_steps(device: torch.device) -> _Steps:
    """`size` tokens go through one linear layer."""
    x, weight = _random(device, _MOST_SIZE, _LAYER_WIDTH), _random(device, _LAYER_WIDTH, _LAYER_WIDTH).T
    return lambda size: _checked_by_reference(gemm, x[:size], weight)


def _norm_steps(device: torch.device) -> _Steps:
    """`size` tokens are normalized."""
    x, weight = _random(device, _MOST_SIZE, _LAYER_WIDTH), _random(device, _LAYER_WIDTH)
    return lambda size: _Step(
        functools.partial(rms_norm, x[:size], weight, eps=_EPS), functools.partial(_norm_error, x[:size], weight)
    )


def _unseen_sizes() -> list[int]:
    """Return distinct sizes in a random order, none of which is used for warming up."""
    return random.Random(0).sample(sorted({*range(1, _MOST_SIZE + 1)} - {*_WARM_UP_SIZES}), _UNSEEN_STEPS)


def _against_repeated_sdpa(ours: Contender, error: Check, device: torch.device) -> Trial:
    repeated = _attention(device)
    return Trial(ours, repeated.peers, error, dict.fromkeys(repeated.peers, repeated.error))


def _worst_error(steps: Sequence[_Step], results: Sequence[Any]) -> float:
    errors = [step.error(result) for step, result in zip(steps, results, strict=True)]
    return torch.tensor(errors).max().item()  # Python's `max` would drop a NaN


def _unseen_trial(workload: _Workload, device: torch.device) -> Trial:
    step_of = workload(device)
    for size in _WARM_UP_SIZES:
        step_of(size).call()
    steps = list(map(step_of, _unseen_sizes()))
    waiting = iter(steps)  # it does not cycle, so a race that ran out of sizes would fail rather than repeat one

    def ours() -> tuple[_Step, Any]:
        step = next(waiting)
        return step, step.call()

    def error(first: tuple[_Step, Any]) -> float:
        return _worst_error(*zip(first, *(ours() for _ in range(_CHECKED_STEPS - 1)), strict=True))

    return _against_repeated_sdpa(ours, error, device)


def _warm_up_trial(workload: _Workload, device: torch.device) -> Trial:
    """Return one repeatable call that makes all the warm-up steps, and so launches every kernel of the race."""
    steps = list(map(workload(device), _WARM_UP_SIZES))
    return Trial(lambda: tuple(step.call() for step in steps), {}, functools.partial(_worst_error, steps))


def _repeated_write(device: torch.device) -> Trial:
    return _against_repeated_sdpa(*_write_steps(device)(16), device)


def _against_plain_gemm(
    context: Context, as_weight: Callable[[torch.Tensor], torch.Tensor], device: torch.device
) -> Trial:
    """Race a repeated `gemm` inside a context against the same call outside it, on plain tensors."""
    x, weight = _random(device, _GEMM_SHAPE.m, _GEMM_SHAPE.k), _random(device, _GEMM_SHAPE.n, _GEMM_SHAPE.k).T
    plain = _checked_by_reference(gemm, x, weight)
    return Trial(
        functools.partial(gemm, x, as_weight(weight)), {"plain call": plain.call}, plain.error, context=context
    )


def _gemm_with_gradients(device: torch.device) -> Trial:
    return _against_plain_gemm(torch.enable_grad, torch.nn.Parameter, device)


def _gemm_on_device(device: torch.device) -> Trial:
    return _against_plain_gemm(lambda: device, torch.Tensor.detach, device)


def _compiled_trial(eager: Callable[[torch.device], Trial], device: torch.device) -> Trial:
    trial = eager(device)
    (peer,) = trial.peers.values()
    return dataclasses.replace(trial, ours=_compiled(trial.ours), peers={"PyTorch": _compiled(peer)})


def _compiled(call: Contender) -> Contender:
    """Compile a partial call so that its tensors are the graph's inputs, as a model's activations would be."""
    assert isinstance(call, functools.partial)
    function, options = call.func, call.keywords
    compiled = torch.compile(lambda *tensors: function(*tensors, **options), fullgraph=True, dynamic=False)
    return functools.partial(compiled, *call.args)


def _case(name: str, prepare: Callable[[torch.device], Trial]) -> Case:
    return Case(name, work=1, input_bytes=0, tolerance=TOLERANCE, prepare=prepare, on_host=True)


def _gemm_case(recipe: Recipe, peers: Peers) -> Case:
    case = matmul_case(_GEMM_SHAPE, recipe, peers)
    return _case(case.name, case.prepare)


def _unseen_case(name: str, workload: _Workload) -> Case:
    case = _case(name, functools.partial(_unseen_trial, workload))
    return dataclasses.replace(case, without_peers=functools.partial(_warm_up_trial, workload))


def _compiled_case(name: str, eager: Callable[[torch.device], Trial]) -> Case:
    return dataclasses.replace(_case(name, functools.partial(_compiled_trial, eager)), without_peers=eager)


_WORKLOADS: dict[str, _Workload] = {
    "attention": _attention_steps,
    "attention, packed": _varlen_steps,
    "paged_attention": _paged_steps,
    "cache.write": _write_steps,
    "gemm": _gemm_steps,
    "rms_norm": _norm_steps,
}
_GEMM = _gemm_case(_BF16, _MM)


SUITE = Suite(
    "launch",
    "Race the host's time for one small eager call against PyTorch's own operators.",
    [
        Group("attention", "Attention", "µs", [_case(f"1×{_TOKENS} h{_HEADS} d{_DIM}", _attention)]),
        Group("gemm", "GEMM", "µs", [_GEMM]),
        Group(
            "serving",
            "Packed and paged attention, against SDPA on dense tensors",
            "µs",
            [_case("packed_attention", _packed_attention), _case("paged decode", _paged_decode)],
        ),
        Group("int8", "int8 GEMM with scales", "µs", [_gemm_case(Recipe("int8", torch.int8, torch.int8), INT_MM)]),
        Group("rows", "A norm", "µs", [_case("rms_norm 16×4096", _rms_norm)]),
        Group(
            "growing",
            "A cache that grows by a key at each call",
            "µs",
            [_case("a new length on every call", _new_lengths)],
        ),
        Group(
            "unseen",
            "Sizes that were never seen, against a repeated SDPA call",
            "µs",
            [_unseen_case(name, workload) for name, workload in _WORKLOADS.items()],
        ),
        Group("write", "A repeated cache.write", "µs", [_case("cache.write of 16 tokens", _repeated_write)]),
        Group(
            "contexts",
            "A repeated gemm as a model calls it, against the plain call",
            "µs",
            [_case("nn.Parameter, gradients on", _gemm_with_gradients), _case("with torch.device", _gemm_on_device)],
        ),
        Group(
            "compiled",
            "Repeated calls through torch.compile, against PyTorch's own through it",
            "µs",
            [_compiled_case("attention", _attention), _compiled_case("gemm", _GEMM.prepare)],
        ),
    ],
)
