"""Plain PyTorch: what every kernel must equal, and the CPU back end."""
