"""Fused attention and GEMM kernels for 16-bit and 8-bit transformer inference."""

from octile.operands.sequences import Sequences
from octile.ops.attention import attention
from octile.ops.merge import merge_attention
from octile.runtime.trace import trace

__all__ = ["Sequences", "attention", "merge_attention", "trace"]
