"""The Hopper attention kernel's compile-time configuration, and how it budgets registers and shared memory."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from octile.kernels.attention.problem import Problem
from octile.kernels.attention.scheduler import Tile
from octile.kernels.common.fast_divmod import quotient
from octile.kernels.common.types import Barriers, Maybe
from octile.kernels.sm90.mailbox import read
from octile.kernels.sm90.pipeline import FEWEST_REGISTERS, Pipeline
from octile.kernels.sm90.tma import Clipped, tokens_in
from octile.kernels.sm90.wgmma import ROWS
from octile.runtime.gpu import Gpu


class Config(NamedTuple):
    block_m: int  # 64 query rows for each consumer
    block_n: int  # keys in each step
    dim: int
    v_dim: int
    column_major_v: bool
    promoted: bool  # V is fp8, so each block's P·V is added to `acc` in fp32
    groups: int  # consumer warpgroups
    q_stages: int
    k_stages: int
    v_stages: int
    staging_bytes: int  # for each consumer's output
    held_chunks: int  # how many of Q's chunks stay in registers
    pingpong: bool  # named barriers make the consumers issue their wgmmas in turn
    overlaps_exponentials: bool  # they run under P·V. With three consumers the others keep the tensor cores busy
    registers: int  # for each thread of a consumer
    helper_registers: int  # for each thread of the scheduler and the producer
    producer_warps: int
    peels_first_step: bool = True  # a tile's first step and the epilogue have code of their own, before the loop
    speculates: bool = False  # unmasked blocks take speculative steps
    splitkv: bool = False  # tiles come from a work list, and may be splits
    part_keys: int = 0  # of a block of 8-bit pages, that the dequantizer takes at once; 0 with no dequantizer
    band_keys: int = 0  # of such a part, in one turn of its inner loop


class Pipelines(NamedTuple):
    """All that passes between the warp roles."""

    tiles: Maybe[Pipeline]  # a mailbox of `Tile`s, from the scheduler to the other roles
    tile_wanted: Barriers  # one, by which the producer asks the scheduler for a tile
    q: Sequence[Pipeline]  # one for each consumer: [q_stages, 64, chunk] for each chunk of the head
    k: Pipeline  # [k_stages, block_n, chunk] for each chunk
    v: Pipeline  # [v_stages, block_n, chunk], or transposed if `column_major_v`
    codes: tuple[Any, ...]  # K's and V's `Codes`, on their way to the dequantizer, if there is one


TILE_FIELDS = gl.constexpr(len(Tile._fields))


@gluon.jit
def tile_in(cells: gl.tuple) -> Tile:
    """The tile in a stage of the mailbox. With split-KV, one more cell holds the slot for its result."""
    return Tile(*read(cells[:TILE_FIELDS]))


@gluon.jit
def reused_in(cells: gl.tuple) -> gl.tuple:
    """With a dequantizer, the last two cells: key 0's row among the reused blocks, and the first key not there."""
    return read(cells[TILE_FIELDS + 1 :])


@gluon.jit
def first_token(tile: Tile, tensor: Clipped, GROUP: gl.constexpr) -> gl.tensor:
    """Of a consumer's rows. `tensor` is Q or the output, which are packed alike."""
    return tile.row + GROUP * tokens_in(tensor)


@gluon.jit
def packed_rows(tile: Tile, tensor: Clipped, GROUP: gl.constexpr, offsets: gl.tensor) -> gl.tuple:
    """A consumer's rows: the tile with a head for each, and each one's token. A spare row's is past the tile's end."""
    if len(tensor.packing) == 0:
        return tile, first_token(tile, tensor, GROUP) + offsets
    else:
        number, batch, head, kv_batch, kv_head, q_start, k_start, shift, row, row_end, key, key_end = tile
        tokens = quotient(offsets, tensor.packing.by_heads)
        heads = head + offsets - tokens * tensor.packing.heads
        by_rows = Tile(number, batch, heads, kv_batch, kv_head, q_start, k_start, shift, row, row_end, key, key_end)
        return by_rows, gl.where(tokens < tensor.packing.tokens, first_token(tile, tensor, GROUP) + tokens, row_end)


