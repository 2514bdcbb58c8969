"""The host side of Hopper's backward kernel: its launches, and which calls it can take."""

from functools import cache

import torch
import triton

from octile.kernels.attention.arguments import AttentionArgs, BackwardArgs
from octile.kernels.attention.bwd_sm90.config import GROUPS, PIECE_BYTES, STRIP, BiasLoads, Config, chunks, configure
from octile.kernels.attention.bwd_sm90.first_pass import choose_first_pass
from octile.kernels.attention.bwd_sm90.kernel import Operands, backward_kernel
from octile.kernels.attention.bwd_sm90.writer import Gradients
from octile.kernels.attention.bwd_sums import by_gradient, new_sums, prepare_sum
from octile.kernels.attention.bwd_triton import backward_problem, forward_of, key_tile_mods, operands_of
from octile.kernels.attention.fwd_sm90.plan import why_not_operands, why_not_tma
from octile.kernels.attention.problem import Problem
from octile.kernels.attention.q_blocks import readers_of
from octile.kernels.attention.row_terms import row_terms_of, term_of
from octile.kernels.attention.scheduler import key_scheduler_params, rows_in_l2, scheduler_params
from octile.kernels.attention.score_mods import score_mods_of
from octile.kernels.common.strided import is_aligned, strided
from octile.kernels.sm90.pipeline import launch_registers
from octile.kernels.sm90.tma import Clipped, byte_strides, clipped
from octile.kernels.sm90.wgmma import ROWS
from octile.runtime.arguments import Box, Const, Counters, TensorMap
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch
from octile.runtime.plans.slots import fixed, smaller


def cannot_implement(args: BackwardArgs) -> str | None:
    call, tile = args.forward, GROUPS.value * ROWS.value
    if call.k.shape[2] == 0:
        return "k has no rows for TMA to address"
    if call.scores.tree is not None:
        return "its transposed blocks leave no registers for a tree"
    if call.blocks is not None and call.blocks.size < tile:
        return f"blocks.size is {call.blocks.size}, and a tile's {tile} keys must share their readers"
    if call.blocks is not None and args.deterministic:
        return "tiles add to dQ in a fixed order only if those that share a query are neighbours, and blocks' are not"
    return why_not_operands(call) or why_not_tma(q=call.q, k=call.k, v=call.v)


@cache
def _choose(problem: Problem, bias_loads: BiasLoads, deterministic: bool, gpu: Gpu) -> Kernel:
    config = configure(problem, bias_loads, deterministic, gpu)
    name = problem.kernel_name("backward_hopper", config.block_m, config.block_n) + "_deterministic" * deterministic
    registers = launch_registers(GROUPS.value, config.registers, config.helper_registers)
    return Kernel(name, backward_kernel, config, warps=4, registers=registers, pdl=True)


def _bias_loads(call: AttentionArgs) -> BiasLoads:
    if (bias := call.scores.bias) is None:
        return None
    if bias.stride(2) == 0 and bias.shape[2] > 1:
        return "by key"
    blocks_aligned = is_aligned(bias) and (call.packed or call.k_seqs.starts is None)
    return "tma" if blocks_aligned and bias.itemsize <= 4 and bias.shape[3] > 0 else "by score"


def _operands(args: BackwardArgs, terms: torch.Tensor, config: Config) -> Operands:
    call, bias = args.forward, args.forward.scores.bias
    heights = config.block_m, config.block_n, config.block_n, config.block_m
    tensors = (
        clipped(x, rows, chunks(fixed(x.shape[3]))) for x, rows in zip((*call[:3], args.d_out), heights, strict=True)
    )
    by_score: Clipped | tuple[()] = ()
    if bias is not None and config.bias_stages:
        bands = (ROWS.value,) * (config.block_n // ROWS.value)
        by_score = clipped(bias.view(torch.uint8) if bias.dtype == torch.bool else bias, config.block_m, bands)
    box = Box(terms.dtype, (1, 1, triton.next_power_of_2(terms.shape[2]), config.block_m))
    by_row = TensorMap(terms.data_ptr(), tuple(terms.shape), byte_strides(terms), box)
    return Operands._make((*tensors, by_score, by_row, Const(call.packed)))


def _in_boxes(gradient: torch.Tensor) -> Clipped:
    """dK or dV, in boxes that fit a stage."""
    widths, widest = chunks(fixed(gradient.shape[3])), PIECE_BYTES.value // ROWS.value // gradient.itemsize
    return clipped(gradient, ROWS.value, widths if max(widths) <= widest else (widest,) * (sum(widths) // widest))


def prepare(args: BackwardArgs, terms: torch.Tensor, gpu: Gpu) -> list[Launch]:
    """The launches that fill `terms` and write dQ, dK, dV and `d_sinks`, in the rows that belong to a sequence."""
    call, problem = args.forward, backward_problem(args)
    first_pass, kernel = choose_first_pass(problem), _choose(problem, _bias_loads(call), args.deterministic, gpu)
    sums = new_sums(args.dq)
    turns = term_of(terms.new_empty(terms[:, :, 0].shape, dtype=torch.int32)) if args.deterministic else ()
    params = scheduler_params(call, gpu, first_pass.config.block_m)
    results = row_terms_of(terms), strided(sums, aligned=True), turns, strided(args.d_sinks) or ()
    first = operands_of(args), forward_of(args), *results, params, score_mods_of(call, gpu, None)

    members, by_keys = call.q.shape[1] // args.dk.shape[1], key_scheduler_params(args, params, kernel.config.block_n)
    # A section's heads alternate in the queue, which also puts some time between the tiles that take turns.
    if call.right is not None or args.deterministic:
        row_bytes = (problem.dim + problem.v_dim) * call.q.itemsize + problem.dim * sums.itemsize
        by_keys = by_keys._replace(keys_in_section=rows_in_l2(gpu, row_bytes) // members)
    gradients = Gradients(clipped(sums, ROWS.value, (STRIP.value,)), _in_boxes(args.dk), _in_boxes(args.dv), turns)
    tensors, scale = (_operands(args, terms, kernel.config), gradients), call.scale * 1.0
    main = *tensors, params, by_keys, readers_of(call), key_tile_mods(args, gpu), members, scale, Counters(1)
    return [
        Launch(first_pass, params.items, first),
        Launch(kernel, smaller(gpu.sms, by_keys.items), main),
        prepare_sum(by_gradient(args)[0], sums, scale, reordered=True),
    ]
