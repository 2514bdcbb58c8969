"""The front ends train: their gradients are those of what they stand in for."""

from functools import partial

import pytest
import torch
from support.gradients import assert_attention_gradients, gradients_of
from support.machine import DEVICE
from support.operators import OperatorSpy
from support.tensors import indices, randn
from test_flash_registry import calls, flash  # noqa: F401
from test_front_end_examples import run_example, skip_without_the_hub
from tiny_models import padding_mask, tokens, twins
from torch.nn.attention import varlen

import octile
from octile.compat import bert_padding, flash_attn, flash_attn_interface
from octile.compat.sdpa import scaled_dot_product_attention

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
STARTS = indices([0, 20, 50])
FLASH = {
    "func": lambda q, k, v, **tail: flash_attn.flash_attn_func(q, k, v, **tail),
    "kvpacked": lambda q, k, v, **tail: flash_attn.flash_attn_kvpacked_func(q, torch.stack((k, v), -3), **tail),
    "qkvpacked": lambda *qkv, **tail: flash_attn.flash_attn_qkvpacked_func(torch.stack(qkv, -3), **tail),
    "varlen": lambda *qkv, **tail: flash_attn.flash_attn_varlen_func(*qkv, STARTS, STARTS, 30, 30, **tail),
    "varlen_qkvpacked": lambda *qkv, **tail: flash_attn.flash_attn_varlen_qkvpacked_func(
        torch.stack(qkv, -3), STARTS, 30, **tail
    ),
    "3": flash_attn_interface.flash_attn_func,
    "varlen 3": lambda *qkv, **tail: flash_attn_interface.flash_attn_varlen_func(*qkv, STARTS, STARTS, 30, 30, **tail),
}


def check(function, qkv, **options):
    """`function` takes q, k and v, and `options` are the same call's in Octile's terms."""
    upstream = torch.randn_like(qkv[0]), None
    found = gradients_of(lambda q, k, v: (function(q, k, v), None), dict(zip("qkv", qkv, strict=True)), upstream)
    assert_attention_gradients(found, qkv, upstream, **options)


@pytest.mark.parametrize("form", FLASH)
def test_flash_attn(form):
    packed = "varlen" in form
    qkv, seqs = randn(3, *((50,) if packed else (2, 30)), 2, 64), octile.Sequences(STARTS) if packed else None
    with OperatorSpy() as spy:
        function = partial(FLASH[form], causal=True, softcap=3.0, deterministic=True)
        check(function, qkv, causal=True, softcap=3.0, q_seqs=seqs)
    operator, arguments, _ = spy.calls[-1]
    assert dict(zip((each.name for each in operator._schema.arguments), arguments, strict=False))["deterministic"]


def test_flash_attn_with_its_dropout_record():
    q, k, v = randn(3, 1, 30, 2, 64, dtype=torch.float32).requires_grad_()
    out, _, record = flash_attn.flash_attn_func(q, k, v, 0.25, return_attn_probs=True)
    weights = torch.einsum("bihd,bjhd->bhij", q, k / 8).softmax(3) * (record <= 191) / 0.75
    expected = torch.einsum("bhij,bjhd->bihd", weights, v)
    torch.testing.assert_close(
        *(torch.autograd.grad(x.square().sum(), (q, k, v)) for x in (out, expected)), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("module", [flash_attn, flash_attn_interface], ids=["2", "3"])
@pytest.mark.parametrize("trained", [0, 1])
def test_a_kv_cache_has_no_gradient(module, trained):
    q, k, v = inputs = [randn(2, 1, 2, 64) for _ in range(3)]
    inputs[trained].requires_grad_()
    out = module.flash_attn_with_kvcache(q, *randn(2, 2, 9, 2, 64), k, v, cache_seqlens=4)
    with pytest.raises(RuntimeError, match="forward-only for flash_attn_with_kvcache"):
        out.sum().backward()


def test_bert_padding_round_an_attention():
    mask = torch.tensor([[0, 1, 1, 1, 0], [1, 1, 1, 1, 1], [0, 0, 0, 0, 0]], device=DEVICE)

    def attend(q, k, v):
        q, places, starts, longest, used = bert_padding.unpad_input(q, mask)
        assert (starts.tolist(), starts.dtype, longest, used.tolist()) == ([0, 3, 8, 8], torch.int32, 5, [3, 5, 0])
        k, v = (bert_padding.index_first_axis(x.flatten(0, 1), places) for x in (k, v))
        out = flash_attn.flash_attn_varlen_func(q, k, v, starts, starts, longest, longest)
        return bert_padding.pad_input(out, places, 3, 5)

    seqs = octile.Sequences(indices([1, 0, 0]), indices([3, 5, 0]))
    check(attend, randn(3, 3, 5, 2, 64), q_seqs=seqs, k_seqs=seqs)


def test_unused_tokens_are_packed_but_not_counted():
    mask, unused = (torch.tensor(x, device=DEVICE).bool() for x in ([[1, 0, 0], [1, 1, 0]], [[0, 1, 0], [0, 0, 1]]))
    _, places, starts, longest, used = bert_padding.unpad_input(randn(2, 3, 4), mask, unused)
    assert (places.tolist(), starts.tolist(), longest, used.tolist()) == ([0, 1, 3, 4, 5], [0, 2, 5], 3, [1, 2])
    with pytest.raises(ValueError, match="attention_mask"):
        bert_padding.unpad_input(randn(3, 2, 4), mask)


@pytest.mark.parametrize("mask_shape", [(9, 20), (1, 1, 4, 9, 20), (3, 1, 1, 1, 20)], ids=str)
def test_sdpa(mask_shape):
    shapes = {"query": (3, 2, 4, 9, 32), "key": (2, 2, 20, 32), "value": (3, 1, 1, 20, 32), "attn_mask": mask_shape}
    tensors, upstream = {name: randn(*x, dtype=torch.float32) for name, x in shapes.items()}, (randn(3, 2, 4, 9, 32),)
    found, expected = (
        gradients_of(lambda function=function, **x: (function(**x, enable_gqa=True),), tensors, upstream)
        for function in (scaled_dot_product_attention, torch.nn.functional.scaled_dot_product_attention)
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_sdpa_under_autocast_gives_fp32_gradients():
    qkv = randn(3, 1, 2, 20, 64, dtype=torch.float32).requires_grad_()
    with torch.autocast(DEVICE.type, torch.float16):
        out = scaled_dot_product_attention(*qkv, is_causal=True)
    expected = torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=True)
    assert out.dtype == torch.float16
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), qkv) for x in (out, expected)), atol=1e-2, rtol=1e-2)


