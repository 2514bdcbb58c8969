"""The calls that each preset of `octile build` stands for. docs/kernel-packs.md lists them."""

from collections.abc import Callable, Iterator
from itertools import product

import torch

from octile.runtime.calls import operand
from octile.runtime.packs.examples import Example, cache_write, decode, encoder_attention, linear, prefill, rows, turn

_FP16, _BF16, _INT8, _E4M3 = torch.float16, torch.bfloat16, torch.int8, torch.float8_e4m3fn
_PER_TOKEN = operand("Quant", dtype=_INT8)
# GEMM picks its tiling by M, and most finely up to 2,048.
_TOKENS = sorted({1, *range(16, 2048, 16), *(round(2 ** (step / 8)) for step in range(11 * 8, 14 * 8 + 1))})

_ENCODER_WIDTHS = 384, 768, 1024  # MiniLM, BERT-base and BERT-large
_DECODER_WIDTHS = 2048, 3584, 4096, 8192
# Llama-3-8B and Qwen2-7B: the width, the columns of Q, K and V together, and the width of the MLP.
_DECODERS = (4096, 6144, 14336), (3584, 4608, 18944)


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
        for n, k in ((qkv, width), (width, width), (2 * mlp, width), (width, mlp)):
            yield from (linear(dtype, m, n, k) for dtype in (_FP16, _BF16, *narrow))
        yield linear(_BF16, m, 2 * mlp, width, activation="swiglu")


PRESETS: dict[str, Callable[[bool], Iterator[Example]]] = {"encoder": _encoder, "decoder": _decoder}
