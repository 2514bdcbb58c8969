"""What kernels of every family share."""
