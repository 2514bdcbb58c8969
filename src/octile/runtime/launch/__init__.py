"""Loading kernels on a GPU, and launching them."""
