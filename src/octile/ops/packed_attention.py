"""`octile.packed_attention`: attention on three views of one tensor."""

from typing import Any, Literal, overload

import torch

from octile.operands.calls import PANEL_WIDTH
from octile.operands.checks import check_choice
from octile.operands.quant import Quant
from octile.operands.quantized import Quantized
from octile.operands.sequences import Sequences
from octile.ops.attend import attend
from octile.ops.attention import with_defaults
from octile.ops.attention_operands import Operand, check_operand_dtype, operand_of
from octile.ops.layouts import INTERLEAVED
from octile.ops.replay import replayed

_Operand = torch.Tensor | Quantized
_Seqs = Sequences | None

# Each layout's ranks, its axis of three, and its shape in words.
_LAYOUTS = {
    "t3hd": ((4, 5), -3, "[T, 3, H, D] or [B, S, 3, H, D]"),
    "th3d": ((4,), -2, "[T, H, 3, D]"),
    INTERLEAVED: ((5,), -5, "[3, H, D / 32, T, 32]"),
}


@overload
def packed_attention(
    qkv: _Operand, seqs: _Seqs = ..., *, quant: None = ..., return_lse: Literal[False] = ..., **options: Any
) -> torch.Tensor: ...
@overload
def packed_attention(
    qkv: _Operand, seqs: _Seqs = ..., *, quant: None = ..., return_lse: Literal[True], **options: Any
) -> tuple[torch.Tensor, torch.Tensor]: ...
@overload
def packed_attention(
    qkv: _Operand, seqs: _Seqs = ..., *, quant: Quant, return_lse: Literal[False] = ..., **options: Any
) -> Quantized: ...
@overload
def packed_attention(
    qkv: _Operand, seqs: _Seqs = ..., *, quant: Quant, return_lse: Literal[True], **options: Any
) -> tuple[Quantized, torch.Tensor]: ...
@replayed
def packed_attention(
    qkv: torch.Tensor | Quantized, seqs: Sequences | None = None, *, layout: str = "t3hd", **options: Any
) -> torch.Tensor | Quantized | tuple[torch.Tensor | Quantized, torch.Tensor]:
    """Self-attention on one fused tensor, read in place by a kernel that is built for many short sequences.

    Args:
        qkv: Floats, or a `Quantized` whose scale is per tensor, part (Q, K or V), head or token.
        seqs: Where each sequence lies. Without it, all T tokens are one sequence, as is each batch entry.
        layout: `"t3hd"` is `[T, 3, H, D]` or `[B, S, 3, H, D]`, `"th3d"` is `[T, H, 3, D]`, and `"interleaved"` is
            `[3, H, D / 32, T, 32]`.
        **options: Those of `attention`, other than `q_seqs` and `k_seqs`.

    Returns:
        `[T, H, D]` or `[B, S, H, D]`, whose last two axes `quant` joins. Interleaved, `[H, D / 32, T, 32]` with or
        without `quant`; a dynamic scale is then `[T, 1]`. With `return_lse`, also the LSE: `[H, T]` or `[B, H, S]`.

    >>> qkv = torch.randn(30, 3, 12, 64)
    >>> packed_attention(qkv, Sequences(starts=torch.tensor([0, 9, 30]))).shape
    torch.Size([30, 12, 64])
    """
    options = with_defaults("packed_attention", "seqs, layout", options)
    check_choice("layout", layout, tuple(_LAYOUTS))
    q, k, v = _parts(operand_of("qkv", qkv), layout)
    part_layout = INTERLEAVED if layout == INTERLEAVED else "bshd"
    return attend(q, k, v, layout=part_layout, q_seqs=seqs, k_seqs=seqs, encoder=True, **options)


def _parts(qkv: Operand, layout: str) -> list[Operand]:
    check_operand_dtype("qkv", qkv)
    (data, scale, factor), (ranks, axis, described) = qkv, _LAYOUTS[layout]
    panels_fit = layout != INTERLEAVED or (data.ndim == 5 and data.shape[2] > 0 and data.shape[4] == PANEL_WIDTH)
    if data.ndim not in ranks or data.shape[axis] != 3 or not panels_fit:
        raise ValueError(f"qkv must be {described} for layout={layout!r}, but has shape {list(data.shape)}")
    scales = [scale] * 3
    if scale is not None and scale.ndim >= -axis:
        scales = [*scale.unbind(axis)] * (3 // scale.shape[axis])
    return [Operand(part, part_scale, factor) for part, part_scale in zip(data.unbind(axis), scales, strict=True)]
