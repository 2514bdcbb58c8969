"""The flash-attn and SDPA front ends take scalars as callers pass them, and refuse arguments that are out of place."""

import numpy as np
import pytest
import torch
from support.machine import DEVICE
from support.tensors import indices, randn
from support.tracing import compiled

from octile.compat import flash_attn
from octile.compat.sdpa import scaled_dot_product_attention

OPTIONS = {"softmax_scale": 0.25, "causal": True, "window_size": (5, 0), "softcap": 2.0}
CONVERSIONS = {
    "numpy": lambda value: np.array(value)[()],
    "numpy32": lambda value: np.array(value, dtype={float: "f4", bool: "?"}.get(type(value), "i4"))[()],
    "array": np.array,
    "tensor": torch.tensor,
    "each_numpy": lambda value: [np.int64(each) for each in value] if isinstance(value, tuple) else value,
    "each_tensor": lambda value: tuple(torch.tensor(value)) if isinstance(value, tuple) else value,
}
VARLEN = [name for name in flash_attn.__all__ if "varlen" in name]


def operands(name, longest=12):
    """Return the positional arguments that come before a function's options."""
    torch.manual_seed(0)
    packed = "varlen" in name
    qkv = randn(*((20,) if packed else (2, 10)), 3, 2, 64)
    q, k, v = qkv.unbind(-3)
    starts = indices([0, 8, 20])
    if "qkv" in name:
        return (qkv, starts, longest) if packed else (qkv,)
    tensors = (q, qkv[..., 1:, :, :]) if "kvpacked" in name else (q, k, v)
    return (*tensors, starts, starts, longest, longest) if packed else tensors


@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)
@pytest.mark.parametrize("name", flash_attn.__all__)
def test_scalars_of_numpy_and_torch(name, convert):
    function = getattr(flash_attn, name)
    own = {"num_splits": 1, "cache_seqlens": 7} if "kvcache" in name else {"dropout_p": 0.25, "deterministic": True}
    options = OPTIONS | own
    converted = {key: convert(value) for key, value in options.items()}
    if isinstance(converted.get("cache_seqlens"), torch.Tensor):  # kernels read such a one where it lies
        converted["cache_seqlens"] = converted["cache_seqlens"].to(DEVICE)
    actual = function(*operands(name, convert(12)), **converted)
    assert torch.equal(actual, function(*operands(name), **options))


@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)
def test_scalars_in_sdpa(convert):
    options = {"dropout_p": 0.25, "is_causal": True, "scale": 0.25, "enable_gqa": True}
    converted = {key: convert(value) for key, value in options.items()}
    results = (scaled_dot_product_attention(*operands("flash_attn_func"), **each) for each in (options, converted))
    assert torch.equal(*results)


@pytest.mark.parametrize("softcap", [-1, -0.5, None, False])
@pytest.mark.parametrize("name", flash_attn.__all__)
def test_soft_cap_is_off(name, softcap):
    function = getattr(flash_attn, name)
    assert torch.equal(function(*operands(name), softcap=softcap), function(*operands(name)))


@pytest.mark.parametrize("window_size", [None, (-2, -1), (None, None), np.array([-1, -1])], ids=str)
def test_every_spelling_of_no_window_rotates_queries_alike(window_size):
    def step(**options):
        q, k, v = operands("flash_attn_with_kvcache")
        return flash_attn.flash_attn_with_kvcache(q, *randn(2, 2, 32, 2, 64), k, v, *randn(2, 32, 16), 3, **options)

    assert torch.equal(step(window_size=window_size), step())


