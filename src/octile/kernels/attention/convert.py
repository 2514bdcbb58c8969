"""Kernels that convert attention's operands first: quantizing Q and K for `compute=`, and dequantizing to 16 bits.

Under `compute=`, Q gets a scale for each token and head. K gets one for each page of 128 keys, because attention
applies that for free. Real keys share a large offset, which would use up their range. Subtracting any one vector from
all of a sequence's keys only shifts each row's logits, so K's mean is subtracted. A sample's mean does as well as the
true one, and saves a pass. With `hadamard`, Q and the centered K are then transformed, which keeps their product.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.attention.arguments import MEAN_KEYS, AttentionArgs
from octile.kernels.attention.epilogue import store_head
from octile.kernels.attention.paged_kv import PAGE, Paging, page_of_program, paging_of
from octile.kernels.attention.scales import Scale, scale_of, varies
from octile.kernels.attention.scheduler import SchedulerParams, first_seen, scheduler_params, sequence_of
from octile.kernels.common.arguments import Quantizing
from octile.kernels.common.hadamard import hadamard
from octile.kernels.common.pdl import pdl_wait
from octile.kernels.common.quant import Quantizer, dynamic_scale, encode, magnitudes, quantizer_of, store_scale
from octile.kernels.common.sequences import owner_of
from octile.kernels.common.strided import (
    VECTOR_BYTES,
    Strided,
    block_pointers,
    is_aligned,
    padded_like,
    row_pointers,
    rows_of_program,
    strided,
)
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
    hadamard: bool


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
    means: tl.tensor, params: SchedulerParams, sequence: tl.tensor, kv_head: tl.tensor, like: tl.tensor, config: Config
) -> tl.tensor:
    """Load a mean from `means`, `[sequences, KV heads, dim]`.

    Loading it in the shape of `like` gives it that layout too.
    """
    columns = tl.arange(0, config.columns)[None, :]
    index = sequence.to(tl.int64) * (params.heads // params.heads_per_kv) + kv_head
    pointers, _ = tl.broadcast(means + index * config.dim + columns, like)
    return tl.load(pointers, columns < config.dim, 0.0)


@triton.jit
def means_kernel(k: Strided, means: tl.tensor, params: SchedulerParams, config: Config) -> None:
    PARTS: tl.constexpr = (config.dim + _MEAN_COLUMNS - 1) // _MEAN_COLUMNS
    item, kv_heads = tl.program_id(0) // PARTS, params.heads // params.heads_per_kv
    columns = tl.program_id(0) % PARTS * _MEAN_COLUMNS + tl.arange(0, _MEAN_COLUMNS)
    sequence = sequence_of(params, item // kv_heads)
    first = first_seen(params, sequence)
    keys = first + tl.arange(0, _SAMPLES) * tl.maximum(tl.cdiv(sequence.k_length - first, _SAMPLES), 1)
    sampled = keys < sequence.k_length
    x = _load(k, sequence.kv_batch, item % kv_heads, sequence.k_start + keys, sampled, columns, config)
    mean = tl.sum(tl.where(tl.abs(x) < float("inf"), x, 0.0), 0) / tl.maximum(tl.sum(sampled.to(tl.int32)), 1)
    tl.store(means + item.to(tl.int64) * config.dim + columns, mean, columns < config.dim)


@triton.jit
def pages_kernel(
    k: Strided,
    out: Strided,
    quantizer: Quantizer,
    params: SchedulerParams,
    paging: Paging,
    means: tl.tensor,
    config: Config,
) -> None:
    sequence, head, key = page_of_program(params, paging)
    if key < sequence.k_length:
        keys, columns = key + tl.arange(0, PAGE), tl.arange(0, config.columns)
        rows, chosen = sequence.k_start + keys, keys < sequence.k_length
        x = _load(k, sequence.kv_batch, head, rows, chosen, columns, config)
        if means is not None:
            x = tl.where(chosen[:, None], x - _mean_at(means, params, sequence.number, head, x, config), 0.0)
        if config.hadamard:
            x = hadamard(x, columns[None, :], config.dim)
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
    params: SchedulerParams,
    means: tl.tensor,
    lost_logits: tl.tensor,
    scale: float,
    config: Config,
) -> None:
    """Quantize each token's head. With `lost_logits`, x is Q, and each row stores there its product with K's mean."""
    batch, head, rows = rows_of_program(heads, length, config.rows)
    values = _load(x, batch, head, rows, rows < length, tl.arange(0, config.columns), config)
    if lost_logits is not None:
        owner = owner_of(params.q_spans, params.sequences, rows, None)[:, None] if params.packed else batch
        lost = tl.sum(values * _mean_at(means, params, owner, head // params.heads_per_kv, values, config), 1) * scale
        tl.store(lost_logits + (batch.to(tl.int64) * heads + head) * length + rows, lost, rows < length)
    if config.hadamard:
        values = hadamard(values, tl.arange(0, config.columns)[None, :], config.dim)
    store_head(out, quantizer, values, batch, head, rows, rows < length, config.dim, config.ptx)


@cache
def _choose(function: Any, dim: int, gpu: Gpu, transforms: bool = False) -> Kernel:
    columns = max(triton.next_power_of_2(dim), 32)
    config = Config(_ROWS_ELEMENTS // columns, dim, columns, gpu.platform == "cuda", transforms)
    warps = min(max(PAGE.value * columns // _PER_WARP, 4), 16) if function is pages_kernel else 4
    return Kernel("compute_hadamard" if transforms else "compute", function, config, warps, helper=True)


def _quantized_like(x: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor, tuple[Any, ...]]:
    """Allocate x's codes and scales. Returns them, and the first arguments of a kernel that fills them."""
    codes, scale = padded_like(x, dtype), x.new_empty(x.shape[:3], dtype=torch.float32)
    quantizer = quantizer_of(Quantizing(scale.mT, False, None, x.shape[3], truncate=False), dtype)
    arguments = strided(x, is_aligned(x)), strided(codes, True, VECTOR_BYTES // 2), quantizer
    return codes, scale[..., None].expand(x.shape), arguments


def in_8_bits(args: AttentionArgs, gpu: Gpu) -> tuple[AttentionArgs, list[Launch]]:
    """The same call on quantized Q and K, and the launches that make them."""
    if args.compute is None:
        return args, []
    (_, kv_heads, _, dim), params = args.k.shape, scheduler_params(args, gpu, 1)
    launches, means, lost = [], None, None
    if args.centers_keys and args.sequences:
        means = Aligned(args.k.new_empty(args.sequences, kv_heads, dim, dtype=torch.float32), VECTOR_BYTES)
        programs = args.sequences * kv_heads * triton.cdiv(dim, _MEAN_COLUMNS.value)
        launches.append(
            Launch(_choose(means_kernel, dim, gpu), programs, (strided(args.k, is_aligned(args.k)), means, params))
        )
        if args.lse is not None or args.scores.sinks is not None:
            lost = args.q.new_empty(*args.q.shape[:3], 1, dtype=torch.float32)

    def by_token(x: torch.Tensor, arguments: tuple[Any, ...], lost: torch.Tensor | None) -> Launch:
        (batches, heads, rows, _), kernel = x.shape, _choose(tokens_kernel, dim, gpu, args.hadamard)
        noting = (None,) * 4 if lost is None else (params, means, lost, args.scale)
        return Launch(
            kernel, batches * heads * triton.cdiv(rows, kernel.config.rows), (*arguments, heads, rows, *noting)
        )

    (q, q_scale, of_q), (k, k_scale, of_k) = (
        _quantized_like(args.q, args.compute),
        _quantized_like(args.k, args.compute),
    )
    if args.pages_keys:
        paging, pages = paging_of(args)
        kernel = _choose(pages_kernel, dim, gpu, args.hadamard)
        launches.append(Launch(kernel, pages * kv_heads, (*of_k, params, paging, means)))
    else:
        launches.append(by_token(args.k, of_k, None))
    launches.append(by_token(args.q, of_q, lost))
    return args._replace(q=q, k=k, scales=args.scales._replace(q=q_scale, k=k_scale), lost_logits=lost), launches


# --- Dequantizing an operand into a 16-bit temporary, for a kernel that cannot take its codes.

_BLOCK_ELEMENTS = 8192


class DequantizeConfig(NamedTuple):
    rows: int
    dim: int
    columns: int
    pdl: bool


@triton.jit
def dequantize_kernel(
    codes: Strided, scale: Scale, out: Strided, heads: int, length: int, config: DequantizeConfig
) -> None:
    if config.pdl:
        pdl_wait()
    batch, head, rows = rows_of_program(heads, length, config.rows)
    columns = tl.arange(0, config.columns)
    in_rows, in_head = (rows < length)[:, None], (columns < config.dim)[None, :]
    x = tl.load(block_pointers(codes, batch, head, rows, columns), in_rows & in_head).to(tl.float32)
    if len(scale) > 0 and scale.by_channel:
        x *= tl.load(row_pointers(scale.tensor, batch, head, 0) + columns[None, :] * scale.tensor.column, in_head)
    elif len(scale) > 0:
        x *= tl.load(row_pointers(scale.tensor, batch, head, rows)[:, None], in_rows)
    tl.store(block_pointers(out, batch, head, rows, columns), x, in_rows & in_head)


def dequantized_dtype(gpu: Gpu) -> torch.dtype:
    """The dtype for dequantized values of unknown range: bf16, except that Triton's interpreter cannot multiply it."""
    return torch.float32 if gpu.platform == "interpreter" else torch.bfloat16


@cache
def _choose_dequantize(dim: int, pdl: bool) -> Kernel:
    columns = triton.next_power_of_2(dim)
    config = DequantizeConfig(_BLOCK_ELEMENTS // columns, dim, columns, pdl)
    return Kernel("widen", dequantize_kernel, config, warps=4, pdl=pdl, helper=True)


def _dequantize_launch(
    codes: torch.Tensor, scale: torch.Tensor | None, out: torch.Tensor, note: str, pdl: bool
) -> Launch:
    batches, heads, rows, dim = codes.shape
    kernel, source = _choose_dequantize(dim, pdl), strided(codes, is_aligned(codes), VECTOR_BYTES // 2)
    programs = batches * heads * triton.cdiv(rows, kernel.config.rows)
    return Launch(kernel, programs, (source, scale_of(scale), strided(out, True), heads, rows), note)


def dequantize(
    args: AttentionArgs, name: str, dtype: torch.dtype, why: str, pdl: bool = False
) -> tuple[AttentionArgs, Launch]:
    """The same call with the operand `name` in `dtype`, and the launch that makes it so.

    A scale of V that is not by token is left to the epilogue. The bare codes are exact, and their few bits save power.
    """
    codes, scale = getattr(args.panels or args, name), getattr(args.scales, name)
    out = padded_like(codes, dtype)
    changes: dict[str, Any] = {name: out, "scales": args.scales._replace(**{name: None})}  # type: ignore[arg-type]
    if name == "v" and not varies(scale, 2):
        changes, scale = {name: out}, None
    if args.panels is not None:  # heads pass for batch entries, and their panels for heads
        scale = None if scale is None else scale.transpose(0, 1)[..., :1].expand(codes.shape)
        stand_in = out.new_empty(()).expand(getattr(args, name).shape)
        changes |= {name: stand_in, "panels": args.panels._replace(**{name: out})}
    return args._replace(**changes), _dequantize_launch(codes, scale, out, f"{name} was dequantized: {why}", pdl)
