"""A sweep over a size skips the values that an earlier plan's guards accept. No GPU is needed."""

import pytest
import torch

import octile
from octile.runtime.gpu import NAMED
from octile.runtime.offline import dry_run
from octile.runtime.plans.slots import decide
from octile.runtime.sweep import placeholder, sweep
from octile.runtime.trace import launched_by

HOPPER = NAMED["sm_90"]


def gemm(rows):
    octile.gemm(placeholder((rows, 2048), torch.bfloat16), placeholder((1024, 2048), torch.bfloat16).mT)


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        (lambda size: size * 2, [1]),
        (lambda size: size > 4 and size > 7, [1, 5, 8]),
        (lambda size: decide(lambda number: number % 3, size), [1, 2, 3]),
        (lambda size: placeholder((9, size), torch.int32)[1].data_ptr() % 16 == 0, [1, 4]),
        (lambda size: size > 7 and placeholder((size,), torch.int32).sum(), [1, 8, 9]),  # no plan can hold a sum
    ],
)
def test_a_size_is_kept_if_it_takes_a_new_path(calls, expected):
    assert list(sweep(calls, range(1, 10), HOPPER)) == expected


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_the_sizes_that_are_kept_launch_every_kernel(arch):
    pytest.importorskip("triton")
    gpu, sizes = NAMED[arch], range(1, 2000, 7)

    def kernels(rows):
        with dry_run(gpu) as planned:
            list(map(gemm, rows))
        return set(launched_by(planned.launches, gpu))

    kept = sweep(gemm, sizes, gpu)
    assert 1 < len(kept) < len(sizes) / 4
    assert set().union(*kept.values()) == kernels(kept) == kernels(sizes)
