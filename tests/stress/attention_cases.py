"""Random cases of `attention`, `packed_attention`, `paged_attention` and `merge_attention`."""

import itertools

import torch
from attention.test_merge import check_merge, random_parts
from stress.families import family, now_and_then
from support.attention import batched_qkv, check_attention, make_loud, sequences
from support.draws import in_random_order, random_heads, random_length
from support.eight_bit import INT8, MIXES, check_eight_bit
from support.encoder import E4M3_BY_HEAD, FP16, HINTS, INT8_BY_TOKEN, TENSORRT, Encoder, hinted
from support.feature_draws import FORMS, Traits, draw_call, draw_features
from support.features import random_sinks
from support.gradients import check_gradients
from support.guards import Guarded
from support.oracle import as_bhsd, per_row
from support.paged import filled, packed_queries
from support.paged_stores import STORES, Store
from support.quant import PER_ROW, STATIC, Form
from support.quant_attention import check_quantized_merge
from support.quant_oracle import E4M3
from support.tensors import misaligned

HALF, BF16 = torch.half, torch.bfloat16
FEATURES = {
    "mask": ["full", "causal", "window", "causal window", "tree"],
    "bias_dtype": now_and_then(HALF, torch.bool, torch.float32),
    "bias_form": ["aligned", "misaligned", "transposed", "of each key"],
    "alibi": now_and_then(True),
    "softcap": now_and_then(True),
    "sinks": now_and_then(True),
    "hooks": [*now_and_then(("score",), ("mask",), ("query", "score", "mask"), off=()), (), (), ()],
    "dropout": [*now_and_then("unrecorded", "recorded"), None, None],
    "skip_short": now_and_then(True),
}
DENSE = {**FEATURES, "form": list(FORMS), "decodes": [True, False, False, False], "ratio": [1, 2, 3]}
DIMS = [(64, 64), (128, 128), (32, 32), (96, 96), (192, 128), (256, 256), (40, 72), (160, 160), (80, 80), (128, 128)]
QUANTS = [PER_ROW, STATIC, Form(E4M3, group=32, smooth=True)]


def features_of(traits, dims, form=None):
    named = {name: value for name, value in vars(traits).items() if name in Traits._fields}
    return Traits(**named | {"dims": dims, "form": form or traits.form})


def splits_and_heads(rng, traits):
    """Left to choose, a variant would need the prefill kernel and a decode kernel for each ratio of heads."""
    if not traits.decodes:
        return 1, random_heads(rng)
    kv_heads = rng.randint(1, 2)
    return rng.randint(2, 9), {"heads": kv_heads * traits.ratio, "kv_heads": kv_heads}


def dense_call(rng, traits, dims, dtype):
    splits, heads = splits_and_heads(rng, traits)
    qkv, options = draw_call(rng, features_of(traits, dims), dtype, **heads)
    return qkv, options | {"splits": splits}


@family(
    {**DENSE, "dims": DIMS, "dtype": [HALF, BF16] * 3, "column_major_v": now_and_then(True), "misaligned": [0, 0]},
    portable_only={"dims": [(21, 260), (68, 68)], "dtype": [torch.float32], "misaligned": [1]},
    hopper=17,
    portable=12,
)
def attention(rng, backend, traits):
    qkv, options = dense_call(rng, traits, traits.dims, traits.dtype)
    if traits.misaligned:
        qkv = [misaligned(x, rng.randint(1, 3)) for x in qkv]
    check_attention(*qkv, backend, **options)


@family({**DENSE, "decodes": [False], "dims": DIMS, "dtype": [HALF, BF16]}, hopper=8)
def loud_keys(rng, backend, traits):
    """Long rows in which a few keys pass the others by far, so that speculative steps fail."""
    queries, keys, heads = 1 + random_length(rng), rng.randint(300, 1700), rng.randint(1, 3)
    dtype = BF16 if traits.dropout else traits.dtype  # without its loud key, a row is made of fp16's subnormals
    q, k, v = batched_qkv(queries, keys, heads=heads, dim=traits.dims[0], v_dim=traits.dims[1], dtype=dtype)
    make_loud(q, k, {rng.randrange(keys): rng.uniform(5, 40) for _ in range(rng.randint(0, 4))})
    options = draw_features(rng, features_of(traits, traits.dims), 1, (1, heads, queries, keys))
    if "window" in options:
        options["window"] = rng.randint(1024, 1500), options["window"][1]
    check_attention(q, k, v, backend, splits=1, **options)


@family(
    {**DENSE, "hooks": now_and_then(("mask",), off=()), "decodes": [False], "dims": DIMS, "dtype": [HALF, BF16] * 3}
    | {"deterministic": now_and_then(True, off=False)},
    portable_only={"dims": [(21, 68)], "dtype": [torch.float32]},
    hopper=12,
    portable=7,
)
def backward(rng, backend, traits):
    qkv, options = dense_call(rng, traits, traits.dims, traits.dtype)
    del options["splits"]
    check_gradients(qkv, backend, through=("out", "lse"), deterministic=traits.deterministic, **options)


@family({**DENSE, "mix": list(MIXES.values())}, hopper=9, portable=7)
def attention_in_8_bits(rng, backend, traits):
    qkv, options = dense_call(rng, traits, traits.mix.dims, HALF)
    operands = traits.mix.operands(qkv, options.get("layout", "bshd"))
    traits.mix.check(operands, backend, into=rng.random() < 0.5, **options)


FP8_MIXES = [MIXES[name] for name in ("e4m3 by tensor", "e4m3 by number to e4m3", "int8 with e4m3 v")]


