"""`flash_attn_with_kvcache`, against one sequence at a time in fp64."""

import pytest
import torch
from support.machine import DEVICE
from support.oracle import naive_attention
from support.rotary import naive_rotate, random_rotary
from support.streams import capture
from support.tensors import indices, randn
from support.tracing import compiled

import octile
from octile.compat.flash_attn import flash_attn_with_kvcache

CAPACITY, USED, PADDING, ENTRIES = 96, [70, 30], [5, 17], [2, 0]
TABLE = [[7, 1, 4], [0, 8, 3]]  # of blocks of 32


class Scene:
    """Two sequences in a cache that holds NaN wherever they do not."""

    def __init__(self, addressing="in order", padded=False, queries=3):
        self.first = PADDING if padded else [0, 0]
        self.q, (self.k, self.v) = randn(2, queries, 4, 64), randn(2, 2, queries, 2, 64)
        self.keywords = {"cache_seqlens": indices(USED), "cache_leftpad": indices(PADDING) if padded else None}
        self.slots = torch.arange(3 * CAPACITY, device=DEVICE).view(3, CAPACITY)
        if addressing == "cache_batch_idx":
            self.slots, self.keywords[addressing] = self.slots[ENTRIES], indices(ENTRIES)
        if addressing == "block_table":
            self.slots, self.keywords[addressing] = self.slots.view(9, 32)[indices(TABLE)].flatten(1), indices(TABLE)
        self.stored = torch.full((2, 3 * CAPACITY, 2, 64), torch.nan, dtype=torch.float16, device=DEVICE)
        for b in range(2):
            self.stored[:, self.slots[b, self.first[b] : USED[b]]] = randn(2, USED[b] - self.first[b], 2, 64)
        self.caches = self.stored.unflatten(1, (-1, 32 if addressing == "block_table" else CAPACITY))

    def call(self, function=flash_attn_with_kvcache, **options):
        return function(self.q, *self.caches, **{"k": self.k, "v": self.v} | self.keywords | options)

    def expected(self, rotary=None, in_order=True, **options):
        """The output, the LSE and the caches afterwards."""
        stored, results = self.stored.double(), []
        for b, used in enumerate(USED):
            positions = used + torch.arange(self.q.shape[1], device=DEVICE)
            q, k = self.q[b], self.k[b]
            if rotary:
                q = naive_rotate(q, rotary(positions if in_order else positions * 0 + used))
                k = naive_rotate(k, rotary(positions))
            stored[:, self.slots[b, positions]] = torch.stack([k.double(), self.v[b].double()])
            keys, values = stored[:, None, self.slots[b, self.first[b] : positions[-1] + 1]]
            results.append(naive_attention(q[None].double(), keys, values, **options))
        return torch.cat([each.out for each in results]), torch.cat([each.lse for each in results]), stored

    def check(self, result, expected):
        for actual, exact in zip((*result, self.stored), expected, strict=True):
            torch.testing.assert_close(actual.double(), exact, atol=5e-3, rtol=5e-3, equal_nan=True)


def rotation(interleaved):
    """flash-attn's keywords for a rotation of half of each head, and the same as a function of the positions."""
    tables = random_rotary(CAPACITY, 32, dtype=torch.float16)
    keywords = {"rotary_cos": tables.cos, "rotary_sin": tables.sin, "rotary_interleaved": interleaved}
    return keywords, lambda positions: octile.Rotary(tables.cos, tables.sin, positions, interleaved)


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("addressing", ["in order", "cache_batch_idx", "block_table"])
def test_append_rotate_and_attend(addressing, padded, queries):
    scene, (keywords, rotary) = Scene(addressing, padded, queries), rotation(interleaved=False)
    expected, q = scene.expected(rotary, causal=True), scene.q.clone()
    scene.check(scene.call(causal=True, return_softmax_lse=True, **keywords), expected)
    assert torch.equal(scene.q, q)


