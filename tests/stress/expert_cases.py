"""Random cases of `route`, `grouped_gemm` and `moe`."""

import itertools
from typing import Any, NamedTuple

import torch
from moe.test_grouped_gemm import expected
from stress.families import family, now_and_then
from stress.matrix_cases import QUANTS
from support.four_bit import KINDS
from support.gemm import guarded_matrix, laid_out
from support.gemm_oracle import codes, is_gated, result_columns
from support.guards import amid_poison, is_poison
from support.machine import DEVICE, rounded_rightly_here
from support.moe import expert_weights, quantized
from support.moe_oracle import SCORINGS, naive_moe, naive_route
from support.quant import PER_ROW, STATIC, Form, GuardedQuantized, in_two_passes, run_traced
from support.quant_oracle import E4M3, E5M2, assert_between, assert_quantized
from support.tensors import indices, misaligned, randn

import octile
from octile import Gated

HALF, BF16, FP32, INT8 = torch.half, torch.bfloat16, torch.float32, torch.int8
BLOCKS = 128, 128
DISTINCT_TOKENS = 24  # the oracle takes a token at a time, so a longer call repeats these in random order


@family(
    {
        "experts": [(8, None), (60, (5, 2)), (128, None), (256, (8, 4)), (384, None), (1024, (16, 3)), (1000, None)],
        "top_k": [1, 2, 4, 6, 8, 16],
        "scoring": list(SCORINGS),
        "dtype": [HALF, BF16, FP32],
        "bias": [None, FP32, BF16],
        "renormalize": [True, True, False],
    },
    portable=7,
)
def route(rng, backend, traits):
    count, groups = traits.experts
    logits = (randn(rng.randint(1, 40), count, dtype=FP32) * rng.choice([0, 2, 64])).round() / 64  # many are tied
    logits = laid_out(logits.to(traits.dtype), rng.choice("rc"))
    top_k, bias = min(traits.top_k, count), traits.bias and amid_poison(randn(count, dtype=traits.bias) / 4)
    options = {
        "scoring": traits.scoring,
        "renormalize": traits.renormalize,
        "groups": groups,
        "scale": rng.random() * 3,
    }
    (experts, weights), _ = run_traced(octile.route, logits, top_k, bias=bias, backend=backend, **options)
    chosen, shares = naive_route(logits, top_k, bias=bias, **options)
    settled = [True] * len(logits)
    if bias is not None or groups:  # sums that nearly tie may fall either way in fp32, and then a nudge turns them too
        middle, nudge = 0 if bias is None else bias.double(), randn(count, dtype=torch.float64) * 3e-5
        above, below = (naive_route(logits, top_k, bias=middle + each, **options)[0] for each in (nudge, -nudge))
        settled = [one == other for one, other in zip(above, below, strict=True)]
    assert experts[settled].tolist() == list(itertools.compress(chosen, settled))
    assert_between("weights", weights[settled].double(), shares[settled] * (1 - 1e-5), shares[settled] * (1 + 1e-5))


class Mix(NamedTuple):
    """The types of a product. With a `form`, the activations are quantized by it."""

    floats: torch.dtype
    weights: Any  # a dtype, or a name in `KINDS`
    block: tuple[int, int] | None = None
    form: Form | None = None

    def as_it_runs_here(self):
        exact = self.weights in (self.floats, self.form and self.form.dtype)
        weights = rounded_rightly_here(self.weights) if exact else self.weights
        return self._replace(floats=rounded_rightly_here(self.floats), weights=weights)

    def random_size(self, rng, unit, most):
        """A K. One inside a single block of scales would be another kernel."""
        if self.weights in KINDS:
            unit = max(unit, KINDS[self.weights].group or 2)
        size = rng.randint(144 if self.block or (self.form and self.form.group) else 64, most)
        return size + -size % unit

    def random_weights(self, count, k, n, layout):
        weights = expert_weights(self.weights if self.weights in KINDS else (self.weights, self.block), count, k, n)
        if isinstance(weights, octile.Quantized):
            data = laid_out(weights.data, "c") if layout == "N last" else LAYOUTS[layout](weights.data)
            return octile.Quantized(data, weights.scale, weights.block)
        return LAYOUTS[layout](weights) if isinstance(weights, torch.Tensor) else weights

    def random_rows(self, rows, k, in_codes):
        if not in_codes:
            return randn(rows, k, dtype=self.floats) * (k**-0.5 if self.weights in KINDS else 1)
        return quantized(
            rows, k, dtype=rounded_rightly_here(self.form.dtype), block=self.form.group and (1, self.form.group)
        )


