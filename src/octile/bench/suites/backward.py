"""The backward suite: attention's gradients in bf16, on the prefill suite's shapes."""

from typing import Any

import torch

from octile import Dropout
from octile.bench.harness.attention import Shape
from octile.bench.harness.backward import Options, Peers, backward_case
from octile.bench.harness.suite import Group, Suite
from octile.bench.peers.backward import CUDNN, FLASH_ATTENTION_2, OUR_DEFAULT, VARLEN
from octile.bench.suites.features import dense_bias
from octile.bench.suites.prefill import RAGGED, STANDARD, batches

_DROPOUT = 0.125  # cuDNN holds a probability in steps of 1/16
_MIDDLING = batches(4_096)


def _dropout(q: torch.Tensor) -> Options:
    return {"dropout": Dropout(_DROPOUT, seed=1)}


def _group(name: str, title: str, shapes: list[Shape], peers: Peers, **more: Any) -> Group:
    return Group(name, title, "TFLOP/s", [backward_case(shape, peers, **more) for shape in shapes])


SUITE = Suite(
    "backward",
    "Race attention's backward pass against cuDNN, varlen_attn and FlashAttention-2.",
    [
        _group("standard", "Lengths of 1k, 4k and 16k", STANDARD, CUDNN),
        _group("ragged", "Forward and backward, on packed sequences", [RAGGED], VARLEN, with_forward=True),
        _group("dropout", f"Dropout of {_DROPOUT:g}", _MIDDLING, CUDNN, options=_dropout),
        _group(
            "bias", "A bias that needs no gradient", [x for x in _MIDDLING if not x.causal], CUDNN, options=dense_bias
        ),
        _group("deterministic", "deterministic=True", _MIDDLING, OUR_DEFAULT, deterministic=True),
        _group(
            "portable", "The portable kernels", STANDARD, FLASH_ATTENTION_2, options=lambda q: {"backend": "portable"}
        ),
    ],
)
