"""The launches that make up each operation on a kernel back end."""

from importlib import import_module
from typing import Any, TypeVar

from octile.kernels.parts.attention.encoder import can_fill_padding, suits_encoder
from octile.kernels.parts.attention.scales import varies
from octile.kernels.parts.attention.sequences import query_spans
from octile.kernels.parts.attention.widen import wide_dtype, widen
from octile.kernels.parts.decode.routing import FEW_QUERIES, route_of
from octile.kernels.parts.gemm.problem import problem_of
from octile.kernels.portable.attention import merge, padding, record
from octile.kernels.portable.attention.compute import in_8_bits
from octile.kernels.portable.decode import join
from octile.kernels.portable.rows import plan as rows
from octile.kernels.portable.second_pass import two_passes
from octile.operands.calls import AttentionCall, MergeCall
from octile.operands.gemm_call import GemmCall
from octile.operands.rows_call import RowsCall
from octile.runtime.gpu import Gpu
from octile.runtime.plan import Launch

_ByHeads = TypeVar("_ByHeads", AttentionCall, MergeCall)


def _planner(backend: str, operation: str) -> Any:
    """Imported on demand, because the interpreter cannot import Gluon code."""
    return import_module(f"octile.kernels.{backend}.{operation}.plan")


def _head_by_head(call: _ByHeads, written: Any = None) -> tuple[_ByHeads, list[Launch]]:
    """A call whose scales each lie within one head, and the second pass that it takes to get there, if any."""
    _, heads, _, dim = call.out.shape
    if call.quant is None or call.quant.static or min(call.quant.group or heads * dim, heads * dim) == dim:
        return call, []
    panels = getattr(call, "panels", None)
    codes = call.out.transpose(1, 2).flatten(2) if panels is None else panels.out.flatten(0, 1)
    if codes.data_ptr() != call.out.data_ptr():
        raise ValueError("a scale for each token needs out.data's heads and panels to flatten into one axis as a view")
    width = panels and codes.shape[2]
    out, quant, second = two_passes(codes, call.quant, dim, "each program holds one head", width, written)
    if panels is None:
        return call._replace(out=out.unflatten(2, (heads, dim)).transpose(1, 2), quant=quant), [second]
    panels = panels._replace(out=out.view(panels.out.shape))
    return call._replace(out=out.new_empty(()).expand(call.out.shape), panels=panels, quant=quant), [second]  # type: ignore[call-arg]


def attention_objection(call: AttentionCall, backend: str) -> str | None:
    if backend != "hopper":
        return None
    return import_module("octile.kernels.hopper.attention.objections").objection(call)


def _decode_and_prefill(call: AttentionCall, backend: str, gpu: Gpu) -> list[Launch]:
    route, launches = route_of(call), []
    if route.decodes:
        decode = _planner(backend, "decode").prepare(call, gpu)
        launches = [decode, join.prepare(call, decode, gpu)]
    if route.decodes and route.prefills:
        launches[0] = decode._replace(note=f"{decode.plan.name} took the sequences of up to {FEW_QUERIES} queries")
        call = call._replace(skip_short=max(call.skip_short, FEW_QUERIES))
    return launches + (_planner(backend, "attention").prepare(call, gpu) if route.prefills else [])


def _why_real_queries(call: AttentionCall) -> str | None:
    if call.hooks.query is not None:
        return "the query hook takes real values"
    return "K's scale varies along the head" if varies(call.scales.k, 3) else None


def for_attention(call: AttentionCall, backend: str, gpu: Gpu, fill_padding: bool) -> list[Launch]:
    written = (query_spans(call), call.sequences, call.packed) if call.has_padding else None
    first_pass, after = _head_by_head(call, written)
    encoder = suits_encoder(call)
    fills_its_own = fill_padding and encoder and not after and can_fill_padding(call)
    before = [padding.prepare(call)] if fill_padding and not fills_its_own else []
    call, narrowing = in_8_bits(first_pass, gpu)
    if call.q.itemsize == 1 and (why := _why_real_queries(call)):
        call, widening = widen(call, "q", wide_dtype(gpu), why)
        before.append(widening)
    if encoder:
        main = _planner(backend, "attention").prepare_encoder(call, fills_its_own, gpu)
    else:
        main = _decode_and_prefill(call, backend, gpu)
    return [*before, *narrowing, *main, *after, *record.prepare(call, gpu)]


def for_merge(call: MergeCall) -> list[Launch]:
    call, after = _head_by_head(call)
    return [*merge.prepare(call), *after]


def gemm_objection(call: GemmCall, backend: str, gpu: Gpu) -> str | None:
    return _planner(backend, "gemm").objection(call, gpu)


def for_gemm(call: GemmCall, backend: str, gpu: Gpu) -> list[Launch]:
    planner = _planner(backend, "gemm")
    if call.quant is None or call.quant.static or (why := planner.why_not_fused(call, gpu)) is None:
        return [planner.prepare(call, gpu)]
    out, quant, second = two_passes(call.out, call.quant, problem_of(call).first_pass_group, why, call.interleave)
    return [planner.prepare(call._replace(out=out, quant=quant), gpu), second]


def for_rows(call: RowsCall, gpu: Gpu) -> list[Launch]:
    return [rows.prepare(call, gpu)]
