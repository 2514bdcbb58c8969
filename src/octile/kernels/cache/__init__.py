"""The kernel that applies RoPE to heads and writes them to a paged cache."""
