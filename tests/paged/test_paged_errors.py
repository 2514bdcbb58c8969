"""A wrong cache, table, rotary or option raises before anything is launched, and the message names the argument."""

import pytest
import torch
from support.eight_bit import INT8
from support.quant_oracle import E4M3
from support.refusals import assert_refused

import octile


def zeros(*shape, dtype=torch.half, device="cpu"):
    return torch.zeros(shape, dtype=dtype, device=device)


def ints(*shape, **named):
    return zeros(*shape, dtype=torch.int32, **named)


def each(mistakes):
    """A mistake is the arguments that differ from the good ones, then what the message must mention."""
    cases = [pytest.param(change, mentions, id=name) for name, (change, *mentions) in mistakes.items()]
    return pytest.mark.parametrize(("change", "mentions"), cases)


PAGES, CODES = zeros(5, 3, 2, 32), zeros(5, 3, 2, 32, dtype=INT8)
EIGHT_BIT = {"k": CODES, "v": CODES, "k_scale": torch.ones(2, 15), "v_scale": torch.ones(2, 15)}
Q, TOKENS, TABLE = zeros(2, 1, 4, 32), zeros(3, 2, 32), torch.ones(3, 8)
ROTARY = octile.Rotary(TABLE, TABLE)


def new_cache():
    return octile.PagedCache(PAGES.clone(), PAGES.clone())


@each(
    {
        "unknown layout": ({"k_layout": "bshd"}, "k_layout", "pshd"),
        "k is a list": ({"k": [1.0]}, "k"),
        "too few axes": ({"v": PAGES[0]}, "v"),
        "phdsx of four axes": ({"k_layout": "phdsx"}, "k", "phdsx"),
        "x is not 16 bytes": ({"k": zeros(5, 2, 8, 3, 4), "k_layout": "phdsx"}, "k", "8"),
        "pages differ": ({"v": PAGES[:4]}, "v", "pages"),
        "v is in another layout": ({"v_layout": "phsd"}, "v", "v_layout"),
        "dtypes differ": ({"v": PAGES.bfloat16()}, "v", "bfloat16"),
        "int32 pages": ({"k": PAGES.int(), "v": PAGES.int()}, "k", "int32"),
        "devices differ": ({"v": PAGES.to("meta")}, "v", "meta"),
        "scale for 16 bits": ({"k_scale": 0.5}, "k_scale"),
        "no scale for 8 bits": (EIGHT_BIT | {"v_scale": None}, "v_scale"),
        "too few scales": (EIGHT_BIT | {"k_scale": torch.ones(2, 14)}, "k_scale"),
        "scales in another layout": (EIGHT_BIT | {"scale_layout": "sh"}, "k_scale", "sh"),
        "unknown scale layout": (EIGHT_BIT | {"scale_layout": "token"}, "scale_layout", "hs"),
        "integer scales": (EIGHT_BIT | {"v_scale": ints(2, 15)}, "v_scale", "int32"),
    }
)
def test_cache(change, mentions):
    assert_refused(octile.PagedCache, {"k": PAGES, "v": PAGES} | change, *mentions)


@each(
    {
        "pages of 0": ({"page_size": 0}, "page_size"),
        "negative pages": ({"pages": -1}, "pages"),
        "fractional heads": ({"heads": 2.5}, "heads"),
        "int32": ({"dtype": torch.int32}, "dtype"),
        "no whole panels": ({"dim": 20, "v_layout": "phdsx"}, "v_layout", "20"),
        "static without scales": ({"dtype": INT8, "scale_layout": "head"}, "k_scale"),
    }
)
def test_empty(change, mentions):
    good = {"pages": 5, "page_size": 3, "heads": 2, "dim": 32, "dtype": torch.half}
    assert_refused(octile.PagedCache.empty, good | change, *mentions)


