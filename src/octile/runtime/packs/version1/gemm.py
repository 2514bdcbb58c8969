"""The calls behind version 1's GEMM kernels."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import torch

from octile.runtime.calls import Operand, PublicCall, TensorSpec, operand, public_call, tensor
from octile.runtime.packs.version1.specs import (
    Guess,
    Helpers,
    OldKernel,
    Result,
    activation_of,
    dtype_of,
    group_in,
    is_aligned,
    matrix,
    results,
    size,
)

_Shape = tuple[int, int, int]  # M, N and K

# Version 1's Hopper tiles for more than 64 rows, before any swap of the operands.
_TILES = (
    *product((64,), (64, 128, 160, 192, 256, 320)),
    *product((128,), (64, 128, 160, 192, 256)),
    (256, 64),
    (256, 128),
)
_SWIZZLE = 16  # Hopper's default. Asking for it changes no binary, but makes a scale for each row take two passes
# A tile is at its best where it cuts the output into one wave for 132 SMs.
_TALL = [(12 * rows, 11 * columns, depth) for (rows, columns), depth in product(_TILES, (256, 8192))]
# A rebuilt pack needs the tiles that have come since as well. Each is tokens by columns, and again makes one wave.
_LATER_TILES = (
    *product((112, 144, 160, 176, 208, 224), (128,)),
    *product((160, 192, 208), (256,)),
    *product((80, 96), (64,)),
    *product((128,), (80, 96, 144, 160, 224)),
    *((96, 128), (96, 256), (128, 128), (192, 128), (256, 128), (128, 256), (128, 64)),
)
_TALL += [
    (rows * across, columns * (132 // across), depth)
    for (rows, columns), across, depth in product(_LATER_TILES, (1, 4), (2048, 16_384))
]
_SKINNY = list(product((16, 32, 64), (1024, 4096, 6144, 8448, 16_896), (256, 32_768)))
_SQUARE = [(side, side, 4096) for side in (128, 512, 2048, 8192)]
_ROW_WIDTHS = (512, 1024, 2048, 4096, 8192, 16_384)  # one for each second pass


class _Matrix(NamedTuple):
    dtype: torch.dtype
    aligned: bool
    column_major: bool


class _Problem(NamedTuple):
    """All of a call but its sizes and its config. `b` is seen as `[N, K]`."""

    a: _Matrix
    b: _Matrix
    c: _Matrix | None
    scales: tuple[Any, Any]  # of a and b; empty where the scale is a number
    scaled: bool
    alpha: Any
    beta: Any
    bias: Any
    activation: Any
    interleave: int
    fast: bool
    backend: str | None
    result: Result


def _matrix(argument: Any) -> _Matrix:
    if hasattr(argument, "descriptor"):
        return _Matrix(dtype_of(argument.descriptor), True, bool(argument.column_major))
    return _Matrix(dtype_of(argument.pointer), is_aligned(argument.pointer), argument.row == 1)


def guess(kernel: OldKernel, helpers: Helpers) -> Guess:
    config, unit = kernel.config, "simt" if kernel.has("simt") else None
    tile = (config.block_n, config.block_m) if config.swapped else (config.block_m, config.block_n)
    # The caller may have forced this tiling, or a card of another size may have chosen it.
    exact = operand(
        "GemmConfig",
        tile=None if kernel.has("skinny") else (*tile, config.block_k),
        warps=config.warps,
        stages=config.stages,
        swizzle=config.swizzle,
        unit=unit,
    )
    problems = list(_problems(kernel, helpers))
    calls = [call for problem in problems for call in _sweep(problem, unit, kernel.on_hopper)]
    forced = [call for each in problems if kernel.on_hopper for call in _each_tile(each, size(config.block_k))]
    return Guess(kernel, calls, forced, [_search(problem, kernel, exact) for problem in problems])


def _problems(kernel: OldKernel, helpers: Helpers) -> Iterator[_Problem]:
    args, swapped = kernel.args, bool(kernel.config.swapped)
    if kernel.on_hopper:
        left, right, steps = args.operands.left, args.operands.right[0], args.operands.scales
        out, terms, quantizer = (
            args.outputs.out,
            args.outputs.terms,
            args.outputs.quant and args.outputs.quant.quantizer,
        )
    else:
        left, right, steps, out, terms, quantizer = (
            args.left,
            args.right,
            args.scales,
            args.out,
            args.terms,
            args.quantizer,
        )
    sides = [(_matrix(left), steps.left or terms.rows.scale), (_matrix(right), steps.right or terms.columns.scale)]
    (a, a_scale), (b, b_scale) = sides[::-1] if swapped else sides
    c, stored, interleave = terms.c and _matrix(terms.c), _matrix(out), out.interleave and size(out.interleave, 128)
    if c and swapped:  # the kernel computes the transpose
        c = c._replace(column_major=not c.column_major)
    column_major = stored.column_major if kernel.on_hopper else swapped
    first = Result(stored.dtype, stored.aligned, quantizer, group_in(kernel.name), column_major)

    def follows(config: Any, second: Any) -> bool:
        same_layout = second.out.interleave == interleave and (second.source.row == 1) == stored.column_major
        return same_layout and not second.written and config.block == (first.group or 0)

    for result in results(first, kernel, helpers, follows, (32, 64, 128) if interleave else (40,)):
        yield _Problem(
            a,
            b,
            c,
            (a_scale, b_scale),
            kernel.has("scaled"),
            terms.alpha,
            terms.beta,
            terms.rows.bias or terms.columns.bias,
            activation_of(terms.activation),
            interleave,
            kernel.has("fast"),
            kernel.backend,
            result,
        )


def _shapes(problem: _Problem, on_hopper: bool) -> list[_Shape]:
    """Shapes that between them get the usual tilings, which on the portable back end are all of them."""
    shapes = [*_SKINNY, *_SQUARE, *_TALL * on_hopper]
    if problem.result.is_by_row:
        gates = 2 if problem.activation == "swiglu" else 1
        shapes += [(rows, width * gates, 4096) for rows, width in product((16, 2048), _ROW_WIDTHS)]
    return shapes


@lru_cache(maxsize=256)  # most of a file's kernels are tilings of the same few problems
def _sweep(problem: _Problem, unit: str | None, on_hopper: bool) -> list[PublicCall]:
    config, shapes = operand("GemmConfig", unit=unit), _shapes(problem, on_hopper)
    unsplit = [_call(problem, shape, 1, config) for shape in shapes]
    return unsplit + [_call(problem, (m, n // 2 if n > 4096 else n, k), 2, config) for m, n, k in shapes]


@lru_cache(maxsize=256)
def _each_tile(problem: _Problem, block_k: int) -> list[PublicCall]:
    """Some tiles win only at a few ragged sizes, which no short sweep finds.

    Two tiles have both a ping-pong and a cooperative form, so each tile is tried at several shapes.
    """
    problem = problem._replace(backend="hopper")  # or the portable back end would take the tiles that it refuses
    weight_only = problem.a.dtype.itemsize > problem.b.dtype.itemsize
    tiles = [tile[::-1] if weight_only or problem.result.column_major else tile for tile in _TILES]
    depths = (block_k // 2, block_k, block_k * 2) if weight_only else (block_k,)
    calls = []
    for split_k, swizzle in ((1, None), (2, None), *[(1, _SWIZZLE)] * problem.result.is_by_row):
        for (m, n), k in product(tiles, depths):
            config = operand("GemmConfig", tile=(m, n, k), swizzle=swizzle)
            shapes = (2 * m, 2 * n, 8192), (1024 * m, 4 * n, 128), (128 * m, 32 * n, 8192)
            calls += [_call(problem, shape, split_k, config) for shape in shapes]
        calls += [
            _call(problem, shape, split_k, operand("GemmConfig", swizzle=swizzle)) for shape in _SKINNY if swizzle
        ]
    return calls


def _search(problem: _Problem, kernel: OldKernel, config: Operand) -> Iterator[PublicCall]:
    for shape in (*_shapes(problem, kernel.on_hopper), (2**17, 512, 128)):
        yield _call(problem, shape, 2 if kernel.has("splitk") else 1, config)


def _call(problem: _Problem, shape: _Shape, split_k: int, config: Operand) -> PublicCall:
    result, width, gates = problem.result, problem.interleave, 2 if problem.activation == "swiglu" else 1
    blocks = [size(scale.block_k) for scale in problem.scales if scale and scale.block_k]
    m, n, k = shape[0], max(shape[1], 2 * (result.group or 0) * gates), max([shape[2], *(2 * x for x in blocks)])
    n += -n % ((width or 16) * gates)
    if result.second_pass is not None and not is_aligned(result.second_pass.args.source.pointer):
        m, n = (m - 1, n) if result.column_major else (m, n - gates)

    def stored(x: _Matrix, rows: int, columns: int) -> TensorSpec:
        return matrix(x.dtype, (columns // width, rows, width) if width else (rows, columns), *x[1:])

    # With alpha on the device, a factor on the host can only have come from a scale that was a number.
    factor = 0.5 if problem.alpha.host and problem.alpha.device else 1.0
    a = _factor(problem, stored(problem.a, m, k), problem.scales[0], (m, k), factor, transposed=False)
    b = _factor(problem, stored(problem.b, n, k), problem.scales[1], (n, k), factor, transposed=not width)
    columns = n // gates
    return public_call(
        "gemm",
        a=a,
        b=b,
        c=problem.c and stored(problem.c, m, n),
        alpha=_scalar(problem.alpha),
        beta=_scalar(problem.beta),
        bias=tensor(dtype_of(problem.bias.pointer), n) if problem.bias else None,
        activation=problem.activation,
        quant=result.quant(columns),
        out=result.out((columns // width, m, width) if width else (m, columns), (m, columns)),
        layout="interleaved" if width else None,
        precision="fast" if problem.fast else None,
        split_k=split_k,
        config=config,
        backend=problem.backend,
    )


def _scalar(scalar: Any) -> TensorSpec | float | None:
    return tensor(dtype_of(scalar.device)) if scalar.device else 0.5 if scalar.host else None


def _factor(
    problem: _Problem, data: TensorSpec, scale: Any, shape: tuple[int, int], factor: float, transposed: bool
) -> TensorSpec | Operand:
    data = data.mT if transposed else data
    if data.dtype.itemsize > 1 or not problem.scaled:
        return data
    if not scale:
        return operand("Quantized", data=data, scale=factor)
    block = size(scale.block_rows), size(scale.block_k or shape[1])
    scales = tensor(dtype_of(scale.pointer), *(math.ceil(x / y) for x, y in zip(shape, block, strict=True)))
    blocks = None if block == (1, shape[1]) else block[::-1] if transposed else block
    return operand("Quantized", data=data, scale=scales.mT if transposed else scales, block=blocks)
