"""What a latent cache cannot honour is refused by name, and bad values never lead outside its tensors."""

from functools import partial

import pytest
import torch
from support.attention import guarded_outputs
from support.guards import bits, is_poison
from support.latent import SMALL, SMALL_INT8, both_widths, filled_latent, parts_by_slot, random_lists
from support.machine import DEVICE
from support.paged import filled
from support.paged_stores import FP16
from support.refusals import assert_refused
from support.rotary import random_rotary
from support.tensors import indices, misaligned, randn

import octile

INT32_MAX = 2**31 - 1
KV, CODES = randn(3, 4, 48), randn(3, 4, 48).to(torch.int8)


@pytest.fixture
def _never_checked(monkeypatch):
    """Not on the CPU either, so that the interpreter and the reference meet bad values as a GPU does."""
    monkeypatch.setattr("octile.operands.checks.checks_values", lambda device: False)


@pytest.mark.parametrize(
    ("arguments", "mention"),
    [
        ({"kv": KV[0]}, "kv"),
        ({"kv": KV[:0]}, "kv"),
        ({"kv": KV.to(torch.uint8)}, "kv"),
        ({"v_dim": 49}, "v_dim"),
        ({"v_dim": 0}, "v_dim"),
        ({"kv": randn(1, 1, 576), "v_dim": 513}, "v_dim"),
        ({"kv": randn(1, 1, 161)}, "128 more"),
        ({"scale": 0.5}, "scale"),
        ({"kv": CODES}, "scale"),
        ({"kv": CODES, "scale": 0.0}, "scale"),
        ({"kv": CODES, "scale": randn(3, 4, 5)}, "scale"),
        ({"kv": CODES, "scale": randn(3, 4)}, "scale"),
        ({"kv": CODES, "scale": CODES}, "scale"),
        ({"rope": randn(3, 5, 8)}, "rope"),
        ({"rope": randn(3, 4, 8, dtype=torch.bfloat16)}, "rope"),
        ({"kv": CODES, "scale": 0.5, "rope": randn(3, 4, 8, dtype=torch.float32)}, "rope"),
        ({"rope": randn(3, 4, 8).to("meta")}, "rope"),
    ],
)
def test_a_wrong_cache(arguments, mention):
    assert_refused(octile.LatentCache, {"kv": KV, "v_dim": 32} | arguments, mention)


@pytest.mark.parametrize(
    "arguments", [{"dim": 500}, {"rope_dim": 576}, {"page_size": 0}, {"dtype": torch.int32}], ids=str
)
def test_a_wrong_empty_cache(arguments):
    assert_refused(
        octile.LatentCache.empty,
        {"pages": 1, "page_size": 1, "dtype": torch.int8} | arguments,
        *[name.replace("dim", r"\w*dim") for name in arguments],
    )


NAMED = {"indices": indices([[[0]]])}


@pytest.mark.parametrize(
    ("arguments", "mention"),
    [
        ({"q": randn(1, 1, 4, 32)}, f"rows have {SMALL.dim}"),
        ({"q": randn(1, 1, 4, SMALL.dim, dtype=torch.float32)}, r"cache\.kv"),
        ({"q": octile.Quantized(randn(1, 1, 4, SMALL.dim).to(torch.int8), 0.5)}, "floats"),
        ({"lengths": indices([1, 1])}, "lengths"),
        ({"compute": torch.int8}, "compute"),
        ({"hadamard": True}, "hadamard"),
        ({"probs_scale": 0.5}, "probs_scale"),
        ({"blocks": octile.Blocks(indices([[[[0]]]]))}, "blocks"),
        ({"backend": "hopper", "q": misaligned(SMALL.random_q(1, 1), 1)}, "hopper"),
        ({"indices": indices([[0]])}, "indices"),
        ({"indices": indices([[[0], [0]]])}, "indices"),
        ({"indices": randn(1, 1, 3)}, "indices"),
        (NAMED | {"bias": randn(1, 1, 1, 16) > 0}, "conflicts with bias"),
        (NAMED | {"alibi": randn(4)}, "conflicts with alibi"),
        (NAMED | {"tree": randn(1, 1) > 0}, "conflicts with tree"),
        (NAMED | {"dropout": octile.Dropout(0.5, 1)}, "conflicts with dropout"),
        (NAMED | {"cache": filled(FP16, [9]).cache}, "needs a LatentCache"),
    ],
)
def test_a_wrong_call(arguments, mention):
    paged = filled_latent(SMALL, [9])
    given = {"q": SMALL.random_q(1, 1), "cache": paged.cache, "page_table": paged.table, "lengths": paged.lengths}
    assert_refused(octile.paged_attention, given | arguments, mention)


