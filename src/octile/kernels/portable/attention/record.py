"""Writes down dropout's random bytes. They depend on position alone, so attention's own loop is spared the stores."""

from typing import NamedTuple

import triton
import triton.language as tl

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.parts.attention.bias import ByScore, by_score, elements_of
from octile.kernels.parts.attention.block import Block
from octile.kernels.parts.attention.dropout import Dropout, dropout_of, random_bytes, stream_of
from octile.kernels.parts.attention.mask import in_window
from octile.kernels.parts.attention.tiles import Work, locate, work_of
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch


class Config(NamedTuple):
    block_m: int = 32
    block_n: int = 64


@triton.jit
def record_kernel(record: ByScore, dropout: Dropout, work: Work, config: Config) -> None:
    tile = locate(work, tl.program_id(0), config.block_m, config.block_n, config.block_m)
    if tile.row_end <= 0:
        return
    stream = stream_of(dropout, tile)
    for key in range(tile.key, tile.key_end, config.block_n):
        block = Block(tile.row, key, tl.arange(0, config.block_m)[:, None], tl.arange(0, config.block_n)[None, :])
        pointers, inside = elements_of(record, tile, block)
        visible = in_window(work.window, block, tile.shift, tile.key_end)
        tl.store(pointers, (random_bytes(dropout, stream, block) >> 24).to(tl.uint8), inside & visible)


_PLAN = Kernel("dropout_record", record_kernel, Config(), warps=4, helper=True)


def prepare(args: AttentionArgs, gpu: Gpu) -> list[Launch]:
    if args.dropout is None or args.dropout.record is None:
        return []
    work = work_of(args, gpu, _PLAN.config.block_m)
    return [Launch(_PLAN, work.items, (by_score(args.dropout.record, args), dropout_of(args), work))]