def test_queries_share_a_position_unless_causal_or_local():
    scene, (keywords, rotary) = Scene(), rotation(interleaved=True)
    expected = scene.expected(rotary, in_order=False)
    scene.check(scene.call(return_softmax_lse=True, **keywords), expected)


def test_options_reach_the_kernel():
    scene, (keywords, rotary), slopes = Scene(), rotation(interleaved=True), randn(4, dtype=torch.float32).abs() / 8
    expected = scene.expected(rotary, scale=0.2, window=(9, 1), softcap=3.0, alibi=slopes)
    options = {"softmax_scale": 0.2, "window_size": (9, 1), "softcap": 3.0, "alibi_slopes": slopes, "num_splits": 2}
    scene.check(scene.call(return_softmax_lse=True, **options, **keywords), expected)


@pytest.mark.parametrize("used", [None, 40])
def test_reading_alone(used):
    q, (k, v) = randn(2, 1, 4, 64), randn(2, 2, CAPACITY, 2, 64)
    out = flash_attn_with_kvcache(q, k, v, cache_seqlens=used, causal=True)
    torch.testing.assert_close(out.double(), naive_attention(q, k[:, :used], v[:, :used]).out, atol=5e-3, rtol=0)


@pytest.mark.usefixtures("_forget_compiled_functions")
def test_compiles_whole():
    scene = Scene("block_table")
    expected = scene.expected(causal=True)

    def step(q, caches, k, v, keywords):
        return flash_attn_with_kvcache(q, *caches.unbind(), k, v, causal=True, return_softmax_lse=True, **keywords)

    scene.check(compiled(step)(scene.q, scene.caches, scene.k, scene.v, scene.keywords), expected)


@pytest.mark.gpu
def test_replays_in_a_graph():
    scene = Scene("block_table")
    expected = scene.expected(causal=True)
    graph, result = capture(lambda: scene.call(causal=True, return_softmax_lse=True))
    graph.replay()
    scene.check(result, expected)


@pytest.mark.gpu
def test_keys_past_the_capacity_touch_no_other_sequence():
    scene = Scene()
    before = scene.caches[:, 1, : USED[1]].clone()
    scene.call(cache_seqlens=indices([CAPACITY - 1, USED[1]]), causal=True)
    assert torch.equal(scene.caches[:, 1, : USED[1]], before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"v": None}, "k needs v"),
        ({"cache_seqlens": None}, "k needs cache_seqlens"),
        ({"rotary_cos": torch.ones(9, 8)}, "rotary_cos needs rotary_sin"),
        ({"k": None, "v": None, "rotary_cos": torch.ones(9, 8), "rotary_sin": torch.ones(9, 8)}, "rotary_cos needs k"),
        ({"v": torch.ones(3, 2, 2, 64)}, "v must have shape"),
        ({"cache_seqlens": 94}, "cache_seqlens is 94, but must be from 0 to 93"),
        ({"cache_seqlens": torch.tensor([94, 0])}, r"cache_seqlens is \[94, 0\]"),
        ({"cache_seqlens": torch.tensor([4])}, "cache_seqlens must have shape"),
        ({"cache_batch_idx": torch.tensor([0, 3])}, r"cache_batch_idx is \[0, 3\]"),
        ({"cache_batch_idx": torch.tensor([0, 1]), "block_table": torch.tensor(TABLE)}, "conflicts with block_table"),
        ({"cache_leftpad": torch.tensor([71, 0])}, "cache_leftpad"),
        ({"num_splits": -1}, "num_splits"),
    ],
)
def test_bad_argument_is_named_and_nothing_is_written(monkeypatch, options, message):
    monkeypatch.setenv("OCTILE_CHECK", "1")
    scene = Scene()
    before = scene.stored.clone()
    with pytest.raises(ValueError, match=message):
        scene.call(**{name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in options.items()})
    torch.testing.assert_close(scene.stored, before, atol=0, rtol=0, equal_nan=True)
