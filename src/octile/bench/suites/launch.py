"""The launch suite: the host's time for one small eager call, which allocates its own output."""

import functools
import itertools
from collections.abc import Callable

import torch
from torch.nn import functional

from octile import Sequences, attention, packed_attention, rms_norm
from octile.bench.harness.attention import TOLERANCE
from octile.bench.harness.gemm import Peers, Recipe, Shape, matmul_case
from octile.bench.harness.numerics import row_error
from octile.bench.harness.suite import Case, Group, Suite, Trial
from octile.bench.peers.gemm import INT_MM
from octile.bench.suites import decode

_DTYPE = torch.bfloat16
_HEADS, _TOKENS, _DIM = 8, 128, 64
_NEW_LENGTHS = range(1024, 4096)  # more than a race has calls, so none comes twice
_PRODUCT = Shape(128, 256, 256)
_MM: Peers = {"torch.mm": lambda inputs: functools.partial(torch.mm, inputs.a, inputs.b)}


def _random(device: torch.device, *shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=_DTYPE, device=device)


def _attention_error(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor) -> float:
    """All are `[B, H, S, D]`."""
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


def _rms_norm(device: torch.device) -> Trial:
    x, weight = _random(device, 16, 4096), _random(device, 4096)
    return Trial(
        functools.partial(rms_norm, x, weight, eps=1e-6),
        {"F.rms_norm": functools.partial(functional.rms_norm, x, [len(weight)], weight, 1e-6)},
        lambda out: row_error(out, functional.rms_norm(x.float(), [len(weight)], weight.float(), 1e-6)).item(),
    )


def _case(name: str, prepare: Callable[[torch.device], Trial]) -> Case:
    return Case(name, work=1, input_bytes=0, tolerance=TOLERANCE, prepare=prepare, on_host=True)


def _product(recipe: Recipe, peers: Peers) -> Case:
    case = matmul_case(_PRODUCT, recipe, peers)
    return _case(case.name, case.prepare)


SUITE = Suite(
    "launch",
    "Race the host's time for one small eager call against PyTorch's own operators.",
    [
        Group("attention", "Attention", "µs", [_case(f"1×{_TOKENS} h{_HEADS} d{_DIM}", _attention)]),
        Group("gemm", "GEMM", "µs", [_product(Recipe("bf16", _DTYPE, _DTYPE), _MM)]),
        Group(
            "serving",
            "Packed and paged attention, against SDPA on dense tensors",
            "µs",
            [_case("packed_attention", _packed_attention), _case("paged decode", _paged_decode)],
        ),
        Group("int8", "int8 GEMM with scales", "µs", [_product(Recipe("int8", torch.int8, torch.int8), INT_MM)]),
        Group("rows", "A norm", "µs", [_case("rms_norm 16×4096", _rms_norm)]),
        Group(
            "growing",
            "A cache that grows by a key at each call",
            "µs",
            [_case("a new length on every call", _new_lengths)],
        ),
    ],
)
