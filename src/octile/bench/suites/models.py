"""The models suite: the networks of `octile.models` in 8 bits, against transformers in bf16 under `torch.compile`.

Every contender is checked against transformers' eager result, token by token.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, TypeVar

import torch

from octile.bench.harness.numerics import row_error
from octile.bench.harness.suite import Case, Check, Group, Suite, Trial
from octile.bench.peers import transformers as transformers_peers
from octile.bench.peers.transformers import ROPE_BASE, StaticCache, eagerly
from octile.bench.suites import encoder
from octile.models._bert import Bert, BertShape
from octile.models._llama import Llama
from octile.models._llama_shape import LlamaShape
from octile.models._pages import Pages
from octile.models._quantizing import quantize_sites
from octile.models._smoothing import FORMATS
from octile.models._tokens import Packed, Tokens, pack
from octile.models._weights import Weights

_PEER = "transformers"
_TOLERANCES = {"int8": 0.08, "fp8": 0.15}  # about three times what the 8-bit roundings come to

_Network = TypeVar("_Network")


class _RandomWeights(Weights):
    def stored(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self.tensors:
            values = torch.randn(shape, dtype=self.dtype, device=self.device)
            if len(shape) == 2:  # each layer adds less than the residual holds, as a trained one does
                self.tensors[name] = values.mul_(0.7 * shape[1] ** -0.5)
            else:
                self.tensors[name] = values.mul_(0.05).add_(name.endswith("weight"))
        return self.tensors[name]


def random_network(
    build: Callable[[Weights], _Network], shape: Any, codes: torch.dtype, dtype: torch.dtype, device: torch.device
) -> tuple[_Network, dict[str, torch.Tensor]]:
    """Return the network in 8 bits, and its float tensors.

    It is smoothed wherever that takes work at run time, so it runs the kernels of a calibrated one.
    """
    weights = _RandomWeights({}, device, dtype)
    build(weights)
    floats, sites = dict(weights.tensors), shape.sites()
    maxima = {site: torch.ones(site.inputs, device=device) for site in sites if site.source is None}
    quantize_sites(weights, sites, codes, maxima)
    return build(weights), floats


def llama_shape(layers: int, heads: int, kv_heads: int, dim: int, mlp_width: int) -> LlamaShape:
    frequencies = tuple(ROPE_BASE ** (-pair / dim) for pair in range(0, dim, 2))
    return LlamaShape((None,) * layers, heads * dim, heads, kv_heads, dim, mlp_width, 8_192, frequencies)


def _random_batch(lengths: Sequence[int], vocabulary: int, device: torch.device) -> Packed:
    return pack([Tokens(torch.randint(vocabulary, [length]).tolist()) for length in lengths], vocabulary, device)


def _built_when_called(build: Callable[[], Callable[..., torch.Tensor]]) -> Callable[..., torch.Tensor]:
    """Put off building a peer until its first call, so that planning a pack does not need transformers."""
    built = cache(build)
    return lambda *args: built()(*args)


def _against(expected: Callable[[], torch.Tensor]) -> Check:
    """Return a check against `expected`, which runs at most once, when the check is first used."""
    rows = cache(lambda: expected().flatten(end_dim=-2).float())
    return lambda out: row_error(out.flatten(end_dim=-2), rows()).item()


def _bert_trial(shape: BertShape, lengths: Sequence[int], device: torch.device) -> Trial:
    """Return BERT on a packed batch, against transformers on the padded batch that SDPA needs."""
    network, floats = random_network(partial(Bert, shape), shape, torch.int8, torch.float16, device)
    batch = _random_batch(lengths, shape.vocabulary, device)
    kept = torch.arange(max(lengths), device=device) < batch.starts.diff()[:, None]
    ids = torch.zeros_like(kept, dtype=torch.int64).masked_scatter_(kept, batch.ids.long())
    peer = _built_when_called(partial(transformers_peers.bert, shape, floats, ids, kept))
    error = _against(lambda: peer(eagerly)[kept])
    peers = {_PEER: partial(peer, transformers_peers.compiled)}
    return Trial(partial(network, batch), peers, error, {_PEER: lambda out: error(out[kept])})


def _llama_trial(
    shape: LlamaShape, bits: str, sequences: int, length: int, decodes: bool, device: torch.device
) -> Trial:
    """Return a prefill of `length` tokens into a bf16 cache, or a decode step that fills an 8-bit one to `length`."""
    codes, dtype = FORMATS[bits], transformers_peers.DTYPE
    build = partial(Llama, shape, cache_dtype=codes if decodes else None)
    network, floats = random_network(build, shape, codes, dtype, device)
    pages = Pages([length] * sequences, device)
    caches = network.empty_caches(pages.count)
    step = pages.prefill(caches, _random_batch([length] * sequences, 1, device))
    positions = torch.arange(length - 1 if decodes else 0, length, device=device)
    dense = []
    for paged in caches:
        k, v = torch.randn(2, sequences, length, shape.kv_heads, shape.dim, dtype=dtype, device=device)
        v += v[:, :1].clone()  # or the mean of so many values would be too small for a check to miss it
        if decodes:
            paged.write(k.flatten(0, 1), v.flatten(0, 1), step.slots)
        dense.append(StaticCache(k.transpose(1, 2).contiguous(), v.transpose(1, 2).contiguous(), positions))
    if decodes:
        step = pages.decode(caches, step.lengths - 1)
    embedded = torch.randn(sequences, len(positions), shape.width, dtype=dtype, device=device)
    ours = partial(network, embedded.flatten(0, 1), step)
    peer = _built_when_called(partial(transformers_peers.llama, shape, floats, embedded, dense))
    peers = {_PEER: partial(peer, transformers_peers.compiled)}
    if decodes:  # `generate` masks a static cache, which costs far more; this one is full, and can do without
        mask = torch.ones(sequences, 1, 1, length, dtype=torch.bool, device=device)
        peers = {_PEER: partial(peer, transformers_peers.compiled, mask), "unmasked": peers[_PEER]}
    return Trial(ours, peers, _against(partial(peer, eagerly)))


def _case(name: str, shape: BertShape | LlamaShape, bits: str, trial: Callable[[torch.device], Trial]) -> Case:
    weight_bytes = sum(sum(site.outputs) * site.inputs for site in shape.sites())
    return Case(name, 1, weight_bytes, _TOLERANCES[bits], trial)


def bert_case(shape: BertShape, lengths: Sequence[int]) -> Case:
    return _case(f"{len(lengths)}×{max(lengths)} int8", shape, "int8", partial(_bert_trial, shape, lengths))


def llama_case(shape: LlamaShape, bits: str, sequences: int, length: int, decodes: bool) -> Case:
    trial = partial(_llama_trial, shape, bits, sequences, length, decodes)
    return _case(f"{sequences}×{length} {bits}", shape, bits, trial)


_BERT_BASE = BertShape(layers=12, width=768, heads=12, mlp_width=3_072, vocabulary=30_522, positions=512)
_LLAMA_3_8B = llama_shape(layers=4, heads=32, kv_heads=8, dim=128, mlp_width=14_336)

SUITE = Suite(
    "models",
    "Race whole networks in 8 bits against transformers in bf16, with SDPA and torch.compile.",
    [
        Group(
            "bert",
            "BERT-base, on the encoder suite's two larger batches",
            "µs",
            [bert_case(_BERT_BASE, shape.lengths) for shape in encoder.SHAPES[1:]],
        ),
        Group(
            "prefill",
            "Four layers of Llama-3-8B: prefill",
            "µs",
            [llama_case(_LLAMA_3_8B, bits, 4, 2_048, decodes=False) for bits in FORMATS],
        ),
        Group(
            "decode",
            "Four layers of Llama-3-8B: a decode step, with the cache in 8 bits too",
            "µs",
            [llama_case(_LLAMA_3_8B, bits, 32, 4_096, decodes=True) for bits in FORMATS],
        ),
    ],
)
