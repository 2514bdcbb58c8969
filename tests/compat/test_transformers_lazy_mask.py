"""A model that inspects, moves or edits its mask finds eager attention's, and one that does not never builds it."""

import copy

import pytest
import torch
from support.machine import DEVICE
from tiny_models import LENGTH, SPANS, assert_close, padding_mask, tokens, transformers, twins

masking = transformers.masking_utils


def masks(padding="left", create=masking.create_causal_mask, **options):
    """Return Octile's mask and eager attention's."""
    from octile.compat.transformers import register

    register()
    embeddings = torch.zeros(3, LENGTH, 1, device=DEVICE)
    configs = (transformers.MistralConfig(sliding_window=4, attn_implementation=name) for name in ("octile", "eager"))
    return [create(config, embeddings, padding_mask(padding), None, **options) for config in configs]


def assigned(mask):
    mask[..., 0] = -3.0
    return mask


def edited_through_a_view(mask):
    mask[:, 0].diagonal(dim1=1, dim2=2).fill_(-3.0)
    return mask


USES = {
    "slice": lambda mask: mask[:, :, -1:, :5],
    "concatenate": lambda mask: torch.cat([mask, mask.new_zeros(*mask.shape[:3], 2)], dim=-1),
    "pad": lambda mask: torch.nn.functional.pad(mask, (0, 2)),
    "add": lambda mask: torch.ones(LENGTH, device=mask.device) + mask,
    "arithmetic": lambda mask: -mask / 2 + (0.5 * mask - 1),
    "compare": lambda mask: (mask == 0) ^ (mask < -1),
    "keyword": lambda mask: torch.maximum(torch.tensor(-9.0, device=mask.device), other=mask),
    "cast": lambda mask: mask.to(torch.float64),
    "transpose": lambda mask: mask.mT,
    "in_place": lambda mask: mask.clamp_(min=-9.0),
    "view": edited_through_a_view,
}
UNCOMPILED_USES = {"assign": assigned, "iterate": lambda mask: torch.stack(list(mask)), "copy": copy.deepcopy}


@pytest.mark.parametrize("use", (USES | UNCOMPILED_USES).values(), ids=USES | UNCOMPILED_USES)
def test_mask_is_eager_attentions(use):
    ours, eager = masks()
    assert torch.equal(use(ours), use(eager))
    assert torch.equal(ours, eager)


@pytest.mark.usefixtures("_forget_compiled_functions")
def test_mask_is_eager_attentions_when_compiled():
    def every_use(mask):
        return [use(mask).clone() for use in USES.values()]

    ours, eager = masks()
    actual = torch.compile(every_use, fullgraph=True, backend="aot_eager")(ours)
    torch.testing.assert_close(dict(zip(USES, actual, strict=True)), dict(zip(USES, every_use(eager), strict=True)))


@pytest.mark.parametrize("padding", [name for name in SPANS if name != "none"])
@pytest.mark.parametrize("create", ["causal", "sliding_window_causal", "bidirectional_sliding_window"])
def test_every_pattern_is_built_as_in_eager_attention(create, padding):
    assert torch.equal(*masks(padding, getattr(masking, f"create_{create}_mask")))


def test_packed_batch_is_built_as_in_eager_attention():
    assert torch.equal(*masks("none", position_ids=torch.arange(LENGTH, device=DEVICE)[None] % 5))


def test_mask_that_is_read_late_ignores_the_caches_later_tokens():
    ours, eager = twins("llama")
    cache, embeddings = transformers.StaticCache(ours.config, 20), torch.zeros(3, 2, 1, device=DEVICE)
    ours(tokens(5), None, None, cache)
    built = [masking.create_causal_mask(model.config, embeddings, None, cache) for model in (ours, eager)]
    ours(tokens(2), None, None, cache)
    assert torch.equal(*built)


def test_describing_a_mask_does_not_build_it():
    ours, eager = masks()
    for name in ("shape", "ndim", "dtype", "device", "requires_grad"):
        assert getattr(ours, name) == getattr(eager, name)
    assert isinstance(ours, torch.Tensor)
    assert (ours.size(-1), ours.dim(), len(ours)) == (LENGTH, 4, 3)
    assert ours.to(DEVICE, torch.float32).contiguous() is ours
    assert ours.state.dense is None


@pytest.mark.parametrize("edit", [assigned, edited_through_a_view])
def test_attention_honours_an_edit(edit):
    ids = tokens()
    results = (
        model(ids, edit(mask)).last_hidden_state for model, mask in zip(twins("llama"), masks("full"), strict=True)
    )
    assert_close(*results)


@pytest.mark.parametrize("padding", SPANS)
def test_accelerate_moves_a_mask_without_building_it(padding):
    send_to_device = pytest.importorskip("accelerate.utils").send_to_device
    ours, _ = masks(padding)
    moved = send_to_device({"attention_mask": ours}, "meta")["attention_mask"]
    q = torch.empty(3, 2, LENGTH, 32, device="meta")
    out, _ = transformers.AttentionInterface()["octile"](torch.nn.Module(), q, q, q, moved)
    assert (out.device.type, moved.device.type) == ("meta", "meta")
    assert (ours.state.dense, moved.state.dense) == (None, None)
    assert (moved + 1).device.type == "meta"


@pytest.mark.parametrize("padding", ["left", "holes"])
def test_model_on_two_devices(padding):
    """Without a GPU both are the CPU, and only accelerate's hooks are exercised."""
    hooks = pytest.importorskip("accelerate.hooks")
    (ours, eager), ids, mask = twins("llama"), tokens(), padding_mask(padding)
    hooks.add_hook_to_module(ours.layers[1].cpu(), hooks.AlignDevicesHook("cpu", io_same_device=True))
    assert_close(*(model(ids, mask, use_cache=False).last_hidden_state for model in (ours, eager)), mask)