@each(
    {
        "cache is a tensor": ({"cache": PAGES}, "cache", "PagedCache"),
        "q of another dtype": ({"q": Q.bfloat16()}, "q", "bfloat16"),
        "q of another head size": ({"q": Q[..., :16]}, "q", "16"),
        "heads do not divide": ({"q": Q[:, :, :3]}, "heads", "3"),
        "packed without q_seqs": ({"q": Q[:, 0]}, "q_seqs"),
        "8-bit q over 16 bits": ({"q": octile.Quantized(Q.to(INT8), 1.0)}, "q"),
        "q of other 8 bits": ({"q": octile.Quantized(Q.to(E4M3), 1.0), "cache": octile.PagedCache(**EIGHT_BIT)}, "q"),
        "table is a list": ({"page_table": [[0], [1]]}, "page_table"),
        "table of one axis": ({"page_table": ints(2)}, "page_table"),
        "table of another batch": ({"page_table": ints(3, 2)}, "page_table"),
        "table of floats": ({"page_table": zeros(2, 2)}, "page_table", "int32"),
        "table elsewhere": ({"page_table": ints(2, 2, device="meta")}, "page_table", "meta"),
        "lengths of another batch": ({"lengths": ints(3)}, "lengths"),
        "lengths of floats": ({"lengths": zeros(2)}, "lengths", "int32"),
        "k_seqs": ({"k_seqs": octile.Sequences()}, "k_seqs"),
        "compute": ({"compute": INT8}, "compute"),
        "no splits": ({"splits": 0}, "splits"),
        "bias of too few columns": ({"bias": zeros(2, 4, 1, 3)}, "bias"),
        "out of another shape": ({"out": zeros(2, 1, 4, 16)}, "out"),
    }
)
def test_paged_attention(change, mentions):
    good = {"q": Q, "cache": new_cache(), "page_table": ints(2, 2), "lengths": ints(2) + 4}
    assert_refused(octile.paged_attention, good | change, *mentions)


@each(
    {
        "negative": ({"splits": -1}, "splits"),
        "fractional": ({"splits": 1.5}, "splits"),
        "with compute": ({"compute": INT8}, "splits", "compute"),
        "with probs_scale": (
            dict.fromkeys("qkv", octile.Quantized(Q.to(INT8), 1.0)) | {"probs_scale": 1 / 127},
            *("splits", "probs_scale"),
        ),
    }
)
def test_splits(change, mentions):
    assert_refused(octile.attention, dict.fromkeys("qkv", Q) | {"splits": 2} | change, *mentions)


@each(
    {
        "k of other heads": ({"k": TOKENS[:, :1]}, "k"),
        "v of another head size": ({"v": TOKENS[..., :16]}, "v"),
        "v of other tokens": ({"v": TOKENS[:2]}, "v"),
        "batched k": ({"k": TOKENS[None]}, "k"),
        "integer k": ({"k": TOKENS.int()}, "k", "int32"),
        "too few slots": ({"slots": ints(2)}, "slots"),
        "slots of floats": ({"slots": zeros(3)}, "slots", "int32"),
        "q without rotary": ({"q": TOKENS.clone()}, "q", "rotary"),
        "q of other tokens": ({"q": zeros(4, 2, 32), "rotary": ROTARY}, "q"),
        "rotary is a pair": ({"rotary": (TABLE, TABLE)}, "rotary", "Rotary"),
    }
)
def test_write(change, mentions):
    cache = new_cache()
    assert_refused(cache.write, {"k": TOKENS + 1, "v": TOKENS + 1, "slots": torch.arange(3)} | change, *mentions)
    assert not cache.k.any()
    assert not cache.v.any()


@each(
    {
        "tables differ": ({"sin": TABLE[:, :4]}, "sin"),
        "tables of one axis": ({"cos": TABLE[0], "sin": TABLE[0]}, "cos"),
        "integer tables": ({"cos": TABLE.int(), "sin": TABLE.int()}, "cos", "int32"),
        "wider than a head": ({"x": TOKENS[..., :15]}, "15"),
        "fewer rows than tokens": ({"x": zeros(4, 2, 32)}, "4"),
        "too few positions": ({"positions": ints(2)}, "positions"),
        "positions of floats": ({"positions": zeros(3)}, "positions", "int32"),
        "batched x": ({"x": TOKENS[None]}, "x"),
    }
)
def test_rotate(change, mentions):
    def rotate(x, **rotary):
        return octile.rotate(x, octile.Rotary(**rotary))

    assert_refused(rotate, {"x": TOKENS, "cos": TABLE, "sin": TABLE} | change, *mentions)


def test_backward_raises():
    q, x = Q.clone().requires_grad_(), TOKENS.clone().requires_grad_()
    for result in (octile.paged_attention(q, new_cache(), ints(2, 2), ints(2) + 4), octile.rotate(x, ROTARY)):
        with pytest.raises(RuntimeError, match="forward-only"):
            result.sum().backward()
