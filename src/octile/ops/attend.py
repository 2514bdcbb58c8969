"""What every attention function shares: from Python's arguments to the torch operator's."""

import math
from typing import Any

import torch

from octile.operands.checks import check_choice, check_int, check_number, check_positive, check_type
from octile.ops.attention_arguments import gathered
from octile.ops.attention_checks import checked_inputs, new_output
from octile.ops.attention_features import Features
from octile.ops.attention_operands import Operand
from octile.ops.attention_operator import attention_into, attention_new
from octile.ops.backends import check_backend
from octile.ops.dropout_arguments import dropout_arguments
from octile.ops.eight_bit_arguments import eight_bit_arguments
from octile.ops.layouts import INTERLEAVED, lse_shape
from octile.ops.library import guard_written
from octile.ops.paged_arguments import NOT_PAGED, PagedArguments
from octile.ops.quant_results import new_result, out_tensors, quant_arguments, written_result
from octile.ops.score_arguments import score_arguments
from octile.ops.sequence_checks import index_tensors, sequence_names
from octile.ops.variant_arguments import variant_arguments


def attend(
    q: Operand,
    k: Operand,
    v: Operand,
    *,
    layout: str,
    q_seqs: Any,
    k_seqs: Any,
    encoder: bool = False,
    paged: PagedArguments | None = None,
    scale: Any,
    causal: Any,
    window: Any,
    align: Any,
    bias: Any,
    alibi: Any,
    softcap: Any,
    sinks: Any,
    variant: Any,
    dropout: Any,
    skip_short: Any,
    splits: Any,
    compute: Any,
    probs_scale: Any,
    quant: Any,
    out: Any,
    out_dtype: Any,
    return_lse: Any,
    lse_out: Any,
    backend: Any,
) -> Any:
    """What `attention`, `packed_attention` and `paged_attention` do once they have their three operands."""
    check_type("lse_out", lse_out, torch.Tensor, "a tensor", optional=True)
    check_number("scale", scale, optional=True)
    check_int("skip_short", skip_short, least=0)
    check_choice("align", align, ("bottom_right", "top_left"))
    check_backend(backend)
    if splits is not None:
        _check_splits(splits, layout, compute, probs_scale)

    q_name, k_name = sequence_names(encoder)
    inputs: tuple[Any, ...] = q.data, k.data, v.data
    quant_args = quant_arguments(quant, q.data.device, out, out_dtype)
    common = (
        *(*inputs, *index_tensors(q_name, q_seqs), *index_tensors(k_name, k_seqs)),
        *(layout, scale, *_reach(causal, window), align == "bottom_right"),
        *(None if q_seqs is None else q_seqs.max_length, splits, encoder, backend, *quant_args),
    )
    optional: tuple[Any, ...] = () if paged is None else tuple(paged)
    featured = skip_short or any(option is not None for option in (bias, alibi, softcap, sinks, variant, dropout))
    if featured or q.quantized or k.quantized or v.quantized or compute is not None or probs_scale is not None:
        optional = (*(optional or NOT_PAGED), *eight_bit_arguments(q, k, v, compute, probs_scale))
        inputs = (*inputs, q.scale, k.scale, v.scale)
    if featured:
        scores = score_arguments(bias, alibi, sinks, softcap)
        features = Features(skip_short, scores, variant_arguments(variant), dropout_arguments(dropout, q.data.device))
        optional, inputs = (*optional, *features.flat()), (*inputs, *features.tensors().values())

    if out is None and lse_out is None and (dropout is None or dropout.record is None):
        values, out_scale, lse_out = attention_new(*common, out_dtype, bool(return_lse), *optional)
        out = new_result(values, out_scale, quant_args, *inputs)
    else:
        allocates = out is None or (lse_out is None and return_lse)
        if allocates and not torch.compiler.is_compiling():  # while compiling, the operator's own checks come first
            checked_inputs(gathered((*common, *optional), own=0)[0])
        if out is None:
            values, out_scale = new_output(q.data, v.data, paged, layout, quant_args, out_dtype)
            zero_scale = out_scale.fill_(torch.finfo(quant_args.scale_dtype).tiny)
            out = new_result(values.zero_(), zero_scale, quant_args, *inputs)
        if lse_out is None and return_lse:
            lse_out = q.data.new_full(lse_shape(q.data, layout), -math.inf, dtype=torch.float32)
        attention_into(*common, *out_tensors(out, quant_args), lse_out, *optional)
        out = written_result(out, quant, quant_args, *inputs)
        if lse_out is not None:
            guard_written(lse_out, *inputs)
    return (out, lse_out) if return_lse else out


def _check_splits(splits: Any, layout: str, compute: Any, probs_scale: Any) -> None:
    check_positive("splits", splits)
    conflicts = {
        "compute": compute is not None,
        "probs_scale": probs_scale is not None,
        "layout='interleaved'": layout == INTERLEAVED,
    }
    for name, given in conflicts.items():
        if given and splits > 1:
            raise ValueError(f"splits={splits} conflicts with {name}, which never divides keys; use 1 or None")


def _reach(causal: Any, window: Any) -> tuple[int, int]:
    """How many keys a query sees to the left and to the right of its diagonal; negative is unlimited."""
    check_type("causal", causal, (int, torch.SymBool), "a bool")
    check_type("window", window, (tuple, list), "a pair (left, right)", optional=True)
    if window is None:
        window = None, None
    if len(window) != 2:
        raise ValueError(f"window must be a pair (left, right), not {window!r}")
    for side, bound in zip(("left", "right"), window, strict=True):
        if bound is not None:
            check_int(f"window's {side} bound", bound)
    left, right = (-1 if bound is None else bound for bound in window)
    return left, 0 if causal else right
