"""The quantizing epilogue on a consumer's strips.

A group's maximum is in the consumer's own registers. A whole row's is spread over a row of tiles, whose programs meet
to share it: each posts its maxima, waits for the others and reads them all, while the results stay in registers.

The wait cannot deadlock. The launch is cooperative, so all programs are resident; and the grid is a multiple of the
tiles in a row, so those tiles fall to different programs in the same wave, which waits only for earlier waves.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from octile.kernels.hopper.fragments import ROWS, column_numbers, row_numbers, zero_result
from octile.kernels.hopper.gemm.shared import Config
from octile.kernels.parts.gemm.split import count_in
from octile.kernels.parts.gemm.tiles import Unit
from octile.kernels.parts.quant import dynamic_scale, encode, magnitudes, smoothing, static_scale, store_scale

_PEERS_AT_ONCE = gl.constexpr(16)


class Strip(NamedTuple):
    """A block of the output, the right way up whether or not the kernel swapped its operands."""

    content: Any
    batch: Any
    top: Any
    left: Any


class Meeting(NamedTuple):
    """A place is the rows that one consumer holds, in each tile of a row of tiles."""

    maxima: Any  # [places, peers, a place's rows]
    counters: Any  # for each place: the peers that have arrived, plus those that have left
    peers: Any


class Quantization(NamedTuple):
    quantizer: Any
    size: Any  # the output's rows and columns
    meeting: Any  # empty unless a scale spans the whole row


@gluon.jit
def quantize_strips(
    quant: Quantization, results: gl.tuple, unit: Unit, dtype: gl.constexpr, MEMBER: gl.constexpr, config: Config
) -> gl.tuple:
    """Both the results and the codes are the fields of Strips."""
    z = [_smoothed(quant, Strip(*fields)) for fields in results]
    if quant.quantizer.static:
        scales = (static_scale(quant.quantizer),) * gl.constexpr(len(z))
    else:
        scales = _dynamic_scales(quant, z, results, unit, MEMBER, config)
    codes: gl.tuple = ()
    for i in gl.static_range(len(z)):
        codes += ((encode(quant.quantizer, z[i], scales[i], dtype),) + results[i][1:],)
    return codes


@gluon.jit
def _smoothed(quant: Quantization, strip: Strip) -> gl.tensor:
    return strip.content * smoothing(quant.quantizer, strip.left + column_numbers(strip.content), quant.size[1])


@gluon.jit
def _largest(z: gl.tuple, results: gl.tuple, width: gl.tensor, SPAN: gl.constexpr) -> gl.tuple:
    """Each row's largest magnitude in each run of SPAN strips. Columns from `width` on, if given, do not count."""
    largest: gl.tuple = ()
    in_thread = z[0]
    for i in gl.static_range(len(z)):
        size = gl.abs(z[i])
        if width is not None:
            size = gl.where(Strip(*results[i]).left + column_numbers(size) < width, size, 0.0)
        in_thread = size if i % SPAN == 0 else gl.maximum(in_thread, size, tl.PropagateNan.ALL)
        if i % SPAN == SPAN - 1:
            largest += (gl.max(magnitudes(in_thread), 1),)
    return largest


@gluon.jit
def _dynamic_scales(
    quant: Quantization, z: gl.tuple, results: gl.tuple, unit: Unit, MEMBER: gl.constexpr, config: Config
) -> gl.tuple:
    """Store each group's scales, and return each strip's as `[rows, 1]`."""
    SPAN: gl.constexpr = config.group_strips
    if Strip(*results[len(z) - 1]).left + z[0].shape[1] > quant.size[1]:  # a column past the end still has a bias
        largest = _largest(z, results, quant.size[1], SPAN)
    else:
        largest = _largest(z, results, None, SPAN)
    if len(quant.meeting) > 0:
        largest = _meet(quant.meeting, largest, unit, MEMBER, config)

    scales: gl.tuple = ()
    for group in gl.static_range(len(largest)):
        scale = dynamic_scale(quant.quantizer, largest[group])
        strip = Strip(*results[group * SPAN])
        rows = strip.top + gl.arange(0, scale.shape[0], scale.type.layout)
        if len(quant.meeting) == 0:
            number, wanted = strip.left // (SPAN * z[0].shape[1]), strip.left < quant.size[1]
        else:
            number, wanted = 0, strip.left == 0
        store_scale(quant.quantizer, strip.batch, rows, number, scale, (rows < quant.size[0]) & wanted)
        scales += (scale[:, None],) * SPAN
    return scales


@gluon.jit
def _place(meeting: Meeting, unit: Unit, MEMBER: gl.constexpr, config: Config) -> gl.tensor:
    return unit.tile // meeting.peers * config.team + MEMBER


@gluon.jit
def _meet(meeting: Meeting, ours: gl.tuple, unit: Unit, MEMBER: gl.constexpr, config: Config) -> gl.tuple:
    """From each band's maxima over this tile to those over the whole row."""
    SIZE: gl.constexpr = len(ours) * ROWS
    place = _place(meeting, unit, MEMBER, config)
    maxima = meeting.maxima + (place * meeting.peers).to(gl.int64) * SIZE
    for band in gl.static_range(len(ours)):
        rows = band * ROWS + gl.arange(0, ROWS, ours[band].type.layout)
        gl.store(maxima + unit.tile % meeting.peers * SIZE + rows, ours[band], cache_modifier=".cg")
    arrived = count_in(meeting.counters + place) + 1
    while arrived < meeting.peers:
        arrived = gl.atomic_add(meeting.counters + place, 0, sem="acquire")

    block = zero_result(_PEERS_AT_ONCE)
    for first in range(0, meeting.peers, _PEERS_AT_ONCE):
        posts = maxima + gl.minimum(first + column_numbers(block), meeting.peers - 1) * SIZE + row_numbers(block)
        raised: gl.tuple = ()
        for band in gl.static_range(len(ours)):
            theirs = gl.max(gl.load(posts + band * ROWS, cache_modifier=".cg"), 1)
            raised += (gl.maximum(ours[band], gl.convert_layout(theirs, ours[band].type.layout)),)
        ours = raised
    return ours


@gluon.jit
def leave_meeting(quant: Quantization, unit: Unit, MEMBER: gl.constexpr, config: Config) -> None:
    """Nobody waits any longer once all have left, so the last to leave resets the counter."""
    if len(quant.meeting) > 0:
        counter = quant.meeting.counters + _place(quant.meeting, unit, MEMBER, config)
        if gl.atomic_add(counter, 1, sem="relaxed") == 2 * quant.meeting.peers - 1:
            gl.store(counter, 0)