# --- Choosing a `Config` for a head size and a mix of features.

# A head between two sizes is padded by TMA.
_CHUNKS = {32: (32,), 64: (64,), 96: (64, 32), 128: (128,), 192: (128, 64), 256: (128, 128)}
WIDEST_HEAD = max(_CHUNKS)
WIDEST_FP8_VALUES = 128
_BOOKKEEPING_REGISTERS = 32  # of a consumer's thread, for addresses, counts and the softmax's state
_HEADROOM = 8  # registers left free: holding Q is not worth the risk of a spill
_TREE_REGISTERS = 16
_SMALL_BYTES = 2048  # for barriers and the mailbox
DEQUANTIZER_REGISTERS = 56
STAGING_BYTES = 16 << 10, 8 << 10  # for each consumer
_LEAST_STAGING_BYTES = 4 << 10  # beside a dequantizer, whose codes need the rest
_PART_KEYS, _BAND_KEYS = 64, 32


class _Roles(NamedTuple):
    registers: int
    helper_registers: int
    producer_warps: int


@cache
def chunks(dim: int) -> tuple[int, ...]:
    return _CHUNKS[min(size for size in _CHUNKS if size >= dim)]


def query_chunks(problem: Problem) -> tuple[int, ...]:
    """The widths of Q's and K's chunks. A query hook may look at a whole row, so it gets the head in one chunk."""
    widths = chunks(problem.dim)
    return (1 << (sum(widths) - 1).bit_length(),) if problem.query_hook else widths


def staged_chunks(problem: Problem, config: Config) -> tuple[int, ...]:
    """The widths of the output's chunks that are staged in shared memory at once."""
    widths, room = chunks(problem.v_dim), config.staging_bytes // ROWS.value // problem.out_dtype.itemsize
    return widths if sum(widths) <= room else (min(*widths, room),)


def _element_bytes(problem: Problem) -> tuple[int, int]:
    """The size of an element of K and of V in shared memory. The producer dequantizes a paged cache to 16 bits."""
    return (2, 2) if problem.paged else (problem.dtypes[1].itemsize, problem.dtypes[2].itemsize)


def _roles(problem: Problem) -> _Roles:
    """The register split and the producer's warps, for a CTA with two consumers."""
    if problem.block_size:  # the producer and the scheduler keep the address of a list
        return _Roles(232, 40, 1)
    if not problem.paged:
        return _Roles(240, FEWEST_REGISTERS, 1)
    if problem.page_loads == "tma":
        return _Roles(232, 40, 2)
    if problem.page_loads == "codes":
        return _Roles(208, 40, 2)
    return _Roles(216, 56, 4) if problem.dtypes[1].itemsize > 1 else _Roles(208, 72, 4)


def _room(problem: Problem) -> int:
    """The registers that a consumer's thread has for fragments."""
    return _roles(problem).registers - _BOOKKEEPING_REGISTERS


def _is_promoted(problem: Problem) -> bool:
    return _element_bytes(problem)[1] == 1


def _registers(problem: Problem, block_n: int) -> int:
    """The registers that a thread needs for `acc`, a block's `s`, the previous block's `p`, and the features."""
    output, p = sum(chunks(problem.v_dim)) // 2, block_n * _element_bytes(problem)[1] // 8
    by_score = max(problem.bytes_by_score, 2) * block_n // 8 if problem.bytes_by_score else 0
    features = by_score + problem.dropout * 32 + problem.key_scales * block_n // 8
    return output * (1 + _is_promoted(problem)) + block_n // 2 + p + features


def _shared_bytes(problem: Problem, config: Config) -> int:
    key_bytes = sum(query_chunks(problem)) * _element_bytes(problem)[0]
    value_bytes = sum(chunks(problem.v_dim)) * _element_bytes(problem)[1]
    buffers = (config.q_stages * config.block_m + config.k_stages * config.block_n) * key_bytes
    buffers += config.v_stages * config.block_n * value_bytes
    staging = ROWS.value * sum(staged_chunks(problem, config)) * problem.out_dtype.itemsize
    bias = ROWS.value * config.block_n * problem.bias_bytes
    small = _SMALL_BYTES * (2 if config.producer_warps == 4 or config.part_keys else 1)
    if config.part_keys:  # a block of codes and one more part, and two blocks' scales
        buffers += (config.block_n + config.part_keys) * (key_bytes + value_bytes) // 2 + 2 * config.block_n * 8
    return buffers + config.groups * (staging + bias + problem.key_scales * config.block_n * 4) + small


