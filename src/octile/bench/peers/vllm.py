"""vLLM's FlashAttention-3, CUTLASS, DeepGEMM, Marlin and Machete, called as its own layers call them.

Importing this module does not import vLLM.
"""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from octile import Quantized, Quantized4
from octile.bench.harness import attention, gemm, steps
from octile.bench.harness.numerics import Scaling
from octile.bench.harness.suite import Contender, Peer

FP8 = torch.float8_e4m3fn
FP8_TOLERANCE = 0.15  # it rounds the probabilities to e4m3, which gives about 0.05, and its sums are short of fp32

_MARLIN_UTILITIES = "vllm.model_executor.layers.quantization.utils.marlin_utils"
_VERSION = 3
_DESCALES = "q_descale", "k_descale", "v_descale"
_SCHEDULES = "FA3", "FA3 ahead"  # it schedules itself, or is given metadata that was made beforehand


def _why_not_imported(error: ImportError) -> str:
    return "vLLM is not installed" if error.name == "vllm" else f"vLLM cannot be imported: {error}"


def imported(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise RuntimeError(_why_not_imported(error)) from error


def _interface() -> ModuleType:
    return importlib.import_module("vllm.vllm_flash_attn")


@functools.cache
def obstacle() -> str | None:
    """Return why FlashAttention-3 cannot run here, if it cannot."""
    try:
        interface = _interface()
    except ImportError as error:
        return _why_not_imported(error)
    if interface.is_fa_version_supported(_VERSION):
        return None
    return f"vLLM says: {interface.fa_version_unsupported_reason(_VERSION)}"


def _require_flash_attention_3() -> None:
    if reason := obstacle():
        raise RuntimeError(reason)


def as_fp8(x: torch.Tensor) -> torch.Tensor:
    """Return the fp32 values that the peer holds in fp8. Its scales are 1, which is vLLM's default."""
    return x.to(FP8).float()


def flash_attention_3(inputs: steps.Inputs, dtype: torch.dtype) -> list[dict[str, Contender]]:
    """Return, for each table, the call that schedules itself and the call whose schedule was made ahead of time."""
    interface, step = _interface(), inputs.step
    q = inputs.q.to(dtype)
    k, v = inputs.kv.to(dtype).chunk(2, -1)  # vLLM's default order, "NHD"
    shared = {
        "cu_seqlens_q": inputs.starts,
        "max_seqlen_q": step.most_queries,
        "max_seqlen_k": step.most_keys,
        "causal": True,
        "window_size": step.band or (-1, -1),
        "num_splits": 0,  # its own heuristic, with no upper bound
    }
    schedule = interface.get_scheduler_metadata(  # vLLM makes one for each step, and all layers use it
        batch_size=len(step.requests),
        num_heads_q=step.heads,
        num_heads_kv=step.kv_heads,
        headdim=step.dim,
        cache_seqlens=inputs.lengths,
        qkv_dtype=dtype,
        page_size=step.page_size,
        **shared,
    )
    ones = torch.ones((), dtype=torch.float32, device=q.device).expand(len(step.requests), step.kv_heads)
    descales = dict.fromkeys(_DESCALES, ones) if dtype == FP8 else {}
    attend = functools.partial(
        interface.flash_attn_varlen_func, q, k, v, seqused_k=inputs.lengths, fa_version=_VERSION, **shared, **descales
    )
    calls = {  # each has an output of its own, so that neither passes its check on the other's result
        name: functools.partial(attend, scheduler_metadata=metadata, out=torch.zeros_like(inputs.q))
        for name, metadata in zip(_SCHEDULES, (None, schedule), strict=True)
    }
    return [
        {name: functools.partial(call, block_table=table) for name, call in calls.items()} for table in inputs.tables
    ]


def paged_peers(step: steps.Step, quantized: bool, device: torch.device) -> dict[str, Callable[[], Peer]]:
    """Return FlashAttention-3 under both schedules, over random pages that the two share."""

    @functools.cache
    def peers() -> dict[str, Peer]:
        _require_flash_attention_3()
        inputs = steps.random_inputs(step, device)
        (calls,) = flash_attention_3(inputs, FP8 if quantized else steps.DTYPE)
        rounding = as_fp8 if quantized else torch.Tensor.float
        check = steps.sampled_check(inputs, rounding, rounding)
        return {name: Peer(call, check, FP8_TOLERANCE if quantized else None) for name, call in calls.items()}

    return {name: functools.partial(lambda name: peers()[name], name) for name in _SCHEDULES}


def _packed_call(inputs: attention.Inputs, *qkv: torch.Tensor, **descales: torch.Tensor) -> Contender:
    """vLLM's build has no entry point for a dense batch, so equal lengths are packed too."""
    _require_flash_attention_3()
    longest, out = max(inputs.shape.lengths), torch.zeros_like(inputs.q)
    return functools.partial(
        _interface().flash_attn_varlen_func,
        *(tensor.flatten(end_dim=-3) for tensor in qkv),
        max_seqlen_q=longest,
        cu_seqlens_q=inputs.starts,
        max_seqlen_k=longest,
        cu_seqlens_k=inputs.starts,
        causal=inputs.shape.causal,
        out=out.flatten(end_dim=-3),
        fa_version=_VERSION,
        **descales,
    )


def _in_16_bits(inputs: attention.Inputs) -> Peer:
    return Peer(_packed_call(inputs, inputs.q, inputs.k, inputs.v))


def _in_fp8(scaling: Scaling, inputs: attention.Inputs) -> Peer:
    operands = [scaling.quantize(tensor) for tensor in (inputs.q, inputs.k, inputs.v)]
    each_head = len(inputs.shape.lengths), inputs.shape.kv_heads
    scales = (scale_of(operand).view(1, -1).expand(each_head) for operand in operands)
    call = _packed_call(inputs, *(operand.data for operand in operands), **dict(zip(_DESCALES, scales, strict=True)))
    return Peer(call, functools.partial(attention.dequantized_error, inputs, operands), FP8_TOLERANCE)


def scale_of(operand: gemm.Operand) -> torch.Tensor:
    assert isinstance(operand, Quantized)
    assert isinstance(operand.scale, torch.Tensor)
    return operand.scale


def column_major(matrix: torch.Tensor) -> torch.Tensor:
    return matrix.mT.contiguous().mT


def _cutlass(inputs: gemm.Inputs) -> Peer:
    scaled_mm, (a, b) = imported("vllm._custom_ops").cutlass_scaled_mm, gemm.in_8_bits(inputs)
    scales = (column_major(scale_of(operand)) if inputs.recipe.blocks else scale_of(operand) for operand in (a, b))
    fast = a.dtype == FP8 and not inputs.recipe.blocks  # it has no other way to sum fp8 with row and column scales
    call = functools.partial(scaled_mm, a.data, b.data, *scales, torch.bfloat16)
    return Peer(call, tolerance=gemm.TOLERANCES["fast"] if fast else None)


def _deep_gemm(inputs: gemm.Inputs) -> Peer:
    multiply, weights = imported("vllm.utils.deep_gemm").fp8_gemm_nt, gemm.in_8_bits(inputs)[1].T
    a = inputs.a.data, column_major(scale_of(inputs.a))  # or it would transpose them in a kernel of its own
    b = weights.data, scale_of(weights)
    out = torch.zeros(inputs.a.shape[0], weights.shape[0], dtype=torch.bfloat16, device=weights.device)

    def call() -> torch.Tensor:
        multiply(a, b, out, is_deep_gemm_e8m0_used=False)  # our scales are not powers of two
        return out

    return Peer(call)


def _as_gptq(inputs: gemm.Inputs) -> tuple[torch.Tensor, torch.Tensor, Any]:
    """Return symmetric int4 as column-major int32 `[K / 8, N]`, its scales `[K / group, N]`, and vLLM's type for it."""
    assert isinstance(inputs.b, Quantized4)
    kind = imported("vllm.scalar_type").scalar_types.uint4b8
    codes, scale, *_ = inputs.b.unpack()
    return codes.view(torch.int32).T, scale.T.contiguous(), kind


def _marlin(inputs: gemm.Inputs) -> Peer:
    operators, utilities = imported("vllm._custom_ops"), imported(_MARLIN_UTILITIES)
    (words, scale, kind), (k, n) = _as_gptq(inputs), inputs.b.shape
    nothing = words.new_empty(0)  # for the zero points, and for the order of K
    call = functools.partial(
        utilities.apply_gptq_marlin_linear,
        inputs.a,
        operators.gptq_marlin_repack(words.contiguous(), nothing, k, n, kind.size_bits),
        utilities.marlin_permute_scales(scale, k, n, k // len(scale)),
        weight_zp=nothing,
        g_idx=nothing,
        g_idx_sort_indices=nothing,
        workspace=utilities.marlin_make_workspace_new(words.device),
        wtype=kind,
        output_size_per_partition=n,
        input_size_per_partition=k,
        is_k_full=True,
    )
    return Peer(call)


def _machete(inputs: gemm.Inputs) -> Peer:
    operators, (words, scale, kind) = imported("vllm._custom_ops"), _as_gptq(inputs)
    weight = operators.machete_prepack_B(words, inputs.a.dtype, kind, scale.dtype)
    options = {"b_group_scales": scale, "b_group_size": inputs.b.shape[0] // len(scale)}
    return Peer(functools.partial(operators.machete_mm, inputs.a, weight, kind, **options))


FA3: attention.OptionalPeers = {"FA3": _in_16_bits}
FA3_FP8_PER_TENSOR: attention.OptionalPeers = {"FA3 fp8": functools.partial(_in_fp8, Scaling(FP8, "tensor"))}
FA3_FP8_PER_HEAD: attention.OptionalPeers = {"FA3 fp8": functools.partial(_in_fp8, Scaling(FP8, "head"))}
CUTLASS: gemm.OptionalPeers = {"CUTLASS": _cutlass}
DEEP_GEMM: gemm.OptionalPeers = {"DeepGEMM": _deep_gemm}
MARLIN_AND_MACHETE: gemm.OptionalPeers = {"Marlin": _marlin, "Machete": _machete}
