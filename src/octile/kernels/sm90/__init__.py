"""Hopper building blocks in Gluon: pipelines, TMA, wgmma and named barriers. The interpreter cannot import them."""
