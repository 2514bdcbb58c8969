"""Random cases of attention over a `LatentCache`, with and without `indices`, of its `write`, and of `blocks`."""

import torch
from latent.test_latent_write import check_write
from stress.families import family, now_and_then
from support.attention import batched_qkv, ragged
from support.blocks import check_blocks, random_blocks
from support.draws import in_random_order, random_heads, random_length
from support.features import random_sinks
from support.latent import FORMATS, NOT_ON_HOPPER, filled_latent, random_lists
from support.paged import packed_queries
from support.quant import PER_ROW
from support.rotary import random_rotary
from support.tensors import randn

OPTIONS = {
    "mask": ["full", "causal", "window"],
    "sinks": now_and_then(True),
    "softcap": now_and_then(True),
    "packed": [False, True],
}


def draw_options(rng, traits, heads):
    return {
        "causal": traits.mask == "causal",
        "window": (rng.randint(0, 300), rng.randint(1, 40)) if traits.mask == "window" else None,
        "sinks": random_sinks(heads) if traits.sinks else None,
        "softcap": 4.0 if traits.softcap else None,
    }


@family(
    {
        **OPTIONS,
        "form": [form for form in FORMATS.values() if form not in NOT_ON_HOPPER],
        "heads": [8, 16, 24, 128],
        "named": [False, True],
        "decodes": [True, False],
        "quant": now_and_then(PER_ROW),
    },
    {"form": NOT_ON_HOPPER},
    hopper=16,
    portable=11,
)
def latent_attention(rng, backend, traits):
    form, heads = traits.form, traits.heads
    lengths = [random_length(rng) * rng.choice([1, 4]) for _ in range(rng.randint(1, 3))]
    queries = [rng.randint(0, 4 if traits.decodes else 40) for _ in lengths]
    options = draw_options(rng, traits, heads) | {"splits": rng.randint(2, 9) if traits.decodes else 1}
    if traits.packed:
        q, options["q_seqs"] = packed_queries(form, queries, [2] * len(lengths), heads=heads)
    else:
        q = in_random_order(rng, form.random_q(len(lengths), queries[0] + 1, heads=heads))
    if traits.named:
        options["indices"] = random_lists(q.shape[:-2], max(lengths), random_length(rng))
    options |= {"quant": traits.quant.quant(heads * form.v_dim)} if traits.quant else {"into": True}
    filled_latent(form, lengths, rng.choice([1, 5, 16, 64])).check(q, backend, **options)


@family({"form": list(FORMATS.values()), "width": [0, 32, 64], "interleaved": [False, True]}, portable=6)
def latent_write(rng, backend, traits):
    kv = in_random_order(rng, randn(2 + random_length(rng), traits.form.dim, dtype=traits.form.float_dtype))
    rotary = random_rotary(len(kv), traits.width, interleaved=traits.interleaved) if traits.width else None
    check_write(traits.form, backend, len(kv) // 25 + rng.randint(1, 16), kv=kv, rotary=rotary)


BLOCKS = {"dim": [64, 96, 128, 256], "dtype": [torch.half, torch.bfloat16], "counted": [False, True], "size": [128]}


@family(OPTIONS | BLOCKS, portable_only={"size": [64], "dim": [21]}, hopper=6, portable=5)
def block_sparse_attention(rng, backend, traits):
    sizes, batch = random_heads(rng) | {"dim": traits.dim, "dtype": traits.dtype}, rng.randint(1, 3)
    queries, keys = ([1 + random_length(rng) * rng.choice([1, 3]) for _ in range(batch)] for _ in "qk")
    if traits.packed:
        qkv, spans = ragged(queries, keys, **sizes)
    else:
        qkv, spans = batched_qkv(max(queries), max(keys), batch=batch, **sizes), {}
    shape = rng.choice([1, batch]), rng.choice([1, sizes["heads"]]), -(-max(queries) // traits.size)
    blocks = random_blocks(shape, -(-max(keys) // traits.size), traits.size, traits.counted)
    check_blocks(qkv, backend, blocks, into=True, **spans, **draw_options(rng, traits, sizes["heads"]))


FAMILIES = [latent_attention, latent_write, block_sparse_attention]
