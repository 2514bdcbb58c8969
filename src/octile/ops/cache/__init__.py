"""`PagedCache.write`, `LatentCache.write` and `rotate`, which share their RoPE."""
