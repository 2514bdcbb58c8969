"""From a call of `route`, `grouped_gemm` or `moe` to its results, its back end and its launches."""

from functools import partial

import torch

from octile.kernels.common.arguments import Activation, Quantizing
from octile.kernels.gemm.arguments import GemmArgs
from octile.kernels.moe.arguments import GroupedArgs, MoeArgs, RouteArgs, chunk_tokens
from octile.kernels.rows.arguments import RowsArgs
from octile.operands.gemm_config import GemmConfig
from octile.ops.core.backends import check_format, checks_values, choose_backend, choose_memory_bound
from octile.ops.core.hooks import checked_activation
from octile.ops.core.indices import check_indices, check_spans
from octile.ops.core.operation import Prepared
from octile.ops.core.quant import Output, output_of
from octile.ops.core.reference import fill_zero_scales
from octile.ops.gemm.call import Operand, Weight, operand_of, shape_of
from octile.ops.gemm.factors import factor_of, viewed, weight_factor
from octile.ops.gemm.plan import K_BLOCK_UNIT, dtype_obstacle, for_kernels, needs_reference
from octile.ops.moe import reference
from octile.ops.moe.call import GroupedCall, MoeCall, RouteCall, check_grouped, check_moe, check_route
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Launch
from octile.runtime.offline import gpu_of
from octile.runtime.plans.slots import fixed


def prepare_route(call: RouteCall) -> Prepared:
    check_route(call)
    shape = call.logits.shape[0], call.top_k
    experts, weights = (call.logits.new_empty(shape, dtype=dtype) for dtype in (torch.int32, torch.float32))
    return Prepared((experts, weights), partial(_route, call, experts, weights))


def _route(call: RouteCall, experts: torch.Tensor, weights: torch.Tensor) -> None:
    groups, kept = map(fixed, call.groups or (1, 1))
    args = RouteArgs(call.logits, call.bias, call.scoring, call.renormalize, groups, kept, call.scale, experts, weights)
    choice = choose_memory_bound(call.backend, call.logits.device, (call.logits, call.bias))

    def launches(gpu: Gpu) -> list[Launch]:
        from octile.kernels.moe import route

        return [route.prepare(args, gpu)]

    if experts.numel():
        choice.run("route", call.logits.dtype, partial(reference.route, args), launches)


def _grouped_product(
    a: Operand,
    b: Weight,
    bias: torch.Tensor | None,
    activation: Activation | None,
    out: torch.Tensor,
    quant: Quantizing | None,
    fast: bool = False,
) -> GemmArgs:
    """A GEMM as `GroupedArgs` describes it."""
    right = weight_factor(b)
    left = viewed(factor_of(a), lambda x: x.expand(right.data.shape[0], *x.shape))
    return GemmArgs(left, right, None, out[None], 1.0, 0.0, bias, activation, None, fast, None, GemmConfig(), quant)


def prepare_grouped(call: GroupedCall) -> Prepared:
    activation = checked_activation(call.activation)
    check_grouped(call)
    dense = call.dense
    output = output_of(dense.left.data, dense.output_shape, dense.output_dtypes, call.quant, call.out, call.out_dtype)
    return Prepared(output.new, partial(_grouped_gemm, call, activation, output))


def _grouped_gemm(call: GroupedCall, activation: Activation | None, output: Output) -> None:
    out, device, count = output.data, output.data.device, shape_of(call.b)[0]
    output.check_format(call.backend)
    if checks_values(device):
        check_spans("groups", call.groups, count, out.shape[0], packed=True)
    dense, why_dequantize = for_kernels(call.dense)
    quant = output.quantizing(out.shape[1])
    gemm = _grouped_product(dense.left, dense.b, call.bias, activation, out, quant, call.precision == "fast")
    args = GroupedArgs(gemm, call.groups, clears=call.out is None)
    choice = choose_backend(call.backend, device, partial(_why_not_grouped, gemm), fall_back=needs_reference(gemm))
    if why_dequantize:
        choice = choice._replace(reason=f"{choice.reason}; {why_dequantize}")

    def launches(gpu: Gpu) -> list[Launch]:
        from octile.kernels.moe import dispatch

        return dispatch.grouped_launches(args, choice.backend, gpu)

    if out.numel() and count:
        choice.run("grouped_gemm", gemm.a.data.dtype, partial(reference.grouped_gemm, args), launches)
    elif args.clears:
        reference.clear(gemm)


