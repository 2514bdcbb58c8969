"""FlashMLA, from vLLM's wheel. It reads bf16 pages, whatever our cache holds.

Importing this module does not import vLLM.
"""

import torch

from octile.bench.harness.latent import PAGE, SCALE, V_DIM, Inputs, OptionalPeers
from octile.bench.harness.suite import Peer
from octile.bench.peers.vllm import imported

_INTERFACE = "vllm.third_party.flashmla.flash_mla_interface"


def _dense(inputs: Inputs) -> Peer:
    """Its first call divides the work, and is not timed: an engine does that once for all layers."""
    interface, pages = imported(_INTERFACE), inputs.pages[:, :, None]
    arguments = inputs.q, pages, inputs.table, inputs.lengths, V_DIM, interface.get_mla_metadata()[0]
    return Peer(lambda: interface.flash_mla_with_kvcache(*arguments, softmax_scale=SCALE, causal=True)[0])


def _sparse(inputs: Inputs) -> Peer:
    """It has no page table, so the positions are turned into slots beforehand."""
    assert inputs.indices is not None
    attend, positions = imported(_INTERFACE).flash_mla_sparse_fwd, inputs.indices.flatten(1)
    slots = inputs.table.gather(1, positions.long() // PAGE) * PAGE + positions % PAGE
    q, rows = inputs.q.flatten(0, 1), inputs.pages.flatten(0, 1)[:, None]

    def call() -> torch.Tensor:
        out: torch.Tensor = attend(q, rows, slots.view(len(q), 1, -1), SCALE)[0]
        return out.unflatten(0, inputs.q.shape[:2])

    return Peer(call)


DENSE: OptionalPeers = {"FlashMLA": _dense}
SPARSE: OptionalPeers = {"FlashMLA sparse": _sparse}
