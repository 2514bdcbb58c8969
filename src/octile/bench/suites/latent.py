"""The latent suite: MLA's decode over 16-bit and 8-bit caches."""

from collections.abc import Iterable

import torch

from octile.bench.harness.latent import Shape, latent_case
from octile.bench.harness.suite import Group, Suite, Unit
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
]


def _group(name: str, title: str, unit: Unit, shapes: Iterable[Shape]) -> Group:
    return Group(name, title, unit, [latent_case(shape, unit, flash_mla.DENSE) for shape in shapes])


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
        _group("others", "bf16, other batches, heads and drafts", "GB/s", _OTHERS),
    ],
)
