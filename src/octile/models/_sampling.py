"""How the next token is chosen from logits, with no wait for the GPU, so that a CUDA graph can hold the choice."""

import math
import warnings
from typing import Any

import torch

from octile.models._numbers import FP32
from octile.operands.checks import check_int, check_number, check_positive

NO_TOKEN = -1  # chosen from logits that are not finite, so that the host learns of them when it reads the tokens


class Sampling:
    """The largest logit under Gumbel noise is a draw from the softmax.

    The noise is drawn apart from the choice, so a graph needs no generator of its own.
    """

    def __init__(
        self,
        device: torch.device,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> None:
        from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

        check_sampling(temperature, top_k, top_p, seed)
        self._generator = None if seed is None else torch.Generator(device).manual_seed(seed)
        self._processors: Any = LogitsProcessorList()
        if temperature:
            self._processors += [TemperatureLogitsWarper(min(max(float(temperature), FP32.tiny), FP32.max))]
            self._processors += [] if top_k is None else [TopKLogitsWarper(top_k)]
            self._processors += [] if top_p == 1 else [TopPLogitsWarper(float(top_p))]
        elif top_k is not None or top_p != 1:
            warnings.warn("top_k and top_p have no effect at temperature 0; give a temperature to sample", stacklevel=5)

    def draw(self, noise: torch.Tensor) -> torch.Tensor:
        """Fill a tensor of the logits' shape for the next `choose`."""
        return noise.exponential_(generator=self._generator) if self._processors else noise

    def choose(self, logits: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        """From `[sequences, vocabulary]` in fp32 to `[sequences]`."""
        largest = logits.amax(1, keepdim=True)  # a NaN anywhere in a row makes this NaN
        if self._processors:  # without the largest, no temperature can make them overflow
            logits = self._processors(None, logits - largest) - noise.clamp(min=FP32.tiny).log()
        return logits.argmax(1).where(largest[:, 0].isfinite(), NO_TOKEN)


def check_sampling(temperature: float, top_k: int | None, top_p: float, seed: int | None) -> None:
    check_number("temperature", temperature)
    if not 0 <= temperature < math.inf:
        raise ValueError(f"temperature must be finite and at least 0, not {temperature}")
    if top_k is not None:
        check_positive("top_k", top_k)
    check_number("top_p", top_p)
    if not 0 < top_p <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1, not {top_p}")
    if seed is not None:
        check_int("seed", seed, 0)
