"""The features suite: attention with a soft cap, ALiBi, a bias, dropout, a window or wide heads.

The report's ratio is to a case's fastest peer, so a feature with two peers has a group for each.
"""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from octile import Dropout
from octile.bench.harness.attention import TOLERANCE, Inputs, Shape, attention_case, in_octile, random_inputs
from octile.bench.harness.numerics import row_error
from octile.bench.harness.suite import Case, Check, Contender, Group, Suite, Trial
from octile.bench.peers.attention import CUDNN, causal_flex, in_cudnn

_CAP = 50.0
_DROPOUT = 0.1
_CUDNN_DROPOUT_STEP = 1 / 16  # some of cuDNN's kernels round the probability to a multiple of this

_Options = Mapping[str, Any]  # keyword arguments of `attention`


class _Feature(NamedTuple):
    name: str
    options: Callable[[torch.Tensor], _Options]  # takes Q, for its sizes, dtype and device
    score_deviation: float = 1.0


class _Peer(NamedTuple):
    name: str
    call: Contender
    error: Check | None = None  # if its result is not meant to be ours


_PeerFor = Callable[[Inputs, _Options], _Peer]


def _standard_slopes(q: torch.Tensor) -> _Options:
    heads = q.shape[2]
    return {"alibi": torch.exp2(-8 * torch.arange(1, heads + 1, device=q.device) / heads)}


def dense_bias(q: torch.Tensor) -> _Options:
    _, length, heads, _ = q.shape
    return {"bias": torch.randn(1, heads, length, length, dtype=q.dtype, device=q.device)}


def _key_padding(q: torch.Tensor) -> _Options:
    batch, length, _, _ = q.shape
    kept = torch.linspace(0.75 * length, length, batch, device=q.device)
    return {"bias": torch.arange(length, device=q.device) < kept.view(batch, 1, 1, 1)}


_NONE = _Feature("", lambda q: {})
# Scores of deviation 1 stay so far below the cap that a kernel without it would pass the check.
_SOFTCAP = _Feature(f"cap {_CAP:g}", lambda q: {"softcap": _CAP}, score_deviation=4.0)
_ALIBI = _Feature("ALiBi", _standard_slopes)
_BIAS = _Feature("bias", dense_bias)
_PADDING = _Feature("padding", _key_padding)
_DROPPING = _Feature(f"dropout {_DROPOUT:g}", lambda q: {"dropout": Dropout(_DROPOUT, seed=1)})


def _expected(inputs: Inputs, options: _Options) -> torch.Tensor:
    """Return the reference's whole output: a sample of rows would move the positions that features depend on."""
    return in_octile(inputs, **options, out_dtype=torch.float32, backend="reference")


def _error(inputs: Inputs, options: _Options, out: torch.Tensor) -> float:
    return row_error(out, _expected(inputs, options)).item()


def _dropout_error(inputs: Inputs, p: float, out: torch.Tensor) -> float:
    """Return how far the dropped share lies from `p`, beyond cuDNN's rounding, whichever scores were dropped.

    V's rows are random and so nearly orthogonal. Dropping a share s of the terms therefore leaves an output whose
    squared cosine with the plain one is 1 − s, and whose projection on it is (1 − s) / (1 − p) times as long.
    """
    out, plain = out.double().flatten(), _expected(inputs, {}).double().flatten()
    overlap = out @ plain
    projection = overlap / (plain @ plain)
    shares = 1 - torch.stack([projection * overlap / (out @ out), projection * (1 - p)])
    least, most = (rounded(p / _CUDNN_DROPOUT_STEP) * _CUDNN_DROPOUT_STEP for rounded in (math.floor, math.ceil))
    return (shares - shares.clamp(least, most)).abs().max().item()


def _plain(inputs: Inputs, options: _Options) -> _Peer:
    return _Peer("plain octile", functools.partial(in_octile, inputs), functools.partial(_error, inputs, {}))


def _cudnn_with_mask(inputs: Inputs, options: _Options) -> _Peer:
    return _Peer("cuDNN", functools.partial(in_cudnn, inputs, attn_mask=options["bias"]))


def _cudnn_with_dropout(inputs: Inputs, options: _Options) -> _Peer:
    p = options["dropout"].p
    call = functools.partial(in_cudnn, inputs, dropout_p=p)
    return _Peer("cuDNN", call, functools.partial(_dropout_error, inputs, p))


