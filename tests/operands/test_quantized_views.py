"""A Quantized's views copy nothing, and mean what the same views of its real values mean."""

import itertools

import pytest
import torch

from octile import Quantized

SHAPE = (2, 8, 192)
SCALES = {
    "float": (None, None),
    "tensor": ((), None),
    "batch": ((2, 1, 1), None),
    "row": ((8, 1), None),
    "column": ((192,), None),
    "value": (SHAPE, None),
    "groups": ((2, 8, 6), (1, 32)),
    "shared groups": ((8, 3), (1, 64)),
}
VIEWS = {
    "transpose": lambda x: [x.T if isinstance(x, Quantized) else x.mT],
    "unflatten batch": lambda x: [x.unflatten(0, (1, 2))],
    "unflatten rows": lambda x: [x.unflatten(1, (2, -1))],
    "unflatten columns": lambda x: [x.unflatten(-1, (3, 64)), x.unflatten(2, (3, 4, 16))],
    "split rows": lambda x: x.split(3, dim=1),
    "split columns": lambda x: x.split([64, 0, 128], dim=-1),
    "unbind batch": lambda x: x.unbind(),
    "unbind rows": lambda x: x.unbind(-2),
    "index": lambda x: [x[1], x[-1, 2:], x[:, -3:], x[:, 1:99:3], x[..., 64:150], x[..., 70], x[:, 5:2], x[...]],
}


def quantized(shape, scale_shape, block=None):
    scale = 0.25 if scale_shape is None else torch.rand(scale_shape) + 0.5
    return Quantized(torch.randint(-128, 128, shape, dtype=torch.int8), scale, block)


def storage(tensor):
    return tensor.untyped_storage().data_ptr()


def assert_views_match(whole, take):
    for view, expected in zip(take(whole), take(whole.dequantize()), strict=True):
        assert torch.equal(view.dequantize(), expected)
        assert storage(view.data) == storage(whole.data)
        assert isinstance(whole.scale, float) or storage(view.scale) == storage(whole.scale)


def test_dequantize_spreads_each_blocks_scale_and_cuts_the_last_short():
    x = Quantized(torch.ones(3, 5, dtype=torch.int8), torch.tensor([[1.0, 2.0], [3.0, 4.0]]), block=(2, 3))
    assert x.dequantize().tolist() == [[1, 1, 1, 2, 2], [1, 1, 1, 2, 2], [3, 3, 3, 4, 4]]


def test_dequantize_rounds_once():
    x = Quantized(torch.tensor([57344.0]).to(torch.float8_e5m2), torch.tensor(1e-8))  # the scale is 0 in fp16
    assert x.dequantize(torch.float16) == torch.tensor(57344e-8, dtype=torch.float16)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("scale", SCALES)
def test_views_keep_the_scale_in_step(scale, view):
    assert_views_match(quantized(SHAPE, *SCALES[scale]), VIEWS[view])


def test_a_fused_projection_unflattens_to_a_scale_for_each_token_and_head():
    qkv = quantized((5, 3 * 4 * 64), (5, 12), block=(1, 64)).unflatten(-1, (3, 4, 64))
    assert (qkv.scale.shape, qkv.block) == ((5, 3, 4, 1), None)
    assert [(x.shape, x.scale.shape) for x in qkv.unbind(1)] == [((5, 4, 64), (5, 4, 1))] * 3


def test_weight_blocks_survive_views():
    weights = quantized((512, 200), (4, 4), block=(128, 64))
    assert [x.block for x in (weights.T, weights[128:256], weights.unflatten(0, (2, 256)))] == [
        (64, 128),
        (128, 64),
        (128, 64),
    ]
    assert_views_match(weights, lambda x: [x.T, *x.split([128, 384]), *x.unflatten(0, (2, 256)).unbind(), x[130:140]])


def test_every_slice_of_blocks_is_right_or_refused():
    whole = quantized((10, 2), (3, 1), block=(4, 2))
    for start, stop, step in itertools.product(range(-11, 12), range(-11, 12), (1, 3)):
        span = slice(start, stop, step)
        rows = range(10)[span]
        if len({row // 4 for row in rows}) <= 1 or (step == 1 and rows.start % 4 == 0):
            assert torch.equal(whole[span].dequantize(), whole.dequantize()[span])
        else:
            with pytest.raises(ValueError, match="cuts across the scale's blocks of 4 on axis 0"):
                whole[span]


@pytest.mark.parametrize(
    ("take", "error", "message"),
    [
        (lambda x: x.split(6), ValueError, "start at a multiple of 4"),
        (lambda x: x.unflatten(1, (4, 48)), ValueError, r"sizes \[4, 48\] cut across the scale's blocks of 32"),
        (lambda x: x.unflatten(1, (6, 32)), ValueError, "blocks must lie in the last two"),
        (lambda x: x[0], ValueError, "blocks must lie in the last two of at least two axes"),
        (lambda x: x.unbind(2), ValueError, r"dim is 2, but must name an axis of the data's shape \[12, 192\]"),
        (lambda x: x[torch.tensor([0])], TypeError, "indexed by ints, slices and ..., not by Tensor"),
        (lambda x: x[0, 0, 0], IndexError, "at most 2 axes"),
    ],
)
def test_views_that_no_scale_can_follow_are_refused(take, error, message):
    with pytest.raises(error, match=message):
        take(quantized((12, 192), (3, 6), block=(4, 32)))


@pytest.mark.parametrize("built", ["inside", "outside"])
def test_views_compile_for_any_number_of_tokens(built):
    def keys(qkv):
        qkv = Quantized(*qkv, block=(1, 32)) if built == "inside" else qkv
        return qkv[1:].unflatten(1, (3, 2, 32)).unbind(1)[1].T.dequantize()

    torch.compiler.reset()
    fast = torch.compile(keys, fullgraph=True, dynamic=True, backend="eager")
    for tokens, stance in ((7, "default"), (11, "fail_on_recompile")):
        qkv = quantized((tokens, 192), (tokens, 6), block=(1, 32))
        argument = (qkv.data, qkv.scale) if built == "inside" else qkv
        with torch.compiler.set_stance(stance):
            assert torch.equal(fast(argument), keys(argument))
