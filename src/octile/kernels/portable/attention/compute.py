"""`compute=`: Q and K go to 8 bits on their way to the kernel.

Q gets a scale for each token and head. K gets one for each page of keys, because attention applies that for free.

Real keys share a large offset, which would use up their range. Taking any one vector from all of a sequence's keys only
shifts each row's logits, so K loses its mean. A sample's mean does as well as the true one, and saves a pass.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.attention.arguments import MEAN_KEYS, AttentionArgs
from octile.kernels.common.arguments import Quantizing
from octile.kernels.parts.attention.pages import PAGE, Paging, page_of_program, paging_of
from octile.kernels.parts.attention.sequences import owner_of
from octile.kernels.parts.attention.tiles import Work, first_seen, sequence_of, work_of
from octile.kernels.parts.quant import Quantizer, dynamic_scale, encode, magnitudes, quantizer_of, store_scale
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
from octile.runtime.arguments import Aligned
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch

_SAMPLES = tl.constexpr(MEAN_KEYS)
_MEAN_COLUMNS = tl.constexpr(32)
_ROWS_ELEMENTS = 4096
_PER_WARP = 2048


class Config(NamedTuple):
    rows: int
    dim: int
    columns: int
    ptx: bool


@triton.jit
def _load(
    x: Strided,
    batch: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    chosen: tl.tensor,
    columns: tl.tensor,
    config: Config,
) -> tl.tensor:
    inside = chosen[:, None] & (columns < config.dim)[None, :]
    return tl.load(block_pointers(x, batch, head, rows, columns), inside, 0.0).to(tl.float32)


@triton.jit
def _mean_at(
    means: tl.tensor, work: Work, sequence: tl.tensor, kv_head: tl.tensor, like: tl.tensor, config: Config
) -> tl.tensor:
    """`means` is `[sequences, KV heads, dim]`. Loaded in the shape of `like`, a mean has its layout too."""
    columns = tl.arange(0, config.columns)[None, :]
    index = sequence.to(tl.int64) * (work.heads // work.heads_per_kv) + kv_head
    pointers, _ = tl.broadcast(means + index * config.dim + columns, like)
    return tl.load(pointers, columns < config.dim, 0.0)


@triton.jit
def means_kernel(k: Strided, means: tl.tensor, work: Work, config: Config) -> None:
    PARTS: tl.constexpr = (config.dim + _MEAN_COLUMNS - 1) // _MEAN_COLUMNS
    item, kv_heads = tl.program_id(0) // PARTS, work.heads // work.heads_per_kv
    columns = tl.program_id(0) % PARTS * _MEAN_COLUMNS + tl.arange(0, _MEAN_COLUMNS)
    sequence = sequence_of(work, item // kv_heads)
    first = first_seen(work, sequence)
    keys = first + tl.arange(0, _SAMPLES) * tl.maximum(tl.cdiv(sequence.k_length - first, _SAMPLES), 1)
    sampled = keys < sequence.k_length
    x = _load(k, sequence.kv_batch, item % kv_heads, sequence.k_start + keys, sampled, columns, config)
    mean = tl.sum(tl.where(tl.abs(x) < float("inf"), x, 0.0), 0) / tl.maximum(tl.sum(sampled.to(tl.int32)), 1)
    tl.store(means + item.to(tl.int64) * config.dim + columns, mean, columns < config.dim)


@triton.jit
def pages_kernel(
    k: Strided, out: Strided, quantizer: Quantizer, work: Work, paging: Paging, means: tl.tensor, config: Config
) -> None:
    sequence, head, key = page_of_program(work, paging)
    if key < sequence.k_length:
        keys, columns = key + tl.arange(0, PAGE), tl.arange(0, config.columns)
        rows, chosen = sequence.k_start + keys, keys < sequence.k_length
        x = _load(k, sequence.kv_batch, head, rows, chosen, columns, config)
        if means is not None:
            x = tl.where(chosen[:, None], x - _mean_at(means, work, sequence.number, head, x, config), 0.0)
        scale = dynamic_scale(quantizer, tl.max(magnitudes(x)))
        store_scale(quantizer, sequence.kv_batch, rows, head, scale, chosen)
        codes = encode(quantizer, x, scale, out.pointer.dtype.element_ty, config.ptx)
        inside = chosen[:, None] & (columns < config.dim)[None, :]
        tl.store(block_pointers(out, sequence.kv_batch, head, rows, columns), codes, inside)


@triton.jit
def tokens_kernel(
    x: Strided,
    out: Strided,
    quantizer: Quantizer,
    heads: int,
    length: int,
    work: Work,
    means: tl.tensor,
    lost_logits: tl.tensor,
    scale: float,
    config: Config,
) -> None:
    """With `lost_logits`, x is Q, and each row notes there what K's mean takes from it."""
    batch, head, rows = rows_of_program(heads, length, config.rows)
    values = _load(x, batch, head, rows, rows < length, tl.arange(0, config.columns), config)
    if lost_logits is not None:
        owner = owner_of(work.q_spans, work.sequences, rows, None)[:, None] if work.packed else batch
        lost = tl.sum(values * _mean_at(means, work, owner, head // work.heads_per_kv, values, config), 1) * scale
        tl.store(lost_logits + (batch.to(tl.int64) * heads + head) * length + rows, lost, rows < length)
    store_head(out, quantizer, values, batch, head, rows, rows < length, config.dim, config.ptx)


@cache
def _choose(kernel: Any, dim: int, gpu: Gpu) -> Kernel:
    columns = max(triton.next_power_of_2(dim), 32)
    config = Config(_ROWS_ELEMENTS // columns, dim, columns, gpu.platform == "cuda")
    warps = min(max(PAGE.value * columns // _PER_WARP, 4), 16) if kernel is pages_kernel else 4
    return Kernel("compute", kernel, config, warps, helper=True)


def _narrowed(x: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor, tuple[Any, ...]]:
    """Room for the codes of x and for their scales, and a kernel's first arguments to fill it."""
    codes, scale = padded_like(x, dtype), x.new_empty(x.shape[:3], dtype=torch.float32)
    quantizer = quantizer_of(Quantizing(scale.mT, False, None, x.shape[3], truncate=False), dtype)
    arguments = strided(x, is_aligned(x)), strided(codes, True, VECTOR_BYTES // 2), quantizer
    return codes, scale[..., None].expand(x.shape), arguments


def in_8_bits(args: AttentionArgs, gpu: Gpu) -> tuple[AttentionArgs, list[Launch]]:
    """The same call on quantized Q and K, and the launches that make them."""
    if args.compute is None:
        return args, []
    (_, kv_heads, _, dim), work = args.k.shape, work_of(args, gpu, 1)
    launches, means, lost = [], None, None
    if args.centers_keys and args.sequences:
        means = Aligned(args.k.new_empty(args.sequences, kv_heads, dim, dtype=torch.float32), VECTOR_BYTES)
        programs = args.sequences * kv_heads * triton.cdiv(dim, _MEAN_COLUMNS.value)
        launches.append(
            Launch(_choose(means_kernel, dim, gpu), programs, (strided(args.k, is_aligned(args.k)), means, work))
        )
        if args.lse is not None or args.scores.sinks is not None:
            lost = args.q.new_empty(*args.q.shape[:3], 1, dtype=torch.float32)

    def by_token(x: torch.Tensor, arguments: tuple[Any, ...], lost: torch.Tensor | None) -> Launch:
        (batches, heads, rows, _), plan = x.shape, _choose(tokens_kernel, dim, gpu)
        noting = (None,) * 4 if lost is None else (work, means, lost, args.scale)
        return Launch(plan, batches * heads * triton.cdiv(rows, plan.config.rows), (*arguments, heads, rows, *noting))

    (q, q_scale, of_q), (k, k_scale, of_k) = _narrowed(args.q, args.compute), _narrowed(args.k, args.compute)
    if args.pages_keys:
        paging, pages = paging_of(args)
        launches.append(Launch(_choose(pages_kernel, dim, gpu), pages * kv_heads, (*of_k, work, paging, means)))
    else:
        launches.append(by_token(args.k, of_k, None))
    launches.append(by_token(args.q, of_q, lost))
    return args._replace(q=q, k=k, scales=args.scales._replace(q=q_scale, k=k_scale), lost_logits=lost), launches
