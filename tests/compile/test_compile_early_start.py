"""A kernel that may start before the last one ends touches no global memory until it has waited."""

import re

import pytest
import torch
from offline import SM_80, SM_90, compile_launch, instructions, launches_of

import octile

X = torch.empty(4, 256, dtype=torch.half)
HEADS = X.view(1, 4, 4, 64)
PADDED = octile.Sequences(lengths=torch.tensor([3]))
CALLS = {
    "rows": lambda: octile.rms_norm(X, X[0], residual=X, quant=octile.Quant(torch.int8)),
    "second pass": lambda: octile.attention(HEADS, HEADS, HEADS, q_seqs=PADDED, quant=octile.Quant(torch.int8)),
    "second pass in groups": lambda: octile.gemm(X, X.T, quant=octile.Quant(torch.int8, group=3)),
}


@pytest.mark.parametrize("name", CALLS)
def test_waits_before_its_first_access(name):
    assert not launches_of(CALLS[name], SM_80)[-1].kernel.pdl
    binary = compile_launch(launches_of(CALLS[name], SM_90)[-1], SM_90)
    assert binary.pdl
    first = next(text for text in instructions(binary).values() if re.search("ACQBULK|LDG|STG|ATOMG|REDG", text))
    assert "ACQBULK" in first
