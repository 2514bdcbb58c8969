"""Make 8-bit operands, call attention on them, and hold the result against the oracle.

On a GPU each `Mix` is another compilation for each set of features, so tests share those in `MIXES`.
"""

from typing import NamedTuple

import torch

import octile
from support.attention import batched_qkv, guarded_outputs
from support.eight_bit_oracle import assert_expected, expect
from support.gemm_oracle import codes
from support.guards import bits, is_poison
from support.machine import DEVICE, INTERPRETED, rounded_rightly_here
from support.oracle import per_row
from support.quant import in_two_passes, run_traced
from support.quant_oracle import E4M3, E5M2, LARGEST_CODE
from support.tensors import column_major
from support.tolerance import assert_same_bits

INT8 = torch.int8
QUERIES, KEYS = (20, 140) if INTERPRETED else (140, 270)  # several tiles, the last of them ragged
# The axes along which each kind of scale changes: batch, sequence, head and dim.
SCALE_AXES = {"number": "", "tensor": "", "head": "h", "entry": "bh", "token": "bsh", "row": "bs", "channel": "hd"}


def quantized_like(x, dtype, per, axes="bshd"):
    """Codes made from the unit normal x, with its strides, and scales that leave each value 0.5 to 2 times as large.

    An axis named "3" holds Q, K and V, whose scales differ unless there is one for the tensor or for a whole row.
    """
    largest = LARGEST_CODE[dtype]
    values = x.float() * (largest / 3)
    values = values.round().clamp(-128, 127) if dtype == INT8 else values.clamp(-largest, largest)
    data = torch.empty_strided(x.shape, x.stride(), dtype=dtype, device=x.device).copy_(values)
    changing = SCALE_AXES[per] + "3" * ("h" in SCALE_AXES[per])
    shape = [size if axis in changing else 1 for axis, size in zip(axes[-x.ndim :], x.shape, strict=True)]
    scale = 3 / largest * 4 ** (torch.rand(shape if changing else (), device=DEVICE) - 0.5)
    return octile.Quantized(data, scale.item() if per == "number" else scale)


def rescaled(operand, factor):
    return octile.Quantized(operand.data, operand.scale * factor)


def with_garbage(operand, kept):
    """A copy with NaN in the codes and the token scales of every row but those `kept`."""
    source = codes(operand)
    data = torch.empty_strided(source.shape, source.stride(), dtype=source.dtype, device=DEVICE).copy_(source)
    bits(data).masked_fill_(~kept, -1)
    if isinstance(operand, torch.Tensor):
        return data
    scale = operand.scale
    by_token = isinstance(scale, torch.Tensor) and scale.shape == kept.shape
    return octile.Quantized(data, scale.masked_fill(~kept, torch.nan) if by_token else scale)


def out_dtype_here(dtype):
    return torch.half if INTERPRETED and dtype in (E4M3, E5M2) else dtype


class Mix(NamedTuple):
    """Each operand is a dtype, or an 8-bit dtype and its kind of scale."""

    q: tuple | torch.dtype
    k: tuple
    v: tuple | torch.dtype
    dims: tuple[int, int] = (64, 64)
    out_dtype: torch.dtype | None = None
    column_major_v: bool = False

    @property
    def sizes(self):
        return {"dim": self.dims[0], "v_dim": self.dims[1]}

    def operands(self, qkv, layout="bshd"):
        """From unit normal tensors."""
        q, k, v = qkv
        qkv = q, k, column_major(v, -2 if layout == "bhsd" else -3) if self.column_major_v else v
        return tuple(
            quantized_like(x, *kind, layout) if isinstance(kind, tuple) else x.to(rounded_rightly_here(kind))
            for x, kind in zip(qkv, self[:3], strict=True)
        )

    def batched(self, queries, keys, **sizes):
        return self.operands(batched_qkv(queries, keys, **self.sizes, **sizes))

    def check(self, qkv, backend, **options):
        return check_eight_bit(*qkv, backend, out_dtype=out_dtype_here(self.out_dtype), **options)


