"""Wrong starts and lengths raise where they can be checked, and elsewhere never lead outside the tensors."""

import pytest
import torch
from support.attention import batched_qkv, check_attention, guarded_outputs, packed_qkv, sequences
from support.features import guarded_record, packed_call, random_bias
from support.guards import amid_poison, is_poison

import octile

ROWS = 150
INT32_MAX = 2**31 - 1

# Each case keeps to a form of call that other tests compile: (packed, good sequences, bad ones).
PACKED = True, {"starts": [0, 70, ROWS]}
GAPS = True, {"starts": [0, 70, ROWS], "lengths": [60, 60]}
WIDE_GAPS = True, {**GAPS[1], "dtype": torch.int64}
PADDED = False, {"starts": [0, 5], "lengths": [ROWS, 60]}
CASES = {
    "negative start": (*PACKED, {"starts": [-40, 70, ROWS]}),
    "decreasing starts": (*PACKED, {"starts": [0, 140, 30]}),
    "end one past the tensor": (*PACKED, {"starts": [0, 70, ROWS + 1]}),
    "extreme starts": (*PACKED, {"starts": [-INT32_MAX, INT32_MAX, -INT32_MAX]}),
    "negative length": (*GAPS, {"lengths": [-5, 60]}),
    "length past the tensor": (*GAPS, {"lengths": [60, 81]}),
    "start plus length overflows": (*GAPS, {"lengths": [60, INT32_MAX]}),
    "start beyond 32 bits": (*WIDE_GAPS, {"starts": [0, 2**32 + 70, 2**40]}),
    "length beyond 32 bits": (*WIDE_GAPS, {"lengths": [60, 2**32 + 9]}),
    "length overflows 64 bits": (*WIDE_GAPS, {"lengths": [60, 2**63 - 1]}),
    "batched negative start": (*PADDED, {"starts": [-9, 5]}),
    "batched start past the end": (*PADDED, {"starts": [0, ROWS + 1]}),
    "batched negative length": (*PADDED, {"lengths": [ROWS, -1]}),
    "batched length past the end": (*PADDED, {"lengths": [ROWS, ROWS - 4]}),
    "batched extremes": (*PADDED, {"starts": [-INT32_MAX, INT32_MAX], "lengths": [-INT32_MAX, INT32_MAX]}),
}


@pytest.fixture(params=["q_seqs", "k_seqs"])
def culprit(request):
    return request.param


def bad_arguments(case, culprit):
    packed, good, mistake = CASES[case]
    qkv = packed_qkv(ROWS, ROWS) if packed else batched_qkv(ROWS, ROWS, batch=2)
    options = {"q_seqs": sequences(**good), "k_seqs": sequences(**good), culprit: sequences(**good | mistake)}
    return [amid_poison(x) for x in qkv], {**options, "causal": True}


@pytest.fixture(params=CASES)
def bad_call(request, culprit):
    return bad_arguments(request.param, culprit)


@pytest.mark.usefixtures("_checked")
def test_checked_values_raise_before_anything_is_written(backend, bad_call, culprit):
    (q, k, v), options = bad_call
    out, lse = (guarded.tensor for guarded in guarded_outputs(q, v))
    with pytest.raises(ValueError, match=culprit):
        octile.attention(q, k, v, out=out, lse_out=lse, backend=backend, **options)
    assert is_poison(out).all()
    assert is_poison(lse).all()


def test_checking_lets_good_values_through(backend, monkeypatch):
    monkeypatch.setenv("OCTILE_CHECK", "1")
    seqs = sequences([0, 0, 70, ROWS, ROWS], [0, 70, 80, 0])
    check_attention(*packed_qkv(ROWS, ROWS), backend, q_seqs=seqs, causal=True)


def assert_stays_inside(q, k, v, backend, **options):
    out, lse = guarded_outputs(q, v)
    octile.attention(q, k, v, out=out.tensor, lse_out=lse.tensor, backend=backend, **options)
    out.assert_guards_intact()
    lse.assert_guards_intact()
    assert (out.tensor.isfinite() | is_poison(out.tensor)).all(), "NaN was read from outside the inputs"


def assert_bias_and_record_stay_inside(qkv, backend, shape, **options):
    assert_stays_inside(*qkv, backend, bias=amid_poison(random_bias(*shape)), **options)
    record = guarded_record(*shape)
    assert_stays_inside(*qkv, backend, dropout=octile.Dropout(0.3, 7, record=record.tensor), **options)
    record.assert_guards_intact()


@pytest.mark.usefixtures("_unchecked")
def test_unchecked_values_stay_inside_the_tensors(gpu_backend, bad_call):
    qkv, options = bad_call
    assert_stays_inside(*qkv, gpu_backend, **options)


@pytest.mark.usefixtures("_unchecked")
@pytest.mark.parametrize("case", [name for name, case in CASES.items() if case[:2] in (PACKED, PADDED)])
def test_unchecked_values_stay_inside_a_bias_and_a_record(gpu_backend, case, culprit):
    qkv, options = bad_arguments(case, culprit)
    shape = (2, ROWS, 80) if qkv[0].ndim == 3 else (2, 2, ROWS, ROWS)
    assert_bias_and_record_stay_inside(qkv, gpu_backend, shape, window=(100, 0), **options)


@pytest.mark.usefixtures("_checked")
@pytest.mark.parametrize("name", ["bias", "record"])
def test_too_few_packed_columns_raise_where_checked(backend, name):
    qkv, options, (*rows, columns) = packed_call()
    if name == "bias":
        options["bias"] = random_bias(*rows, columns - 1)
    else:
        options["dropout"] = octile.Dropout(0.3, 7, record=guarded_record(*rows, columns - 1).tensor)
    with pytest.raises(ValueError, match=rf"{name}.*{columns}"):
        octile.attention(*qkv, backend=backend, **options)


@pytest.mark.usefixtures("_unchecked")
def test_too_few_packed_columns_stay_in_bounds_elsewhere(gpu_backend):
    qkv, options, _ = packed_call()
    options["q_seqs"].starts[:] = torch.tensor([0, 1, 200, 200, 200, 200])  # the last row has the most keys
    assert_bias_and_record_stay_inside(qkv, gpu_backend, (2, 200, 16), **options)
