"""Dequantizing an operand into a 16-bit temporary, for a kernel that cannot take its codes."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.parts.attention.scales import Scale, scale_of
from octile.kernels.parts.strided import (
    VECTOR_BYTES,
    Strided,
    block_pointers,
    is_aligned,
    padded_like,
    row_pointers,
    rows_of_program,
    strided,
)
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch

_BLOCK_ELEMENTS = 4096


class Config(NamedTuple):
    rows: int
    dim: int
    columns: int


@triton.jit
def widen_kernel(codes: Strided, scale: Scale, out: Strided, heads: int, length: int, config: Config) -> None:
    batch, head, rows = rows_of_program(heads, length, config.rows)
    columns = tl.arange(0, config.columns)
    in_rows, in_head = (rows < length)[:, None], (columns < config.dim)[None, :]
    x = tl.load(block_pointers(codes, batch, head, rows, columns), in_rows & in_head).to(tl.float32)
    if len(scale) > 0 and scale.by_channel:
        x *= tl.load(row_pointers(scale.tensor, batch, head, 0) + columns[None, :] * scale.tensor.column, in_head)
    elif len(scale) > 0:
        x *= tl.load(row_pointers(scale.tensor, batch, head, rows)[:, None], in_rows)
    tl.store(block_pointers(out, batch, head, rows, columns), x, in_rows & in_head)


def wide_dtype(gpu: Gpu) -> torch.dtype:
    """For real values of unknown range. Triton's interpreter cannot multiply bf16."""
    return torch.float32 if gpu.platform == "interpreter" else torch.bfloat16


@cache
def _choose(dim: int) -> Kernel:
    columns = triton.next_power_of_2(dim)
    return Kernel("widen", widen_kernel, Config(_BLOCK_ELEMENTS // columns, dim, columns), warps=4, helper=True)


def _launch(codes: torch.Tensor, scale: torch.Tensor | None, out: torch.Tensor, note: str) -> Launch:
    batches, heads, rows, dim = codes.shape
    plan, source = _choose(dim), strided(codes, is_aligned(codes), VECTOR_BYTES // 2)
    programs = batches * heads * triton.cdiv(rows, plan.config.rows)
    return Launch(plan, programs, (source, scale_of(scale), strided(out, True), heads, rows), note)


def widen(args: AttentionArgs, name: str, dtype: torch.dtype, why: str) -> tuple[AttentionArgs, Launch]:
    """The same call with the operand `name` in `dtype`, and the launch that makes it so."""
    codes, scale = getattr(args.panels or args, name), getattr(args.scales, name)
    out = padded_like(codes, dtype)
    changes: dict[str, Any] = {name: out, "scales": args.scales._replace(**{name: None})}  # type: ignore[arg-type]
    if args.panels is not None:  # heads pass for batch entries, and their panels for heads
        scale = None if scale is None else scale.transpose(0, 1)[..., :1].expand(codes.shape)
        stand_in = out.new_empty(()).expand(getattr(args, name).shape)
        changes |= {name: stand_in, "panels": args.panels._replace(**{name: out})}
    return args._replace(**changes), _launch(codes, scale, out, f"{name} was dequantized: {why}")
