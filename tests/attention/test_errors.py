"""A wrong call raises before anything is launched or written, and the message names the argument."""

import pytest
import torch
from support.attention import batched_qkv, guarded_outputs, packed_qkv, sequences
from support.guards import is_poison
from support.refusals import assert_refused
from support.tensors import indices, randn

import octile


def assert_attention_refused(qkv, changes, mentions, **options):
    q, k, v = qkv
    out, lse = (guarded.tensor for guarded in guarded_outputs(q, v))
    good = {"q": q, "k": k, "v": v, **options}
    if "out_dtype" not in changes:
        assert_refused(octile.attention, good | {"out": out, "lse_out": lse} | changes, *mentions)
    assert_refused(octile.attention, good | changes, *mentions)
    assert is_poison(out).all()
    assert is_poison(lse).all()


def all_three(tensor):
    return dict.fromkeys("qkv", tensor)


# What to change in a good call with q [4, 5, 6, 64] and k, v [4, 7, 6, 64], then what the message must mention.
BATCHED_MISTAKES = {
    "q is no tensor": (lambda: {"q": [[1.0]]}, "q", "list"),
    "v is missing": (lambda: {"v": None}, "v"),
    "q is 2-D": (lambda: {"q": randn(5, 64)}, "q"),
    "k is 5-D": (lambda: {"k": randn(1, 4, 7, 6, 64)}, "k"),
    "k and v are packed": (lambda: {"k": randn(7, 6, 64), "v": randn(7, 6, 64)}, "k"),
    "k has another head size": (lambda: {"k": randn(4, 7, 6, 32)}, "k", "32", "64"),
    "v has another length": (lambda: {"v": randn(4, 8, 6, 64)}, "v", "7", "8"),
    "v has other heads than k": (lambda: {"v": randn(4, 7, 3, 64)}, "v", "3", "6"),
    "v has another batch than k": (lambda: {"v": randn(2, 7, 6, 64)}, "v", "2", "4"),
    "heads do not divide": (lambda: dict.fromkeys("kv", randn(4, 7, 4, 64)), "k", "4", "6"),
    "more heads than q": (lambda: dict.fromkeys("kv", randn(4, 7, 12, 64)), "k", "12", "6"),
    "no heads": (lambda: dict.fromkeys("kv", randn(4, 7, 0, 64)), "k", "0"),
    "batch does not divide": (lambda: dict.fromkeys("kv", randn(3, 7, 6, 64)), "k", "3", "4"),
    "head size too large": (lambda: {"q": randn(4, 5, 6, 520), "k": randn(4, 7, 6, 520)}, "520", "512"),
    "head size zero": (lambda: {"q": randn(4, 5, 6, 0), "k": randn(4, 7, 6, 0)}, "q", "0"),
    "mixed dtypes": (lambda: {"v": randn(4, 7, 6, 64, dtype=torch.bfloat16)}, "v", "bfloat16", "float16"),
    "integers": (lambda: all_three(randn(4, 5, 6, 64, dtype=torch.int8)), "q", "int8"),
    "k on another device": (lambda: {"k": randn(4, 7, 6, 64).to("meta")}, "k", "meta"),
    "unknown layout": (lambda: {"layout": "sbhd"}, "layout", "sbhd", "bshd"),
    "unknown alignment": (lambda: {"align": "top_right"}, "align", "top_right", "top_left"),
    "unknown back end": (lambda: {"backend": "cudnn"}, "backend", "cudnn", "portable"),
    "window is one number": (lambda: {"window": 5}, "window"),
    "window has three bounds": (lambda: {"window": (1, 2, 3)}, "window"),
    "window is fractional": (lambda: {"window": (1.5, 0)}, "window"),
    "scale is text": (lambda: {"scale": "0.125"}, "scale"),
    "scale is NaN": (lambda: {"scale": torch.nan}, "scale"),
    "out is no tensor": (lambda: {"out": True}, "out"),
    "out has another shape": (lambda: {"out": randn(4, 6, 5, 64)}, "out"),
    "out holds integers": (lambda: {"out": randn(4, 5, 6, 64, dtype=torch.int32)}, "out", "int32"),
    "out on another device": (lambda: {"out": randn(4, 5, 6, 64).to("meta")}, "out", "meta"),
    "out overlaps itself": (lambda: {"out": randn(1, 5, 6, 64).expand(4, -1, -1, -1)}, "out"),
    "out_dtype is text": (lambda: {"out_dtype": "float16"}, "out_dtype"),
    "out_dtype is an integer": (lambda: {"out_dtype": torch.int8}, "out_dtype", "int8"),
    "out_dtype contradicts out": (lambda: {"out": randn(4, 5, 6, 64), "out_dtype": torch.float32}, "out_dtype", "out"),
    "lse_out is 16-bit": (lambda: {"lse_out": randn(4, 6, 5)}, "lse_out", "float32"),
    "lse_out is transposed": (lambda: {"lse_out": randn(4, 5, 6).float()}, "lse_out"),
    "lse_out overlaps itself": (lambda: {"lse_out": randn(6, 5).float().expand(4, -1, -1)}, "lse_out"),
    "q_seqs is a bare tensor": (lambda: {"q_seqs": indices([5] * 4)}, "q_seqs", "Sequences"),
    "too few lengths": (lambda: {"k_seqs": sequences(lengths=[7] * 3)}, "k_seqs", "3", "4"),
    "cumulative starts": (lambda: {"q_seqs": sequences([0] * 5)}, "q_seqs", "5", "4"),
    "lengths are 2-D": (lambda: {"k_seqs": sequences(lengths=[[7]] * 4)}, "k_seqs"),
    "lengths are floats": (lambda: {"k_seqs": sequences(lengths=[7] * 4, dtype=torch.float32)}, "k_seqs", "float32"),
    "lengths are a list": (lambda: {"k_seqs": octile.Sequences(lengths=[7] * 4)}, "lengths"),
    "lengths on another device": (lambda: {"k_seqs": octile.Sequences(None, indices([7] * 4).to("meta"))}, "k_seqs"),
    "bias is a number": (lambda: {"bias": 0.5}, "bias", "float"),
    "bias holds integers": (lambda: {"bias": randn(5, 7, dtype=torch.int32)}, "bias", "int32"),
    "bias is transposed": (lambda: {"bias": randn(7, 5)}, "bias", "5", "7"),
    "bias has columns to spare": (lambda: {"bias": randn(5, 8)}, "bias", "7", "8"),
    "bias has no axis for heads": (lambda: {"bias": randn(4, 5, 7)}, "bias", "4", "6"),
    "bias is 5-D": (lambda: {"bias": randn(1, 4, 6, 5, 7)}, "bias"),
    "bias on another device": (lambda: {"bias": randn(5, 7).to("meta")}, "bias", "meta"),
    "alibi is a flag": (lambda: {"alibi": True}, "alibi", "bool"),
    "a slope for each entry": (lambda: {"alibi": randn(4).float()}, "alibi", "4", "6"),
    "slopes for another batch": (lambda: {"alibi": randn(3, 6).float()}, "alibi", "3", "4"),
    "slopes are integers": (lambda: {"alibi": indices([1] * 6)}, "alibi", "int32"),
    "slopes on another device": (lambda: {"alibi": randn(6).float().to("meta")}, "alibi", "meta"),
    "softcap is text": (lambda: {"softcap": "30"}, "softcap", "str"),
    "softcap is negative": (lambda: {"softcap": -30.0}, "softcap", "30"),
    "softcap is NaN": (lambda: {"softcap": torch.nan}, "softcap", "nan"),
    "softcap is infinite": (lambda: {"softcap": torch.inf}, "softcap", "inf"),
    "sinks are a list": (lambda: {"sinks": [0.0] * 6}, "sinks", "list"),
    "too few sinks": (lambda: {"sinks": randn(3).float()}, "sinks", "3", "6"),
    "sinks are 2-D": (lambda: {"sinks": randn(4, 6).float()}, "sinks"),
    "sinks are integers": (lambda: {"sinks": indices([1] * 6)}, "sinks", "int32"),
    "sinks on another device": (lambda: {"sinks": randn(6).float().to("meta")}, "sinks", "meta"),
    "skip_short is negative": (lambda: {"skip_short": -1}, "skip_short"),
    "skip_short is fractional": (lambda: {"skip_short": 1.5}, "skip_short", "float"),
    "dropout is a number": (lambda: {"dropout": 0.1}, "dropout", "Dropout"),
    "variant is a function": (lambda: {"variant": torch.tanh}, "variant", "Variant"),
}

