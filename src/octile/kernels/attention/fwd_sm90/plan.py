"""The host side of Hopper's prefill kernel: its launches, and which calls the Hopper attention kernels can take."""

from functools import cache
from typing import Any

import torch

from octile.kernels.attention import combine, work_list
from octile.kernels.attention.arguments import PANEL_WIDTH, AttentionArgs
from octile.kernels.attention.convert import dequantize
from octile.kernels.attention.epilogue import Padding
from octile.kernels.attention.fwd_sm90.config import (
    DEQUANTIZER_REGISTERS,
    WIDEST_FP8_VALUES,
    WIDEST_HEAD,
    Config,
    chunks,
    configure,
    query_chunks,
    staged_chunks,
)
from octile.kernels.attention.fwd_sm90.dequantizer import prepare_reused, reused_memory
from octile.kernels.attention.fwd_sm90.epilogue import Outputs
from octile.kernels.attention.fwd_sm90.kernel import attention_kernel
from octile.kernels.attention.fwd_sm90.page_producer import PagedBoxes, allocate_pages
from octile.kernels.attention.fwd_sm90.producer import (
    Cache,
    KeysAndValues,
    allocate_dense,
    allocate_gathered,
    gathered,
    produce_dense,
    produce_gathered,
)
from octile.kernels.attention.fwd_sm90.transpose_v import transposed
from octile.kernels.attention.kv_blocks import lists_of
from octile.kernels.attention.paged_kv import in_whole_vectors, table_of
from octile.kernels.attention.problem import Problem, has_column_major_v, longest_query, problem_of, route_of
from octile.kernels.attention.scales import key_and_value_scales, varies
from octile.kernels.attention.scheduler import SchedulerParams, scheduler_params, suits_encoder
from octile.kernels.attention.score_mods import score_mods_of
from octile.kernels.attention.tile_order import with_long_lists_first
from octile.kernels.common.packed_gqa import MOST_PACKED, Packing, packing_of
from octile.kernels.common.quant import quantizer_of
from octile.kernels.common.strided import is_aligned, strided
from octile.kernels.sm90.hooks import needs_layouts
from octile.kernels.sm90.pipeline import FEWEST_REGISTERS, launch_registers
from octile.kernels.sm90.tma import STRIP_BYTES, clipped, clipped_panels, column_major
from octile.kernels.sm90.wgmma import ROWS
from octile.runtime.arguments import Const, Counters, constants
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch
from octile.runtime.plans.slots import fixed, larger, smaller

_SHORT = 1536  # under this mean length, tiles of 192 rows waste more on their edges than they gain
_NARROW = 1024  # and so they do under a window of fewer keys
_TILE_ROWS = work_list.TILE_ROWS.value
_FEWEST_KEYS = 512  # for each dense sequence; with fewer, a work list's two launches cost more than they save
_HOST_KEYS = 2048  # an SM goes through as many while the host makes those launches
_FEW_WAVES = 3
_DECODE_ROWS = 8, 16  # tokens × packed heads, up to which the decode kernel is faster, over 16 bits and over 8
_BOX_KEYS = 64, 16  # that TMA copies from a page at once


@cache
def _kernel_for(problem: Problem, config: Config) -> Kernel:
    name = problem.kernel_name("attention_hopper", config.block_m, config.block_n)
    scheduler = (FEWEST_REGISTERS,) if config.producer_warps == 4 else ()  # otherwise it is in the producer's group
    dequantizer = (DEQUANTIZER_REGISTERS,) if config.part_keys else ()
    registers = launch_registers(config.groups, config.registers, config.helper_registers, *scheduler, *dequantizer)
    return Kernel(name, attention_kernel, config, warps=4, registers=registers, pdl=True)


@cache
def choose(problem: Problem, short: bool, may_speculate: bool, gpu: Gpu) -> Kernel:
    return _kernel_for(problem, configure(problem, short, may_speculate, gpu))


def _may_speculate(args: AttentionArgs, problem: Problem) -> bool:
    """Speculative steps gain up to a tenth, but cost 5% in two cases.

    A narrow window masks most blocks. And drafts over 8-bit pages wait for the dequantizer, which would get its stages
    of K back later.
    """
    return not args.sees_fewer_than(_NARROW) and (problem.page_loads != "codes" or route_of(args).prefills)


def outputs_of(
    args: AttentionArgs, problem: Problem, config: Config, packing: Packing | None = None, partials: Any = ()
) -> Outputs:
    quantizer = quantizer_of(args.quant, args.out.dtype) or ()
    if args.panels is not None:
        return Outputs(clipped_panels(args.panels.out, ROWS.value), quantizer, (), strided(args.lse))
    out = clipped(args.out, ROWS.value, staged_chunks(problem, config), packing)
    return Outputs(out, quantizer, partials, strided(args.lse))


