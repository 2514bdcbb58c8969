"""Every feature of attention, in three sets: each set is one compilation on a GPU."""

import pytest
import torch

import octile
from support.features import guarded_record, random_bias, random_sinks, random_slopes


def score_terms(sequences, shape):
    heads = shape[-3]
    return {"window": (45, 0), "softcap": 4.0, "alibi": random_slopes(sequences, heads), "sinks": random_sinks(heads)}


def bias_and_dropout(sequences, shape):
    dropout = octile.Dropout(0.3, seed=11, offset=2**33, record=guarded_record(*shape).tensor)
    return {"bias": random_bias(*shape), "dropout": dropout, "causal": False, "scale": 0.05}


def mask_and_variant(sequences, shape):
    mask = random_bias(*shape, dtype=torch.bool)
    mask[..., 0, 0, :] = False  # a row that sees no key
    variant = pytest.importorskip("support.hooks").random_variant(sequences)
    return {"bias": mask, "variant": variant, "causal": True}


# Each takes the number of sequences, and the shape of a full bias.
each_feature_set = pytest.mark.parametrize("features", [score_terms, bias_and_dropout, mask_and_variant])
