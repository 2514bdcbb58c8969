"""The calls that each preset of `octile build` stands for. docs/kernel-packs.md lists them."""

from collections.abc import Callable, Iterator
from itertools import product

import torch

from octile.runtime.calls import operand, tensor
from octile.runtime.packs.examples import (
    Example,
    Layer,
    Step,
    cache_write,
    decode,
    encoder_attention,
    expanded_prefill,
    experts,
    latent,
    latent_write,
    linear,
    linear_in,
    mixed_batch,
    prefill,
    routing,
    rows,
    turn,
)

_FP16, _BF16, _FP32, _INT8, _E4M3 = torch.float16, torch.bfloat16, torch.float32, torch.int8, torch.float8_e4m3fn
_PER_TOKEN = operand("Quant", dtype=_INT8)
# GEMM picks its tiling by M, and most finely up to 2,048.
_TOKENS = sorted({1, *range(16, 2048, 16), *(round(2 ** (step / 8)) for step in range(11 * 8, 14 * 8 + 1))})
_FEW_TOKENS = list(range(2, 16))  # experts and 4-bit weights tell these apart too

_ENCODER_WIDTHS = 384, 768, 1024  # MiniLM, BERT-base and BERT-large
_DECODER_WIDTHS = 2048, 3584, 4096, 8192
# Llama-3-8B and Qwen2-7B: the width, the columns of Q, K and V together, and the width of the MLP.
_DECODERS = (4096, 6144, 14336), (3584, 4608, 18944)

_DECODE_STEPS = [Step((drafts,) * count, length) for drafts in (1, 2, 4) for count, length in ((1, 8192), (64, 512))]
_MIXED_STEPS = [
    Step((*[1] * decodes, *chunks), length)
    for decodes in (0, 40)
    for chunks, length in (((12,), 4096), ((50, 30), 4096), ((300, 500), 1024), ((2000,), 4096))
]

_QWEN3_30B, _MIXTRAL = Layer(128, 8, 2048, 768), Layer(8, 2, 4096, 14336)
_DEEPSEEK_RANK = Layer(256, 8, 7168, 256)  # one tensor-parallel rank of eight
_GPT_OSS_GATE = operand("Gated", interleaved=True, limit=7.0, alpha=1.702, shift=1.0)
_GPT_OSS = [Layer(count, 4, 2880, 2880, _GPT_OSS_GATE, biased=True) for count in (32, 128)]


def _encoder(has_e4m3: bool) -> Iterator[Example]:
    for dim, lengths in product((32, 64), ([128], [40, 128, 77, 99] * 16, [100, 384] * 16)):
        yield from (encoder_attention(dtype, dim, lengths) for dtype in (_FP16, _BF16, _INT8))
        yield encoder_attention(_INT8, dim, lengths, tensorrt=True)
    for width in _ENCODER_WIDTHS:
        for dtype in (_FP16, _BF16):
            yield from (rows("layer_norm", dtype, width, residual) for residual in (False, True))
        yield rows("layer_norm", _FP16, width, residual=True, quant=_PER_TOKEN)
        yield rows("quantize", _FP16, width, quant=_PER_TOKEN)
    for m, width in product(_TOKENS, _ENCODER_WIDTHS):
        for n, k in ((3 * width, width), (width, width), (width, 4 * width)):
            yield from (linear(dtype, m, n, k, bias=dtype) for dtype in (_FP16, _BF16))
            yield linear(_INT8, m, n, k, bias=_FP16, out_dtype=_FP16)
        yield from (linear(dtype, m, 4 * width, width, bias=dtype, activation="gelu") for dtype in (_FP16, _BF16))
        yield linear(_INT8, m, 4 * width, width, bias=_FP16, activation="gelu", quant=_PER_TOKEN)


def _layers(width: int, qkv: int, mlp: int) -> tuple[tuple[int, int], ...]:
    """N and K of a decoder's GEMMs."""
    return (qkv, width), (width, width), (2 * mlp, width), (width, mlp)


