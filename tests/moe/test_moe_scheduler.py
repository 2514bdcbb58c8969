"""The sort and the grouped scheduler, by themselves."""

from itertools import groupby

import pytest
import torch
from support.machine import DEVICE, HAS_GPU, INTERPRETED, thorough_case

pytest.importorskip("triton")

from group_walk import Config, walk

from octile.kernels.gemm.problem import Sizes
from octile.kernels.gemm.scheduler import WorkTile
from octile.kernels.moe import sort
from octile.kernels.moe.assignments import Assignments
from octile.kernels.moe.groups import padded_groups
from octile.kernels.moe.scheduler import Cutting, schedule_of
from octile.runtime.arguments import Int64
from octile.runtime.gpu import installed
from octile.runtime.kernel import Kernel, Launch
from octile.runtime.launch import registry

pytestmark = [pytest.mark.kernels, pytest.mark.skipif(not (HAS_GPU or INTERPRETED), reason="runs kernels")]


def run(launches):
    registry.run(launches, DEVICE, torch.cuda.current_stream().cuda_stream if HAS_GPU else 0)


def assignments_to(experts, count):
    strides = map(Int64, experts.stride())
    return Assignments(experts, *strides, None, count, count, experts.shape[1], 0, experts.numel())


def sorted_order(experts, count, lists=(), counts_first=False):
    order = sort.Order(*torch.full((2, experts.numel()), -7, dtype=torch.int32, device=DEVICE))
    counts = order.rows.new_empty(64, padded_groups(count)) if counts_first else None
    run(sort.prepare(assignments_to(experts, count), counts, order, lists, installed(DEVICE), follows_quantize=False))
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


STEPS = 7


def walked(schedule, cutting, programs):
    """Each work tile in order, with its row end, and the number of whole tiles and of the others' slices."""
    found = torch.full((schedule.most_row_tiles * schedule.across + programs, 10), -1, dtype=torch.int32, device=DEVICE)
    run([Launch(Kernel("walk", walk, Config(64), warps=1), programs, (found, schedule, cutting))])
    return [(WorkTile(*fields[:7]), *fields[7:]) for fields in found.tolist() if fields[0] >= 0]


@pytest.mark.parametrize(
    ("height", "programs", "cutting"), [(16, 4, ()), (48, 13, Cutting(6, 3)), (48, 40, Cutting(13, STEPS))]
)
@pytest.mark.parametrize("lengths", [(0, 100, 1, 48, 0), (49, 49, 49), (0, 0, 97)], ids=str)
def test_persistent_programs_cover_each_group_once(height, programs, cutting, lengths):
    experts = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))[:, None].to(DEVICE)
    schedule = schedule_of(Sizes(len(lengths), len(experts), 150, 64 * STEPS), (height, 64, 64), 4, None, experts)
    sorted_order(experts, len(lengths), (schedule.tiles,))
    expected = [
        (group, row, column, min(row + height, sum(lengths[: group + 1])))
        for group in range(len(lengths))
        for row in range(sum(lengths[:group]), sum(lengths[: group + 1]), height)
        for column in (0, 64, 128)
    ]
    last_wave = len(expected) % programs
    cut = last_wave if cutting and last_wave <= cutting.most_tiles else 0

    found = []
    for tile, parts in groupby(walked(schedule, cutting, programs), lambda each: each[0].tile):
        works, row_ends, whole_tiles, slices = zip(*parts, strict=True)
        assert set(whole_tiles) == {len(expected) - cut}
        assert [work.slice for work in works] == list(range(slices[0] if tile >= whole_tiles[0] else 1))
        assert (tile >= whole_tiles[0]) == (len(works) > 1)
        assert cut * len(works) <= programs
        assert all(work.step < work.step_end for work in works)
        assert [step for work in works for step in range(work.step, work.step_end)] == list(range(STEPS))
        found += {(*work[2:5], end) for work, end in zip(works, row_ends, strict=True)}
    assert sorted(found) == expected


def test_tiles_go_down_even_bands_that_stay_in_one_group():
    experts = torch.tensor([0] * 20 + [1] * 70, device=DEVICE)[:, None]
    schedule = schedule_of(Sizes(2, 90, 128, 64), (16, 64, 64), 4, None, experts)
    sorted_order(experts, 2, (schedule.tiles,))
    bands = [(0, 16), (20, 36, 52), (68, 84)]
    expected = [(row, column) for band in bands for column in (0, 64) for row in band]
    assert [(work.row, work.column) for work, *_ in walked(schedule, (), 3)] == expected


def test_an_assignment_that_adds_nothing_has_no_rows_and_one_step_in_each_slice():
    experts = torch.tensor([[2, -1, 3]], device=DEVICE)
    schedule = schedule_of(Sizes(3, 3, 64, 64 * STEPS), (16, 64, 64), 4, assignments_to(experts, 3), experts)
    found = [(*work[2:], end) for work, end, *_ in walked(schedule, Cutting(3, 2), 8)]
    skipped = [(0, row, 0, step, step + 1, row) for row in (1, 2) for step in (0, 3)]
    assert found == [(2, 0, 0, 0, 3, 1), (2, 0, 0, 3, 7, 1), *skipped]
