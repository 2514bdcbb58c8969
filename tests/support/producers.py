"""Each function that takes a `Quant`, with inputs arranged so that what it quantizes is exactly a chosen fp16 matrix.

Each returns the Quantized, as a matrix, and the call's entry in `trace()`.
"""

import torch

import octile
from support.quant import run_traced

HEAD_SIZE = 64


def by_quantize(values, quant, backend):
    return run_traced(octile.quantize, values, quant, backend=backend)


def row_by_row(normalise, values):
    """A norm's weight and bias are the same for every row, so each row takes a call."""
    results, calls = zip(*map(normalise, values), strict=True)
    first = results[0]
    data = torch.cat([result.data.view(torch.int8) for result in results]).view(first.dtype)
    scale = torch.cat([result.scale for result in results]) if first.scale.ndim == 2 else first.scale
    return octile.Quantized(data, scale, first.block), calls[0]


def by_rms_norm(values, quant, backend):
    ones = torch.ones_like(values[:1])
    return row_by_row(lambda row: run_traced(octile.rms_norm, ones, row, eps=0.0, quant=quant, backend=backend), values)


def by_layer_norm(values, quant, backend):
    x, zeros = torch.randn_like(values[:1]), torch.zeros_like(values[0])
    return row_by_row(lambda row: run_traced(octile.layer_norm, x, zeros, row, quant=quant, backend=backend), values)


def by_gemm_of_few_rows(values, quant, backend):
    finite = values.nan_to_num(0, 0, 0)  # the others come in through c: the identity's zeros would spread them
    identity = torch.eye(values.shape[1], dtype=values.dtype, device=values.device).T
    return run_traced(octile.gemm, finite, identity, values - finite, quant=quant, split_k=1, backend=backend)


def by_gemm(values, quant, backend):
    result, call = by_gemm_of_few_rows(values.repeat(-(-150 // len(values)), 1), quant, backend)
    return result[-len(values) :], call


def by_attention(values, quant, backend):
    v = values.view(len(values), 1, -1, HEAD_SIZE)  # each row is the one key of its sequence
    zeros = torch.zeros_like(v)
    (result, _), call = run_traced(octile.attention, zeros, zeros, v, quant=quant, return_lse=True, backend=backend)
    return result[:, 0], call


def by_merge(values, quant, backend):
    part = values.view(len(values), -1, HEAD_SIZE)
    lse = part.new_zeros(part.shape[1], len(part), dtype=torch.float32)
    outs, lses = [part, torch.ones_like(part)], [lse, lse - torch.inf]
    (result, _), call = run_traced(octile.merge_attention, outs, lses, quant=quant, backend=backend)
    return result, call
