"""vLLM's FlashAttention-3, called as vLLM's own attention back end calls it. Importing this does not import vLLM."""

import functools
import importlib
from types import ModuleType

import torch

from octile.bench.harness.steps import Inputs
from octile.bench.harness.suite import Contender

FP8 = torch.float8_e4m3fn
FP8_TOLERANCE = 0.15  # it rounds the probabilities to e4m3, which gives about 0.05, and its sums are short of fp32

_VERSION = 3


def _interface() -> ModuleType:
    return importlib.import_module("vllm.vllm_flash_attn")


@functools.cache
def obstacle() -> str | None:
    """Return why FlashAttention-3 cannot run here, if it cannot."""
    try:
        interface = _interface()
    except ImportError as error:
        return "vLLM is not installed" if error.name == "vllm" else f"vLLM cannot be imported: {error}"
    if interface.is_fa_version_supported(_VERSION):
        return None
    return f"vLLM says: {interface.fa_version_unsupported_reason(_VERSION)}"


def as_fp8(x: torch.Tensor) -> torch.Tensor:
    """Return the fp32 values that the peer holds in fp8. Its scales are 1, which is vLLM's default."""
    return x.to(FP8).float()


def flash_attention_3(inputs: Inputs, dtype: torch.dtype) -> list[dict[str, Contender]]:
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
    descales = dict.fromkeys(("q_descale", "k_descale", "v_descale"), ones) if dtype == FP8 else {}
    attend = functools.partial(
        interface.flash_attn_varlen_func, q, k, v, seqused_k=inputs.lengths, fa_version=_VERSION, **shared, **descales
    )
    calls = {  # each has an output of its own, so that neither passes its check on the other's result
        name: functools.partial(attend, scheduler_metadata=metadata, out=torch.zeros_like(inputs.q))
        for name, metadata in {"FA3": None, "FA3 ahead": schedule}.items()
    }
    return [
        {name: functools.partial(call, block_table=table) for name, call in calls.items()} for table in inputs.tables
    ]
