"""Attention's backward pass as a benchmark case: its inputs, each contender's call, and its check.

Autograd runs a backward pass on its forward pass's stream, so that a CUDA graph cannot capture one alone. Every
contender is therefore the operator that its autograd formula calls.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from octile import Sequences
from octile.bench.harness.attention import TOLERANCE, Inputs, Shape, in_octile, random_inputs
from octile.bench.harness.suite import Case, Check, Contender, Trial
from octile.ops.attention import backward

Options = Mapping[str, Any]  # keyword arguments of `attention`
_Gradients = Sequence[torch.Tensor]  # dQ, dK and dV, shaped like the inputs
_Cut = Callable[[torch.Tensor], torch.Tensor]
_BACKWARD_WORK = 2.5  # times the forward pass's, whatever a kernel computes again
_CHECKED_ROWS = 64  # that share one relative error, since a single row's gradient may nearly cancel


@dataclass(frozen=True)
class Step:
    """A forward call, and the gradient of its output."""

    inputs: Inputs
    options: Options
    d_out: torch.Tensor

    def forward(self) -> Any:
        return in_octile(self.inputs, **self.options, return_lse=True)

    def backward(self, results: Sequence[torch.Tensor], deterministic: bool = False) -> _Gradients:
        inputs, (out, lse) = self.inputs, results
        seqs = Sequences(inputs.starts) if inputs.shape.packed else None
        tensors = {"q": inputs.q, "k": inputs.k, "v": inputs.v, "output": out, "lse": lse, "d_output": self.d_out}
        options = {"q_seqs": seqs, "k_seqs": seqs, "deterministic": deterministic, **inputs.shape.mask_options}
        return backward.DENSE({**tensors, **options, **self.options})[:3]

    def error(self, gradients: _Gradients) -> float:
        """Return the largest relative error in the parts that are checked."""
        errors = []
        for cut, reference in self._references:
            for found, expected in zip(gradients, reference, strict=True):
                misses, sizes = (
                    torch.stack([rows.norm() for rows in x.split(_CHECKED_ROWS, 1)])
                    for x in (cut(found) - expected, expected)
                )
                errors.append((misses / sizes.maximum(sizes.mean())).max())
        return torch.stack(errors).max().item()

    @cached_property
    def _references(self) -> list[tuple[_Cut, _Gradients]]:
        """The gradients of the first sequence's first GQA group and the last one's last, for all contenders.

        Dropout's pattern depends on the numbers of the sequence and the head, so with it only the first is checked.
        """
        shape = self.inputs.shape
        corners = [(0, 0), (len(shape.lengths) - 1, shape.kv_heads - 1)]
        parts = (self._part(*corner) for corner in corners[: 1 if "dropout" in self.options else 2])
        return [(cut, part.backward(part.forward())) for part, cut in parts]

    def _part(self, sequence: int, kv_head: int) -> tuple["Step", _Cut]:
        """Return one GQA group of one sequence in fp32 on the reference, and the function that cuts it out."""
        inputs, shape = self.inputs, self.inputs.shape

        def heads(count: int) -> slice:
            return slice(kv_head * count // shape.kv_heads, (kv_head + 1) * count // shape.kv_heads)

        def cut(x: torch.Tensor) -> torch.Tensor:
            rows = slice(*shape.starts[sequence : sequence + 2])
            return x.flatten(end_dim=-3)[None, rows, heads(x.shape[-2])].float()

        options = {**self.options, "backend": "reference"}
        if "bias" in options:
            options["bias"] = options["bias"][:, heads(shape.heads)]
        one = replace(shape, lengths=(shape.lengths[sequence],))
        return Step(
            Inputs(one, cut(inputs.q), cut(inputs.k), cut(inputs.v), inputs.starts), options, cut(self.d_out)
        ), cut


class BackwardPeer(NamedTuple):
    forward: Contender
    backward: Contender
    error: Check | None = None  # if its gradients are not meant to be ours


Peers = Mapping[str, Callable[[Step], BackwardPeer]]


def backward_case(
    shape: Shape,
    peers: Peers,
    options: Callable[[torch.Tensor], Options] = lambda q: {},
    with_forward: bool = False,
    deterministic: bool = False,
) -> Case:
    """Return the case that races backward passes or, `with_forward`, both passes. `options` takes Q."""

    def draw(device: torch.device) -> Step:
        inputs = random_inputs(shape, device)
        return Step(inputs, options(inputs.q), inputs.q.new_empty(*inputs.q.shape[:-1], shape.out_dim).normal_())

    def ours(step: Step) -> Trial:
        if with_forward:
            return Trial(lambda: step.backward(step.forward(), deterministic), {}, step.error)
        return Trial(partial(step.backward, step.forward(), deterministic), {}, step.error)

    def both(peer: BackwardPeer) -> Any:
        peer.forward()
        return peer.backward()

    def prepare(device: torch.device) -> Trial:
        step = draw(device)
        built = {name: peer(step) for name, peer in peers.items()}
        calls = {name: partial(both, peer) if with_forward else peer.backward for name, peer in built.items()}
        return replace(ours(step), peers=calls, peer_errors={name: x.error for name, x in built.items() if x.error})

    work = shape.operations * (_BACKWARD_WORK + with_forward)
    return Case(str(shape), work, shape.input_bytes, TOLERANCE, prepare, lambda device: ours(draw(device)))
