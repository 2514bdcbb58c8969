"""A kernel together with everything about it that is chosen before compiling, and one launch of it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch


@dataclass(frozen=True, eq=False)  # the functions that choose kernels cache them, so identity will do, and is quick
class Kernel:
    name: str
    function: Any  # a Triton or Gluon function whose last parameter is `config`
    config: Any  # a NamedTuple of compile-time constants
    warps: int
    stages: int = 1  # the depth of Triton's software pipeline
    registers: int | None = None  # the most for each thread at launch
    cluster: int = 1  # CTAs for each of a launch's `programs`: a thread-block cluster, which needs sm_90
    pdl: bool = False  # programmatic dependent launch: the kernel itself waits for the one before it
    pdl_up_to: int | None = None  # programs; a larger grid starts as usual, from the same binary
    cooperative: bool = False  # all programs are resident at once, so they may wait for each other
    helper: bool = False  # `trace()` names the operation's main kernel, not this one


class Launch(NamedTuple):
    kernel: Kernel
    programs: int  # the grid has one axis, since the others stop at 65,535
    arguments: tuple[Any, ...]  # all but `config`
    note: str = ""  # for `trace()` to add to its reason
    keeps: Any = None  # a temporary tensor that the arguments know only by its address


def short_name(dtype: torch.dtype) -> str:
    """A dtype as kernel names spell it: fp16, bf16, int8, e4m3."""
    return (
        str(dtype)
        .removeprefix("torch.")
        .removeprefix("float8_")
        .removesuffix("fn")
        .replace("bfloat", "bf")
        .replace("float", "fp")
    )