def all_three(dtype, per, *rest, **named):
    return Mix(*[(dtype, per)] * 3, *rest, **named)


MIXES = {
    "e4m3 by tensor": all_three(E4M3, "tensor", (128, 128)),
    "e4m3 by number to e4m3": all_three(E4M3, "number", out_dtype=E4M3, column_major_v=True),
    "e4m3 by head": all_three(E4M3, "head", (256, 256), torch.half),
    "e4m3 by token": all_three(E4M3, "token"),
    "e4m3 with v by channel": Mix((E4M3, "token"), (E4M3, "token"), (E4M3, "channel"), (192, 128), None, True),
    "e5m2 by entry": all_three(E5M2, "entry", out_dtype=torch.float32),
    "int8 by token": all_three(INT8, "token", (128, 128)),
    "int8 with e4m3 v": Mix((INT8, "row"), (INT8, "tensor"), (E4M3, "head"), (96, 96)),
    "int8 q and k": Mix((INT8, "token"), (INT8, "token"), torch.half, (32, 32)),
    "e4m3 q and k to e5m2": Mix((E4M3, "head"), (E4M3, "number"), torch.bfloat16, (128, 128), E5M2),
    "e4m3 k and v": Mix(torch.half, (E4M3, "number"), (E4M3, "number")),
    "int8 k and v": Mix(torch.bfloat16, (INT8, "token"), (INT8, "token"), (128, 128)),
    "e5m2 k and int8 v by channel": Mix(torch.half, (E5M2, "head"), (INT8, "channel"), column_major_v=True),
}


def default_out_dtype(q):
    return torch.bfloat16 if isinstance(q, octile.Quantized) else q.dtype


def result_and_trace(call, expected, **options):
    """A call with no queries leaves no trace."""
    return run_traced(call, **options) if expected.out.numel() else (call(**options), None)


def check_new_outputs(call, expected, backend, dtype, quant=None):
    """`call` allocates (out, lse), in which rows of no sequence are 0 and −inf. Returns them and the trace."""
    result, traced = result_and_trace(call, expected, return_lse=True, backend=backend)
    assert result[0].dtype == dtype
    assert_expected(result, expected, quant, traced and in_two_passes(traced))
    return result, traced


def check_given_outputs(call, expected, backend, outputs):
    """`call` writes the rows in a sequence into the two guarded `outputs`, and nothing else."""
    out, lse = outputs
    result_and_trace(call, expected, out=out.tensor, lse_out=lse.tensor, backend=backend)
    padding = ~expected.in_sequence
    for guarded, outside in ((out, per_row(padding, expected.layout)), (lse, padding)):
        guarded.assert_guards_intact()
        assert is_poison(guarded.tensor)[outside].all(), "written outside the sequences"
    values = bits(out.tensor).masked_fill(per_row(padding, expected.layout)[..., None], 0).view(out.tensor.dtype)
    assert_expected((values, lse.tensor.masked_fill(padding, -torch.inf)), expected)


def check_eight_bit(q, k, v, backend, *, into=False, out_dtype=None, quant=None, clean=None, **options):
    """`clean` is what the oracle reads in place of operands that hold garbage."""
    dtype = quant.dtype if quant else out_dtype or default_out_dtype(q)
    expected = expect(*clean or (q, k, v), backend, dtype if quant is None else None, **options)

    def call(**outputs):
        return octile.attention(q, k, v, out_dtype=None if into else out_dtype, quant=quant, **options, **outputs)

    if into:
        check_given_outputs(call, expected, backend, guarded_outputs(codes(q), codes(v), expected.layout, dtype))
    else:
        check_new_outputs(call, expected, backend, dtype, quant)
    if expected.record is not None:
        assert_same_bits(options["dropout"].record, expected.record)