# An operand for that call, which may be refused as it is made or as it is used.
OPERAND_MISTAKES = {
    "p is 1": (lambda: octile.Dropout(1.0), "p"),
    "p is negative": (lambda: octile.Dropout(-0.1), "p"),
    "p is NaN": (lambda: octile.Dropout(torch.nan), "p"),
    "p is text": (lambda: octile.Dropout("0.1"), "p", "str"),
    "seed is fractional": (lambda: octile.Dropout(0.1, 1.5), "seed", "float"),
    "seed is too large": (lambda: octile.Dropout(0.1, 2**64), "seed"),
    "offset is too small": (lambda: octile.Dropout(0.1, 7, -(2**63) - 1), "offset"),
    "two seeds": (lambda: octile.Dropout(0.1, indices([1, 2])), "seed"),
    "offset is a float tensor": (lambda: octile.Dropout(0.1, 7, randn(1)), "offset", "float16"),
    "seed on another device": (lambda: octile.Dropout(0.1, indices([1]).to("meta")), "seed", "meta"),
    "record is a flag": (lambda: octile.Dropout(0.1, record=True), "record", "bool"),
    "record is signed": (lambda: octile.Dropout(0.1, record=randn(4, 6, 5, 7).char()), "record", "int8", "uint8"),
    "record would broadcast": (lambda: octile.Dropout(0.1, record=randn(1, 6, 5, 7).byte()), "record"),
    "record overlaps itself": (lambda: octile.Dropout(0.1, record=randn(7).byte().expand(4, 6, 5, 7)), "record"),
    "record on another device": (
        lambda: octile.Dropout(0.1, record=randn(4, 6, 5, 7).byte().to("meta")),
        "record",
        "meta",
    ),
    "score is plain Python": (lambda: octile.Variant(score=lambda s, *_: s), "score", "jit"),
    "mask is a tensor": (lambda: octile.Variant(mask=randn(5, 7) > 0), "mask", "jit"),
    "query is text": (lambda: octile.Variant(query="rotary"), "query"),
    "tensors hold a float": (lambda: octile.Variant(tensors=(0.5,)), "tensors", "float"),
    "tensors is one tensor": (lambda: octile.Variant(tensors=randn(3)), "tensors"),
}

