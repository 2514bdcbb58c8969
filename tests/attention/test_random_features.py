"""The property that any combination of features, shapes and strides equals the reference and the oracle.

A combination of features is a compilation on a GPU, so there is a fixed pool of them, and all else is drawn for each.
"""

import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support.attention import check_attention, skip_if_unsupported
from support.draws import random_batched, random_length, random_packed
from support.features import guarded_record, random_bias, random_sinks, random_slopes, sequence_count
from support.hooks import random_variant
from support.machine import HAS_GPU, INTERPRETED, rounded_rightly_here
from support.oracle import as_bhsd
from support.tensors import column_major, misaligned

import octile

MIXES = 12
DRAWS = 12 if HAS_GPU else 2 if INTERPRETED else 4
FORMS = {"whole": partial(random_batched, padded=False), "padded": random_batched, "packed": random_packed}
TRAITS = {
    "form": list(FORMS),
    "dtype": [torch.float16] * 6 + [torch.bfloat16] * 5 + [torch.float32],
    "dims": [
        (64, 64),
        (128, 128),
        (32, 32),
        (96, 96),
        (192, 128),
        (256, 256),
        (40, 72),
        (160, 160),
        (128, 128),
        (64, 64),
        (80, 80),
        (21, 260),
    ],
    "mask": ["full", "causal", "window", "causal window"],
    "bias_dtype": [None, torch.float16, torch.bool, torch.float32],
    "bias_form": ["aligned", "misaligned", "transposed", "of each key"],
    "alibi": [False, True],
    "softcap": [False, True],
    "sinks": [False, True],
    "hooks": [(), (), ("score",), ("mask",), ("query", "score", "mask"), ("query", "mask")],
    "dropout": [None, None, "unrecorded", "recorded"],
    "column_major_v": [False, False, True],
    "skip_short": [False, False, True],
}


def pool_of_mixes(rng):
    """Each trait's values are dealt out evenly, so none is missed."""
    dealt = [rng.sample(values * (MIXES // len(values)), MIXES) for values in TRAITS.values()]
    return [SimpleNamespace(**dict(zip(TRAITS, values, strict=True))) for values in zip(*dealt, strict=True)]


POOL = pool_of_mixes(random.Random(0))


def draw_bias(rng, mix, shape):
    *outer, rows, columns = shape
    outer = [rng.choice([size, size, 1]) for size in outer]
    bias = random_bias(*outer, 1 if mix.bias_form == "of each key" else rows, columns, dtype=mix.bias_dtype)
    if mix.bias_form == "misaligned":
        return misaligned(bias, rng.randint(1, 3))
    return column_major(bias, -2) if mix.bias_form == "transposed" else bias


def draw_call(rng, mix, dtype):
    (q, k, v), options = FORMS[mix.form](rng, dim=mix.dims[0], v_dim=mix.dims[1], dtype=dtype)
    layout, count = options.get("layout", "bshd"), sequence_count((q, k, v), options)
    batch, heads, rows, _ = as_bhsd(q, layout).shape
    if mix.form == "packed":
        shape = heads, rows, options["k_seqs"].lengths.max().item() + rng.choice([2, 9])
    else:
        shape = batch, heads, rows, as_bhsd(k, layout).shape[2]

    options |= {"causal": "causal" in mix.mask, "align": rng.choice(["bottom_right", "top_left"])}
    options["scale"] = rng.choice([None, rng.uniform(0.1, 2) * mix.dims[0] ** -0.5])
    if "window" in mix.mask:
        options["window"] = random_length(rng), 1 + random_length(rng)
    if mix.bias_dtype:
        options["bias"] = draw_bias(rng, mix, shape)
    if mix.alibi:
        options["alibi"] = rng.choice([random_slopes(heads), random_slopes(count, heads)])
    if mix.softcap:
        options["softcap"] = rng.uniform(1, 8)
    if mix.sinks:
        options["sinks"] = random_sinks(heads)
    if mix.hooks:
        options["variant"] = random_variant(count, mix.hooks, period=rng.randint(2, 9))
    if mix.dropout:
        record = guarded_record(*shape).tensor if mix.dropout == "recorded" else None
        options["dropout"] = octile.Dropout(rng.uniform(0.05, 0.7), rng.getrandbits(64), rng.getrandbits(64), record)
    if mix.skip_short:
        options["skip_short"] = rng.choice([1, 3, 16])
    if mix.column_major_v:
        v = column_major(v, -2 if layout == "bhsd" else -3)
    return (q, k, v), options


@pytest.mark.parametrize("number", range(MIXES))
def test_random_features(backend, number):
    mix, rng = POOL[number], random.Random(number)
    dtype = rounded_rightly_here(mix.dtype)
    skip_if_unsupported(backend, dtype, *mix.dims)
    for draw in range(DRAWS):
        qkv, options = draw_call(rng, mix, dtype)
        print(f"draw {draw} of {mix}: {[tuple(x.shape) for x in qkv]}")  # shown on a failure
        check_attention(*qkv, backend, against_reference=backend != "reference", **options)
