"""What the decode kernels of both families share."""