def _cudnn_with_rounded_dropout(inputs: Inputs, options: _Options) -> _Peer:
    """Return cuDNN at the nearest probability that it holds exactly. After 2.11, PyTorch refuses any other."""
    p = round(options["dropout"].p / _CUDNN_DROPOUT_STEP) * _CUDNN_DROPOUT_STEP
    return _cudnn_with_dropout(inputs, {"dropout": Dropout(p)})._replace(name=f"cuDNN at {p:g}")


def _unless_refused(preferred: _PeerFor, substitute: _PeerFor) -> _PeerFor:
    """Use `preferred` unless a trial call of it raises. What cuDNN takes depends on the card and the release."""

    def choose(inputs: Inputs, options: _Options) -> _Peer:
        peer = preferred(inputs, options)
        try:
            peer.call()
        except RuntimeError as refusal:
            refused, peer = peer, substitute(inputs, options)
            warnings.warn(f"{refused.name} refused {inputs.shape}, so {peer.name} runs: {refusal}", stacklevel=1)
        return peer

    return choose


def _causal_flex(inputs: Inputs, options: _Options) -> _Peer:
    return _Peer("FlexAttention", causal_flex(inputs, options.get("softcap"), options.get("alibi")))


def _feature_case(shape: Shape, feature: _Feature, peer_for: _PeerFor) -> Case:
    def prepare(device: torch.device, alone: bool = False) -> Trial:
        inputs = random_inputs(shape, device)
        inputs.q.mul_(feature.score_deviation)
        options = feature.options(inputs.q)
        error = functools.partial(_error, inputs, options)
        ours = functools.partial(in_octile, inputs, **options)
        if alone:
            return Trial(ours, {}, error)
        peer = peer_for(inputs, options)
        return Trial(ours, {peer.name: peer.call}, error, {peer.name: peer.error or error})

    name = f"{shape} {feature.name}".rstrip()
    return Case(name, shape.operations, shape.input_bytes, TOLERANCE, prepare, functools.partial(prepare, alone=True))


def _group(name: str, title: str, shape: Shape, feature: _Feature, peer_for: _PeerFor) -> Group:
    return Group(name, title, "TFLOP/s", [_feature_case(shape, feature, peer_for)])


def _head_group(name: str, title: str, **sizes: Any) -> Group:
    shapes = [dataclasses.replace(shape, **sizes) for shape in (_UNMASKED, _CAUSAL)]
    return Group(name, title, "TFLOP/s", [attention_case(shape, CUDNN) for shape in shapes])


_UNMASKED = Shape((4_096,) * 4, heads=16, kv_heads=16, dim=128, causal=False)
_CAUSAL = dataclasses.replace(_UNMASKED, causal=True)
_WINDOWED = dataclasses.replace(_CAUSAL, lengths=(16_384,), window=1_024)
_ODD = dataclasses.replace(_UNMASKED, lengths=(4_001,) * 4)

_cudnn_or_plain = _unless_refused(_cudnn_with_mask, _plain)
_cudnn_dropping = _unless_refused(_cudnn_with_dropout, _cudnn_with_rounded_dropout)

SUITE = Suite(
    "features",
    "Race attention's soft cap, ALiBi, bias, dropout, window and wide heads against cuDNN and compiled FlexAttention.",
    [
        _group("softcap-plain", "A soft cap, against our kernel without it", _CAUSAL, _SOFTCAP, _plain),
        _group("softcap-flex", "A soft cap, against FlexAttention", _CAUSAL, _SOFTCAP, _causal_flex),
        _group("alibi-plain", "ALiBi, against our kernel without it", _CAUSAL, _ALIBI, _plain),
        _group("alibi-flex", "ALiBi, against FlexAttention", _CAUSAL, _ALIBI, _causal_flex),
        _group("bias", "A dense bias that the batch shares", _UNMASKED, _BIAS, _cudnn_with_mask),
        _group("bias-odd", "A dense bias whose rows are not aligned", _ODD, _BIAS, _cudnn_or_plain),
        _group("padding", "A bool mask that hides up to a quarter of the keys", _UNMASKED, _PADDING, _cudnn_or_plain),
        _group("dropout", "Dropout", _UNMASKED, _DROPPING, _cudnn_dropping),
        _group("window", "A causal window", _WINDOWED, _NONE, _causal_flex),
        _head_group("head-256", "Heads of 256", heads=8, kv_heads=8, dim=256),
        _head_group("head-192", "Heads of 192, and of 128 in V", dim=192, v_dim=128),
    ],
)
