"""The Walsh-Hadamard transform as a matrix product in fp64. It shares no code with Octile."""

import math

import torch


def naive_hadamard(x):
    """Entry (i, j) of Sylvester's matrix is −1 where i and j share an odd number of bits."""
    block = math.gcd(x.shape[-1], 512)
    signs = [[(-1) ** (i & j).bit_count() for j in range(block)] for i in range(block)]
    matrix = torch.tensor(signs, dtype=torch.float64, device=x.device) / math.sqrt(block)
    return (x.double().unflatten(-1, (-1, block)) @ matrix).flatten(-2)
