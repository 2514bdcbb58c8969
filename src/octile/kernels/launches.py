"""The launches that make up each operation on a kernel back end."""

from importlib import import_module
from typing import Any, TypeVar

from octile.kernels.parts.attention.sequences import query_spans
from octile.kernels.parts.gemm.problem import problem_of
from octile.kernels.portable.attention import merge, padding, record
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
    tokens = call.out.transpose(1, 2).flatten(2)
    out, quant, second = two_passes(tokens, call.quant, dim, "each program holds one head", written=written)
    return call._replace(out=out.unflatten(2, (heads, dim)).transpose(1, 2), quant=quant), [second]


def for_attention(call: AttentionCall, backend: str, gpu: Gpu, fill_padding: bool) -> list[Launch]:
    before = [padding.prepare(call)] if fill_padding else []
    written = (query_spans(call), call.sequences, call.packed) if call.has_padding else None
    call, after = _head_by_head(call, written)
    return [*before, _planner(backend, "attention").prepare(call, gpu), *after, *record.prepare(call, gpu)]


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
