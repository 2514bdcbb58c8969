"""The sort and the grouped scheduler, by themselves."""

import pytest
import torch
from support.machine import DEVICE, HAS_GPU, INTERPRETED, thorough_case

pytest.importorskip("triton")

from group_walk import Config, walk

from octile.kernels.gemm.problem import Sizes
from octile.kernels.moe import sort
from octile.kernels.moe.assignments import Assignments
from octile.kernels.moe.groups import padded_groups
from octile.kernels.moe.scheduler import schedule_groups
from octile.runtime.arguments import Int64
from octile.runtime.gpu import installed
from octile.runtime.kernel import Kernel, Launch
from octile.runtime.launch import registry

pytestmark = [pytest.mark.kernels, pytest.mark.skipif(not (HAS_GPU or INTERPRETED), reason="runs kernels")]


def run(launches):
    registry.run(launches, DEVICE, torch.cuda.current_stream().cuda_stream if HAS_GPU else 0)


def sorted_order(experts, count, lists=(), counts_first=False):
    order = sort.Order(*torch.full((2, experts.numel()), -7, dtype=torch.int32, device=DEVICE))
    counts = order.rows.new_empty(64, padded_groups(count)) if counts_first else None
    strides = map(Int64, experts.stride())
    assignments = Assignments(experts, *strides, None, count, count, experts.shape[1], 0, experts.numel())
    run(sort.prepare(assignments, counts, order, lists, installed(DEVICE)))
    return order


@pytest.mark.parametrize(
    ("tokens", "count", "counts_first"), [(230, 5, False), (230, 1024, True), thorough_case(3000, 70, True)]
)
def test_the_sort_is_stable(tokens, count, counts_first):
    experts = torch.randint(-1, count, (tokens, 3), device=DEVICE)
    order, flat = sorted_order(experts, count, counts_first=counts_first), experts.flatten()
    numbers = flat.argsort(stable=True)[(flat < 0).sum() :]
    assert order.tokens[: len(numbers)].tolist() == (numbers // 3).tolist()
    assert order.rows[numbers].tolist() == list(range(len(numbers)))
    assert order.rows[flat < 0].eq(-1).all()


@pytest.mark.parametrize(("height", "swapped"), [(16, False), (48, True)])
@pytest.mark.parametrize("lengths", [(0, 100, 1, 48, 0), (49, 49, 49), (0, 0, 97)], ids=str)
def test_persistent_programs_cover_each_group_once(height, swapped, lengths):
    experts = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))[:, None].to(DEVICE)
    params, tiles = schedule_groups(Sizes(len(lengths), len(experts), 150, 64), (height, 64, 64), experts, swapped)
    sorted_order(experts, len(lengths), (tiles,))
    found = torch.full((params.work_tiles, 4), -1, dtype=torch.int32, device=DEVICE)
    run([Launch(Kernel("walk", walk, Config(64, swapped), warps=1), 4, (found, tiles, params))])

    expected = []
    for group, length in enumerate(lengths):
        start = sum(lengths[:group])
        for row in range(start, start + length, height):
            corners = [(column, row) if swapped else (row, column) for column in (0, 64, 128)]
            expected += [[group, *corner, min(row + height, start + length)] for corner in corners]
    assert sorted(found[: len(expected)].tolist()) == sorted(expected)
    assert found[len(expected) :].eq(-1).all()
