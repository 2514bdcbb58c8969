"""The declarations of `route`, `grouped_gemm` and `moe`, and every check of a call that needs no values."""

from typing import Annotated, Any, NamedTuple

import torch

from octile.kernels.gemm.arguments import MAX_EXTENT
from octile.kernels.moe.arguments import MAX_EXPERTS, MAX_TOP_K
from octile.operands import checks
from octile.operands.checks import Written, one_of
from octile.operands.gated import Gated
from octile.operands.quant import Quant
from octile.operands.quantized import Quantized
from octile.operands.quantized4 import Quantized4
from octile.operands.sequences import Sequences
from octile.ops.core.backends import Backend
from octile.ops.core.hooks import is_gated
from octile.ops.core.indices import check_sequence_shapes
from octile.ops.gemm.call import (
    GemmCall,
    Operand,
    check_epilogue,
    check_extents,
    check_scales_along_k,
    check_types,
    operand_of,
    shape_of,
)
from octile.ops.rows.call import checked_width

_FP32_MAX = torch.finfo(torch.float32).max
_INPUT_GROUPS = (None, 32, 64, 128)  # whole steps of the second GEMM, which one tile of the first holds


class RouteCall(NamedTuple):
    logits: torch.Tensor
    top_k: int
    scoring: Annotated[str, one_of("softmax", "sigmoid", "sqrt_softplus")] = "softmax"
    renormalize: bool = True
    bias: torch.Tensor | None = None
    groups: tuple[int, int] | None = None
    scale: float = 1.0
    backend: Backend = None


def check_route(call: RouteCall) -> None:
    checks.check_dtype("logits", call.logits.dtype, checks.FLOATS)
    _check_rank("logits", tuple(call.logits.shape), "T", "E")
    tokens, experts = call.logits.shape
    _check_at_most("the number of tokens in logits", tokens, MAX_EXTENT)
    _check_at_most("the number of experts in logits", experts, MAX_EXPERTS)
    checks.check_int("top_k", call.top_k, 1, MAX_TOP_K)
    _check_bias("bias", call.bias, (experts,))
    if not -_FP32_MAX <= call.scale <= _FP32_MAX:
        raise ValueError(f"scale must be finite in fp32, not {call.scale}")
    if call.groups is not None:
        runs, kept = call.groups
        if not 1 <= kept <= runs or experts % runs or experts < 2 * runs:
            raise ValueError(
                f"groups is ({runs}, {kept}), but must be (n, kept) with kept from 1 to n, "
                f"and n must cut the {experts} experts into equal runs of at least 2"
            )
        experts = experts // runs * kept
    if call.top_k > experts:
        raise ValueError(f"top_k is {call.top_k}, but there are only {experts} experts to choose from")


class GroupedCall(NamedTuple):
    a: torch.Tensor | Quantized
    b: torch.Tensor | Quantized | Quantized4
    groups: Sequences
    bias: torch.Tensor | None = None
    activation: Gated | Any = None
    quant: Quant | None = None
    out: Written[torch.Tensor | Quantized | None] = None
    out_dtype: torch.dtype | None = None
    precision: Annotated[str, one_of("exact", "fast")] = "exact"
    backend: Backend = None

    @property
    def dense(self) -> GemmCall:
        """All that it shares with `gemm`, whose dtypes and output it has."""
        shared = {name: value for name, value in self._asdict().items() if name not in ("groups", "bias")}
        return GemmCall(**shared)


def check_grouped(call: GroupedCall) -> None:
    a, b_shape = operand_of(call.a), shape_of(call.b)
    check_types(a, call.b)
    _check_rank("a", tuple(a.data.shape), "M", "K")
    _check_rank("b", b_shape, "G", "K", "N")
    (rows, depth), (count, _, columns) = a.data.shape, b_shape
    _check_weight_shape("b", b_shape, (count, depth, columns), "a")
    _check_at_most("the number of groups in b", count, MAX_EXPERTS)
    check_extents(count, rows, columns, depth)
    check_scales_along_k(a, call.b)
    if call.groups.starts is None:
        raise ValueError("groups must be Sequences(starts=...), with G + 1 cumulative positions")
    check_sequence_shapes("groups", call.groups, count, packed=True)
    if call.groups.max_length is not None:
        checks.check_int("groups.max_length", call.groups.max_length, 0)
    _check_bias("bias", call.bias, (count, columns))
    check_epilogue(call.dense)


