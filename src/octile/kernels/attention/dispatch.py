"""The launches that make up attention and `merge_attention` on a kernel back end."""

from importlib import import_module
from typing import Any, TypeVar

from octile.kernels.attention.arguments import AttentionArgs, MergeArgs
from octile.kernels.parts.attention.encoder import can_fill_padding, suits_encoder
from octile.kernels.parts.attention.scales import varies
from octile.kernels.parts.attention.sequences import query_spans
from octile.kernels.parts.attention.widen import wide_dtype, widen
from octile.kernels.parts.decode.routing import FEW_QUERIES, route_of
from octile.kernels.portable.attention import merge, padding, record
from octile.kernels.portable.attention.compute import in_8_bits
from octile.kernels.portable.decode import join
from octile.kernels.portable.second_pass import two_passes
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Launch
from octile.runtime.plans.slots import fixed

_ByHeads = TypeVar("_ByHeads", AttentionArgs, MergeArgs)


def _planner(backend: str, operation: str) -> Any:
    """Imported on demand, because the interpreter cannot import Gluon code."""
    return import_module(f"octile.kernels.{backend}.{operation}.plan")


def _head_by_head(args: _ByHeads, gpu: Gpu, written: Any = None) -> tuple[_ByHeads, list[Launch]]:
    """A call whose scales each lie within one head, and the second pass that it takes to get there, if any."""
    _, heads, _, dim = args.out.shape
    if args.quant is None or args.quant.static or min(args.quant.group or heads * dim, heads * dim) == dim:
        return args, []
    panels = getattr(args, "panels", None)
    codes = args.out.transpose(1, 2).flatten(2) if panels is None else panels.out.flatten(0, 1)
    if codes.data_ptr() != args.out.data_ptr():
        raise ValueError("a scale for each token needs out.data's heads and panels to flatten into one axis as a view")
    width = panels and fixed(codes.shape[2])
    out, quant, second = two_passes(codes, args.quant, dim, "each program holds one head", gpu, width, written)
    if panels is None:
        return args._replace(out=out.unflatten(2, (heads, dim)).transpose(1, 2), quant=quant), [second]
    panels = panels._replace(out=out.view(panels.out.shape))
    return args._replace(out=out.new_empty(()).expand(args.out.shape), panels=panels, quant=quant), [second]  # type: ignore[call-arg]


def why_not(args: AttentionArgs, backend: str) -> str | None:
    if backend != "hopper":
        return None
    return import_module("octile.kernels.hopper.attention.objections").objection(args)


def _decode_and_prefill(args: AttentionArgs, backend: str, gpu: Gpu) -> list[Launch]:
    route, launches = route_of(args), []
    if route.decodes:
        decode = _planner(backend, "decode").prepare(args, gpu)
        launches = [decode, join.prepare(args, decode, gpu)]
    if route.decodes and route.prefills:
        launches[0] = decode._replace(note=f"{decode.kernel.name} took the sequences of up to {FEW_QUERIES} queries")
        args = args._replace(skip_short=max(args.skip_short, FEW_QUERIES))
    return launches + (_planner(backend, "attention").prepare(args, gpu) if route.prefills else [])


def _why_real_queries(args: AttentionArgs) -> str | None:
    if args.hooks.query is not None:
        return "the query hook takes real values"
    return "K's scale varies along the head" if varies(args.scales.k, 3) else None


def for_attention(args: AttentionArgs, backend: str, gpu: Gpu, fill_padding: bool) -> list[Launch]:
    written = (query_spans(args), args.sequences, args.packed) if args.has_padding else None
    first_pass, after = _head_by_head(args, gpu, written)
    encoder = suits_encoder(args)
    fills_its_own = fill_padding and encoder and not after and can_fill_padding(args)
    before = [padding.prepare(args)] if fill_padding and not fills_its_own else []
    args, narrowing = in_8_bits(first_pass, gpu)
    if args.q.itemsize == 1 and (why := _why_real_queries(args)):
        args, widening = widen(args, "q", wide_dtype(gpu), why)
        before.append(widening)
    if encoder:
        main = _planner(backend, "attention").prepare_encoder(args, fills_its_own, gpu)
    else:
        main = _decode_and_prefill(args, backend, gpu)
    return [*before, *narrowing, *main, *after, *record.prepare(args, gpu)]


def for_merge(args: MergeArgs, gpu: Gpu) -> list[Launch]:
    args, after = _head_by_head(args, gpu)
    return [*merge.prepare(args), *after]
