"""The plans and arguments of the Hopper prefill and encoder kernels."""

from functools import cache
from typing import Any

from octile.kernels.hopper.attention.encoder import Sources, encoder_kernel
from octile.kernels.hopper.attention.epilogue import Outputs
from octile.kernels.hopper.attention.kernel import attention_kernel
from octile.kernels.hopper.attention.shared import Config
from octile.kernels.hopper.attention.sources import from_cache, from_tensors, in_reach
from octile.kernels.hopper.attention.tilings import (
    ROOMY_PROGRAMS,
    chunks,
    configure,
    configure_encoder,
    query_chunks,
    staged_chunks,
)
from octile.kernels.hopper.clipped import clipped, clipped_panels
from octile.kernels.hopper.fragments import ROWS
from octile.kernels.hopper.registers import FEWEST_REGISTERS, launch_registers
from octile.kernels.parts.attention.encoder import deal_of, encoder_work
from octile.kernels.parts.attention.problem import Problem, problem_of
from octile.kernels.parts.attention.terms import terms_of
from octile.kernels.parts.attention.tiles import work_of
from octile.kernels.parts.attention.widen import widen
from octile.kernels.parts.quant import quantizer_of
from octile.kernels.parts.strided import strided
from octile.operands.calls import AttentionCall
from octile.runtime.arguments import Counters
from octile.runtime.gpu import Gpu
from octile.runtime.plan import Launch, Plan

_FP8_UNIT = 1 / 256  # of the weights, relative to the running maximum: the top of e4m3's range
_SHORT = 1536  # under this mean length, tiles of 192 rows waste more on their edges than they gain


@cache
def _plan(problem: Problem, config: Config) -> Plan:
    name = problem.kernel_name("attention_hopper", config.block_m, config.block_n)
    scheduler = (FEWEST_REGISTERS,) if config.loader_warps == 4 else ()  # otherwise it is in the loader's group
    registers = launch_registers(config.groups, config.registers, config.helper_registers, *scheduler)
    return Plan(name, attention_kernel, config, warps=4, registers=registers, starts_early=True)


@cache
def choose(problem: Problem, short: bool, gpu: Gpu) -> Plan:
    return _plan(problem, configure(problem, short, gpu))


def _outputs(call: AttentionCall, problem: Problem, config: Config) -> Outputs:
    quantizer = quantizer_of(call.quant, call.out.dtype) or ()
    if call.panels is not None:
        return Outputs(clipped_panels(call.panels.out, ROWS.value), quantizer, strided(call.lse))
    return Outputs(clipped(call.out, ROWS.value, staged_chunks(problem, config)), quantizer, strided(call.lse))


def prepare(call: AttentionCall, gpu: Gpu) -> list[Launch]:
    call, launches, note = in_reach(call)
    problem = problem_of(call)
    plan = choose(problem, call.q.shape[0] * call.q.shape[2] < _SHORT * call.sequences, gpu)
    config, work = plan.config, work_of(call, gpu, plan.config.block_m)
    source: Any
    if call.pages is None:
        source, first, temporaries = from_tensors(call, problem, config, work)
    else:
        (call, source), first, temporaries = from_cache(call, problem), [], None
    terms = terms_of(call, gpu, (call.probs_scale or _FP8_UNIT) if config.promoted else None)
    q = clipped(call.q, ROWS.value, query_chunks(problem))
    arguments = q, source, _outputs(call, problem, config), work, terms, Counters(1)
    return [
        *launches,
        *first,
        Launch(plan, min(gpu.processors, work.items), arguments, note, keeps=(call.q, temporaries)),
    ]


@cache
def choose_encoder(problem: Problem, form: str, crowded: bool) -> Plan:
    config = configure_encoder(problem, crowded)
    name = problem.kernel_name(f"encoder_hopper_{form}", config.block_m, config.block_n)
    return Plan(name, encoder_kernel, config, warps=4, registers=config.registers, starts_early=True)


def prepare_encoder(call: AttentionCall, fill_padding: bool, gpu: Gpu) -> list[Launch]:
    launches = []
    if call.k.itemsize < call.q.itemsize:
        call, widening = widen(call, "k", call.q.dtype, "q has 16 bits")
        launches.append(widening)
    problem, (deal, programs, form) = problem_of(call), deal_of(call, fill_padding, gpu)
    plan = choose_encoder(problem, form, programs > ROOMY_PROGRAMS * gpu.processors)
    outputs = _outputs(call, problem, plan.config)
    if call.panels is None:
        widths = query_chunks(problem), query_chunks(problem), chunks(problem.v_dim)
        sources = Sources(*map(clipped, (call.q, call.k, call.v), (ROWS.value,) * 3, widths))
    else:
        sources = Sources(*(clipped_panels(x, ROWS.value) for x in call.panels[:3]))
    units = (call.probs_scale, None) if call.int8_probs else (None, call.probs_scale)
    arguments = sources, outputs, encoder_work(call, gpu), terms_of(call, gpu, units[1]), deal, units[0]
    return [*launches, Launch(plan, programs, arguments, keeps=call)]