def prepare(args: AttentionArgs, gpu: Gpu) -> list[Launch]:
    """Plain prefill, whose tiles need no work list."""
    args, launches, note = in_reach(args)
    problem = problem_of(args)._replace(page_loads="" if args.pages is None else "gather")
    short = args.sees_fewer_than(_NARROW) or args.q.shape[0] * args.q.shape[2] < _SHORT * args.sequences
    kernel = choose(problem, short, _may_speculate(args, problem), gpu)
    config, params = kernel.config, scheduler_params(args, gpu, kernel.config.block_m)
    source: Any
    if args.pages is None:
        source, first, temporaries = from_tensors(args, problem, config, params)
    else:
        (args, source, _), first, temporaries = from_cache(args, problem, config, params, []), [], None
    mods = score_mods_of(args, gpu, args.probs_scale)
    mods, ordering = with_long_lists_first(args, mods, params, config.block_m)
    q = clipped(args.q, ROWS.value, query_chunks(problem))
    arguments = q, source, outputs_of(args, problem, config), params, mods, Counters(1)
    return [
        *launches,
        *first,
        *ordering,
        Launch(kernel, smaller(gpu.sms, params.items), arguments, note, keeps=(args.q, temporaries)),
    ]


# --- Packed GQA and split-KV.


def _can_pack(args: AttentionArgs) -> bool:
    """Hooks, dropout and the bias's loader each work on one head at a time."""
    return not any(args.hooks[:3]) and args.dropout is None and args.scores.bias is None


