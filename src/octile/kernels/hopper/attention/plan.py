"""The plans and arguments of the Hopper prefill and encoder kernels."""

from functools import cache
from typing import Any

from octile.kernels.attention.arguments import AttentionArgs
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
from octile.runtime.arguments import Counters
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch
from octile.runtime.plans.slots import smaller

_FP8_UNIT = 1 / 256  # of the weights, relative to the running maximum: the top of e4m3's range
_SHORT = 1536  # under this mean length, tiles of 192 rows waste more on their edges than they gain


@cache
def _plan(problem: Problem, config: Config) -> Kernel:
    name = problem.kernel_name("attention_hopper", config.block_m, config.block_n)
    scheduler = (FEWEST_REGISTERS,) if config.loader_warps == 4 else ()  # otherwise it is in the loader's group
    registers = launch_registers(config.groups, config.registers, config.helper_registers, *scheduler)
    return Kernel(name, attention_kernel, config, warps=4, registers=registers, pdl=True)


@cache
def choose(problem: Problem, short: bool, gpu: Gpu) -> Kernel:
    return _plan(problem, configure(problem, short, gpu))


def _outputs(args: AttentionArgs, problem: Problem, config: Config) -> Outputs:
    quantizer = quantizer_of(args.quant, args.out.dtype) or ()
    if args.panels is not None:
        return Outputs(clipped_panels(args.panels.out, ROWS.value), quantizer, strided(args.lse))
    return Outputs(clipped(args.out, ROWS.value, staged_chunks(problem, config)), quantizer, strided(args.lse))


def prepare(args: AttentionArgs, gpu: Gpu) -> list[Launch]:
    args, launches, note = in_reach(args)
    problem = problem_of(args)
    plan = choose(problem, args.q.shape[0] * args.q.shape[2] < _SHORT * args.sequences, gpu)
    config, work = plan.config, work_of(args, gpu, plan.config.block_m)
    source: Any
    if args.pages is None:
        source, first, temporaries = from_tensors(args, problem, config, work)
    else:
        (args, source), first, temporaries = from_cache(args, problem), [], None
    terms = terms_of(args, gpu, (args.probs_scale or _FP8_UNIT) if config.promoted else None)
    q = clipped(args.q, ROWS.value, query_chunks(problem))
    arguments = q, source, _outputs(args, problem, config), work, terms, Counters(1)
    return [
        *launches,
        *first,
        Launch(plan, smaller(gpu.sms, work.items), arguments, note, keeps=(args.q, temporaries)),
    ]


@cache
def choose_encoder(problem: Problem, form: str, crowded: bool) -> Kernel:
    config = configure_encoder(problem, crowded)
    name = problem.kernel_name(f"encoder_hopper_{form}", config.block_m, config.block_n)
    return Kernel(name, encoder_kernel, config, warps=4, registers=config.registers, pdl=True)


def prepare_encoder(args: AttentionArgs, fill_padding: bool, gpu: Gpu) -> list[Launch]:
    launches = []
    if args.k.itemsize < args.q.itemsize:
        args, widening = widen(args, "k", args.q.dtype, "q has 16 bits")
        launches.append(widening)
    problem, (deal, programs, form) = problem_of(args), deal_of(args, fill_padding, gpu)
    plan = choose_encoder(problem, form, programs > ROOMY_PROGRAMS * gpu.sms)
    outputs = _outputs(args, problem, plan.config)
    if args.panels is None:
        widths = query_chunks(problem), query_chunks(problem), chunks(problem.v_dim)
        sources = Sources(*map(clipped, (args.q, args.k, args.v), (ROWS.value,) * 3, widths))
    else:
        sources = Sources(*(clipped_panels(x, ROWS.value) for x in args.panels[:3]))
    units = (args.probs_scale, None) if args.int8_probs else (None, args.probs_scale)
    arguments = sources, outputs, encoder_work(args, gpu), terms_of(args, gpu, units[1]), deal, units[0]
    return [*launches, Launch(plan, programs, arguments, keeps=args)]
