"""Latent attention (MLA) for Hopper."""
