"""`PagedCache.write` and `rotate`, which share a kernel."""
