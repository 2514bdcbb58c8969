"""The moe suite: whole expert layers, grouped GEMMs on uneven groups, and routers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from octile import Gated
from octile.bench.harness import experts, grouped
from octile.bench.harness.experts import Format, Layer, layer_case
from octile.bench.harness.grouped import Shape, grouped_case
from octile.bench.harness.routing import Load, Router, route_case
from octile.bench.harness.suite import Group, Suite
from octile.bench.peers import vllm_moe
from octile.bench.peers.moe import PLAIN_GROUPED, PLAIN_LAYER, PLAIN_ROUTE

_LAYERS = [
    Layer("Qwen3.5-35B", 256, 8, 2048, 512),
    Layer("Qwen3-30B", 128, 8, 2048, 768),
    Layer("DeepSeek-V3/8", 256, 8, 7168, 256),  # one tensor-parallel rank of eight
    Layer("Mixtral", 8, 2, 4096, 14336),
]
_GPT_OSS_20B = Layer("gpt-oss-20b", 32, 4, 2880, 2880, vllm_moe.GPT_OSS_GATE, has_biases=True)
_GPT_OSS_120B = replace(_GPT_OSS_20B, name="gpt-oss-120b", experts=128)
_ODD_WIDTHS = [Layer("Gemma-4-26B", 128, 8, 2816, 704, Gated("gelu_tanh")), Layer("Qwen3-235B/8", 128, 8, 4096, 192)]
_TOKENS = {"few": (1, 5, 16, 72, 256), "many": (1024, 3000, 8192)}
_ODD_TOKENS = 16, 600, 4096
_LOADS: tuple[Load, ...] = "even", "skewed"
_TITLES = {"bf16": "bf16 experts", "fp8": "Block-fp8 experts", "mxfp4": "MXFP4 experts with their routing"}

_PRODUCTS = [
    Shape(128, 1536, 2048),  # Qwen3-30B: gate and up
    Shape(128, 2048, 768),  # down
    Shape(32, 4096, 7168),  # DeepSeek-V3, one expert-parallel rank of eight: gate and up
    Shape(32, 7168, 2048),  # down
]
_ROUTERS = [
    Router("Mixtral", 8, 2),
    Router("Qwen3-30B", 128, 8),
    Router("Qwen3.5-35B", 256, 8),
    Router("DeepSeek-V3", 256, 8, "sigmoid", has_bias=True, groups=(8, 4), scale=2.5),
    Router("DeepSeek-V4", 256, 6, "sqrt_softplus", has_bias=True, scale=1.5),
]


def _layer_group(
    name: str,
    format: Format,
    layers: list[Layer],
    tokens: Sequence[int],
    peers: experts.OptionalPeers,
    loads: Sequence[Load] = _LOADS,
) -> Group:
    cases = [
        layer_case(replace(layer, format=format), count, load, peers, PLAIN_LAYER)
        for layer in layers
        for count in tokens
        for load in (loads if count > 1 else loads[:1])  # one token has no load to skew
    ]
    title = f"{_TITLES[format]}, {tokens[0]:,} to {tokens[-1]:,} tokens: model, tokens, load"
    return Group(f"{format}-{name}", title, "µs", cases)


def _few_and_many(format: Format, layers: list[Layer], peers: experts.OptionalPeers) -> Iterator[Group]:
    return (_layer_group(name, format, layers, tokens, peers) for name, tokens in _TOKENS.items())


def _grouped_group(layout: str, mean_lengths: Sequence[int], peers: grouped.OptionalPeers) -> Group:
    cases = [
        grouped_case(shape, length, load, layout == "masked", peers, PLAIN_GROUPED)
        for shape in _PRODUCTS
        for length in mean_lengths
        for load in _LOADS
    ]
    title = f"grouped_gemm in block fp8, {layout}: groups of N×K, their mean length, load"
    return Group(f"grouped-{layout}", title, "µs", cases)


SUITE = Suite(
    "moe",
    "Race moe, grouped_gemm and route against vLLM's fused_experts, its kernels for gpt-oss, DeepGEMM and its routers. "
    "Without vLLM, the peer is plain PyTorch.",
    [
        *_few_and_many("fp8", _LAYERS, vllm_moe.FUSED_EXPERTS),
        *_few_and_many("bf16", [*_LAYERS, _GPT_OSS_20B], vllm_moe.FUSED_EXPERTS),
        *_few_and_many("mxfp4", [_GPT_OSS_20B, _GPT_OSS_120B], vllm_moe.MATMUL_OGS),
        _layer_group("widths", "fp8", _ODD_WIDTHS, _ODD_TOKENS, vllm_moe.PADDED_FUSED_EXPERTS, ["even"]),
        _layer_group("widths", "bf16", _ODD_WIDTHS, _ODD_TOKENS, vllm_moe.FUSED_EXPERTS, ["even"]),
        _grouped_group("contiguous", (200, 1000), vllm_moe.DEEP_GEMM_CONTIGUOUS),
        _grouped_group("masked", (12, 80), vllm_moe.DEEP_GEMM_MASKED),
        Group(
            "route",
            "route: model, tokens",
            "µs",
            [route_case(each, tokens, vllm_moe.ROUTERS, PLAIN_ROUTE) for each in _ROUTERS for tokens in (1, 72, 8192)],
        ),
    ],
)
