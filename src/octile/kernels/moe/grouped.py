"""What the two back ends' planners of a grouped GEMM take and return."""

import dataclasses
from functools import cache
from typing import NamedTuple

import torch

from octile.kernels.common.types import Function
from octile.kernels.moe.assignments import Assignments
from octile.kernels.moe.scheduler import TileList
from octile.runtime.kernel import Kernel, Launch


class Grouping(NamedTuple):
    """How a GEMM's rows come to be in their groups."""

    prefix: str  # of the kernel's name
    expected_rows: int  # in all groups together; like the next, it only steers the choice of tiles
    longest: int  # the rows that one group can have
    gather: torch.Tensor | None = None  # int32: the row of a for each row of the output
    one_token: Assignments | None = None  # whose assignments are the rows, with no list


class Planned(NamedTuple):
    launches: list[Launch]
    tiles: TileList | None  # to fill before them


@cache
def grouped_kernel(dense: Kernel, function: Function, prefix: str) -> Kernel:
    """A dense GEMM's configuration, for a grouped kernel. `trace()` names the first of `moe`'s two."""
    return dataclasses.replace(dense, name=f"{prefix}_{dense.name}", function=function, helper=prefix == "moe_down")
