"""Tile choices and arguments for the Hopper attention kernel."""

from functools import cache

import torch

from octile.kernels.hopper.attention.epilogue import Outputs
from octile.kernels.hopper.attention.kernel import attention_kernel
from octile.kernels.hopper.attention.loader import KeysAndValues, load_dense
from octile.kernels.hopper.attention.shared import Config
from octile.kernels.hopper.clipped import clipped
from octile.kernels.hopper.fragments import ROWS
from octile.kernels.hopper.registers import launch_registers
from octile.kernels.hopper.renames import RELEASE
from octile.kernels.parts.attention.problem import Problem, problem_of
from octile.kernels.parts.attention.softmax import scoring_of
from octile.kernels.parts.attention.tiles import work_of
from octile.kernels.parts.quant import quantizer_of
from octile.kernels.parts.strided import is_aligned, strided
from octile.operands.calls import AttentionCall
from octile.runtime.arguments import Const, Counters
from octile.runtime.gpu import Gpu
from octile.runtime.plan import Launch, Plan

_CHUNKS = {32: (32,), 64: (64,), 96: (64, 32), 128: (128,)}  # a head between two sizes is padded by TMA
_SHORT = 1536  # under this mean length, tiles of 192 rows waste more on their edges than they gain


def objection(call: AttentionCall) -> str | None:
    """Why this kernel cannot take a call, if it cannot."""
    if call.q.dtype not in (torch.float16, torch.bfloat16):
        return f"q is {call.q.dtype}, and it takes fp16 and bf16"
    for name, tensor in (("q", call.q), ("k", call.k), ("v", call.v), ("out", call.out)):
        if tensor.shape[3] > max(_CHUNKS) or tensor.shape[3] % 8:
            return f"{name}'s head size is {tensor.shape[3]}, and it takes multiples of 8 up to {max(_CHUNKS)}"
        if not is_aligned(tensor) or tensor.shape[3] * tensor.itemsize % 16:
            return f"TMA needs {name}'s last axis contiguous, and its size, address and strides in whole 16 bytes"
    return None


@cache
def _chunks(dim: int) -> tuple[int, ...]:
    return _CHUNKS[min(size for size in _CHUNKS if size >= dim)]


def _config(problem: Problem, short: bool) -> Config:
    small_head = max(problem.dim, problem.v_dim) <= 64
    # With small heads the exponentials take as long as the products, and a third warpgroup keeps both units busy.
    three = small_head and not short and RELEASE < (3, 9)  # from 3.9 on, the loop spills with a third of the registers
    return Config(
        block_m=ROWS.value * (3 if three else 2),
        block_n=128,
        v_dim=problem.v_dim,
        groups=3 if three else 2,
        q_stages=2 if three else 1,
        k_stages=3 if small_head else 2,
        v_stages=3 if small_head or problem.out_dtype.itemsize <= 2 else 2,  # as many as shared memory holds
        q_in_registers=not three,
        take_turns=three,  # two fall into step by themselves
        registers=160 if three else 240,
        helper_registers=32 if three else 24,
    )


@cache
def _plan(problem: Problem, config: Config) -> Plan:
    name = problem.kernel_name("hopper", config.block_m, config.block_n)
    registers = launch_registers(config.groups, config.registers, config.helper_registers)
    return Plan(name, attention_kernel, config, warps=4, registers=registers, starts_early=True)


@cache
def choose(problem: Problem, short: bool) -> Plan:
    return _plan(problem, _config(problem, short))


def prepare(call: AttentionCall, gpu: Gpu) -> Launch:
    problem = problem_of(call)
    plan = choose(problem, short=call.q.shape[0] * call.q.shape[2] < _SHORT * call.sequences)
    chunks, v_chunks, block_n = _chunks(problem.dim), _chunks(problem.v_dim), plan.config.block_n
    # TMA needs an address even where it will read nothing, and a tensor with no rows has none.
    k, v = (call.k, call.v) if call.k.numel() else (call.q, call.q)
    q = clipped(call.q, ROWS.value, chunks)
    source = KeysAndValues(clipped(k, block_n, chunks), clipped(v, block_n, v_chunks), Const(load_dense))
    quantizer = quantizer_of(call.quant, call.out.dtype) or ()
    outputs = Outputs(clipped(call.out, ROWS.value, v_chunks), quantizer, strided(call.lse))
    work = work_of(call, gpu, plan.config.block_m)
    return Launch(
        plan, min(gpu.processors, work.items), (q, source, outputs, work, scoring_of(call.scale), Counters(1))
    )
