"""How a gated GEMM brings each gate into the tile, and the thread, that has its up.

A tile's columns alternate between a run of gates and the run of their ups. b, its scales, the bias and c are all read
through `source_of`, so the caller's order needs no copy:

    a tile's column     0  1  …   7 │ 8    9    …  15  │ 16  17 …
    from halves         0  1  …   7 │ H    H+1  …  H+7 │  8   9 …       H is N / 2
    from interleaved    0  2  …  14 │ 1    3    …  15  │ 16  18 …

In an MMA's accumulator, columns 8 apart lie in one thread, and so do rows 8 apart. With runs of 8, gating therefore
moves no value between threads, even with swapped operands, and its result is again in an accumulator's layout.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from octile.kernels.common.types import Constexpr, Int32
from octile.kernels.gemm.arguments import GemmArgs
from octile.runtime.arguments import Aligned, Const

GATE_RUN = 8


class Pairing(NamedTuple):
    """Gate n is the caller's column `n · step`, and its up lies `up` columns further on."""

    up: Int32
    step: Constexpr[int]
    run: Constexpr[int]


def pair_offsets(args: GemmArgs) -> tuple[int, int]:
    """A `Pairing`'s `up` and `step`."""
    return (args.sizes[2] // 2, 1) if args.in_halves else (1, 2)


def pairing_of(args: GemmArgs, run: int) -> Pairing | tuple[()]:
    """Empty if a tile's columns are in the caller's order, as interleaved ones are in runs of 1."""
    if run != GATE_RUN:
        return ()
    up, step = pair_offsets(args)
    return Pairing(Aligned(up, run) if up % run == 0 else up, Const(step), Const(run))


@triton.jit
def source_of(pairing: Pairing, columns: tl.tensor) -> tl.tensor:
    """The caller's columns that a tile's stand for.

    Past the last pair, an up lies outside the matrix. So does a gate, except in halves, where it reads some up.
    """
    if len(pairing) > 0:
        gates = columns // (2 * pairing.run) * pairing.run + columns % pairing.run
        columns = gates * pairing.step + columns // pairing.run % 2 * pairing.up
    return columns
