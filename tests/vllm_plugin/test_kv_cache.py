"""The views of vLLM's cache."""

import pytest
import torch

import octile
from octile.compat.vllm.kv_cache import FORMATS

HEADS, PAGE_SIZE, DIM = 2, 16, 64


def vllm_cache(form, pages, tokens_first=False, padding=0, device="cpu"):
    """Return a layer's tensor as vLLM makes it, with `padding` elements after each page, and the memory behind it."""
    page = (PAGE_SIZE, HEADS) if tokens_first else (HEADS, PAGE_SIZE)
    size, dtype = HEADS * PAGE_SIZE * form.width(DIM), torch.uint8 if form.codes else torch.bfloat16
    memory = torch.zeros(pages, size + padding, dtype=dtype, device=device)
    kv = memory[:, :size].unflatten(1, (*page, -1))
    return kv.transpose(1, 2) if tokens_first else kv, memory


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("tokens_first", [False, True])
def test_a_page_holds_all_of_its_tokens_and_nothing_else(name, tokens_first):
    """vLLM copies and clears pages by their bytes."""
    kv, memory = vllm_cache(FORMATS[name], 3, tokens_first, padding=32)
    cache = FORMATS[name].wrap(kv, torch.tensor(0.5), torch.tensor([0.25, 2.0]))
    q, k, v = torch.randn(3, PAGE_SIZE, HEADS, DIM, dtype=torch.bfloat16)
    cache.write(k, v, PAGE_SIZE + torch.arange(PAGE_SIZE))
    assert not memory[[0, 2]].any()
    assert not memory[:, -32:].any()
    memory[2], memory[1] = memory[1], 0
    out = octile.paged_attention(q[None], cache, torch.tensor([[2]]), torch.tensor([PAGE_SIZE]))
    expected = octile.attention(q[None], k[None], v[None])
    assert (out - expected).norm() < (0.12 if FORMATS[name].codes else 1e-6) * expected.norm()


@pytest.mark.parametrize("name", FORMATS)
def test_a_large_cache_is_read_by_tma_on_hopper(name):
    kv, _ = vllm_cache(FORMATS[name], 1_000_003, device="meta")
    cache = FORMATS[name].wrap(kv, *torch.ones(2, device="meta"))
    q, k, v = torch.empty(500, 6 * HEADS, DIM, dtype=torch.bfloat16, device="meta").split([4 * HEADS, HEADS, HEADS], 1)
    slots, starts, lengths, table = (q.new_empty(shape, dtype=torch.int32) for shape in (500, 4, 3, (3, 100)))
    assert octile.support(cache.write, k, v, slots, arch="sm_90")
    with octile.trace() as calls:
        octile.support(octile.paged_attention, q, cache, table, lengths, q_seqs=octile.Sequences(starts), arch="sm_90")
    assert (calls[0].backend, calls[0].config.producer_warps) == ("hopper", 2)  # gathering would take four
    assert ("hadamard" in calls[0].name) == name.startswith("int8")
