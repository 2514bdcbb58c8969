"""Gives the rows that belong to no sequence an output of 0 and an LSE of −inf, and touches no others."""

from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl

from octile.kernels.parts.attention.sequences import Spans, owner_of, span_of, spans_of
from octile.kernels.parts.strided import Strided, row_pointers, strided
from octile.operands.calls import AttentionCall
from octile.runtime.plan import Launch, Plan


class Config(NamedTuple):
    packed: bool
    rows: int = 32
    columns: int = 64


@triton.jit
def padding_kernel(
    out: Strided, lse: Strided, spans: Spans, sequences: int, heads: int, dim: int, config: Config
) -> None:
    blocks = tl.cdiv(spans.rows, config.rows)
    batch, rows = tl.program_id(0) // blocks, tl.program_id(0) % blocks * config.rows + tl.arange(0, config.rows)
    padding = rows < spans.rows
    if sequences > 0:
        sequence = owner_of(spans, sequences, rows, None) if config.packed else batch
        start, length = span_of(spans, sequence, config.packed)
        padding &= (rows < start) | (rows >= start + length)
    if tl.max(padding.to(tl.int32)) > 0:
        for head in range(heads):
            for first in range(0, dim, config.columns):
                columns = first + tl.arange(0, config.columns)[None, :]
                pointers = row_pointers(out, batch, head, rows)[:, None] + columns
                tl.store(pointers, 0.0, padding[:, None] & (columns < dim))
            if lse is not None:
                tl.store(row_pointers(lse, batch, head, rows), -float("inf"), padding)


@cache
def _choose(packed: bool) -> Plan:
    return Plan("attention_padding", padding_kernel, Config(packed), warps=4)


def prepare(call: AttentionCall) -> Launch:
    """`call.out` is one that we made, so its last axis is contiguous."""
    plan = _choose(call.packed)
    batches, heads, rows, dim = call.out.shape
    arguments = strided(call.out), strided(call.lse), spans_of(call.q_seqs, call.q), call.sequences, heads, dim
    return Launch(plan, batches * triton.cdiv(rows, plan.config.rows), arguments)
