"""Attention over the ranks of a `torch.distributed` group."""

from octile.distributed._decode import merge_ranks, sharded_decode
from octile.distributed._ring import ring_attention, ring_positions

__all__ = ["merge_ranks", "ring_attention", "ring_positions", "sharded_decode"]
