"""What the Hopper attention kernel takes, and its arguments."""

from functools import cache
from typing import Any

import torch

from octile.kernels.hopper.attention.encoder import encoder_kernel
from octile.kernels.hopper.attention.epilogue import Outputs
from octile.kernels.hopper.attention.kernel import attention_kernel
from octile.kernels.hopper.attention.loader import KeysAndValues, load_dense
from octile.kernels.hopper.attention.shared import Config
from octile.kernels.hopper.attention.tilings import (
    ROOMY_PROGRAMS,
    WIDEST_FP8_VALUES,
    WIDEST_HEAD,
    chunks,
    configure,
    configure_encoder,
    query_chunks,
    staged_chunks,
)
from octile.kernels.hopper.attention.transposed import transposed
from octile.kernels.hopper.clipped import clipped, column_major
from octile.kernels.hopper.fragments import ROWS
from octile.kernels.hopper.hooks import needs_layouts
from octile.kernels.hopper.registers import launch_registers
from octile.kernels.parts.attention.encoder import deal_of, encoder_work
from octile.kernels.parts.attention.problem import Problem, has_column_major_v, problem_of
from octile.kernels.parts.attention.scales import varies
from octile.kernels.parts.attention.terms import terms_of
from octile.kernels.parts.attention.tiles import work_of
from octile.kernels.parts.attention.widen import widen
from octile.kernels.parts.quant import quantizer_of
from octile.kernels.parts.strided import is_aligned, strided
from octile.operands.calls import AttentionCall
from octile.runtime.arguments import Const, Counters
from octile.runtime.gpu import Gpu
from octile.runtime.plan import Launch, Plan

_FP8_UNIT = 1 / 256  # of the weights, relative to the running maximum: the top of e4m3's range
_SHORT = 1536  # under this mean length, tiles of 192 rows waste more on their edges than they gain


def objection(call: AttentionCall) -> str | None:
    """Why this kernel cannot take a call, if it cannot."""
    if torch.float32 in (call.q.dtype, call.v.dtype):
        return f"{'q' if call.q.dtype == torch.float32 else 'v'} is torch.float32, and it takes 16 bits and 8"
    if call.int8_probs:
        return "int8 probabilities take two sweeps of the keys, and it makes one"
    for name, tensor in (("q", call.q), ("k", call.k), ("v", call.v), ("out", call.out)):
        if tensor.shape[3] > WIDEST_HEAD or tensor.shape[3] % 8:
            return f"{name}'s head size is {tensor.shape[3]}, and it takes multiples of 8 up to {WIDEST_HEAD}"
        if name == "v" and (has_column_major_v(call) or tensor.itemsize == 1):
            continue
        if not is_aligned(tensor) or tensor.shape[3] * tensor.itemsize % 16:
            return f"TMA needs {name}'s last axis contiguous, and its size, address and strides in whole 16 bytes"
    if call.probs_scale is not None and (why := _why_wide_values(call)):
        return f"probs_scale needs P·V in fp8, but {why}"
    for name, hook in zip(call.hooks._fields, call.hooks[:3], strict=False):
        if hook and (function := needs_layouts(hook.kernel)):
            return f"variant.{name} calls {function}, which would need a layout in a Gluon kernel"
    return None


@cache
def _plan(problem: Problem, config: Config) -> Plan:
    name = problem.kernel_name("attention_hopper", config.block_m, config.block_n)
    registers = launch_registers(config.groups, config.registers, config.helper_registers)
    return Plan(name, attention_kernel, config, warps=4, registers=registers, starts_early=True)


@cache
def choose(problem: Problem, short: bool, gpu: Gpu) -> Plan:
    return _plan(problem, configure(problem, short, gpu))


def _why_wide_values(call: AttentionCall) -> str | None:
    """Why an 8-bit V cannot go to the tensor cores as it is, if it cannot."""
    if call.q.itemsize > 1:
        return "q has 16 bits"
    if call.v.dtype == torch.int8:
        return "int8 is too coarse for probabilities"
    if varies(call.scales.v, 2):
        return "a scale for each token would have to ride on fp8 probabilities, which have no range to spare"
    if call.v.shape[3] > WIDEST_FP8_VALUES:
        return f"the registers cannot hold two sums for a head wider than {WIDEST_FP8_VALUES}"
    return None


