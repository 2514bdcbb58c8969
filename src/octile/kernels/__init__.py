"""GPU kernels and their tile choices. Importing any module here needs Triton."""
