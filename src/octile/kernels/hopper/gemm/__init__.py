"""GEMM for Hopper. `kernel` shows how the roles fit together, and `main_loop` holds the two main loops."""