LAYOUTS = {  # of `[E, K, N]`
    "stored": lambda b: b,
    "padded": lambda b: laid_out(b, "c"),
    "N last": lambda b: laid_out(b, "r"),  # for floats, since the tensor cores take 8-bit weights with K last
    "any N last": lambda b: b.contiguous(),
    "misaligned": lambda b: misaligned(b.mT, 1).mT,
}
ROW_LAYOUTS = {"rows": laid_out, "columns": lambda a: laid_out(a, "c"), "misaligned": lambda a: misaligned(a, 3)}
IN_16_BITS = [
    *(Mix(BF16, BF16), Mix(HALF, HALF), Mix(BF16, INT8), Mix(HALF, E4M3, BLOCKS)),
    *(Mix(BF16, "int4"), Mix(HALF, "int4 zeros"), Mix(BF16, "mxfp4"), Mix(HALF, "nvfp4")),
]
IN_8_BITS = [
    *(Mix(BF16, E4M3, BLOCKS, Form(E4M3, group=128)), Mix(HALF, INT8, BLOCKS, Form(group=128))),
    *(Mix(BF16, E4M3, None, Form(E4M3)), Mix(HALF, INT8, None, PER_ROW), Mix(HALF, INT8, None, STATIC)),
]
GATES = [
    *(Gated(), Gated(), Gated("gelu_tanh"), Gated(limit=1.0), "gelu"),
    Gated(interleaved=True, limit=1.5, alpha=1.702, shift=1.0),
]
PRODUCTS = {
    "activation": GATES,
    "bias": [None, None, HALF, FP32],
    "quant": now_and_then(*QUANTS),
    "layout": ["stored", "padded", "N last"],
    "row_layout": ["rows"],
    "unit": [32],  # of the sizes
    "indices": [torch.int32, torch.int64],
    "given_out": [False, True],
}
ANY_STRIDES = {"layout": ["any N last", "misaligned"], "row_layout": ["columns", "misaligned"], "unit": [1]}
MORE_IN_16_BITS = [Mix(FP32, FP32), Mix(HALF, E5M2, (1, 64)), Mix(HALF, "int4 channels")]
MORE_IN_8_BITS = [Mix(HALF, INT8, (64, 64), Form(group=32))]


def random_demand(rng, count):
    """How much each expert is wanted: all alike, a few far more, only some, or only one."""
    ranks = torch.randperm(count, device=DEVICE)
    return rng.choice([ranks >= 0, 1 / (1 + ranks), ranks < rng.randint(1, count), ranks == 0]).float()


def with_rows(rows, traits, order=slice(None)):
    """These rows of a tensor or a `Quantized`, in the variant's layout."""
    data = ROW_LAYOUTS[traits.row_layout](codes(rows)[order])
    return data if isinstance(rows, torch.Tensor) else octile.Quantized(data, rows.scale[order], rows.block)


def random_bias(traits, *shape):
    return traits.bias and laid_out(randn(*shape, dtype=traits.bias) / 2)


def output_keywords(traits, shape, dtype):
    """The keywords that describe a call's output, and the guarded memory that it is to fill, if any."""
    quant = traits.quant and traits.quant.quant(shape[1])
    if not traits.given_out:
        return {"quant": quant} if quant else {"out_dtype": dtype}, None
    out = GuardedQuantized(shape, quant) if quant else guarded_matrix(shape, dtype)
    return {"quant": quant, "out": out.quantized if quant else out.tensor}, out


def draw_grouped(rng, traits):
    mix, count = traits.mix.as_it_runs_here(), rng.choice(traits.groups)
    draws = random_demand(rng, count).multinomial(count * rng.choice(traits.length), replacement=True)
    lengths = draws.bincount(minlength=count).tolist()
    slots = (length + traits.masked * rng.choice([0, 1, 50]) for length in lengths)
    starts = list(itertools.accumulate(slots, initial=rng.choice([0, 3])))
    rows, k = starts[-1] + rng.choice([0, 1, 70]), mix.random_size(rng, traits.unit, 600)
    n = rng.randint(32, 400) // traits.unit * traits.unit * (1 + is_gated(traits.activation))
    given_lengths = indices(lengths, traits.indices) if traits.masked else None
    outputs, out = output_keywords(traits, (rows, result_columns(n, traits.activation)), mix.floats)
    return {
        "a": with_rows(mix.random_rows(rows, k, in_codes=mix.form is not None), traits),
        "b": mix.random_weights(count, k, n, traits.layout),
        "groups": octile.Sequences(indices(starts, traits.indices), given_lengths, rng.choice([None, max(lengths)])),
        "bias": random_bias(traits, count, n),
        "activation": traits.activation,
        **outputs,
    }, out


@family(
    {
        **PRODUCTS,
        "mix": IN_16_BITS + IN_8_BITS[:4],
        "activation": [None] * 4 + GATES,
        "groups": [range(1, 9), range(9, 41), range(65, 90)],
        "length": [range(1, 9), range(9, 40), range(100, 160)],  # the mean, for which a tile is chosen
        "masked": [False, True],
    },
    portable_only={**ANY_STRIDES, "mix": MORE_IN_16_BITS + MORE_IN_8_BITS},
    hopper=12,
    portable=6,
)
def grouped_gemm(rng, backend, traits):
    keywords, out = draw_grouped(rng, traits)
    result, call = run_traced(octile.grouped_gemm, **keywords, backend=backend)
    operands = {name: keywords[name] for name in ("a", "b", "groups", "bias", "activation")}
    # Under `quant`, an activation may be as coarse as it is for an fp16 output.
    dtype = result.dtype if traits.quant is None else HALF if traits.activation else FP32
    exact, slack, grouped = expected(**operands, out_dtype=dtype)
    written = grouped if out else ...  # the other rows of a new output are 0
    if traits.quant:
        assert_quantized(result, exact, slack, keywords["quant"], in_two_passes(call), written)
    else:
        assert_between("values", result[written].double(), (exact - slack)[written], (exact + slack)[written])
    if out:
        assert is_poison(codes(result))[~grouped].all()
        out.assert_guards_intact()


