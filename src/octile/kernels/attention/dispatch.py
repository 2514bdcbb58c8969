"""The launches that make up attention, its backward pass and `merge_attention` on a kernel back end."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

from octile.kernels.attention import bwd_bias, bwd_triton, combine, decode_triton, fwd_triton, latent_triton, merge
from octile.kernels.attention.arguments import AttentionArgs, BackwardArgs, MergeArgs
from octile.kernels.attention.bwd_sums import by_gradient, in_parts
from octile.kernels.attention.convert import dequantize, dequantized_dtype, in_8_bits
from octile.kernels.attention.dropout import prepare_record
from octile.kernels.attention.epilogue import Padding, padding_of, prepare_padding
from octile.kernels.attention.problem import FEW_QUERIES, has_wide_heads, route_of
from octile.kernels.attention.row_terms import new_row_terms, row_terms_of
from octile.kernels.attention.scales import varies
from octile.kernels.attention.scheduler import can_fill_padding, query_spans, suits_encoder
from octile.kernels.common.second_pass import two_passes
from octile.kernels.common.strided import is_aligned, padded_like
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Launch
from octile.runtime.plans.slots import fixed

_ByHeads = TypeVar("_ByHeads", AttentionArgs, MergeArgs)


class _Planners(NamedTuple):
    """The functions with which one back end builds the launches of each kind of kernel."""

    prefill: Callable[[AttentionArgs, Gpu], list[Launch]]
    encoder: Callable[[AttentionArgs, bool, Gpu], list[Launch]]
    decode: Callable[[AttentionArgs, Gpu], Launch]
    # Packed GQA and split-KV in one kernel, which also fills the padding. It gives no launch if it leaves a call.
    from_work_list: Callable[[AttentionArgs, Padding | None, Gpu], list[Launch]] = lambda args, padding, gpu: []


def _takes_latent_kernel(args: AttentionArgs, backend: str) -> bool:
    """On Hopper, that is also the only kernel with room for heads of 512."""
    return has_wide_heads(args) if backend == "hopper" else args.latent is not None


def _latent_planner(backend: str) -> ModuleType:
    if backend != "hopper":
        return latent_triton

    from octile.kernels.attention.latent_sm90 import plan  # Gluon code, as in `_planners`

    return plan


def _planners(args: AttentionArgs, backend: str) -> _Planners:
    if _takes_latent_kernel(args, backend):  # whose calls never suit the encoder's
        latent = _latent_planner(backend)
        return _Planners(latent.prepare, fwd_triton.prepare_encoder, latent.prepare_decode)
    if backend != "hopper":
        return _Planners(fwd_triton.prepare, fwd_triton.prepare_encoder, decode_triton.prepare)

    from octile.kernels.attention import encoder_sm90  # only now, because the interpreter cannot import Gluon code
    from octile.kernels.attention.decode_sm90 import kernel as decode_sm90
    from octile.kernels.attention.fwd_sm90 import plan as fwd_sm90

    return _Planners(fwd_sm90.prepare, encoder_sm90.prepare, decode_sm90.prepare, fwd_sm90.prepare_work_list)


def _head_by_head(args: _ByHeads, gpu: Gpu, written: Any = None) -> tuple[_ByHeads, list[Launch]]:
    """Return a call whose output scales each lie within one head, and the second pass that this takes, if any."""
    _, heads, _, dim = args.out.shape
    if args.quant is None or args.quant.static or min(args.quant.group or heads * dim, heads * dim) == dim:
        return args, []
    panels = getattr(args, "panels", None)
    codes = args.out.transpose(1, 2).flatten(2) if panels is None else panels.out.flatten(0, 1)
    if codes.data_ptr() != args.out.data_ptr():
        raise ValueError("a scale for each token needs out.data's heads and panels to flatten into one axis as a view")
    width = panels and fixed(codes.shape[2])
    out, quant, second = two_passes(codes, args.quant, dim, "each program holds one head", gpu, width, written)
    if panels is None:
        return args._replace(out=out.unflatten(2, (heads, dim)).transpose(1, 2), quant=quant), [second]
    panels = panels._replace(out=out.view(panels.out.shape))
    return args._replace(out=out.new_empty(()).expand(args.out.shape), panels=panels, quant=quant), [second]  # type: ignore[call-arg]


def why_not(args: AttentionArgs, backend: str) -> str | None:
    if backend != "hopper":
        return None
    if _takes_latent_kernel(args, backend):
        why: str | None = _latent_planner(backend).cannot_implement(args)
        return why

    from octile.kernels.attention.fwd_sm90.plan import cannot_implement  # Gluon code, as in `_planners`

    return cannot_implement(args)


def _decode_and_prefill(args: AttentionArgs, planners: _Planners, gpu: Gpu) -> list[Launch]:
    route, launches = route_of(args), []
    if route.decodes:
        decode = planners.decode(args, gpu)
        launches = [decode, combine.prepare(args, decode, gpu)]
    if route.decodes and route.prefills:
        launches[0] = decode._replace(note=f"{decode.kernel.name} took the sequences of up to {FEW_QUERIES} queries")
        args = args._replace(skip_short=max(args.skip_short, FEW_QUERIES))
    return launches + (planners.prefill(args, gpu) if route.prefills else [])


def _why_real_queries(args: AttentionArgs) -> str | None:
    if args.hooks.query is not None:
        return "the query hook takes real values"
    return "K's scale varies along the head" if varies(args.scales.k, 3) else None


def for_attention(args: AttentionArgs, backend: str, gpu: Gpu, fill_padding: bool) -> list[Launch]:
    written = (query_spans(args), args.sequences, args.packed) if args.has_padding else None
    first_pass, after = _head_by_head(args, gpu, written)
    encoder = suits_encoder(args)
    fills_its_own = fill_padding and encoder and not after and can_fill_padding(args)
    padding = padding_of(args) if fill_padding and not fills_its_own else None
    before = []
    args, quantizing = in_8_bits(first_pass, gpu)
    if args.q.itemsize == 1 and (why := _why_real_queries(args)):
        args, dequantizing = dequantize(args, "q", dequantized_dtype(gpu), why)
        before.append(dequantizing)
    planners = _planners(args, backend)
    if encoder:
        main = planners.encoder(args, fills_its_own, gpu)
    elif main := planners.from_work_list(args, padding, gpu):
        padding = None  # the work list's kernel fills it
    else:
        main = _decode_and_prefill(args, planners, gpu)
    if padding is not None:
        before.insert(0, prepare_padding(args, padding))
    return [*before, *quantizing, *main, *after, *prepare_record(args, gpu)]


def _backward_planner(backend: str) -> ModuleType:
    if backend != "hopper":
        return bwd_triton

    from octile.kernels.attention.bwd_sm90 import plan  # Gluon code, as in `_planners`

    return plan


def why_not_backward(args: BackwardArgs, backend: str) -> str | None:
    why: str | None = _backward_planner(backend).cannot_implement(args)
    return why


def for_backward(args: BackwardArgs, backend: str, gpu: Gpu) -> list[Launch]:
    forward, d_out = args.forward, args.d_out
    if d_out.dtype != forward.q.dtype or not is_aligned(d_out):  # that of a sum is one value, with strides of 0
        args = args._replace(d_out=padded_like(d_out, forward.q.dtype).copy_(d_out))
    padding = [prepare_padding(call, padding_of(call)) for call in by_gradient(args) if call.has_padding]
    terms, (parts, summing) = new_row_terms(forward), in_parts(args, gpu)
    main = _backward_planner(backend).prepare(parts, terms, gpu)
    return [*padding, *main, *summing, *bwd_bias.prepare(args, row_terms_of(terms), gpu)]


def for_merge(args: MergeArgs, gpu: Gpu) -> list[Launch]:
    args, after = _head_by_head(args, gpu)
    return [*merge.prepare(args), *after]
