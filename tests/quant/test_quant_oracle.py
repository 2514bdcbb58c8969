"""The oracle agrees with PyTorch's casts, and notices the usual mistakes."""

import pytest
import torch
from support.quant_oracle import E4M3, E5M2, LARGEST_CODE, assert_quantized, encode

import octile


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_fp8_codes_of_every_fp16_value(dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.half).double()
    x = x[x.isfinite()]
    assert torch.equal(encode(x, dtype), x.clamp(-LARGEST_CODE[dtype], LARGEST_CODE[dtype]).to(dtype).double())


def per_row_int8(x, qmax=127, to_whole=torch.round):
    scale = x.abs().amax(-1, keepdim=True) / qmax
    return octile.Quantized(to_whole(x / scale).clamp(-128, 127).to(torch.int8), scale)


MISTAKES = {
    "truncates": lambda x: per_row_int8(x, to_whole=torch.trunc),
    "divides by 128": lambda x: per_row_int8(x, qmax=128),
    "rounds to fp16 first": lambda x: per_row_int8(x.half().float()),
    "rounds an eighth of a step late": lambda x: per_row_int8(x, to_whole=lambda x: (x - 1 / 8).round()),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistake_is_noticed_even_with_two_passes(mistake):
    x, quant = torch.randn(8, 100), octile.Quant(torch.int8)
    assert_quantized(per_row_int8(x), x.double(), 0, quant)
    with pytest.raises(AssertionError, match="are wrong"):
        assert_quantized(MISTAKES[mistake](x), x.double(), 0, quant, two_passes=True)
