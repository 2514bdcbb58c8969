"""The kernels that apply RoPE to new tokens, and write them to a paged or a latent cache."""
