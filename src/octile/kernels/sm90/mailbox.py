"""A pipeline whose stages hold a few int32 scalars, by which a tile scheduler tells the other roles what to do.

This has a file to itself because the sanitizer tests allow racecheck's report of the store in `post` by file name.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from octile.kernels.sm90.pipeline import Pipeline, make_pipeline, producer_acquire, producer_commit


@gluon.constexpr_function
def _in_every_thread(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.jit
def make_mailbox(FIELDS: gl.constexpr, SLOTS: gl.constexpr, READERS: gl.constexpr) -> Pipeline:
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return make_pipeline([gl.allocate_shared_memory(gl.int32, [SLOTS, 1], layout) for _ in (0,) * FIELDS], READERS)


@gluon.jit
def post(mailbox: Pipeline, count: gl.tensor, values: gl.tuple) -> None:
    cells, _ = producer_acquire(mailbox, count)
    for i in gl.static_range(len(cells)):
        cells[i].store(gl.full([1], values[i], gl.int32, _in_every_thread(gl.num_warps())))
    producer_commit(mailbox, count)


@gluon.jit
def read(cells: gl.tuple) -> gl.tuple:
    """Load the scalars of one stage. Those that the caller ignores are never loaded."""
    return [gl.sum(cell.load(_in_every_thread(gl.num_warps())), 0) for cell in cells]
