"""What the Hopper attention kernel takes, and its arguments."""

from functools import cache

import torch

from octile.kernels.hopper.attention.epilogue import Outputs
from octile.kernels.hopper.attention.kernel import attention_kernel
from octile.kernels.hopper.attention.loader import KeysAndValues, load_dense
from octile.kernels.hopper.attention.shared import Config
from octile.kernels.hopper.attention.tilings import WIDEST_HEAD, chunks, configure, query_chunks, staged_chunks
from octile.kernels.hopper.clipped import clipped, column_major
from octile.kernels.hopper.fragments import ROWS
from octile.kernels.hopper.hooks import needs_layouts
from octile.kernels.hopper.registers import launch_registers
from octile.kernels.parts.attention.problem import Problem, has_column_major_v, problem_of
from octile.kernels.parts.attention.terms import terms_of
from octile.kernels.parts.attention.tiles import work_of
from octile.kernels.parts.quant import quantizer_of
from octile.kernels.parts.strided import is_aligned, strided
from octile.operands.calls import AttentionCall
from octile.runtime.arguments import Const, Counters
from octile.runtime.gpu import Gpu
from octile.runtime.plan import Launch, Plan

_SHORT = 1536  # under this mean length, tiles of 192 rows waste more on their edges than they gain


def objection(call: AttentionCall) -> str | None:
    """Why this kernel cannot take a call, if it cannot."""
    if call.q.dtype not in (torch.float16, torch.bfloat16):
        return f"q is {call.q.dtype}, and it takes fp16 and bf16"
    for name, tensor in (("q", call.q), ("k", call.k), ("v", call.v), ("out", call.out)):
        if tensor.shape[3] > WIDEST_HEAD or tensor.shape[3] % 8:
            return f"{name}'s head size is {tensor.shape[3]}, and it takes multiples of 8 up to {WIDEST_HEAD}"
        if name == "v" and has_column_major_v(call):
            continue
        if not is_aligned(tensor) or tensor.shape[3] * tensor.itemsize % 16:
            return f"TMA needs {name}'s last axis contiguous, and its size, address and strides in whole 16 bytes"
    for name, hook in zip(call.hooks._fields, call.hooks[:3], strict=False):
        if hook and (function := needs_layouts(hook.kernel)):
            return f"variant.{name} calls {function}, which would need a layout in a Gluon kernel"
    return None


@cache
def _plan(problem: Problem, config: Config) -> Plan:
    name = problem.kernel_name("hopper", config.block_m, config.block_n)
    registers = launch_registers(config.groups, config.registers, config.helper_registers)
    return Plan(name, attention_kernel, config, warps=4, registers=registers, starts_early=True)


@cache
def choose(problem: Problem, short: bool, gpu: Gpu) -> Plan:
    return _plan(problem, configure(problem, short, gpu))


def _reads_columns(call: AttentionCall) -> bool:
    """Whether TMA can read a column-major V in place: blocks must start on 16 bytes, and end only with the tensor."""
    whole = call.k_seqs.starts is None and call.k_seqs.lengths is None and call.left is None
    return whole and is_aligned(call.v.mT)


def prepare(call: AttentionCall, gpu: Gpu) -> Launch:
    note = ""
    if has_column_major_v(call) and not _reads_columns(call):
        call = call._replace(v=call.v.clone(memory_format=torch.contiguous_format))
        note = "v was copied: TMA reads it by columns only if they are aligned, with no k_seqs and no left window"
    problem = problem_of(call)
    plan = choose(problem, call.q.shape[0] * call.q.shape[2] < _SHORT * call.sequences, gpu)
    config, widths = plan.config, query_chunks(problem)
    # TMA needs an address even where it will read nothing, and a tensor with no rows has none.
    k, v = (call.k, call.v) if call.k.numel() else (call.q, call.q)
    values = (column_major if problem.column_major_v else clipped)(v, config.block_n, chunks(problem.v_dim))
    source = KeysAndValues(clipped(k, config.block_n, widths), values, Const(load_dense))
    quantizer = quantizer_of(call.quant, call.out.dtype) or ()
    outputs = Outputs(clipped(call.out, ROWS.value, staged_chunks(problem, config)), quantizer, strided(call.lse))
    work = work_of(call, gpu, config.block_m)
    arguments = clipped(call.q, ROWS.value, widths), source, outputs, work, terms_of(call, gpu), Counters(1)
    return Launch(plan, min(gpu.processors, work.items), arguments, note, keeps=v)
