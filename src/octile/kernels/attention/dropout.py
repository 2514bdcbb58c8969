"""Dropout's random bytes: Philox4x32-10, laid out so that a tensor core's thread draws exactly the bytes that it uses.

A thread holds rows r and r + 8 of every 16, and two columns of every 8. So one draw of 16 bytes serves those two rows,
in eight columns that are 8 apart. The code below reads as a draw for every score; the compiler sees which counters are
equal, and makes one draw for each.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.attention.bias import ByScore, by_score, elements_of
from octile.kernels.attention.kv_blocks import key_at, kv_blocks
from octile.kernels.attention.mask import Block, in_window
from octile.kernels.attention.scheduler import SchedulerParams, Tile, locate, scheduler_params
from octile.kernels.attention.softmax import as_column
from octile.kernels.common.types import Constexpr, Float32, Int32, Long, Pointer, Tensor, UInt32
from octile.runtime.arguments import Const, Int64
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch

_ROUNDS = tl.constexpr(10)
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = tl.constexpr(0xD2511F53), tl.constexpr(0xCD9E8D57)
_FIRST_BUMP, _SECOND_BUMP = tl.constexpr(0x9E3779B9), tl.constexpr(0xBB67AE85)
_SPAN = tl.constexpr(64)  # keys that one draw reaches over


class Dropout(NamedTuple):
    seed: Long | Pointer  # a value, or a pointer to one integer
    offset: Long | Pointer  # a value, or a pointer to one integer
    threshold: Int32  # the largest random byte that keeps its score
    kept: Float32  # 1 − p
    from_key_0: Constexpr[bool]  # blocks are laid from key 0, not from where a window begins


class Stream(NamedTuple):
    """The Philox state of one head of one sequence: the key, and the upper half of each counter."""

    key_0: UInt32
    key_1: UInt32
    counter_2: UInt32 | Tensor  # [rows, 1] with packed GQA
    counter_3: UInt32 | Tensor  # [rows, 1] with packed GQA


def dropout_of(args: AttentionArgs) -> Dropout | tuple[()]:
    if (dropout := args.dropout) is None:
        return ()
    seed, offset = (x if isinstance(x, torch.Tensor) else Int64(x) for x in (dropout.seed, dropout.offset))
    return Dropout(seed, offset, dropout.threshold, 1.0 - dropout.p, Const(args.left is None))


@triton.jit
def _halves(x: tl.tensor) -> tl.tuple:
    return x.to(tl.uint32), (x >> 32).to(tl.uint32)


@triton.jit
def _philox(stream: Stream, c0: tl.tensor, c1: tl.tensor) -> tl.tuple:
    k0, k1, c2, c3 = stream
    c0, c1 = c0.to(tl.uint32), c1.to(tl.uint32)
    for _ in tl.static_range(_ROUNDS):
        low_0, high_0 = _halves(c0.to(tl.uint64) * _FIRST_MULTIPLIER)
        low_2, high_2 = _halves(c2.to(tl.uint64) * _SECOND_MULTIPLIER)
        c0, c1, c2, c3 = high_2 ^ c1 ^ k0, low_2, high_0 ^ c3 ^ k1, low_0
        k0, k1 = k0 + _FIRST_BUMP, k1 + _SECOND_BUMP
    return c0, c1, c2, c3


@triton.jit
def _words(number: tl.tensor) -> tl.tuple:
    if number.dtype.is_ptr():
        number = tl.load(number)
    return _halves(tl.cast(number, tl.int64))


@triton.jit
def stream_of(dropout: Dropout, tile: Tile) -> Stream:
    """Hash the offset, the sequence and the head into two counter words, which leaves two for a score's position."""
    k0, k1 = _words(dropout.seed)
    low, high = _words(dropout.offset)
    c2, c3, _, _ = _philox(Stream(k0, k1, tile.sequence.to(tl.uint32), as_column(tile.head).to(tl.uint32)), low, high)
    return Stream(k0, k1, c2, c3)


@triton.jit
def eight_bytes(stream: Stream, row: tl.tensor, rows: tl.tensor, span: tl.tensor, residue: tl.tensor) -> tl.tensor:
    """For each of a block's rows, the bytes of the keys `span * 64 + residue + 8 n`."""
    row_pair = ((row >> 4) + (rows >> 4)) * 8 + (rows & 7)
    w0, w1, w2, w3 = _philox(stream, span * 8 + residue, row_pair)
    upper = (rows & 8) == 0
    return tl.where(upper, w0, w2).to(tl.uint64) | tl.where(upper, w1, w3).to(tl.uint64) << 32


