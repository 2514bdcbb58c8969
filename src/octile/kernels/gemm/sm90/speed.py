"""What the cost model needs to know of a Hopper `Config`. Times are in SM cycles, and were fitted on an H200."""

import math

from octile.kernels.gemm.heuristics import Candidate
from octile.kernels.gemm.problem import WHOLE_ROW, Problem
from octile.kernels.gemm.sm90.config import Config
from octile.kernels.gemm.sm90.tilings import SKINNY_TOKENS, piece_widths
from octile.kernels.sm90.wgmma import ROWS

_WGMMA_BYTES = 32  # along K. A wgmma takes half a cycle for each of its columns
_LEAST_COLUMNS = 32  # that one is charged for: it has to read its A
_CONVERSION = {"int4": 13, "mxfp4": 19, "nvfp4": 18, "int8": 16, "e4m3": 20, "e5m2": 20}  # instructions for 8 weights
_INSTRUCTION = 1 / 69  # for each thread's instruction of a conversion
_PART = 9
_ALONE = 1.27  # a consumer with no partner converts so much more slowly
_TWO_CTAS = 1.24  # and two CTAs on an SM so much faster
_PROMOTED_STEP, _PROMOTED_FRAGMENT, _SCALED_COLUMN = 290, 34, 4
_SHOWING = {"conversion": 0.47, "promotion": 0.15}  # of the shorter of the tensor cores' and the CUDA cores' work
_STRIP = 85
_CLUSTER = 1500
_HANDOVER, _HANDOVER_ELEMENT = 1500, 1 / 14  # for a slice's partials to reach memory


def _step_cycles(problem: Problem, config: Config) -> float:
    """A step's share of an SM's time, if its loads keep up."""
    widths, bands = piece_widths(config), config.block_m // ROWS.value
    warpgroups = config.cooperating * config.band // ROWS.value
    a_columns = (_LEAST_COLUMNS if problem.weight_only else _LEAST_COLUMNS + width / 2 for width in widths)
    depth = config.block_k * problem.a_dtype.itemsize / _WGMMA_BYTES
    tensor = bands * depth * sum(map(max, widths, a_columns)) / 2

    others = 0.0
    if problem.weights is not None:
        parts = config.bands * config.block_k // (config.part_k or config.block_k)
        instructions = _CONVERSION[problem.weights.name] * config.block_m * config.block_k / 8
        others += (instructions * _INSTRUCTION + parts * _PART) * (_ALONE if warpgroups == 1 else 1)
    if config.promoted:  # a consumer adds up each product before its next, and only a partner can fill that gap
        columns = _SCALED_COLUMN * config.block_n * (config.scale_blocks == 0)
        others += (tensor + bands * (columns + _PROMOTED_FRAGMENT * len(widths))) / warpgroups + _PROMOTED_STEP
    others /= _TWO_CTAS if config.ctas_per_sm > 1 else 1
    return max(tensor, others) + _SHOWING["conversion" if problem.weight_only else "promotion"] * min(tensor, others)


def candidate_of(problem: Problem, config: Config) -> Candidate:
    elements, step = config.block_m * config.block_n, _step_cycles(problem, config)
    sides = config.cluster * config.block_m, config.block_n
    tokens, columns = sides[::-1] if config.swapped else sides
    # With few tokens a trip to memory is all that an exchange costs, and a lead would only add another.
    is_skinny = config.swapped and tokens <= SKINNY_TOKENS
    return Candidate(
        (tokens, columns, config.block_k),
        config.warps,
        rate=elements * config.block_k / step,
        hides_epilogue=config.consumers > config.cooperating,
        reduces_amax=problem.group == WHOLE_ROW,
        cluster=config.cluster,
        ctas_per_sm=config.ctas_per_sm,
        overhead=_STRIP * config.bands * config.block_n // config.strip_width + _CLUSTER * (config.cluster - 1),
        lead=0 if is_skinny else math.ceil((_HANDOVER + elements * _HANDOVER_ELEMENT) / step),
        takes_tails=True,
    )
