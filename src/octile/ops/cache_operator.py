"""The torch operator behind `PagedCache.write`: it checks the tensors and hands them to a back end."""

from typing import Any, NamedTuple

import torch

from octile.operands import checks
from octile.operands.cache_call import Entries, Rotation, WriteCall
from octile.operands.page_layouts import STATIC, as_panels, as_token_scales, static_strides
from octile.ops import rotary_arguments as rotary
from octile.ops.attention_operands import Operand
from octile.ops.backends import choose_memory_bound, run_kernels
from octile.ops.formats import check_format
from octile.ops.library import define
from octile.ops.overlap import check_writable
from octile.reference import cache as reference
from octile.runtime.plan import short_name
from octile.runtime.trace import record


class Side(NamedTuple):
    """The keys' arguments, or the values'. Only a scale that is written is declared so."""

    x: torch.Tensor
    pages: torch.Tensor
    layout: str
    token_scale: torch.Tensor | None
    static_scale: torch.Tensor | None
    factor: float | None


def side_arguments(x: torch.Tensor, cached: Operand, layout: str, scale_layout: str | None) -> Side:
    token_scale, static_scale = (None, cached.scale) if scale_layout == STATIC else (cached.scale, None)
    return Side(x, cached.data, layout, token_scale, static_scale, cached.factor)


def _side_schema(name: str) -> str:
    return (
        f"Tensor {name}, Tensor({name}!) {name}_pages, str {name}_layout, Tensor({name}s!)? {name}_token_scale, "
        f"Tensor? {name}_static_scale, float? {name}_factor"
    )


class _Arguments(NamedTuple):
    k: Side
    v: Side
    scale_layout: str | None
    slots: torch.Tensor
    q: torch.Tensor | None
    backend: str | None
    rotation: Rotation | None

    def read(self) -> dict[str, torch.Tensor]:
        scales = {"cache.k_scale": self.k.static_scale, "cache.v_scale": self.v.static_scale}
        rotation = rotary.rotation_tensors(self.rotation)
        return _given({"k": self.k.x, "v": self.v.x, "slots": self.slots, **scales, **rotation})

    def written(self) -> dict[str, torch.Tensor]:
        scales = {"cache.k_scale": self.k.token_scale, "cache.v_scale": self.v.token_scale}
        return _given({"cache.k": self.k.pages, "cache.v": self.v.pages, **scales, "q": self.q})


def _given(tensors: dict[str, torch.Tensor | None]) -> dict[str, torch.Tensor]:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def _gathered(flat: tuple[Any, ...]) -> _Arguments:
    side, rotation = len(Side._fields), Rotation(*flat[-len(Rotation._fields) :])
    others = flat[2 * side : -len(rotation)]
    sides = Side(*flat[:side]), Side(*flat[side : 2 * side])
    return _Arguments._make((*sides, *others, None if rotation.cos is None else rotation))


def _checked_entries(name: str, side: Side, scale_layout: str | None, tokens: int) -> Entries:
    pages = as_panels(side.pages, side.layout)
    _, heads, panels, _, width = pages.shape
    checks.check_dtype(name, side.x.dtype, checks.FLOATS)
    if tuple(side.x.shape) != (tokens, heads, panels * width):
        raise ValueError(
            f"{name} must have shape {[tokens, heads, panels * width]}, the cache's heads for each of slots' "
            f"{tokens} tokens, not {list(side.x.shape)}"
        )
    if side.token_scale is not None and scale_layout is not None:
        return Entries(side.x, pages, as_token_scales(side.token_scale, scale_layout, pages), None)
    scale = side.static_scale
    static = side.factor if scale is None else scale.as_strided((heads, panels * width), static_strides(scale))
    return Entries(side.x, pages, None, static)


def _checked_call(args: _Arguments) -> WriteCall:
    """Check all that needs no values. The cache has checked itself."""
    checks.check_same_device(args.written() | args.read())
    checks.check_dtype("slots", args.slots.dtype, checks.INDICES)
    if args.slots.ndim != 1:
        raise ValueError(f"slots must have shape [tokens], not {list(args.slots.shape)}")
    tokens = args.slots.shape[0]
    k = _checked_entries("k", args.k, args.scale_layout, tokens)
    v = _checked_entries("v", args.v, args.scale_layout, tokens)
    rotary.check_head_count("k", k.x)
    if args.rotation is not None:
        rotary.check_rotation(args.rotation, "k", k.x)
    if args.q is not None:
        rotary.check_heads("q", args.q)
        checks.check_shape("q", args.q, (tokens, args.q.shape[1], k.x.shape[2]))
    return WriteCall(k, v, args.slots, args.rotation, args.q)


def _check_overlaps(args: _Arguments) -> None:
    """There are dozens of pairs, so only those within one storage are compared."""
    others = args.read()
    for name, output in args.written().items():
        storage = output.untyped_storage().data_ptr()
        check_writable(name, output, {n: x for n, x in others.items() if x.untyped_storage().data_ptr() == storage})
        others[name] = output


def _describe(*arguments: Any) -> None:
    _checked_call(_gathered(arguments))


def _run(*arguments: Any) -> None:
    args = _gathered(arguments)
    call, device = _checked_call(args), args.slots.device
    _check_overlaps(args)
    check_format("cache.k", call.k.pages.dtype, device, args.backend)
    check_format("cache.v", call.v.pages.dtype, device, args.backend)
    if checks.checks_values(device):
        why = f"the cache has {call.capacity} slots, and -1 skips a token"
        rotary.check_indices("slots", call.slots, range(-1, call.capacity), why)
        rotary.check_positions(call.rotation)
    choice = choose_memory_bound(args.backend, device, [x.dtype for x in (args.read() | args.written()).values()])
    if len(call.slots) == 0:
        return
    if choice.gpu is None:
        reference.write(call)
        record(f"write_reference_{short_name(call.k.x.dtype)}", choice.backend, None, choice.reason)
        return

    from octile.kernels.portable.cache import plan  # only now, because it needs Triton

    run_kernels([plan.prepare_write(call, choice.gpu)], device, choice)


write_cache = define(
    f"write_cache({_side_schema('k')}, {_side_schema('v')}, str? scale_layout, Tensor slots, Tensor(q!)? q, "
    f"str? backend, {rotary.ROTARY_SCHEMA}) -> ()",
    _run,
    _describe,
)
