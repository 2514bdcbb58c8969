"""vLLM's CPU platform with none of its C++, so that the CUDA wheel runs a whole engine with no GPU."""

from types import SimpleNamespace
from unittest.mock import patch

import torch
from cache_writer import concat_and_cache_mla
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.registry import AttentionBackendEnum


def _topk_softmax(weights, experts, places, logits, renormalize, *others):
    """The router of vLLM 0.26, which has it only in CUDA. It writes its first two arguments."""
    best = logits.float().softmax(-1).topk(experts.shape[1])
    weights.copy_(best.values / best.values.sum(-1, keepdim=True) if renormalize else best.values)
    experts.copy_(best.indices)


class NoGpuPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        torch.ops._moe_C.topk_softmax = _topk_softmax
        torch.ops._C_cache_ops.concat_and_cache_mla = concat_and_cache_mla
        for name in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"):
            setattr(torch.ops._C, name, None)  # layers look these up, and do not call them

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """Check the user's choice as the CUDA platform does. The CPU's would ignore it."""
        from vllm.v1.sample.ops import topk_topp_sampler

        # The interpreter cannot run that kernel. Every rank's process comes here before it samples.
        topk_topp_sampler.HAS_TRITON = False
        chosen = selected_backend or AttentionBackendEnum.CUSTOM
        backend, asked = chosen.get_class(), attn_selector_config._asdict()
        if reasons := backend.validate_configuration(device_capability=DeviceCapability(9, 0), **asked):
            raise ValueError(f"{chosen} refuses this configuration: {reasons}")
        if attn_selector_config.use_mla:
            from vllm.model_executor.layers.attention import mla_attention

            # Each layer makes an object for vLLM's own prefill kernels, which Octile never calls.
            mla_attention.get_mla_prefill_backend = lambda config: SimpleNamespace
        return ".".join(backend.full_cls_name())

    @classmethod
    def check_and_update_config(cls, vllm_config):
        from vllm.config import ModelConfig

        vllm_config.compilation_config.custom_ops = ["none"]
        for warm_up in ("enable_cutedsl_warmup", "enable_jit_warmup"):
            if hasattr(vllm_config.kernel_config, warm_up):
                setattr(vllm_config.kernel_config, warm_up, False)
        # The CPU platform would deny MLA chunked prefill and prefix caching, which its own kernels lack.
        with patch.object(ModelConfig, "use_mla", False):
            super().check_and_update_config(vllm_config)