def test_hooks_that_cannot_run():
    hooks = pytest.importorskip("support.hooks").random_variant(1)
    run = partial(filled_latent(SMALL, [9]).run, SMALL.random_q(1, 1))
    assert_refused(run, {"variant": hooks}, r"variant\.query")
    assert_refused(run, NAMED | {"variant": octile.Variant(mask=hooks.mask, tensors=hooks.tensors)}, "variant")


@pytest.mark.usefixtures("_checked")
@pytest.mark.parametrize(
    ("arguments", "mention"),
    [
        ({"kv": randn(2, 1, SMALL.dim)}, "kv"),
        ({"kv": randn(2, SMALL.dim).to(torch.int8)}, "kv"),
        ({"slots": indices([0, 12])}, "slots"),
        ({"q": randn(2, 4, SMALL.dim)}, "rotary is None"),
        ({"rotary": random_rotary(2, SMALL.dim + 2)}, r"rotary\.cos"),
        ({"rotary": random_rotary(2, 16), "q": randn(2, 4, 8)}, "q's"),
        ({"rotary": random_rotary(2, 16), "q": randn(3, 4, SMALL.dim)}, "q"),
    ],
)
def test_a_wrong_write_stores_nothing(arguments, mention):
    cache, _ = SMALL_INT8.poisoned(3, 4)
    assert_refused(cache.write, {"kv": randn(2, SMALL.dim), "slots": indices([0, 1])} | arguments, mention)
    assert all(is_poison(part).all() for part in parts_by_slot(cache))


def test_parts_that_overlap_are_not_written():
    cache = octile.LatentCache(KV, v_dim=32, rope=KV[..., 40:])
    assert_refused(cache.write, {"kv": randn(1, 56), "slots": indices([0])}, "overlaps")


@pytest.mark.usefixtures("_never_checked")
@both_widths
@pytest.mark.parametrize("named", [False, True])
def test_an_unchecked_bad_page_reads_as_zeros(backend, form, named):
    paged = filled_latent(form, [32], index_dtype=torch.int64)
    paged.k[0, :16] = 0
    options = {"indices": random_lists((1, 1), 32, 20)} if named else {}
    for value in (-1, len(paged.cache.kv), 2**32 + int(paged.table[0, 1])):
        paged.table[0, 0] = value
        paged.check(form.random_q(1, 1), backend, into=True, **options)


@pytest.mark.usefixtures("_never_checked")
@pytest.mark.parametrize("named", [False, True])
def test_unchecked_lengths_stay_inside_the_table(backend, named):
    """What lies beside the table names a page of NaN."""
    paged, q = filled_latent(SMALL, [32]), SMALL.random_q(1, 1)
    table = torch.nn.functional.pad(
        paged.table[:, :2], (64, 64), value=(set(range(4)) - set(paged.table[0, :2].tolist())).pop()
    )
    options = {"indices": torch.arange(64, device=DEVICE)[None, None]} if named else {}
    for value in (-1, 49, INT32_MAX):
        out, lse = guarded_outputs(q, paged.v)
        paged._replace(table=table[:, 64:66], lengths=indices([value])).run(
            q, out=out.tensor, lse_out=lse.tensor, backend=backend, **options
        )
        out.assert_guards_intact()
        assert out.tensor.isfinite().all()


@pytest.mark.usefixtures("_never_checked")
def test_unchecked_bad_slots_are_skipped(general_backend):
    cache, parts = SMALL_INT8.poisoned(3, 4)
    cache.write(randn(4, cache.dim), indices([-2, 12, 2**32 + 1, -(2**63)], torch.int64), backend=general_backend)
    for part in parts:
        part.assert_guards_intact()
        assert (bits(part.tensor) == -1).all()