@pytest.mark.usefixtures("calls")
def test_pytorchs_flash_operators():
    qkv = randn(2, 30, 4, 64).transpose(1, 2), *randn(2, 2, 2, 48, 64)
    check(lambda *qkv: flash(*qkv, is_causal=True, scale=0.2)[0], qkv, layout="bhsd", causal=True, scale=0.2)
    function = lambda *qkv: varlen.varlen_attn(*qkv, STARTS, STARTS, 30, 30, window_size=(9, 0))  # noqa: E731
    check(function, randn(3, 50, 2, 64), q_seqs=octile.Sequences(STARTS), window=(9, 0))


@pytest.mark.usefixtures("calls")
def test_pytorchs_flash_operators_drop_the_same_scores_in_both_passes():
    qkv = randn(3, 2, 2, 30, 64)
    torch.manual_seed(1)
    seed = int(flash(*qkv, 0.3)[6].view(torch.int64)[0])

    def attend(*qkv):
        torch.manual_seed(1)
        return flash(*qkv, 0.3)[0]

    check(attend, qkv, layout="bhsd", dropout=octile.Dropout(0.3, seed))


@pytest.mark.usefixtures("calls")
def test_options_that_pytorch_keeps_from_its_backward_operator_raise():
    q, slopes = randn(2, 30, 2, 64).requires_grad_(), randn(2, dtype=torch.float32)
    out, *_ = torch.ops.aten._flash_attention_forward(
        q, q, q, None, None, 30, 30, 0.0, True, False, alibi_slopes=slopes
    )
    with pytest.raises(RuntimeError, match=r"forward-only .* alibi_slopes"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("kind", "padding", "checkpointed"),
    [("llama", "left", True), ("bert", "holes", False), ("gemma2", "right", False), ("gpt_oss", "none", False)],
)
def test_transformers(kind, padding, checkpointed):
    """gpt-oss learns its sinks."""
    ids, mask, found = tokens(), padding_mask(padding), []
    upstream = randn(*ids.shape, 128, dtype=torch.float32) * (1 if mask is None else mask[..., None])
    for model in twins(kind):
        if checkpointed:
            model.train().gradient_checkpointing_enable()
        model.requires_grad_()(ids, attention_mask=mask, use_cache=False).last_hidden_state.backward(upstream)
        found.append({name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None})
    torch.testing.assert_close(*found, atol=2e-3, rtol=2e-3)


@pytest.mark.thorough
def test_lora_losses_follow_eager_attentions():
    pytest.importorskip("peft")
    skip_without_the_hub()
    fine_tune = run_example("fine_tune")["fine_tune"]
    losses = fine_tune("octile", steps=4)
    assert losses[-1] < 0.95 * losses[0]
    assert losses == pytest.approx(fine_tune("eager", steps=4), rel=2e-3)
