"""The launches that make up each operation on a kernel back end. The last one is the operation's main kernel."""

from importlib import import_module
from typing import Any

from octile.kernels.portable.attention import merge, padding
from octile.kernels.portable.rows import plan as rows
from octile.operands.calls import AttentionCall, MergeCall
from octile.operands.gemm_call import GemmCall
from octile.operands.rows_call import RowsCall
from octile.runtime.gpu import Gpu
from octile.runtime.plan import Launch


def _planner(backend: str, operation: str) -> Any:
    """Imported on demand, because the interpreter cannot import Gluon code."""
    return import_module(f"octile.kernels.{backend}.{operation}.plan")


def for_attention(call: AttentionCall, backend: str, gpu: Gpu, fill_padding: bool) -> list[Launch]:
    main = _planner(backend, "attention").prepare(call, gpu)
    return [padding.prepare(call), main] if fill_padding else [main]


def for_merge(call: MergeCall) -> list[Launch]:
    return merge.prepare(call)


def gemm_objection(call: GemmCall, backend: str, gpu: Gpu) -> str | None:
    return _planner(backend, "gemm").objection(call, gpu)


def for_gemm(call: GemmCall, backend: str, gpu: Gpu) -> list[Launch]:
    return [_planner(backend, "gemm").prepare(call, gpu)]


def for_rows(call: RowsCall, gpu: Gpu) -> list[Launch]:
    return [rows.prepare(call, gpu)]