@pytest.mark.parametrize(
    ("tail", "message"),
    [
        ((None, True), "softmax_scale must be a number, not bool"),  # FlashAttention-3's order
        ((0.125, False), "softmax_scale must be a number, not bool"),
        ((0.0, np.True_), "softmax_scale must be a number, not bool"),
        ((0.0, torch.tensor(True)), "softmax_scale must be a number, not bool"),
        ((True,), "dropout_p must be a number, not bool"),
        ((None, None, 0.125), "causal must be a bool, not float"),  # FlashAttention-3's order for packed sequences
        ((0.0, None, 128), "causal must be a bool"),
        ((0.0, None, (5, 0)), "causal must be a bool, not tuple"),
        ((0.0, None, False, True), "window_size must be a pair"),
        ((0.0, None, False, (True, False)), "left bound must be an int, not bool"),
        ((0.0, None, False, (-1, -1), True), "softcap must be a number, not bool"),
        ((0.0, None, False, (-1, -1), torch.ones(2)), "softcap must be a number"),  # ALiBi's place before version 2.6
        ((0.0, None, False, (-1, -1), None, True), "alibi_slopes must be a tensor"),
        ((0.0, None, False, (-1, -1), 0.0, None, 30.0), "deterministic must be a bool"),
        ((0.0, None, False, (-1, -1), 0.0, None, False, torch.ones(2, 3)), "return_attn_probs must be a bool"),
    ],
)
def test_misplaced_argument(tail, message):
    for name in set(flash_attn.__all__) - {"flash_attn_with_kvcache"}:
        with pytest.raises(TypeError, match=message):
            getattr(flash_attn, name)(*operands(name), *tail)


@pytest.mark.parametrize(
    "options",
    [
        {"softmax_scale": True},
        {"causal": 0.125},
        {"softcap": True},
        {"rotary_interleaved": 30.0},
        {"alibi_slopes": True},
        {"num_splits": True},
        {"cache_seqlens": True},
        {"return_softmax_lse": 4},
    ],
    ids=str,
)
def test_misplaced_argument_leaves_the_cache_alone(options):
    (q, k, v), cache = operands("flash_attn_with_kvcache"), randn(2, 2, 32, 2, 64).zero_()
    with pytest.raises(TypeError, match=next(iter(options))):
        flash_attn.flash_attn_with_kvcache(q, *cache, k, v, **{"cache_seqlens": 0} | options)
    assert not cache.any()


@pytest.mark.parametrize(
    ("tail", "options", "name"),
    [
        ((None, True), {}, "dropout_p"),
        ((None, 0.0, 0.125), {}, "is_causal"),
        ((0.1,), {}, "attn_mask"),
        ((), {"scale": True}, "scale"),
        ((), {"enable_gqa": 4}, "enable_gqa"),
    ],
)
def test_misplaced_argument_in_sdpa(tail, options, name):
    with pytest.raises(TypeError, match=f"{name} must be"):
        scaled_dot_product_attention(*operands("flash_attn_func"), *tail, **options)


@pytest.mark.usefixtures("_forget_compiled_functions")
@pytest.mark.parametrize("longest", [torch.tensor(12), np.int64(12)], ids=["tensor", "numpy"])
@pytest.mark.parametrize("name", VARLEN)
def test_longest_length_does_not_break_tracing(name, longest):
    function = getattr(flash_attn, name)
    actual = compiled(function)(*operands(name, longest))
    torch.testing.assert_close(actual, function(*operands(name)), atol=2e-3, rtol=2e-3)


@pytest.mark.usefixtures("_forget_compiled_functions")
def test_options_trace():
    arguments = operands("flash_attn_func")
    actual = compiled(flash_attn.flash_attn_func)(*arguments, **OPTIONS)
    assert torch.equal(actual, flash_attn.flash_attn_func(*arguments, **OPTIONS))


def test_record_needs_a_length_that_can_be_read():
    arguments = operands("flash_attn_varlen_func", torch.tensor(12, device="meta"))
    with pytest.raises(ValueError, match="max_seqlen sizes the record"):
        flash_attn.flash_attn_varlen_func(*arguments, 0.5, return_attn_probs=True)


@pytest.mark.gpu
def test_longest_length_does_not_break_graph_capture():
    arguments = operands("flash_attn_varlen_func", indices([12])[0])
    expected = flash_attn.flash_attn_varlen_func(*operands("flash_attn_varlen_func", None))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = flash_attn.flash_attn_varlen_func(*arguments)
    graph.replay()
    assert torch.equal(actual, expected)
