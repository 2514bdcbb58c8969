"""Call an attention or a merge that quantizes, and hold the result against the oracles."""

import torch

import octile
from support.guards import is_poison
from support.oracle import naive_attention, naive_merge, per_row
from support.quant import GuardedQuantized, in_two_passes, run_traced
from support.quant_oracle import assert_quantized
from support.tolerance import ROUNDING, assert_lse_close


def token_rows(tensor, layout="bshd"):
    """Each token's heads side by side."""
    return (tensor.transpose(1, 2) if tensor.ndim == 4 and layout == "bhsd" else tensor).flatten(-2)


def check_tokens(function, inputs, exact, rounding, backend, quant, into, **options):
    """`exact` is the oracle's result, and `rounding` the relative error of each term of its sums."""
    layout = options.get("layout", "bshd")
    values = token_rows(exact.out, layout)
    slack = rounding * (values.abs() + 2 * token_rows(exact.spread, layout))
    in_sequence = per_row(exact.in_sequence)[..., 0]

    out = GuardedQuantized(values.shape, quant) if into else None
    (result, lse), call = run_traced(
        function, *inputs, quant=quant, out=out and out.quantized, backend=backend, **options
    )
    assert_quantized(result, values, slack, quant, in_two_passes(call), in_sequence)
    assert_lse_close(lse, exact.lse, options.get("softcap"))
    if into:
        assert result is out.quantized
        out.assert_guards_intact()
        assert all(is_poison(part.tensor)[~in_sequence].all() for part in out.parts), "written outside the sequences"
    else:
        assert not result.data.float()[~in_sequence].any()
        assert ((result.scale > 0) & result.scale.isfinite()).all()
    return result, call


def check_quantized_attention(q, k, v, backend, quant, into=False, **options):
    exact, rounding = naive_attention(q, k, v, **options), ROUNDING[q.dtype]
    return check_tokens(octile.attention, (q, k, v), exact, rounding, backend, quant, into, return_lse=True, **options)


def check_quantized_merge(outs, lses, backend, quant, into=False, **options):
    exact, rounding = naive_merge(outs, lses, **options), ROUNDING[torch.float32]
    return check_tokens(octile.merge_attention, (outs, lses), exact, rounding, backend, quant, into, **options)