@triton.jit
def random_bytes(dropout: Dropout, stream: Stream, block: Block) -> tl.tensor:
    """Each score's random byte, as the top byte of a uint32, where it can be compared without clearing the others."""
    spans_on, byte = block.columns >> 6, (block.columns >> 3 & 7).to(tl.uint32)
    if dropout.from_key_0 and block.columns.numel >= _SPAN:
        drawn = eight_bytes(stream, block.row, block.rows, (block.key >> 6) + spans_on, block.columns & 7)
    else:  # a thread's eight keys straddle two draws
        first = block.key + (block.columns & 7)
        span, skipped_bits = (first >> 6) + spans_on, (first & 56).to(tl.uint64)
        drawn = eight_bytes(stream, block.row, block.rows, span, first & 7) >> skipped_bits
        drawn |= eight_bytes(stream, block.row, block.rows, span + 1, first & 7) << 8 << 56 - skipped_bits
    low, high = _halves(drawn)
    return tl.where(byte < 4, low, high) << 24 - 8 * (byte & 3)


@triton.jit
def _is_kept(dropout: Dropout, drawn: tl.tensor) -> tl.tensor:
    return drawn <= tl.cast(dropout.threshold, tl.uint32) << 24 | 0xFFFFFF


@triton.jit
def apply_dropout(p: tl.tensor, dropout: Dropout, stream: Stream, block: Block) -> tl.tensor:
    """Zero the dropped elements of `p`. The others are scaled up once, in the epilogue."""
    if len(dropout) > 0:
        p = tl.where(_is_kept(dropout, random_bytes(dropout, stream, block)), p, 0.0)
    return p


@triton.jit
def mark_dropped(p: tl.tensor, dropout: Dropout, drawn: tl.tensor) -> tl.tensor:
    """Negate the elements of `p` that their `random_bytes` drop.

    The backward pass needs `p` both before and after dropout, and a sign takes no register.
    """
    return tl.where(_is_kept(dropout, drawn), p, -p)


@triton.jit
def after_dropout(marked: tl.tensor, dropout: Dropout) -> tl.tensor:
    return tl.maximum(marked, 0.0, tl.PropagateNan.ALL) if len(dropout) > 0 else marked


@triton.jit
def dropout_derivative(marked: tl.tensor, d_p: tl.tensor, dropout: Dropout) -> tl.tuple:
    """`p` and its gradient, from the gradient of the dropped and scaled `p`."""
    if len(dropout) > 0:
        marked, d_p = tl.abs(marked), tl.where(marked > 0, d_p, 0.0) * kept_factor(dropout)
    return marked, d_p


@triton.jit
def kept_factor(dropout: Dropout) -> tl.tensor:
    """What the elements that are kept are scaled up by."""
    return 1.0 / dropout.kept if len(dropout) > 0 else 1.0


# --- The kernel that records the random bytes. They depend on position alone, so the main loops are spared the stores.


class RecordConfig(NamedTuple):
    block_m: int = 32
    block_n: int = 64


@triton.jit
def record_kernel(record: ByScore, dropout: Dropout, params: SchedulerParams, config: RecordConfig) -> None:
    tile = locate(params, tl.program_id(0), config.block_m, config.block_n, config.block_m)
    if tile.row_end <= 0:
        return
    stream = stream_of(dropout, tile)
    blocks = kv_blocks(tile)
    for cursor in range(blocks.begin, blocks.end, config.block_n):
        key = key_at(blocks, cursor)
        block = Block(tile.row, key, tl.arange(0, config.block_m)[:, None], tl.arange(0, config.block_n)[None, :])
        pointers, inside = elements_of(record, tile, block)
        visible = in_window(params.window, block, tile.shift, tile.key_end)
        tl.store(pointers, (random_bytes(dropout, stream, block) >> 24).to(tl.uint8), inside & visible)


_RECORD = Kernel("dropout_record", record_kernel, RecordConfig(), warps=4, helper=True)


def prepare_record(args: AttentionArgs, gpu: Gpu) -> list[Launch]:
    if args.dropout is None or args.dropout.record is None:
        return []
    params = scheduler_params(args, gpu, _RECORD.config.block_m)
    return [Launch(_RECORD, params.items, (by_score(args.dropout.record, args), dropout_of(args), params))]
