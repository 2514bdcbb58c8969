"""The latent suite: MLA's decode over 16-bit and 8-bit caches, and prefill with heads of 512."""

import functools
from collections.abc import Iterable
from dataclasses import replace

import torch

from octile.bench.harness import attention
from octile.bench.harness.latent import Shape, latent_case
from octile.bench.harness.suite import Case, Group, Suite, Trial, Unit
from octile.bench.peers import flash_mla

_BATCHES = (64, 4_096), (8, 32_768)
_OTHERS = [
    Shape(1, 100_000, 16),
    Shape(3, 700, 128),
    Shape(200, 900, 8),
    Shape(40, 5_000, 32),
    Shape(40, 5_000, 64),
    Shape(40, 5_000, 16, queries=3),
    Shape(40, 5_000, 128, queries=2),
    Shape(250, 1_000, 128),
    Shape(2, 30_000, 16, queries=50),
    Shape(40, 5_000, 32, dtype=torch.float8_e4m3fn),
    Shape(40, 5_000, 128, dtype=torch.float8_e4m3fn),
]
_WIDE = [  # the heads of Gemma 4's global layers
    attention.Shape((length,) * (16_384 // length), heads, heads // 8, 512, causal=True)
    for heads in (32, 16)
    for length in (1_024, 4_096, 16_384)
]


def _group(name: str, title: str, unit: Unit, shapes: Iterable[Shape]) -> Group:
    return Group(name, title, unit, [latent_case(shape, unit, flash_mla.DENSE) for shape in shapes])


def _wide_case(shape: attention.Shape) -> Case:
    """The peer takes each head as two of 256, which is as much arithmetic."""
    halves = replace(shape, heads=2 * shape.heads, kv_heads=2 * shape.kv_heads, dim=shape.dim // 2)
    case, name = attention.attention_case(shape, {}), "Octile at 256"

    def prepare(device: torch.device) -> Trial:
        narrow = attention.random_inputs(halves, device)
        call, error = functools.partial(attention.in_octile, narrow), functools.partial(attention.sampled_error, narrow)
        return replace(case.prepare(device), peers={name: call}, peer_errors={name: error})

    return replace(case, prepare=prepare)


SUITE = Suite(
    "latent",
    "Race decode over a latent cache against FlashMLA in bf16. Without vLLM, the peer is our portable kernel.",
    [
        _group("16-heads", "bf16, 16 heads", "GB/s", (Shape(*batch, 16) for batch in _BATCHES)),
        _group("128-heads", "bf16, 128 heads", "TFLOP/s", (Shape(*batch, 128) for batch in _BATCHES)),
        _group(
            "8-bit",
            "Codes in groups of 128 and a bf16 RoPE part, 16 heads",
            "GB/s",
            (Shape(*batch, 16, dtype=dtype) for dtype in (torch.float8_e4m3fn, torch.int8) for batch in _BATCHES),
        ),
        _group("others", "Other batches, heads and numbers of queries", "GB/s", _OTHERS),
        Group("heads-512", "Causal prefill with heads of 512 and a separate V", "TFLOP/s", [*map(_wide_case, _WIDE)]),
    ],
)
