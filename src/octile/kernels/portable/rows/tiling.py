"""The row kernel's choice of tiles. It never sees the number of rows, so a row's result does not depend on it."""

from typing import NamedTuple

from triton import cdiv, next_power_of_2

from octile.kernels.portable.rows.tiles import Config

_PER_THREAD = 8  # elements of each piece: one 16-byte load of 16-bit values
_PIECES = 4  # that a thread should have in flight
_LEAST_COLUMNS = 64  # a cache line of 16-bit values
_LEAST_THREADS, _MOST_THREADS = 128, 512  # the most leaves each thread 128 registers
_MOST_HELD_BYTES = 256  # half of those registers
SECTION = 16384  # columns of a wider row that each of its programs holds
_SECTION_THREADS = 256  # so that a processor has two, and one loads while the other waits


class Shape(NamedTuple):
    """What a tiling depends on."""

    group: int  # columns in each
    groups: int  # in a row
    whole_rows: bool  # a norm needs them in one program
    held_itemsize: int  # 2 if 16-bit values go unchanged to be encoded, and otherwise 4


def _cut(size: int, parts: int, least: int, most: int) -> tuple[int, int]:
    """A power of two, and how many of it cover `size`: up to `parts`, or twice that if it saves padding."""
    coarse = next_power_of_2(cdiv(size, parts))
    blocks = (min(max(block, least), most) for block in (coarse, coarse // 2))
    block = min(blocks, key=lambda block: cdiv(size, block) * block)
    return block, cdiv(size, block)


def choose_tiles(shape: Shape, warp_size: int) -> Config:
    """Hold a tile in registers if it fits. A loop has only one piece in flight, so its pieces are larger."""
    config = _tiles(shape, _MOST_THREADS * _PER_THREAD, warp_size)
    if config.bands * config.chunks * _PER_THREAD * shape.held_itemsize <= _MOST_HELD_BYTES:
        return config
    return _tiles(shape, 2 * _MOST_THREADS * _PER_THREAD, warp_size)._replace(held=False)


def choose_sections(shape: Shape, warp_size: int) -> Config | None:
    """Tiles that each hold a section of a row, unless its groups are wider than that."""
    cut = shape.groups == 1
    if shape.group > SECTION and not cut:
        return None
    group = SECTION if cut else shape.group
    section = Shape(group, SECTION // next_power_of_2(group), True, shape.held_itemsize)
    return _tiles(section, _SECTION_THREADS * _PER_THREAD, warp_size)._replace(cut=cut)


def _tiles(shape: Shape, largest_piece: int, warp_size: int) -> Config:
    columns, chunks = _cut(shape.group, _PIECES, min(next_power_of_2(shape.group), _LEAST_COLUMNS), largest_piece)
    if shape.whole_rows:
        groups, bands = _cut(shape.groups, max(_PIECES // chunks, 1), 1, largest_piece // columns)
    else:  # other programs take the other bands
        groups, bands = _cut(shape.groups, _PIECES, 1, max(_LEAST_THREADS * _PER_THREAD // columns, 1))[0], 1
    threads = min(max(groups * columns // _PER_THREAD, _LEAST_THREADS), _MOST_THREADS)
    rows = max(threads * _PER_THREAD // (groups * columns), 1) * max(_PIECES // (bands * chunks), 1)
    return Config(rows, groups, columns, chunks, bands, held=True, warps=threads // warp_size)
