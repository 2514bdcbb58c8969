"""The prefill suite: bf16 self-attention over about 16,384 tokens."""

import random

from octile.bench.harness.attention import Peers, Shape, attention_case
from octile.bench.harness.suite import Group, Suite
from octile.bench.peers.attention import CUDNN, FLASH_ATTENTION_2, VARLEN
from octile.bench.peers.vllm import FA3

_TOKENS = 16_384
_WIDTH = 2_048  # heads × dim


def batches(*lengths: int, heads: tuple[int, int] | None = None) -> list[Shape]:
    return [
        Shape((length,) * round(_TOKENS / length), *(heads or (_WIDTH // dim, _WIDTH // dim)), dim, causal)
        for dim in (128, 64)
        for causal in (False, True)
        for length in lengths
    ]


def _group(name: str, title: str, shapes: list[Shape], peers: Peers, backend: str | None = None) -> Group:
    optional = None if backend == "portable" else FA3  # the portable kernel is for cards that FA3 does not run on
    return Group(name, title, "TFLOP/s", [attention_case(shape, peers, backend, optional) for shape in shapes])


STANDARD = batches(1_024, 4_096, 16_384)
RAGGED = Shape(tuple(random.Random(0).choices(range(100, 4_001), k=16)), heads=32, kv_heads=8, dim=128, causal=True)

SUITE = Suite(
    "prefill",
    "Race attention over long sequences against cuDNN, varlen_attn and FlashAttention-2 and -3.",
    [
        _group("standard", "Lengths of 1k, 4k and 16k", STANDARD, CUDNN),
        _group("uneven", "Lengths that are no multiple of a tile", batches(1_000, 3_000, 10_000), CUDNN),
        _group("grouped", "Grouped heads", batches(4_096, heads=(32, 8)), CUDNN),
        _group("ragged", "Packed sequences of mixed lengths", [RAGGED], VARLEN),
        _group("portable", "The portable kernel", STANDARD, FLASH_ATTENTION_2, backend="portable"),
    ],
)
