"""Gluon kernels for sm_90: TMA, wgmma and warp specialization."""
