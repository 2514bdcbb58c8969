"""One module for each `octile bench` command that measures kernels or models."""
