"""Limits that attention and its caches share."""

import torch

MAX_HEAD_DIM = 512
MAX_LATENT_TAIL = 128  # values of a latent row that are part of the key alone
MAX_ROWS = 2**29  # a position plus a window must fit in int32
MAX_SCALE = torch.finfo(torch.float32).max / 2  # kernels multiply it by log2(e)