# The same for q, k and v of [9, 2, 64] in two sequences.
PACKED_MISTAKES = {
    "no q_seqs": (lambda: {"q_seqs": None}, "q_seqs"),
    "lengths without starts": (lambda: {"q_seqs": sequences(lengths=[4, 5])}, "q_seqs", "starts"),
    "key lengths without starts": (lambda: {"k_seqs": sequences(lengths=[4, 5])}, "k_seqs", "starts"),
    "empty starts": (lambda: {"q_seqs": sequences([])}, "q_seqs"),
    "as many lengths as starts": (lambda: {"q_seqs": sequences([0, 4, 9], [4, 5, 0])}, "q_seqs", "lengths"),
    "another number of key sequences": (lambda: {"k_seqs": sequences([0, 9])}, "k_seqs"),
    "16-bit starts": (lambda: {"q_seqs": sequences([0, 4, 9], dtype=torch.int16)}, "q_seqs", "int16"),
    "lse_out is transposed": (lambda: {"lse_out": randn(9, 2).float()}, "lse_out"),
    "bias has a batch": (lambda: {"bias": randn(2, 2, 9, 5)}, "bias"),
    "bias has one sequence's rows": (lambda: {"bias": randn(2, 5, 5)}, "bias", "5", "9"),
    "slopes for three sequences": (lambda: {"alibi": randn(3, 2).float()}, "alibi", "3", "2"),
    "record has one head": (lambda: {"dropout": octile.Dropout(0.1, record=randn(1, 9, 5).byte())}, "record"),
}

