"""Random attention calls with a given set of features. One set is one compilation on a GPU."""

from functools import partial
from typing import NamedTuple

import torch

import octile
from support.draws import random_batched, random_length, random_packed
from support.features import guarded_record, random_bias, random_sinks, random_slopes, random_tree, sequence_count
from support.hooks import random_variant
from support.machine import HAS_GPU, INTERPRETED
from support.oracle import as_bhsd
from support.tensors import column_major, misaligned

DRAWS = 12 if HAS_GPU else 2 if INTERPRETED else 4
FORMS = {"whole": partial(random_batched, padded=False), "padded": random_batched, "packed": random_packed}


class Traits(NamedTuple):
    form: str
    dims: tuple[int, int]
    mask: str = "full"
    dtype: torch.dtype = torch.float16
    bias_dtype: torch.dtype | None = None
    bias_form: str = "aligned"
    alibi: bool = False
    softcap: bool = False
    sinks: bool = False
    hooks: tuple[str, ...] = ()
    dropout: str | None = None
    column_major_v: bool = False
    skip_short: bool = False


def draw_bias(rng, mix, shape):
    *outer, rows, columns = shape
    outer = [rng.choice([size, size, 1]) for size in outer]
    bias = random_bias(*outer, 1 if mix.bias_form == "of each key" else rows, columns, dtype=mix.bias_dtype)
    if mix.bias_form == "misaligned":
        return misaligned(bias, rng.randint(1, 3))
    return column_major(bias, -2) if mix.bias_form == "transposed" else bias


def draw_call(rng, mix, dtype, **sizes):
    (q, k, v), options = FORMS[mix.form](rng, dim=mix.dims[0], v_dim=mix.dims[1], dtype=dtype, **sizes)
    layout, count = options.get("layout", "bshd"), sequence_count((q, k, v), options)
    batch, heads, rows, _ = as_bhsd(q, layout).shape
    if mix.form == "packed":
        shape = heads, rows, options["k_seqs"].lengths.max().item() + rng.choice([2, 9])
    else:
        shape = batch, heads, rows, as_bhsd(k, layout).shape[2]
    options |= draw_features(rng, mix, count, shape)
    if mix.column_major_v:
        v = column_major(v, -2 if layout == "bhsd" else -3)
    return (q, k, v), options


def draw_features(rng, mix, count, shape):
    """The options for `count` sequences, whose full bias has this shape."""
    heads = shape[-3]
    options = {"causal": "causal" in mix.mask, "align": rng.choice(["bottom_right", "top_left"])}
    options["scale"] = rng.choice([None, rng.uniform(0.1, 2) * mix.dims[0] ** -0.5])
    if "window" in mix.mask:
        options["window"] = random_length(rng), 1 + random_length(rng)
    if mix.mask == "tree":
        rows = shape[-2]
        tree_shape = (rows, rows + 3) if len(shape) == 3 else rng.choice([(rows, rows), (count, rows, rows)])
        options |= {"tree": random_tree(*tree_shape), "align": "bottom_right"}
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
    return options