@family({**DENSE, "hooks": [()], "decodes": [False], "mix": FP8_MIXES}, hopper=3, portable=1)
def fp8_probabilities(rng, backend, traits):
    qkv, options = dense_call(rng, traits, traits.mix.dims, HALF)
    operands = traits.mix.operands(qkv, options.get("layout", "bshd"))
    traits.mix.check(operands, backend, probs_scale=1 / rng.choice([256, 448]), **options)


@family(
    {
        **DENSE,
        "hooks": [()],
        "dims": DIMS[:4],
        "quant": [*QUANTS, None],
        "compute": [None, None, INT8, E4M3],
        "hadamard": [False, True],
    },
    hopper=4,
    portable=2,
)
def quantizing_attention(rng, backend, traits):
    qkv, options = dense_call(rng, traits, traits.dims, HALF)
    heads = as_bhsd(qkv[0], options.get("layout", "bshd")).shape[1]
    options |= {"compute": traits.compute, "splits": 1} if traits.compute else {}
    options |= {"hadamard": True} if traits.compute and traits.hadamard else {}
    check_eight_bit(*qkv, backend, quant=traits.quant and traits.quant.quant(heads * traits.dims[1]), **options)


ENCODERS = [FP16, Encoder("th3d", BF16, dim=32), Encoder("interleaved", INT8, "token"), INT8_BY_TOKEN, E4M3_BY_HEAD]


@family(
    {**FEATURES, "encoder": [*ENCODERS, TENSORRT, Encoder(dim=48)], "hint": list(HINTS.values())}, hopper=7, portable=6
)
def packed_attention(rng, backend, traits):
    encoder, heads = traits.encoder, rng.randint(1, 3)
    lengths = [random_length(rng) for _ in range(rng.randint(1, 5))]
    starts = list(itertools.accumulate((length + rng.choice([0, 1, 50]) for length in lengths), initial=3))
    fused, seqs = encoder.fused(starts[-1] + 70, heads=heads), hinted(sequences(starts, lengths), traits.hint)
    features = features_of(traits, (encoder.dim, encoder.dim), "packed")
    if encoder.layout == "interleaved":  # a query hook needs its head in one piece
        features = features._replace(hooks=())
    if features.dropout:
        features = features._replace(dropout="unrecorded")
    options = draw_features(rng, features, len(lengths), (heads, fused.shape[0], max(lengths) + 2))
    encoder.check(fused, seqs, backend, into=encoder.form is None and traits.hint == HINTS["looped"], **options)


CACHES = [
    *(store for store in STORES.values() if store.runs_on("hopper")),
    Store(BF16, dims=(160, 72)),
    Store(BF16, dims=(96, 256), hadamard=True),
]


@family(
    {
        **FEATURES,
        "store": CACHES,
        "decodes": [True, True, False],
        "ratio": [1, 2, 3, 4],
        "form": ["whole", "packed"],
        "page_sizes": [(1, 2, 5, 100), (16, 32, 80, 128, 256)],
    },
    portable_only={"store": [STORES["fp32"], Store(dims=(21, 40))]},
    hopper=12,
    portable=8,
)
def paged_attention(rng, backend, traits):
    store, (splits, heads) = traits.store, splits_and_heads(rng, traits)
    lengths = [random_length(rng) * rng.choice([1, 4]) for _ in range(rng.randint(1, 4))]
    queries = [rng.randint(0, 4 if traits.ratio < 3 else 2) if traits.decodes else random_length(rng) for _ in lengths]
    options = {"splits": splits, "into": True}
    if traits.form == "packed":
        gaps = [rng.choice([2, 5]) for _ in lengths]
        q, options["q_seqs"] = packed_queries(store, queries, gaps, heads=heads["heads"], max_length=max(1, *queries))
        rows = heads["heads"], len(q)
    else:
        q = in_random_order(rng, store.random_q(len(lengths), max(queries[0], 2), heads=heads["heads"]))
        rows = len(q), heads["heads"], q.shape[1]
    options |= draw_features(rng, features_of(traits, store.dims), len(lengths), (*rows, max(2, *lengths)))
    filled(store, lengths, rng.choice(traits.page_sizes), kv_heads=heads["kv_heads"]).check(q, backend, **options)


@family(
    {
        "parts": [1, 2, 3, 5, 18],
        "dim": [40, 64, 72, 128, 160, 21],
        "dtype": [HALF, BF16, torch.float32],
        "sinks": [False, True],
        "quant": now_and_then(*QUANTS[:2]),
    },
    portable=6,
)
def merge_attention(rng, backend, traits):
    rows, heads = 1 + random_length(rng), rng.randint(2, 4)
    layout, shape = rng.choice([("bshd", (rows, heads)), ("bshd", (2, rows, heads)), ("bhsd", (3, heads, rows))])
    outs, lses = random_parts(traits.parts, (*shape, traits.dim), layout, traits.dtype)
    for out, lse in zip(outs, lses, strict=True):
        empty = torch.rand_like(lse) < rng.choice([0, 0.5, 1])
        lse[empty], out[per_row(empty, layout)] = -torch.inf, 1000
    outs, sinks = [in_random_order(rng, out) for out in outs], random_sinks(heads) if traits.sinks else None
    if traits.quant:
        quant = traits.quant.quant(heads * traits.dim)
        check_quantized_merge(outs, lses, backend, quant, into=True, layout=layout, sinks=sinks)
    else:
        out = Guarded(outs[0].shape, traits.dtype)
        check_merge(outs, lses, backend, layout, out.tensor, sinks)
        out.assert_guards_intact()


FAMILIES = [
    attention,
    loud_keys,
    backward,
    attention_in_8_bits,
    fp8_probabilities,
    quantizing_attention,
    packed_attention,
    paged_attention,
    merge_attention,
]