def _peels_first_step(problem: Problem, spare: int) -> bool:
    """Where no step speculates, peeling gains 2% on long tiles, but doubles the code that a tile runs.

    A window's tiles can be two steps long, and would then spend half their time on misses of the instruction cache.
    A tree's code is in the first step, and beside a dequantizer nothing makes up for the time that its misses take.
    Without peeling, the previous tile's `row_max` and `row_sum` hold registers throughout the loop.
    """
    if "tree" in problem.score_flags and problem.page_loads == "codes":
        return spare < -_TREE_REGISTERS  # int8 then reloads eight registers in a step, and is still 4% faster
    return spare < 0 or not problem.window


def _layouts(problem: Problem, block_n: int, short: bool, speculates: bool) -> list[Config]:
    """The ways to run steps of `block_n` keys, best first."""
    widths = query_chunks(problem)
    small_head = max(problem.dim, problem.v_dim) <= 64
    small_head &= "tree" not in problem.score_flags  # three consumers have no registers for it
    # With small heads the exponentials take as long as the wgmmas, and a third warpgroup keeps both units busy.
    three = small_head and not (short or problem.bytes_by_score or problem.dropout or problem.key_scales)
    three &= not (problem.paged or problem.splitkv or problem.block_size)
    three &= speculates and problem.dtypes[0] != torch.int8
    spare = _room(problem) - _HEADROOM - _registers(problem, block_n)
    spare -= _TREE_REGISTERS * ("tree" in problem.score_flags)
    held = (
        0 if three else sum(sum(widths[: i + 1]) * problem.dtypes[0].itemsize / 8 <= spare for i in range(len(widths)))
    )
    part_keys = min(block_n, _PART_KEYS) if problem.page_loads == "codes" else 0
    return [
        Config(
            block_m=ROWS.value * (3 if three else 2),
            block_n=block_n,
            dim=problem.dim,
            v_dim=problem.v_dim,
            column_major_v=problem.column_major_v or _is_promoted(problem),
            promoted=_is_promoted(problem),
            groups=3 if three else 2,
            q_stages=q_stages,
            k_stages=k_stages,
            v_stages=v_stages,
            staging_bytes=staging_bytes,
            held_chunks=held,
            # With only exact steps, two consumers mostly fall into step by themselves.
            pingpong=speculates or problem.splitkv or "alibi" in problem.score_flags,
            overlaps_exponentials=not three,
            part_keys=part_keys,
            band_keys=min(part_keys, _BAND_KEYS if max(problem.dim, problem.v_dim) > 64 else part_keys),
            peels_first_step=not speculates and _peels_first_step(problem, spare),
            speculates=speculates,
            splitkv=problem.splitkv,
            **(_Roles(160, 32, 1) if three else _roles(problem))._asdict(),
        )
        for staging_bytes in (*STAGING_BYTES, *[_LEAST_STAGING_BYTES] * bool(part_keys))
        for q_stages in ((1,) if held == len(widths) else (2, 1))
        for k_stages, v_stages in ((3, 3), (3, 2) if speculates else (2, 3), (2, 2))  # speculation holds K longer
    ]


def configure(problem: Problem, short: bool, may_speculate: bool, gpu: Gpu) -> Config:
    """Choose the largest `block_n` that fits.

    It depends on neither flag, so a sequence meets the same blocks in any batch.
    """
    speculates = may_speculate and not _is_promoted(problem)  # an fp8 `p` has no headroom
    fitting = [block_n for block_n in (128, 64) if _registers(problem, block_n) <= _room(problem)]
    widths = [*fitting, 32]  # where even that spills, it still runs
    layouts = (config for block_n in widths for config in _layouts(problem, block_n, short, speculates))
    return next(config for config in layouts if _shared_bytes(problem, config) <= gpu.shared_bytes)
