"""SmoothQuant (Xiao et al.): shrink the few large channels of an activation, and let the next weight make up for it."""

from typing import Literal

import torch

from octile.checkpoints.scheme import FORMATS
from octile.operands.checks import check_choice

Format = Literal["int8", "fp8"]

_STRENGTH = 0.5  # the paper's alpha: how much of the activations' unevenness moves into the weights
_FLOOR = 1e-4  # of the largest maximum: a channel that calibration never woke must not get a huge factor


def format_dtype(argument: str, name: Format) -> torch.dtype:
    check_choice(argument, name, tuple(FORMATS))
    return FORMATS[name]


class ChannelMaxima:
    """The largest magnitude in each channel of all the tensors that it was shown."""

    def __init__(self) -> None:
        self.values: torch.Tensor | None = None

    def observe(self, x: torch.Tensor) -> None:
        if x.numel():
            maxima = x.detach().abs().reshape(-1, x.shape[-1]).amax(0).float()
            self.values = maxima if self.values is None else torch.maximum(self.values, maxima)


def smoothing_factors(input_maxima: torch.Tensor, weight_maxima: torch.Tensor) -> torch.Tensor:
    """What each channel of the input is multiplied by, and each column of the weight divided by."""
    logarithms = (1 - _STRENGTH) * _floored_log(weight_maxima) - _STRENGTH * _floored_log(input_maxima)
    return (logarithms - logarithms.mean()).exp()  # about 1, so that whatever absorbs them stays in fp16's range


def _floored_log(maxima: torch.Tensor) -> torch.Tensor:
    maxima = maxima.float()
    return maxima.maximum(maxima.max() * _FLOOR).clamp(min=torch.finfo(maxima.dtype).tiny).log()
