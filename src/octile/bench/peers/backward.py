"""The backward passes of PyTorch's attention: the operator that autograd calls, with the arguments that it gives."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from octile.bench.harness.backward import BackwardPeer, Peers, Step
from octile.bench.peers.attention import FLASH_ATTENTION_2 as _FLASH_ATTENTION_2
from octile.bench.peers.attention import in_cudnn, in_varlen


def _backward_operator(differentiate: Callable[[], Any]) -> Callable[[], Any]:
    """Return the one call of an attention operator that `differentiate` makes. Their arguments vary by release."""
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            call = partial(operator, *args, **kwargs or {})
            if "att" in operator.name() and "backward" in operator.name():
                calls.append(call)
            return call()

    with Recorder():
        differentiate()
    (call,) = calls
    return call


def _dropout_error(step: Step, out: torch.Tensor, gradients: Any) -> float:
    """The output is linear in V, so Σ dV · V is Σ dO · O, whichever scores were dropped."""
    terms = step.d_out.double() * out.double()
    miss = (gradients[2].double() * step.inputs.v.double()).sum() - terms.sum()
    return float(miss.abs() / terms.norm())


def in_pytorch(attend: Callable[..., torch.Tensor], step: Step) -> BackwardPeer:
    inputs, keywords = step.inputs, {}
    if "bias" in step.options:
        keywords["attn_mask"] = step.options["bias"]
    if "dropout" in step.options:
        keywords["dropout_p"] = step.options["dropout"].p
    q, k, v = (x.detach().requires_grad_() for x in (inputs.q, inputs.k, inputs.v))

    def forward() -> torch.Tensor:
        with torch.enable_grad():  # or it might not compute an LSE
            return attend(replace(inputs, q=q, k=k, v=v), **keywords)

    out = forward()
    operator = _backward_operator(partial(torch.autograd.grad, out, (q, k, v), step.d_out))

    def backward() -> tuple[torch.Tensor, ...]:
        return tuple(x if inputs.shape.packed else x.transpose(1, 2) for x in operator()[:3])

    return BackwardPeer(
        forward, backward, partial(_dropout_error, step, out.detach()) if "dropout_p" in keywords else None
    )


def _in_octile(step: Step) -> BackwardPeer:
    return BackwardPeer(step.forward, partial(step.backward, step.forward()))


CUDNN: Peers = {"cuDNN": partial(in_pytorch, in_cudnn)}
FLASH_ATTENTION_2: Peers = {name: partial(in_pytorch, attend) for name, attend in _FLASH_ATTENTION_2.items()}
VARLEN: Peers = {"varlen_attn": partial(in_pytorch, in_varlen)}
OUR_DEFAULT: Peers = {"default octile": _in_octile}