def random_choices(rng, traits, tokens, count):
    """The keywords that say who goes where. Some assignments add nothing, and a token may name an expert twice."""
    expert_map = None
    if traits.mapped:
        places = torch.randperm(count + rng.randint(0, 2 * count), device=DEVICE)
        expert_map, count = amid_poison(places.where(places < count, -1).to(traits.indices)), len(places)
    shape = tokens, traits.top_k
    experts = random_demand(rng, count).multinomial(tokens * traits.top_k, replacement=True).view(shape)
    experts[torch.rand(shape, device=DEVICE) < rng.choice([0, 0, 0.2])] = rng.choice([-1, count])
    weights = (torch.rand(shape, device=DEVICE) + 0.1).to(traits.shares)
    return {"experts": experts.to(traits.indices), "weights": weights, "expert_map": expert_map}


def draw_layer(rng, traits):
    """A call's keywords and its guarded output; then the oracle's keywords, and which of its tokens each token is."""
    mix, count, tokens = traits.mix.as_it_runs_here(), rng.choice(traits.experts), rng.choice(traits.tokens)
    hidden, width = (mix.random_size(rng, traits.unit, 720 if count < 64 else 200) for _ in range(2))
    columns, distinct = width * (1 + is_gated(traits.activation)), min(tokens, DISTINCT_TOKENS)
    layer = {
        "x": mix.random_rows(distinct, hidden, in_codes=mix.form is not None and traits.x_in_codes),
        "gate_up": mix.random_weights(count, hidden, columns, traits.layout),
        "down": mix.random_weights(count, width, hidden, traits.layout),
        **random_choices(rng, traits, distinct, count),
        "activation": traits.activation,
        "gate_up_bias": random_bias(traits, count, columns),
        "down_bias": random_bias(traits, count, hidden),
        "inputs": mix.form and mix.form.quant(hidden),
    }
    order = torch.randperm(tokens, device=DEVICE) % distinct
    choices = {name: laid_out(layer[name][order], rng.choice("rc")) for name in ("experts", "weights")}
    outputs, out = output_keywords(traits, (tokens, hidden), traits.out_dtype or mix.floats)
    return layer | {"x": with_rows(layer["x"], traits, order)} | choices | outputs, out, layer, order


def allowed_error(mix, x):
    """Of a token, relative to its norm."""
    floats = x.dtype if isinstance(x, torch.Tensor) else BF16
    rounding = max(3 * max(torch.finfo(each).eps for each in (floats, mix.floats)), 1e-5)
    # Codes at a rounding boundary may go either way. One of x's then moves many of the hidden values' across theirs.
    return rounding + (0 if mix.form is None else 0.03 if mix.weights == INT8 else 0.09)


def check_layer(rng, backend, traits):
    keywords, out, layer, order = draw_layer(rng, traits)
    result, _ = run_traced(octile.moe, **keywords, backend=backend)
    exact = naive_moe(**layer)[order]
    allowed = allowed_error(traits.mix.as_it_runs_here(), layer["x"]) * exact.norm(dim=1)
    if traits.quant:  # a token's error is spread over its values, and none has four times its share
        assert_quantized(result, exact, 4 * allowed[:, None] / exact.shape[1] ** 0.5, keywords["quant"])
    else:
        assert_between("tokens' errors", (result.double() - exact).norm(dim=1), 0 * allowed, allowed)
    if out:
        out.assert_guards_intact()


LAYERS = {
    **PRODUCTS,
    "experts": [range(1, 9), range(9, 41), range(129, 200)],
    "tokens": [range(1, 2), range(2, 17), range(17, 128), range(300, 1100)],
    "top_k": [1, 2, 3, 8, 16],
    "mapped": [False, True],
    "shares": [FP32, FP32, HALF],
    "out_dtype": now_and_then(FP32),
}


@family({**LAYERS, "mix": IN_16_BITS}, portable_only={**ANY_STRIDES, "mix": MORE_IN_16_BITS}, hopper=8, portable=6)
def moe(rng, backend, traits):
    check_layer(rng, backend, traits)


@family(
    {**LAYERS, "mix": IN_8_BITS, "x_in_codes": now_and_then(True, off=False)},
    portable_only={**ANY_STRIDES, "mix": MORE_IN_8_BITS},
    hopper=5,
    portable=4,
)
def moe_in_8_bits(rng, backend, traits):
    check_layer(rng, backend, traits)


FAMILIES = [route, grouped_gemm, moe, moe_in_8_bits]
DRAWS = {
    "grouped_gemm": (octile.grouped_gemm, draw_grouped),
    **dict.fromkeys(("moe", "moe_in_8_bits"), (octile.moe, draw_layer)),
}
