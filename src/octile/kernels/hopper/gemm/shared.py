"""What the GEMM kernel's roles have in common.

A consumer holds its share of a tile as fragments, each one wgmma's result: a band of rows by a piece of the columns.
They travel as a flat tuple, row by row.
"""

from typing import Any, NamedTuple


class Config(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int  # of all consumers together
    stages: int
    swizzle: int
    swapped: bool
    consumers: int
    team: int  # consumers that share a tile. With a team of 1, two consumers take alternate tiles
    band: int  # rows: 64 for each warpgroup of a consumer
    bands: int  # for each consumer
    piece_width: int  # of the columns; the last pieces may be narrower
    strip_width: int  # of the columns that the epilogue takes at a time
    staging: int  # strips that may be on their way out at once, for each consumer
    shelves_columns: bool  # their scales and biases have room of their own in shared memory
    promoted: bool  # each step's sum leaves the tensor cores, and is added in fp32
    gated: bool
    keeps_zero: bool  # the activation is known to take 0 to 0
    group_strips: int  # that share a dynamic scale, or else 1


class Corner(NamedTuple):
    """Where a block of a matrix begins."""

    batch: Any
    top: Any
    left: Any


class Operands(NamedTuple):
    left: Any
    right: Any  # a tuple, with one Tiled for each piece
    scales: Any


class Channels(NamedTuple):
    """All that passes from the loader to the consumers."""

    units: Any  # a mailbox: a Unit's fields, then the ring's count at its first step
    stages: Any  # a ring: the left block, then the right one's pieces
