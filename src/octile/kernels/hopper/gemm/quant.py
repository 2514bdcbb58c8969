"""Where a consumer gets the scales for its strips: a group's from its own registers, a whole row's at a meeting."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from octile.kernels.hopper.fragments import row_magnitudes
from octile.kernels.hopper.gemm.meeting import meet
from octile.kernels.hopper.gemm.shared import Config, Corner
from octile.kernels.parts.quant import dynamic_scale, static_scale, store_scale


class Quantization(NamedTuple):
    quantizer: Any
    size: Any  # the output's rows and columns
    meeting: Any  # empty unless a scale spans the whole row


@gluon.jit
def scale_for(quant: Quantization, z: gl.tuple, member: gl.tensor, config: Config) -> gl.tensor:
    """The static scale, or else the dynamic one of each row of these strips."""
    if quant.quantizer.static:
        return static_scale(quant.quantizer)
    else:
        largest = row_magnitudes(z)
        if len(quant.meeting) > 0:
            largest = meet(quant.meeting, largest, member, config)
        return dynamic_scale(quant.quantizer, largest)


@gluon.jit
def store_scales(quant: Quantization, scale: gl.tensor, corner: Corner, WIDTH: gl.constexpr) -> None:
    """The dynamic scales of the WIDTH columns from `corner`."""
    if len(quant.meeting) > 0:
        group, ours = 0, corner.left == 0
    else:
        group, ours = corner.left // WIDTH, corner.left < quant.size[1]
    rows = corner.top + gl.arange(0, scale.shape[0], scale.type.layout)
    store_scale(quant.quantizer, corner.batch, rows, group, scale, (rows < quant.size[0]) & ours)
