"""The kernel that rotates heads and writes them to a paged cache."""