def _in_reach(call: AttentionCall) -> tuple[AttentionCall, list[Launch], str]:
    """The same call on operands that wgmma and TMA take, the launches that make them, and a note for `trace()`."""
    launches, wide = [], call.q.dtype if call.q.itemsize > 1 else torch.bfloat16
    for name, why in (("k", "q has 16 bits" if call.q.itemsize > 1 else None), ("v", _why_wide_values(call))):
        if why and getattr(call, name).itemsize == 1:
            call, launch = widen(call, name, wide, why)
            launches.append(launch)
    # A column's blocks must start on 16 bytes, and end only with the tensor.
    if call.v.itemsize > 1 and has_column_major_v(call) and not (call.sees_whole_keys and is_aligned(call.v.mT)):
        note = "v was copied: TMA reads it by columns only if they are aligned, with no k_seqs and no left window"
        return call._replace(v=call.v.clone(memory_format=torch.contiguous_format)), launches, note
    return call, launches, ""


def _outputs(call: AttentionCall, problem: Problem, config: Config) -> Outputs:
    quantizer = quantizer_of(call.quant, call.out.dtype) or ()
    return Outputs(clipped(call.out, ROWS.value, staged_chunks(problem, config)), quantizer, strided(call.lse))


def prepare(call: AttentionCall, gpu: Gpu) -> list[Launch]:
    call, launches, note = _in_reach(call)
    problem, fp8 = problem_of(call), call.v.itemsize == 1
    plan = choose(problem, call.q.shape[0] * call.q.shape[2] < _SHORT * call.sequences, gpu)
    config, widths, work = plan.config, query_chunks(problem), work_of(call, gpu, plan.config.block_m)
    # TMA needs an address even where it will read nothing, and a tensor with no rows has none.
    k, v = (x if x.numel() else x.new_empty(1, 1, 1, 16) for x in (call.k, call.v))
    paging: Any = ()
    if fp8:
        v, paging, transposition = transposed(call, work)
        launches.append(transposition)
    values = (column_major if config.column_major_v else clipped)(v, config.block_n, chunks(problem.v_dim))
    source = KeysAndValues(clipped(k, config.block_n, widths), values, paging, work.window, Const(load_dense))
    terms = terms_of(call, gpu, (call.probs_scale or _FP8_UNIT) if fp8 else None)
    arguments = clipped(call.q, ROWS.value, widths), source, _outputs(call, problem, config), work, terms, Counters(1)
    return [*launches, Launch(plan, min(gpu.processors, work.items), arguments, note, keeps=(k, v))]


def encoder_objection(call: AttentionCall) -> str | None:
    if call.panels is not None:
        return "it does not read panels"
    if call.probs_scale is not None:
        return "it keeps 16-bit probabilities"
    if call.q.itemsize != call.k.itemsize or not is_aligned(call.v):
        return "it needs Q and K of one size, and V aligned"
    return objection(call)


@cache
def choose_encoder(problem: Problem, form: str, crowded: bool) -> Plan:
    config = configure_encoder(problem, crowded)
    name = problem.kernel_name(f"encoder_hopper_{form}", config.block_m, config.block_n)
    return Plan(name, encoder_kernel, config, warps=4, registers=config.registers, starts_early=True)


def prepare_encoder(call: AttentionCall, fill_padding: bool, gpu: Gpu) -> Launch:
    problem, (deal, programs, form) = problem_of(call), deal_of(call, fill_padding, gpu)
    plan = choose_encoder(problem, form, programs > ROOMY_PROGRAMS * gpu.processors)
    config, widths = plan.config, chunks(problem.dim)
    operands = clipped(call.q, ROWS.value, widths), *(clipped(x, config.block_n, widths) for x in (call.k, call.v))
    rest = _outputs(call, problem, config), encoder_work(call, gpu), terms_of(call, gpu, None), deal
    return Launch(plan, programs, (*operands, *rest))