# The same for a merge of two parts of [2, 5, 3, 64].
MERGE_MISTAKES = {
    "no parts": (lambda: {"outs": [], "lses": []}, "outs"),
    "a part is no tensor": (lambda: {"outs": [randn(2, 5, 3, 64), None]}, "outs"),
    "an LSE is missing": (lambda: {"lses": [randn(2, 3, 5).float()]}, "outs", "lses"),
    "parts of two shapes": (lambda: {"outs": [randn(2, 5, 3, 64), randn(2, 5, 3, 32)]}, "outs", "32", "64"),
    "parts of two dtypes": (lambda: {"outs": [randn(2, 5, 3, 64), randn(2, 5, 3, 64).float()]}, "outs", "float32"),
    "parts on two devices": (lambda: {"outs": [randn(2, 5, 3, 64), randn(2, 5, 3, 64).to("meta")]}, "outs", "meta"),
    "parts are 2-D": (lambda: {"outs": randn(2, 5, 64)}, "outs"),
    "LSEs are transposed": (lambda: {"lses": randn(2, 2, 5, 3).float()}, "lses"),
    "LSEs are 16-bit": (lambda: {"lses": randn(2, 2, 3, 5)}, "lses", "float32"),
    "unknown layout": (lambda: {"layout": "sbhd"}, "layout"),
    "unknown back end": (lambda: {"backend": "cudnn"}, "backend"),
    "out has another shape": (lambda: {"out": randn(2, 3, 5, 64)}, "out"),
    "out overlaps itself": (lambda: {"out": randn(5, 3, 64).expand(2, -1, -1, -1)}, "out"),
    "sinks are a list": (lambda: {"sinks": [0.0] * 3}, "sinks", "list"),
    "a sink for each row": (lambda: {"sinks": randn(5).float()}, "sinks", "5", "3"),
}


@pytest.mark.parametrize("mistake", BATCHED_MISTAKES)
def test_batched_mistake(mistake):
    changes, *mentions = BATCHED_MISTAKES[mistake]
    assert_attention_refused(batched_qkv(5, 7, batch=4, heads=6), changes(), mentions)


@pytest.mark.parametrize("mistake", OPERAND_MISTAKES)
def test_operand_mistake(mistake):
    make, *mentions = OPERAND_MISTAKES[mistake]

    def call():
        operand = make()
        octile.attention(*batched_qkv(5, 7, batch=4, heads=6), **{type(operand).__name__.lower(): operand})

    assert_refused(call, {}, *mentions)


@pytest.mark.parametrize("mistake", PACKED_MISTAKES)
def test_packed_mistake(mistake):
    changes, *mentions = PACKED_MISTAKES[mistake]
    assert_attention_refused(packed_qkv(9, 9), changes(), mentions, q_seqs=sequences([0, 4, 9]))


@pytest.mark.parametrize("mistake", MERGE_MISTAKES)
def test_merge_mistake(mistake):
    changes, *mentions = MERGE_MISTAKES[mistake]
    good = {"outs": randn(2, 2, 5, 3, 64), "lses": randn(2, 2, 3, 5).float()}
    assert_refused(octile.merge_attention, good | changes(), *mentions)


def test_out_dtype_is_named_beside_lse_out():
    changes = {"out_dtype": torch.int8, "lse_out": randn(1, 2, 5).float()}
    assert_attention_refused(batched_qkv(5, 7, batch=1, heads=2), changes, ["out_dtype", "int8"])


@pytest.mark.parametrize("named", [None, "reference"])
def test_too_many_tiles(named):
    """Each sequence may begin a tile in each head, however few tokens there are."""
    qkv = [randn(1, 2**15, 1)] * 3
    options = {"q_seqs": sequences([0] * 2**15 + [1]), "backend": named}
    assert_attention_refused(qkv, {}, ["q", "tiles", str(2**30)], **options)


def test_v_too_wide():
    assert_attention_refused(batched_qkv(5, 7, v_dim=513), {}, ["v", "513", "512"])


@pytest.mark.parametrize("shift", [0, 3], ids=["exactly", "partly"])
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_out_overlaps_an_input(name, shift):
    buffer = randn(1, 8, 2, 64)
    changes = {name: buffer[:, :5], "out": buffer[:, shift : shift + 5]}
    assert_attention_refused(batched_qkv(5, 5), changes, ["out", name])


def test_out_overlaps_the_bias():
    out = randn(1, 5, 2, 64)
    assert_attention_refused(batched_qkv(5, 64), {"bias": out.transpose(1, 2), "out": out}, ["out", "bias"])


@pytest.mark.gpu
def test_lengths_left_on_the_cpu():
    changes = {"k_seqs": octile.Sequences(lengths=torch.tensor([3]))}
    assert_attention_refused(batched_qkv(5, 7), changes, ["k_seqs", "cpu"])
