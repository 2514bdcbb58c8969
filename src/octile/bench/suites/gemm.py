"""The gemm suite: linear layers in 16, 8 and 4 bits, from a single row to 8,192."""

from dataclasses import replace

import torch

from octile.bench.harness.gemm import OptionalPeers, Peers, Recipe, Shape, matmul_case
from octile.bench.harness.suite import Group, Suite
from octile.bench.peers.gemm import CUBLAS_BF16, INT_MM, OWN_INT4, SCALED_MM
from octile.bench.peers.vllm import CUTLASS, DEEP_GEMM, MARLIN_AND_MACHETE

_BF16 = Recipe("bf16", torch.bfloat16, torch.bfloat16)
_FP8 = Recipe("fp8", torch.float8_e4m3fn, torch.float8_e4m3fn)
_FP8_FAST = replace(_FP8, precision="fast")
_BLOCKS = replace(_FP8, blocks=True)
_INT8 = Recipe("int8", torch.int8, torch.int8)
_INT8_WEIGHTS = Recipe("bf16×int8", torch.bfloat16, torch.int8)
_FP8_WEIGHTS = Recipe("bf16×fp8", torch.bfloat16, torch.float8_e4m3fn)
_INT4, _MXFP4, _NVFP4 = (Recipe(f"bf16×{name}", torch.bfloat16, name) for name in ("int4", "mxfp4", "nvfp4"))

_LARGE = [Shape(4096, 4096, 4096), Shape(8192, 8192, 8192), Shape(4096, 28672, 4096), Shape(4096, 4096, 14336)]
STANDARD_SHAPES = [*_LARGE, Shape(8192, 3072, 768)]
_SKINNY = [Shape(m, 14336, 4096) for m in (1, 16, 128)]
_LAYERS = [
    # Llama-3-8B
    Shape(200, 6144, 4096),  # Q, K and V
    Shape(1500, 6144, 4096),
    Shape(700, 4096, 4096),  # attention's output
    Shape(333, 28672, 4096),  # gate and up
    Shape(450, 4096, 14336),  # down
    Shape(2500, 4096, 14336),
    # Qwen2-7B
    Shape(1000, 4608, 3584),  # Q, K and V
    Shape(256, 3584, 3584),  # attention's output
    Shape(3000, 3584, 3584),
    Shape(900, 37888, 3584),  # gate and up
    Shape(300, 3584, 18944),  # down
    Shape(1800, 3584, 18944),
    # BERT-base
    Shape(2048, 2304, 768),  # Q, K and V
    Shape(3000, 768, 768),  # attention's output
    Shape(512, 3072, 768),  # up
    Shape(1200, 768, 3072),  # down
]
_ANY_ROWS = 16, 128, 600, 2048, 8192
# N and K of four layers each: Q, K and V; attention's output; gate and up; down.
_MODELS = {
    "Llama-3-8B": [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)],
    "Llama-3-70B": [(10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)],
    "Qwen3-32B": [(10240, 5120), (5120, 8192), (51200, 5120), (5120, 25600)],
    "Qwen2-7B": [(4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944)],
}


def _serving_group(
    name: str,
    what: str,
    rows: tuple[int, ...],
    recipes: list[Recipe],
    optional: OptionalPeers | None = None,
) -> Group:
    """Each layer of each model once. The values of M take turns, so that a kind of layer meets several of them."""
    # A ratio is against the fastest peer, and 4-bit weights are to be judged by other 4-bit kernels.
    peers = {} if isinstance(recipes[0].weights, str) else CUBLAS_BF16
    cases = [
        matmul_case(
            Shape(rows[(model + kind) % len(rows)], n, k), recipes[model % len(recipes)], peers, optional=optional
        )
        for model, layers in enumerate(_MODELS.values())
        for kind, (n, k) in enumerate(layers)
    ]
    return Group(f"serving-{name}", f"{what}, M from {rows[0]:,} to {rows[-1]:,}", "TFLOP/s", cases)


def _group(
    name: str, title: str, shapes: list[Shape], recipe: Recipe, peers: Peers, optional: OptionalPeers | None = None
) -> Group:
    return Group(name, title, "TFLOP/s", [matmul_case(shape, recipe, peers, optional=optional) for shape in shapes])


def _skinny_group(
    name: str, title: str, recipes: list[Recipe], peers: Peers, optional: OptionalPeers | None = None
) -> Group:
    cases = [matmul_case(shape, recipe, peers, "GB/s", optional) for recipe in recipes for shape in _SKINNY]
    return Group(name, title, "GB/s", cases)


SUITE = Suite(
    "gemm",
    "Race gemm against cuBLAS, torch._scaled_mm, torch._int_mm, and vLLM's CUTLASS, DeepGEMM, Marlin and Machete. "
    f"Shapes are M×N×K. The serving groups have the layers of {', '.join(_MODELS)}.",
    [
        _group("bf16", "bf16", STANDARD_SHAPES, _BF16, CUBLAS_BF16),
        _group("sweep", "bf16 layers of Llama-3-8B, Qwen2-7B and BERT-base", _LAYERS, _BF16, CUBLAS_BF16),
        _group("fp8", "fp8 with row and column scales", STANDARD_SHAPES, _FP8, SCALED_MM),
        _group("fp8-fast", "fp8 with fast sums", STANDARD_SHAPES, _FP8_FAST, SCALED_MM, CUTLASS),
        _group("int8", "int8 with row and column scales", STANDARD_SHAPES, _INT8, INT_MM, CUTLASS),
        _group(
            "blocks", "fp8 with 1×128 and 128×128 block scales", _LARGE, _BLOCKS, CUBLAS_BF16, {**DEEP_GEMM, **CUTLASS}
        ),
        _skinny_group("skinny", "Few rows in 8 bits", [_FP8, replace(_INT8, fits_fp8=True)], SCALED_MM, CUTLASS),
        _skinny_group("skinny-bf16", "Few rows in bf16, against bf16 weights", [_BF16, _INT8_WEIGHTS], CUBLAS_BF16),
        _serving_group("bf16", "bf16", (96, 200, 450, 1100, 3000), [_BF16]),
        _serving_group("blocks", "Block fp8", _ANY_ROWS, [_BLOCKS], optional=DEEP_GEMM),
        _serving_group("int8", "int8", _ANY_ROWS, [_INT8], optional=CUTLASS),
        _serving_group("fp8-fast", "fp8 with fast sums", _ANY_ROWS, [_FP8_FAST], optional=CUTLASS),
        _serving_group("w8-few", "8-bit weights", (1, 4, 8, 16), [_INT8_WEIGHTS, _FP8_WEIGHTS]),
        _serving_group("w8-many", "8-bit weights", (96, 256, 1000, 4096), [_INT8_WEIGHTS, _FP8_WEIGHTS]),
        _serving_group("int4-few", "int4 weights", (1, 16, 32, 64), [_INT4], optional=MARLIN_AND_MACHETE),
        _serving_group("int4-many", "int4 weights", (256, 600, 1500, 4096), [_INT4], optional=MARLIN_AND_MACHETE),
        _serving_group("fp4", "MXFP4 and NVFP4 weights", (1, 16, 64, 256, 4096), [_MXFP4, _NVFP4], optional=OWN_INT4),
    ],
)
