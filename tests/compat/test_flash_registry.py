"""Octile under PyTorch's flash-attention operators, between activating and restoring."""

import inspect

import pytest
import torch
from support.oracle import naive_attention
from support.tensors import indices, randn
from support.tracing import describe
from torch.nn import attention as registry
from torch.nn.attention import varlen

import octile
from octile.compat.sdpa import register

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
flash = torch.ops.aten._scaled_dot_product_flash_attention


@pytest.fixture
def calls():
    register()
    registry.activate_flash_attention_impl("octile")
    with octile.trace() as calls:
        yield calls
    registry.restore_flash_attention_impl()


def assert_close(actual, expected):
    torch.testing.assert_close(actual.double(), expected, atol=5e-3, rtol=5e-3)


def is_overridden():
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::_flash_attention_forward", "CPU")


def test_only_activating_changes_anything():
    register()
    assert "octile" in registry.list_flash_attention_impls()
    assert not is_overridden()
    registry.activate_flash_attention_impl("octile")
    assert is_overridden()
    registry.restore_flash_attention_impl()
    assert not is_overridden()


def test_operator_gives_what_its_meta_function_promises(calls):
    q, (k, v) = randn(2, 30, 4, 64).transpose(1, 2), randn(2, 2, 2, 48, 64)
    out, lse, *_ = flash(q, k, v, is_causal=True, scale=0.2)
    expected = naive_attention(q, k, v, layout="bhsd", causal=True, scale=0.2)
    assert_close(out, expected.out)
    assert_close(lse, expected.lse)
    promised = flash(*(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in (q, k, v)))
    assert describe([out.to("meta"), lse.to("meta")]) == describe(promised[:2])
    assert len(calls) == 1


def test_varlen_attn(calls):
    q, (k, v), starts = randn(50, 4, 64), randn(2, 80, 4, 64), (indices([0, 20, 50]), indices([0, 32, 80]))
    out, lse = varlen.varlen_attn(q, k, v, *starts, 30, 48, window_size=(9, 0), return_aux=varlen.AuxRequest(lse=True))
    q_seqs, k_seqs = map(octile.Sequences, starts)
    expected = naive_attention(q, k, v, q_seqs=q_seqs, k_seqs=k_seqs, window=(9, 0))
    assert_close(out, expected.out)
    assert_close(lse, expected.lse)
    assert len(calls) == 1


@pytest.mark.skipif("block_table" not in inspect.signature(varlen.varlen_attn).parameters, reason="a later PyTorch's")
def test_varlen_attn_over_blocks_into_out(calls):
    q, (k, v), starts, used = randn(50, 4, 64), randn(2, 2, 256, 4, 64), indices([0, 20, 50]), indices([32, 48])
    out = torch.empty_like(q)
    varlen.varlen_attn_out(out, q, k, v, starts, None, 30, 48, seqused_k=used, block_table=indices([[1], [0]]))
    seqs = {"q_seqs": octile.Sequences(starts), "k_seqs": octile.Sequences(indices([0, 256, 512]), used)}
    assert_close(out, naive_attention(q, k.flip(0).flatten(0, 1), v.flip(0).flatten(0, 1), **seqs).out)
    assert len(calls) == 1


@pytest.mark.gpu
def test_pytorchs_sdpa_runs_octile(calls):
    qkv = randn(3, 2, 4, 48, 64)
    with registry.sdpa_kernel(registry.SDPBackend.FLASH_ATTENTION):
        out = torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=True)
    assert_close(out, naive_attention(*qkv, layout="bhsd", causal=True).out)
    assert len(calls) == 1


@pytest.mark.usefixtures("calls")
def test_weights_are_refused():
    q = randn(2, 4, 48, 64)
    with pytest.raises(ValueError, match="return_debug_mask"):
        flash(q, q, q, return_debug_mask=True)
