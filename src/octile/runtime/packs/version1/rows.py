"""The calls behind version 1's row kernels and cache kernels."""

from typing import Any

from octile.runtime.calls import PublicCall, TensorSpec, operand, public_call, tensor
from octile.runtime.packs.version1.attention import pages
from octile.runtime.packs.version1.specs import (
    Guess,
    Helpers,
    OldKernel,
    Result,
    activation_of,
    dtype_of,
    group_in,
    is_aligned,
    laid_out,
    size,
)

_ROWS, _HEADS = 16, 2
_WIDEST = 131_072
_STATIC_GROUP = 128  # a static scale cuts a row as a group of this size does


def guess(kernel: OldKernel, helpers: Helpers) -> Guess:
    """The width decides the tile, so the widths to try are those that fill the recorded tile once, or several times."""
    config, spec = kernel.config, kernel.args.operands
    groups, bands, piece = size(config.groups), size(config.bands), size(config.columns) * size(config.chunks)
    cuts_row = spec.quantizer and spec.quantizer.static and not spec.weight
    group = group_in(kernel.name) or (min(_STATIC_GROUP, piece) if cuts_row else piece)
    widest = _WIDEST // size(spec.spread, 2)
    widths = [group * groups * bands * (1 if kernel.args.grid.sections == 1 else 4), widest // group * group, widest]
    first, *others = (_row_call(kernel, min(width, widest)) for width in widths)
    if spec.board:  # several programs share each row
        first, others = others[-1], others[:-1]
    return Guess(kernel, [first], searches=[[call] for call in others])


def _row_call(kernel: OldKernel, width: int) -> PublicCall:
    spec, vectorized = kernel.args.operands, kernel.args.grid.width.multiple != 1

    def like(strided: Any, *shape: int) -> TensorSpec | None:
        return strided and laid_out(dtype_of(strided.pointer), shape, vectorized, strided.column == 1)

    result = Result(dtype_of(spec.out.pointer), True, spec.quantizer, group_in(kernel.name))
    return public_call(
        "layer_norm" if spec.centered else "rms_norm" if spec.weight else "quantize",
        x=like(spec.x, _ROWS, width * spec.spread),
        weight=like(spec.weight, width),
        bias=like(spec.bias, width),
        residual=like(spec.residual, _ROWS, width),
        keep=like(spec.keep, _ROWS, width),
        quant=result.quant(width),
        activation=activation_of(spec.hook),
    )


def guess_cache(kernel: OldKernel, helpers: Helpers) -> Guess:
    args, rotary = kernel.args, None

    def like(strided: Any, *shape: int) -> TensorSpec:
        return laid_out(dtype_of(strided.pointer), shape, is_aligned(strided.pointer))

    if tables := args.tables:
        cos, sin = (like(table, _ROWS, size(tables.pairs)) for table in (tables.cos, tables.sin))
        positions = tensor(dtype_of(tables.positions.pointer), _ROWS) if tables.positions else None
        rotary = operand("Rotary", cos=cos, sin=sin, positions=positions, interleaved=tables.interleaved)
    if not kernel.config.writes:
        return Guess(kernel, [public_call("rotate", x=like(args.q.x, _ROWS, _HEADS, size(args.q.dim)), rotary=rotary)])
    cache: dict[str, Any] = {}
    new = {"q": like(args.q.x, _ROWS, _HEADS, size(args.k.dim))} if args.q else {}
    for name, move in (("k", args.k), ("v", args.v)):
        dim, out = size(move.dim), move.out
        new[name] = like(move.x, _ROWS, _HEADS, dim)
        layout = "phdsx" if out.panel_width else "phsd"
        cache |= pages(name, dtype_of(out.pointer), is_aligned(out.pointer), layout, _HEADS, dim)
        if move.scaling:
            slots = cache[name].shape[0] * cache[name].shape[-2]
            shape = {"token": (_HEADS, slots), "channel": (_HEADS, dim), "head": (), "all": None}[move.scaling]
            cache[f"{name}_scale"] = 1.0 if shape is None else tensor(dtype_of(move.quantizer.scale), *shape)
            cache["scale_layout"] = "hs" if move.scaling == "token" else "head"
    indices = tensor(dtype_of(args.slots.indices.pointer), _ROWS)
    call = public_call("PagedCache.write", cache=operand("PagedCache", **cache), **new, slots=indices, rotary=rotary)
    return Guess(kernel, [call])
