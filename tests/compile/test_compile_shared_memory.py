"""The portable attention kernels' hungriest variants fit the GPUs that have only 99 KB of shared memory."""

import pytest
import torch
from offline import compile_launch, launches_of
from support.machine import thorough_case

import octile
from octile.runtime.gpu import NAMED

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

KEYS = 2048


@triton.jit
def _from_table(s, b, h, i, j, table):
    return s + tl.load(table + i * 2048 + j)


@pytest.mark.parametrize("arch", ["sm_86", thorough_case("sm_120")])
@pytest.mark.parametrize("hooked", [False, thorough_case(True)], ids=["", "hook"])
@pytest.mark.parametrize("queries", [16, thorough_case(KEYS)], ids=["decode", "prefill"])
@pytest.mark.parametrize("dim", [thorough_case(32), 64, 128, thorough_case(256), thorough_case(512)])
def test_an_fp64_bias_fits(arch, hooked, queries, dim):
    q, k = (torch.empty(1, rows, heads, dim, dtype=torch.float16) for rows, heads in ((queries, 8), (KEYS, 2)))
    bias = torch.empty(queries, KEYS, dtype=torch.float64)
    variant = octile.Variant(score=_from_table, tensors=(bias,)) if hooked else None
    launches = launches_of(lambda: octile.attention(q, k, k, bias=bias, variant=variant), NAMED[arch])
    compile_launch(launches[0], NAMED[arch])