def _decoder(has_e4m3: bool) -> Iterator[Example]:
    narrow = (_INT8, _E4M3) if has_e4m3 else (_INT8,)
    for dim in (64, 128):
        for dtype, length, packed in product((_FP16, _BF16), (300, 2048), (False, True)):
            yield prefill(dtype, dim, length, packed)
        yield from (turn(dtype, dim) for dtype in (_FP16, _BF16))
        for dtype, stored in ((_FP16, _FP16), *product([_BF16], (_BF16, *narrow))):
            for group, (batch, length) in product((1, 4, 8), ((1, 100), (1, 8192), (8, 2048), (256, 256))):
                yield decode(dtype, stored, dim, group, batch, length)
            for tokens, rotating in product((1, 500), (False, True)):
                yield cache_write(dtype, stored, dim, tokens, rotating)
    for width in _DECODER_WIDTHS:
        for dtype in (_FP16, _BF16):
            yield from (rows("rms_norm", dtype, width, residual) for residual in (False, True))
        for codes in narrow:
            yield rows("rms_norm", _BF16, width, residual=True, quant=operand("Quant", dtype=codes))
    for m, (width, qkv, mlp) in product(_TOKENS, _DECODERS):
        for n, k in _layers(width, qkv, mlp):
            yield from (linear(dtype, m, n, k) for dtype in (_FP16, _BF16, *narrow))
        yield linear(_BF16, m, 2 * mlp, width, activation="swiglu")


def _serving(has_e4m3: bool) -> Iterator[Example]:
    stores = (_BF16, _INT8, _E4M3) if has_e4m3 else (_BF16, _INT8)
    for stored, dim, group, step in product(stores, (64, 128), (1, 4, 8), _DECODE_STEPS + _MIXED_STEPS):
        yield mixed_batch(stored, dim, group, step)
    formats = ("int4", "block fp8") if has_e4m3 else ("int4",)
    for format, m, (width, qkv, mlp) in product(formats, _FEW_TOKENS + _TOKENS, _DECODERS):
        yield from (linear_in(format, m, n, k) for n, k in _layers(width, qkv, mlp))
    for width, _, mlp in _DECODERS if has_e4m3 else ():
        yield from (rows("quantize", _BF16, k, quant=operand("Quant", dtype=_E4M3, group=128)) for k in (width, mlp))


def _moe(has_e4m3: bool) -> Iterator[Example]:
    formats = ("bf16", "block fp8") if has_e4m3 else ("bf16",)
    layers = [*product((_QWEN3_30B, _MIXTRAL, _DEEPSEEK_RANK), formats), *product(_GPT_OSS, ["mxfp4"])]
    for (layer, format), tokens in product(layers, _FEW_TOKENS + _TOKENS):
        yield experts(layer, format, tokens)
    in_groups = {"scoring": "sigmoid", "bias": tensor(_FP32, _DEEPSEEK_RANK.experts), "groups": (8, 4), "scale": 2.5}
    for dtype, tokens in product((_BF16, _FP32), (1, 100, 8192)):
        yield from (routing(layer, dtype, tokens) for layer in (_QWEN3_30B, _MIXTRAL, *_GPT_OSS))
        yield routing(_DEEPSEEK_RANK, dtype, tokens, **in_groups)


def _mla(has_e4m3: bool) -> Iterator[Example]:
    for stored in (_BF16, _INT8, _E4M3) if has_e4m3 else (_BF16, _INT8):
        for heads, step, sparse in product((16, 32, 64, 128), _DECODE_STEPS + _MIXED_STEPS, (False, True)):
            yield latent(stored, heads, step, sparse)
        yield from (latent_write(stored, tokens, rotating) for tokens, rotating in product((1, 500), (False, True)))
    yield from (expanded_prefill(length, causal) for length, causal in product((300, 2048), (False, True)))


PRESETS: dict[str, Callable[[bool], Iterator[Example]]] = {
    "encoder": _encoder,
    "decoder": _decoder,
    "serving": _serving,
    "moe": _moe,
    "mla": _mla,
}
