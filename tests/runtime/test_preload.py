"""Loading kernels ahead of their calls."""

import pytest
import torch

pytest.importorskip("triton")

import octile
from octile.runtime.compile.compiler import Source
from octile.runtime.compile.disk_cache import look_up
from octile.runtime.gpu import NAMED
from octile.runtime.launch import preload, registry
from octile.runtime.offline import dry_run
from octile.runtime.trace import launched_by

CPU, H100 = torch.device("cpu"), NAMED["sm_90"]


def norms():
    for dtype in (torch.float16, torch.bfloat16):
        octile.rms_norm(torch.ones(4, 64, dtype=dtype), torch.ones(64, dtype=dtype))


@pytest.fixture
def kernels():
    with dry_run(H100) as planned:
        norms()
    return launched_by(planned.launches, H100)


def test_calls_find_their_kernels_loaded(launched, kernels):
    preload.preload(kernels, CPU)
    assert not launched
    octile.load_kernels(strict=True)
    norms()
    assert launched == ["compiled"] * 2


@pytest.mark.usefixtures("launched")
def test_strict_mode_compiles_nothing(kernels):
    octile.load_kernels(strict=True)
    with pytest.raises(RuntimeError, match="Strict mode"):
        preload.preload(kernels, CPU)
    assert not any(look_up(Source(*each).key()) or registry.is_loaded(each[0], CPU, each[1]) for each in kernels)


@pytest.mark.thorough
@pytest.mark.usefixtures("empty_runtime")
def test_children_compile_the_same_binaries(kernels):
    preload.precompile(kernels)
    for source in (Source(*each) for each in kernels):
        assert look_up(source.key()) == source.compile()
