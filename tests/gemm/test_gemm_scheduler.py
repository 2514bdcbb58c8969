"""The scheduler gives every step of every tile to exactly one program, however the last wave is cut."""

import random
from collections import Counter

import pytest
import torch
from support.machine import HAS_GPU, INTERPRETED

pytestmark = [pytest.mark.kernels, pytest.mark.skipif(not (HAS_GPU or INTERPRETED), reason="it runs a kernel")]
MOST_WORK = 40


def random_slicing(draw, tiles, steps, programs):
    from octile.kernels.gemm.scheduler import Slicing

    if not (cut := tiles % programs):
        return Slicing(tiles, 1)
    slices = draw.randint(1, min(programs // cut, steps))
    lead = draw.randint(0, steps - slices)
    tail = draw.randint(0, steps - slices - lead) if cut * slices < programs else 0
    return Slicing(tiles - cut, slices, lead, tail) if slices > 1 or tail else Slicing(tiles, 1)


@pytest.mark.parametrize("swapped", [False, True])
def test_each_step_of_each_tile_is_done_once(device, swapped):
    from gemm.walk import walk

    from octile.kernels.gemm.problem import Sizes
    from octile.kernels.gemm.scheduler import count_slices, scheduler_params

    draw, with_tails = random.Random(0), 0
    for _ in range(25):
        sizes = Sizes(draw.randint(1, 2), draw.randint(1, 4), draw.randint(1, 4), draw.randint(2, 12))
        tiles, sms = sizes.batch * sizes.m * sizes.n, draw.randint(2, 9)
        slicing = random_slicing(draw, tiles, sizes.k, sms)
        params, with_tails = scheduler_params(sizes, (1, 1, 1), slicing), with_tails + (slicing.tail > 0)
        programs = min(sms, params.work_tiles)
        found = torch.full((programs, MOST_WORK, 7), -1, dtype=torch.int32, device=device)
        counts = found.new_empty(programs)
        walk[(programs,)](found, counts, *params, MOST_WORK, swapped)

        assert counts.tolist() == (found[..., 0] >= 0).sum(1).tolist()
        work = found[found[..., 0] >= 0].tolist()
        done = Counter((*each[2:5], step) for each in work for step in range(*each[5:]))
        assert (len(done), set(done.values())) == (tiles * sizes.k, {1})
        if (sizes.n if swapped else sizes.m) > 1:
            assert {tuple(each[3:5]) for each in work if each[0] == 1} == {(0, 1) if swapped else (1, 0)}
        for tile in range(tiles):
            own = sorted(each[1:2] + each[5:] for each in work if each[0] == tile)
            assert [part for part, *_ in own] == list(range(1 if tile < slicing.whole_tiles else count_slices(slicing)))
            assert all(begin < end for _, begin, end in own)
    assert with_tails > 3
