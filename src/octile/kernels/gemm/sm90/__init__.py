"""GEMM for Hopper. `kernel` shows how the warp roles fit together, and `mainloop` holds the three main loops."""
