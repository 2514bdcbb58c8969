"""Fused attention and GEMM kernels for transformers in 16, 8 and 4 bits."""

from octile.operands.blocks import Blocks
from octile.operands.dropout import Dropout
from octile.operands.gated import Gated
from octile.operands.gemm_config import GemmConfig
from octile.operands.interleaved import deinterleave, interleave
from octile.operands.quant import Quant
from octile.operands.quantized import Quantized
from octile.operands.quantized4 import Quantized4
from octile.operands.rotary import Rotary
from octile.operands.sequences import Sequences
from octile.operands.variant import Variant
from octile.ops.attention.api import attention, packed_attention, paged_attention
from octile.ops.attention.merge import merge_attention
from octile.ops.cache.api import rotate
from octile.ops.core.packs import load_from_environment as _load_from_environment
from octile.ops.core.packs import load_kernels
from octile.ops.core.support import support
from octile.ops.gemm.api import gemm
from octile.ops.latent_cache import LatentCache
from octile.ops.moe.api import grouped_gemm, moe, route
from octile.ops.paged_cache import PagedCache
from octile.ops.rows.api import layer_norm, quantize, rms_norm
from octile.runtime.trace import trace

__all__ = [
    "Blocks",
    "Dropout",
    "Gated",
    "GemmConfig",
    "LatentCache",
    "PagedCache",
    "Quant",
    "Quantized",
    "Quantized4",
    "Rotary",
    "Sequences",
    "Variant",
    "attention",
    "deinterleave",
    "gemm",
    "grouped_gemm",
    "interleave",
    "layer_norm",
    "load_kernels",
    "merge_attention",
    "moe",
    "packed_attention",
    "paged_attention",
    "quantize",
    "rms_norm",
    "rotate",
    "route",
    "support",
    "trace",
]

_load_from_environment()