def _why_not_grouped(gemm: GemmArgs, backend: str) -> str | None:
    if (obstacle := dtype_obstacle(gemm)) or backend != "hopper" or gemm.out.numel() == 0:
        return obstacle

    from octile.kernels.moe import dispatch  # only now, because it needs Triton

    return dispatch.why_hopper_cannot_group(gemm)


def prepare_moe(call: MoeCall) -> Prepared:
    activation = checked_activation(call.activation)
    check_moe(call)
    x = operand_of(call.x).data
    output = output_of(x, x.shape, call.output_dtypes, call.quant, call.out, call.out_dtype)
    return Prepared(output.new, partial(_moe, call, activation, output))


def _moe(call: MoeCall, activation: Activation | None, output: Output) -> None:
    device = output.data.device
    output.check_format(call.backend)
    check_format("inputs.dtype", None if call.inputs is None else call.inputs.dtype, device, call.backend)
    args = _moe_args(call, activation, output)
    if checks_values(device):
        _check_experts(args)
    has_fp64 = call.float_dtype == torch.float64
    choice = choose_backend(call.backend, device, partial(_why_not_moe, args, has_fp64), fall_back=has_fp64)

    def launches(gpu: Gpu) -> list[Launch]:
        from octile.kernels.moe import dispatch

        return dispatch.moe_launches(args, choice.backend, gpu)

    if args.out.numel() == 0:
        fill_zero_scales(args.quant)
        return
    if args.gate_up.out.numel() == 0:  # no kernel writes the scales of hidden rows that have no columns
        fill_zero_scales(args.gate_up.quant)
    choice.run("moe", call.x.dtype, partial(reference.moe, args), launches)


def _moe_args(call: MoeCall, activation: Activation | None, output: Output) -> MoeArgs:
    """This allocates the scratch memory that holds values."""
    x, quantize = operand_of(call.x), None
    like, (tokens, size), top_k = x.data, x.data.shape, fixed(call.experts.shape[1])
    if call.inputs is not None and isinstance(call.x, torch.Tensor):
        codes = output_of(like, (tokens, size), (), call.inputs)
        x, quantize = _as_operand(codes), RowsArgs(like[None], codes.data[None], codes.quantizing(size))
    rows, width = chunk_tokens(tokens, top_k) * top_k, shape_of(call.down)[1]
    hidden = output_of(like, (rows, width), (call.float_dtype,), call.inputs)
    # A group that is wider than the row still fits in one tile, so it is not made a per-row scale.
    hidden_quant = hidden.quantizing(_group_of(hidden) or width)
    results = like.new_empty(rows, size, dtype=output.data.dtype if call.quant is None else call.float_dtype)
    gate_up = _grouped_product(x, call.gate_up, call.gate_up_bias, activation, hidden.data, hidden_quant)
    down = _grouped_product(_as_operand(hidden), call.down, call.down_bias, None, results, None)
    choices = call.experts, call.weights, call.expert_map
    return MoeArgs(quantize, gate_up, down, *choices, output.data[None], output.quantizing(size))


def _group_of(output: Output) -> int | None:
    return None if output.quant is None else fixed(output.quant.group)


def _as_operand(output: Output) -> Operand:
    group = _group_of(output)
    return Operand(output.data, output.scale, None if group is None else (1, group))


def _check_experts(args: MoeArgs) -> None:
    """This waits for the device."""
    count = args.all_experts
    check_indices("experts", args.experts, range(-1, count + 1), f"there are {count}, and -1 and {count} add nothing")
    if args.expert_map is not None:
        why = f"the weights hold {args.local_experts} experts, and -1 is another rank's"
        check_indices("expert_map", args.expert_map, range(-1, args.local_experts), why)


def _why_not_moe(args: MoeArgs, has_fp64: bool, backend: str) -> str | None:
    if has_fp64:
        return "only the reference takes fp64"
    for name, factor in (("x", args.gate_up.a), ("gate_up", args.gate_up.b), ("down", args.down.b)):
        if factor.block_k is not None and factor.block_k % K_BLOCK_UNIT:
            return (
                f"{name}'s scale changes every {factor.block_k} along K, and kernels take multiples of {K_BLOCK_UNIT}"
            )
    obstacle = dtype_obstacle(args.gate_up, ("x", "gate_up")) or dtype_obstacle(args.down, ("inputs.dtype", "down"))
    if obstacle or backend != "hopper" or args.out.numel() == 0:
        return obstacle

    from octile.kernels.moe import dispatch

    gpu = gpu_of(args.out.device)
    assert gpu is not None
    return dispatch.why_hopper_cannot_moe(args, gpu)