class MoeCall(NamedTuple):
    x: torch.Tensor | Quantized
    gate_up: torch.Tensor | Quantized | Quantized4
    down: torch.Tensor | Quantized | Quantized4
    experts: torch.Tensor
    weights: torch.Tensor
    activation: Gated | Any = Gated()
    gate_up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None
    inputs: Quant | None = None
    expert_map: torch.Tensor | None = None
    quant: Quant | None = None
    out: Written[torch.Tensor | Quantized | None] = None
    out_dtype: torch.dtype | None = None
    backend: Backend = None

    @property
    def float_dtype(self) -> torch.dtype:
        """The output's default, and that of hidden values which are not quantized."""
        floats = (value.dtype for value in (self.x, self.down) if isinstance(value, torch.Tensor))
        return next(floats, torch.bfloat16)

    @property
    def output_dtypes(self) -> tuple[torch.dtype, ...]:
        """Those that the output may have without `quant`, with the default first."""
        return tuple(dict.fromkeys((self.float_dtype, torch.float16, torch.bfloat16, torch.float32)))


def check_moe(call: MoeCall) -> None:
    for name, value in (("x", call.x), ("gate_up", call.gate_up), ("down", call.down)):
        if isinstance(value, torch.Tensor):
            checks.check_dtype(f"{name}, unless it is quantized,", value.dtype, checks.FLOATS)
    _check_moe_shapes(call)
    _check_moe_types(call)
    checks.check_dtype("experts", call.experts.dtype, checks.INDICES)
    checks.check_dtype("weights", call.weights.dtype, checks.FLOATS)
    if call.expert_map is not None:
        checks.check_dtype("expert_map", call.expert_map.dtype, checks.INDICES)
        _check_rank("expert_map", tuple(call.expert_map.shape), "experts")
        _check_at_most("the length of expert_map", call.expert_map.shape[0], MAX_EXTENT)


def _check_moe_types(call: MoeCall) -> None:
    x, x_name = operand_of(call.x), "x"
    hidden, hidden_name = Operand(x.data.new_empty(0, dtype=call.float_dtype), None, None), "the hidden activation"
    if (inputs := call.inputs) is not None:
        checks.check_choice("inputs.group", inputs.group, _INPUT_GROUPS)
        if inputs.smooth is not None:
            raise ValueError("inputs.smooth must be None, since x and the hidden values have different columns")
        hidden = Operand(x.data.new_empty(0, dtype=inputs.dtype), 1.0, None)
        hidden_name += " under inputs"
        if isinstance(call.x, torch.Tensor):
            x, x_name = hidden, "x under inputs"
    for a, b, names in ((x, call.gate_up, (x_name, "gate_up")), (hidden, call.down, (hidden_name, "down"))):
        check_types(a, b, *names)
        check_scales_along_k(a, b, *names)


def _check_moe_shapes(call: MoeCall) -> None:
    x, gate_up, down, experts = (shape_of(value) for value in (call.x, call.gate_up, call.down, call.experts))
    _check_rank("x", x, "T", "H")
    _check_rank("down", down, "E", "I", "H")
    _check_rank("experts", experts, "T", "top_k")
    (tokens, hidden), (count, width, _), top_k = x, down, experts[1]
    columns = 2 * width if is_gated(call.activation) else width
    _check_weight_shape("down", down, (count, width, hidden), "x")
    _check_weight_shape("gate_up", gate_up, (count, hidden, columns), "x, down and the activation")
    _check_at_most("the number of experts in down", count, MAX_EXPERTS)
    for name, extent in (("x's T", tokens), ("x's H", hidden), ("the number of columns in gate_up", columns)):
        _check_at_most(name, extent, MAX_EXTENT)
    if call.inputs is not None and isinstance(call.x, torch.Tensor):
        checked_width(call.x)
    checks.check_int("top_k, the number of columns in experts,", top_k, 1, MAX_TOP_K)
    checks.check_shape("experts", call.experts, (tokens, top_k))
    checks.check_shape("weights", call.weights, (tokens, top_k))
    _check_bias("gate_up_bias", call.gate_up_bias, (count, columns))
    _check_bias("down_bias", call.down_bias, (count, hidden))


def _check_rank(name: str, shape: tuple[int, ...], *axes: str) -> None:
    if len(shape) != len(axes):
        raise ValueError(f"{name} must be [{', '.join(axes)}], but has shape {list(shape)}")


def _check_at_most(name: str, value: int, most: int) -> None:
    if value > most:
        raise ValueError(f"{name} is {value}, but may be at most {most}")


def _check_weight_shape(name: str, shape: tuple[int, ...], wanted: tuple[int, ...], to_match: str) -> None:
    if shape != wanted:
        raise ValueError(
            f"{name} must have shape {list(wanted)} to match {to_match}, not {list(shape)}; "
            "weights that are stored as [E, N, K] go in as .mT, or .T when quantized"
        )


def _check_bias(name: str, bias: torch.Tensor | None, shape: tuple[int, ...]) -> None:
    if bias is not None:
        checks.check_dtype(name, bias.dtype, checks.FLOATS)
        checks.check_shape(name, bias, shape)
