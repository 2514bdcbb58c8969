"""`route`, `grouped_gemm` and `moe`."""