def _packed_heads(args: AttentionArgs) -> int:
    group = fixed(args.q.shape[1] // args.k.shape[1]) if _can_pack(args) else 1
    return max(pack for pack in range(1, MOST_PACKED + 1) if group % pack == 0)


def _suits_work_list(args: AttentionArgs, gpu: Gpu) -> bool:
    """Whether the whole call should go to the prefill kernel with a work list. The host knows only shapes and hints."""
    route, (batches, heads, rows, _) = route_of(args), args.q.shape
    if not 0 < args.sequences <= work_list.MOST_SEQUENCES:
        return False
    if args.pages is not None and not route.decodes:
        return True
    if args.splits is not None or args.encoder or args.blocks is not None:
        return False
    if args.pages is None and (args.compute is not None or min(x.itemsize for x in (args.q, args.k, args.v)) == 1):
        return False
    if route.decodes:
        pack, queries = _packed_heads(args), longest_query(args)
        many_rows = pack > 1 and queries * pack > _DECODE_ROWS[args.k.itemsize == 1]
        if queries == 1:  # the decode kernel keeps small heads, and groups that would take several tiles
            many_rows &= args.q.shape[3] > 64 and pack * args.k.shape[1] == heads
        return (route.prefills or many_rows) and _why_not_prefill(args) is None
    # Dense prefill gains if its queries are few beside its keys, and leave tiles part empty or SMs idle.
    queries, keys = batches * rows, batches * args.k.shape[2]
    waves = larger(args.sequences * heads // gpu.sms, 1)
    if keys < 2 * queries or keys < _FEWEST_KEYS * args.sequences or waves * keys < _HOST_KEYS * args.sequences:
        return False
    return queries < 2 * _TILE_ROWS * args.sequences or queries * heads < _FEW_WAVES * gpu.sms * _TILE_ROWS


def prepare_work_list(args: AttentionArgs, padding: Padding | None, gpu: Gpu) -> list[Launch]:
    """The launches of a call that suits packed GQA and split-KV, and otherwise none."""
    if not _suits_work_list(args, gpu):
        return []
    args, launches, note = in_reach(args)
    problem = problem_of(args)._replace(splitkv=True, page_loads=_page_loads(args))
    kernel = choose(problem, True, _may_speculate(args, problem), gpu)
    config, packing = kernel.config, packing_of(ROWS.value, _packed_heads(args))
    params = scheduler_params(args, gpu, config.groups * packing.tokens, packing.heads)
    reused_blocks, reused = reused_memory(args, params, config.block_n, gpu) if config.part_keys else (None, [])
    source: Any
    if args.pages is None:
        (source, _, temporaries), grain = from_tensors(args, problem, config, params), 1
    else:
        (args, source, grain), temporaries = from_cache(args, problem, config, params, reused), reused
    tiling = packing, config.block_n, grain
    listing, work, partials = work_list.prepare(args, params, padding, tiling, reused_blocks, gpu)
    launches += [listing, prepare_reused(args, source, reused, params, work, gpu)] if reused_blocks else [listing]
    mods = score_mods_of(args, gpu, None)
    boxes = packing if _can_pack(args) else None
    q = clipped(args.q, ROWS.value, query_chunks(problem), boxes)
    arguments = q, source, outputs_of(args, problem, config, boxes, partials), params, mods, work
    main = Launch(kernel, smaller(gpu.sms, work.most_items), arguments, note, keeps=(args.q, temporaries))
    return [*launches, main, combine.prepare_chunks(args, params, work, partials, mods, gpu)]


# --- Bringing a call's K and V into a form that the producer can load.


def _page_loads(args: AttentionArgs) -> str:
    """Which producer reads the cache, if there is one."""
    if args.pages is None:
        return ""
    k, v = args.pages.k, args.pages.v
    in_boxes = in_whole_vectors(k) and in_whole_vectors(v) and k.shape[2] == v.shape[2] == 1
    if not (in_boxes and _box_keys(args, _BOX_KEYS[-1])) or varies(args.scales.k, 3):
        return "gather"
    return "codes" if k.itemsize == 1 else "tma"


def _box_keys(args: AttentionArgs, most: int) -> int:
    """How many keys TMA can copy from a page at once. A box that is clipped at both ends would need two copies."""
    assert args.pages is not None
    in_window = (keys for keys in _BOX_KEYS if args.left is None or args.left >= keys)
    return next((keys for keys in in_window if keys <= most and args.pages.k.shape[3] % keys == 0), 0)


def from_cache(
    args: AttentionArgs, problem: Problem, config: Config, params: SchedulerParams, reused: list[torch.Tensor]
) -> tuple[AttentionArgs, PagedBoxes | Cache, int]:
    """Return the call as the consumers see it, on dequantized values, the producer's argument, and its keys' grain."""
    assert args.pages is not None
    k_scale, v_scale = key_and_value_scales(args)
    by_channel = varies(args.scales.k, 3)
    loaded = (
        k_scale if by_channel or args.pages.k_scale is not None else (),
        v_scale if args.pages.v_scale is not None else (),
    )
    scales = args.scales._replace(k=None) if by_channel else args.scales
    dequantized = args._replace(scales=scales, pages=args.pages._replace(k_scale=None, v_scale=None))
    widths = query_chunks(problem), chunks(problem.v_dim)
    if problem.page_loads == "gather":
        cache = *gathered(args), *loaded, table_of(args), *map(constants, widths)
        return dequantized, Cache._make((*cache, Const(allocate_gathered), Const(produce_gathered))), 1
    keys = _box_keys(args, config.part_keys or config.block_n)
    k, v = (
        clipped(pages[:, :, 0], keys, tuple(min(width, STRIP_BYTES.value // pages.itemsize) for width in each))
        for pages, each in zip((args.pages.k, args.pages.v), widths, strict=True)
    )
    copies = tuple(clipped(x, config.block_n, each) for x, each in zip(reused, widths, strict=False))
    fields = k, v, *loaded, copies, table_of(args), params.window, *map(constants, widths), Const(allocate_pages)
    return dequantized, PagedBoxes._make(fields), keys


def in_reach(args: AttentionArgs) -> tuple[AttentionArgs, list[Launch], str]:
    """The same call on operands that wgmma and TMA take, the launches that make them, and a note for `trace()`."""
    launches, wide = [], args.q.dtype if args.q.itemsize > 1 else torch.bfloat16
    reasons = {"k": "q has 16 bits" if args.q.itemsize > 1 else None, "v": why_dequantize_v(args)}
    for name, why in (reasons if args.pages is None else {"q": reasons["v"]}).items():
        if why and getattr(args, name).itemsize == 1:
            args, launch = dequantize(args, name, wide, why, pdl=True)
            launches.append(launch)
    # A column's blocks must start on 16 bytes, and end only with the tensor.
    unclipped = args.sees_whole_keys and args.blocks is None
    if args.v.itemsize > 1 and has_column_major_v(args) and not (unclipped and is_aligned(args.v.mT)):
        note = "v was copied: TMA reads it by columns only if they are aligned, with no k_seqs, left window or blocks"
        return args._replace(v=args.v.new_empty(args.v.shape).copy_(args.v)), launches, note
    return args, launches, ""


def from_tensors(
    args: AttentionArgs, problem: Problem, config: Config, params: SchedulerParams
) -> tuple[KeysAndValues, list[Launch], Any]:
    """Return the dense producer's argument, any launch that must precede it, and the tensors to keep alive."""
    # TMA needs an address even where it will read nothing, and a tensor with no rows has none.
    k, v = (x if x.numel() else x.new_empty(1, 1, 1, 16) for x in (args.k, args.v))
    paging: Any = ()
    launches = []
    if config.promoted:
        v, paging, transposition = transposed(args, params)
        launches.append(transposition)
    keys = clipped(k, config.block_n, query_chunks(problem))
    values = (column_major if config.column_major_v else clipped)(v, config.block_n, chunks(problem.v_dim))
    return (
        KeysAndValues(keys, values, paging, lists_of(args), params.window, Const(allocate_dense), Const(produce_dense)),
        launches,
        (k, v),
    )


# --- Why a Hopper kernel cannot take a call. Each function returns None if it can.


def cannot_implement(args: AttentionArgs) -> str | None:
    """Why the kernels that a call is routed to cannot run it: CUTLASS's `can_implement`, with a reason."""
    if suits_encoder(args):
        return _why_not_encoder(args)
    return _why_not_prefill(args) if route_of(args).prefills else why_not_operands(args)


def why_not_operands(args: AttentionArgs) -> str | None:
    """Why no Hopper attention kernel can take a call's dtypes, head sizes or hooks."""
    if torch.float32 in (args.q.dtype, args.v.dtype):
        return f"{'q' if args.q.dtype == torch.float32 else 'v'} is torch.float32, and it takes 16 bits and 8"
    for name, tensor in (("q", args.q), ("v", args.v)):
        if tensor.shape[3] > WIDEST_HEAD or tensor.shape[3] % 8:
            sizes = f"multiples of 8 up to {WIDEST_HEAD}, or 512 for both"
            return f"{name}'s head size is {tensor.shape[3]}, and it takes {sizes}"
    return why_not_hooks(args)


def why_not_hooks(args: AttentionArgs) -> str | None:
    for name, hook in zip(args.hooks._fields, args.hooks[:3], strict=False):
        if hook and (function := needs_layouts(hook.kernel)):
            return f"variant.{name} calls {function}, which would need a layout in a Gluon kernel"
    return None


def why_not_tma(**tensors: torch.Tensor) -> str | None:
    for name, tensor in tensors.items():
        if not in_whole_vectors(tensor):
            return f"TMA needs {name}'s last axis contiguous, and its size, address and strides in whole 16 bytes"
    return None


def why_dequantize_v(args: AttentionArgs) -> str | None:
    """Why an 8-bit V must be dequantized, and cannot go to the tensor cores as it is."""
    if args.q.itemsize > 1:
        return "q has 16 bits"
    if args.pages is not None:
        return "a cache is widened as it is read"
    if args.blocks is not None:
        return "TMA cannot clip a transposed V to the listed blocks"
    if args.v.dtype == torch.int8:
        return "int8 is too coarse for probabilities"
    if varies(args.scales.v, 2):
        return "a scale for each token would have to ride on fp8 probabilities, which have no range to spare"
    if args.v.shape[3] > WIDEST_FP8_VALUES:
        return f"the registers cannot hold two sums for a head wider than {WIDEST_FP8_VALUES}"
    return "16-bit probabilities are faster, and more exact" if args.probs_scale is None else None


def _why_not_prefill(args: AttentionArgs) -> str | None:
    if args.blocks is not None and args.blocks.size < _TILE_ROWS:
        return f"blocks.size is {args.blocks.size}, and a tile's {_TILE_ROWS} queries must share their list"
    if args.int8_probs:
        return "int8 probabilities take two sweeps of the keys, and it makes one"
    if args.probs_scale is not None and (why := why_dequantize_v(args)):
        return f"probs_scale needs P·V in fp8, but {why}"
    copied = {"q": args.q, "k": args.k, "v": args.v, "out": args.out}
    if args.pages is not None:
        del copied["k"], copied["v"]
    elif has_column_major_v(args) or args.v.itemsize == 1:
        del copied["v"]
    return why_not_operands(args) or why_not_tma(**copied)


def _why_not_encoder(args: AttentionArgs) -> str | None:
    if args.panels is not None and args.panels.q.shape[1] > 1:
        if args.hooks.query is not None:
            return "variant.query needs a head in one piece, and TMA copies it by panels"
        if args.panels.q.stride(1) < PANEL_WIDTH:
            return "qkv's panels overlap"
    copied = (args.q, args.k, args.v, args.out) if args.panels is None else args.panels
    return why_not_operands(args) or why_not_tma(**dict(zip(("q", "k", "v", "out"), copied, strict=True)))
