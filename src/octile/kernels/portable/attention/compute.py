"""`compute=`: Q and K go to 8 bits on their way to the kernel, with a scale for each token and head.

Real keys share a large offset, which would use up their range. Taking any one vector from all of a sequence's keys only
shifts each row's logits, so K loses its mean. A sample's mean does as well as the true one, and saves a pass.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.parts.attention.sequences import owner_of, query_spans, spans_of
from octile.kernels.parts.attention.tiles import Work, first_seen, sequence_of, work_of
from octile.kernels.parts.quant import Quantizer, quantizer_of
from octile.kernels.parts.strided import (
    VECTOR_BYTES,
    Strided,
    block_pointers,
    is_aligned,
    padded_like,
    rows_of_program,
    strided,
)
from octile.kernels.portable.attention.output import store_head
from octile.operands.calls import MEAN_KEYS, AttentionCall
from octile.operands.quantizing import Quantizing
from octile.runtime.arguments import Aligned
from octile.runtime.gpu import Gpu
from octile.runtime.plan import Launch, Plan

_SAMPLES = tl.constexpr(MEAN_KEYS)
_BLOCK_ELEMENTS = 4096
_MEAN_COLUMNS = tl.constexpr(32)


class Config(NamedTuple):
    rows: int
    dim: int
    columns: int
    ptx: bool
    packed: bool
    means: str  # "taken" from these rows, "noted" in their lost logits, or ""


class Means(NamedTuple):
    """K's means, `[sequences, KV heads, dim]`, as the rows of Q or of K find them."""

    pointer: Any
    spans: Any
    sequences: Any
    sequences_per_batch: Any
    kv_heads: Any
    scale: Any
    lost_logits: Any  # `[batch, heads, rows]`, for Q's rows to note what the means take from their logits


@triton.jit
def means_kernel(k: Strided, means: tl.tensor, work: Work, config: Config) -> None:
    PARTS: tl.constexpr = (config.dim + _MEAN_COLUMNS - 1) // _MEAN_COLUMNS
    item, kv_heads = tl.program_id(0) // PARTS, work.heads // work.heads_per_kv
    columns = tl.program_id(0) % PARTS * _MEAN_COLUMNS + tl.arange(0, _MEAN_COLUMNS)
    sequence = sequence_of(work, item // kv_heads)
    first = first_seen(work, sequence)
    keys = first + tl.arange(0, _SAMPLES) * tl.maximum(tl.cdiv(sequence.k_length - first, _SAMPLES), 1)
    pointers = block_pointers(k, sequence.kv_batch, item % kv_heads, sequence.k_start + keys, columns)
    sampled = keys < sequence.k_length
    x = tl.load(pointers, sampled[:, None] & (columns < config.dim)[None, :], 0.0).to(tl.float32)
    mean = tl.sum(tl.where(tl.abs(x) < float("inf"), x, 0.0), 0) / tl.maximum(tl.sum(sampled.to(tl.int32)), 1)
    tl.store(means + item.to(tl.int64) * config.dim + columns, mean, columns < config.dim)


@triton.jit
def narrow_kernel(
    x: Strided, out: Strided, quantizer: Quantizer, means: Means, heads: int, length: int, config: Config
) -> None:
    batch, head, rows = rows_of_program(heads, length, config.rows)
    columns, in_rows = tl.arange(0, config.columns), rows < length
    in_head = (columns < config.dim)[None, :]
    values = tl.load(block_pointers(x, batch, head, rows, columns), in_rows[:, None] & in_head, 0.0).to(tl.float32)
    if config.means != "":
        if config.packed:
            owner = owner_of(means.spans, means.sequences, rows, None)[:, None]
        else:
            owner = batch * means.sequences_per_batch
        index = owner.to(tl.int64) * means.kv_heads + head // (heads // means.kv_heads)
        pointers, _ = tl.broadcast(means.pointer + index * config.dim + columns[None, :], values)  # for its layout
        mean = tl.load(pointers, in_head, 0.0)
        if config.means == "taken":
            values -= mean
        else:
            lost = means.lost_logits + (batch.to(tl.int64) * heads + head) * length + rows
            tl.store(lost, tl.sum(values * mean, 1) * means.scale, in_rows)
    store_head(out, quantizer, values, batch, head, rows, in_rows, config.dim, config.ptx)


@cache
def _choose(kernel: Any, gpu: Gpu, dim: int, packed: bool, means: str = "") -> Plan:
    columns = max(triton.next_power_of_2(dim), 32)
    return Plan(
        "compute",
        kernel,
        Config(_BLOCK_ELEMENTS // columns, dim, columns, gpu.platform == "cuda", packed, means),
        4,
        helper=True,
    )


def _narrowed(call: AttentionCall, x: torch.Tensor, means: Means | None, use: str, gpu: Gpu) -> tuple[Any, Any, Launch]:
    """The codes of x, their scales, and the launch that writes both."""
    batches, heads, rows, dim = x.shape
    codes = padded_like(x, call.compute)
    scale = x.new_empty(batches, heads, rows, dtype=torch.float32)
    quantizer = quantizer_of(Quantizing(scale.mT, False, None, dim, truncate=False), codes.dtype)
    plan = _choose(narrow_kernel, gpu, dim, call.packed, use if means else "")
    arguments = strided(x, is_aligned(x)), strided(codes, True, VECTOR_BYTES // 2), quantizer, means, heads, rows
    programs = batches * heads * triton.cdiv(rows, plan.config.rows)
    return codes, scale[..., None].expand(x.shape), Launch(plan, programs, arguments)


def in_8_bits(call: AttentionCall, gpu: Gpu) -> tuple[AttentionCall, list[Launch]]:
    """The same call on quantized Q and K, and the launches that make them."""
    if call.compute is None:
        return call, []
    kv_batches, kv_heads, _, dim = call.k.shape
    launches, of_q, of_k, lost = [], None, None, None
    if call.centers_keys and call.sequences:
        means = call.k.new_empty(call.sequences, kv_heads, dim, dtype=torch.float32)
        programs = call.sequences * kv_heads * triton.cdiv(dim, _MEAN_COLUMNS.value)
        arguments = strided(call.k, is_aligned(call.k)), means, work_of(call, gpu, 1)
        launches.append(Launch(_choose(means_kernel, gpu, dim, call.packed), programs, arguments))
        sharing = len(call.q) // kv_batches
        of_k = Means(
            Aligned(means, VECTOR_BYTES),
            spans_of(call.k_seqs, call.k),
            call.sequences,
            sharing,
            kv_heads,
            call.scale,
            None,
        )
        if call.lse is not None or call.sinks is not None:
            lost = means.new_empty(*call.q.shape[:3], 1)
            of_q = Means(Aligned(means, VECTOR_BYTES), query_spans(call), call.sequences, 1, kv_heads, call.scale, lost)
    q, q_scale, narrow_q = _narrowed(call, call.q, of_q, "noted", gpu)
    k, k_scale, narrow_k = _narrowed(call, call.k, of_k, "taken", gpu)
    scales = call.scales._replace(q=q_scale, k=k_scale)
    return call._replace(q=q, k=k, scales=scales, lost_logits=lost), [*launches, narrow_q, narrow_k]
