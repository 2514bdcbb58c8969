"""`route` and `moe` from their definitions, a token at a time in fp64. They share no code with Octile."""

import torch

from support.gemm_oracle import activate, real_values
from support.quant_oracle import dynamic_scale, encode

SCORINGS = {
    "softmax": lambda x: (x - x.max()).exp() / (x - x.max()).exp().sum(),
    "sigmoid": lambda x: 1 / (1 + (-x).exp()),
    "sqrt_softplus": lambda x: x.exp().log1p().sqrt(),
}


def naive_route(logits, top_k, scoring="softmax", renormalize=True, bias=None, groups=None, scale=1.0):
    experts, weights = [], []
    for row in logits.double():
        scores = SCORINGS[scoring](row)
        choice = (scores if bias is None else scores + bias.double()).tolist()
        candidates = range(len(choice))
        if groups is not None:
            size = len(choice) // groups[0]
            sums = [sum(sorted(choice[start : start + size])[-2:]) for start in range(0, len(choice), size)]
            kept = best(sums, range(groups[0]), groups[1])
            candidates = [expert for expert in candidates if expert // size in kept]
        experts.append(best(choice, candidates, top_k))
        weights.append(scores[experts[-1]] / (scores[experts[-1]].sum() if renormalize else 1) * scale)
    return experts, torch.stack(weights)


def best(values, candidates, count):
    return sorted(candidates, key=lambda index: (-values[index], index))[:count]


def round_trip(row, quant):
    if quant is None:
        return row
    if quant.scale is not None:
        scale = float(quant.scale)
    else:
        scale = dynamic_scale(row.abs(), quant).repeat_interleave(quant.group or len(row))[: len(row)]
    return encode(row / scale, quant.dtype, quant.rounding) * scale


def naive_moe(
    x, gate_up, down, experts, weights, *, activation, gate_up_bias=None, down_bias=None, inputs=None, expert_map=None
):
    rows, gate_up, down = map(real_values, (x, gate_up, down))
    local = dict(enumerate(range(len(down)) if expert_map is None else expert_map.tolist()))
    out = torch.zeros_like(rows)
    for token, chosen in enumerate(experts.tolist()):
        row = round_trip(rows[token], inputs if isinstance(x, torch.Tensor) else None)
        for j, expert in enumerate(local.get(each, -1) for each in chosen):
            if 0 <= expert < len(down):
                sums = row @ gate_up[expert] + (0 if gate_up_bias is None else gate_up_bias[expert].double())
                hidden = round_trip(activate(sums, 0 * sums, activation, torch.float64)[0], inputs)
                result = hidden @ down[expert] + (0 if down_bias is None else down_bias[expert].double())
                out[token] += weights[token, j].double() * result
    return out
