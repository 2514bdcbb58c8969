"""`attention`, `packed_attention`, `paged_attention` and `merge_attention`."""
