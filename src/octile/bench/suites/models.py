"""The models suite: the networks of `octile.models` in 8 or 4 bits, against transformers in bf16 under `torch.compile`.

Every contender is checked against transformers' eager result, token by token.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

from octile import Quantized4
from octile.bench.harness.numerics import row_error
from octile.bench.harness.suite import Case, Check, Group, Peer, Suite, Trial
from octile.bench.peers import transformers as transformers_peers
from octile.bench.peers.transformers import ROPE_BASE, StaticCache, eagerly
from octile.bench.suites import encoder
from octile.checkpoints.reader import Weights
from octile.checkpoints.scheme import FORMATS
from octile.checkpoints.sites import ExpertsSite, Site, linear_sites
from octile.models._attention_blocks import CacheFormat, GroupedShape
from octile.models._bert import Bert, BertShape
from octile.models._mlp_blocks import DenseShape, SparseShape
from octile.models._pages import Pages
from octile.models._quantizing import describe, quantize_sites
from octile.models._stack import LayerShape, Rotation, Stack, StackShape
from octile.models._tokens import Packed, Tokens, pack

_PEER = "transformers"
_TOLERANCES = {"int8": 0.08, "fp8": 0.15, "int4": 0.03}  # three to five times what the roundings come to
_EXPERTS_TOLERANCE = 0.3  # the worst of thousands of tokens has been routed differently
# Each layer adds less than the residual holds, as a trained one does. But the experts add enough for a check to miss
# them, and a router is so decided that the experts which rounding can swap have little weight.
_GAIN, _OTHER_GAINS = 0.7, {"experts.down_proj": 2.0, "mlp.gate.weight": 2.5}


class _RandomWeights(Weights):
    def stored(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self.tensors:
            values = torch.randn(shape, dtype=self.dtype, device=self.device)
            if len(shape) >= 2:
                gain = next((gain for end, gain in _OTHER_GAINS.items() if name.endswith(end)), _GAIN)
                self.tensors[name] = values.mul_(gain * shape[-1] ** -0.5)
            else:
                self.tensors[name] = values.mul_(0.05).add_(name.endswith("weight"))
        return self.tensors[name]


def random_network(
    build: Callable[[Weights], Any], shape: Any, bits: str, dtype: torch.dtype, device: torch.device
) -> tuple[Any, dict[str, torch.Tensor]]:
    """Return the quantized network, and the float tensors for a peer.

    It is smoothed wherever that takes work at run time, so it runs the kernels of a calibrated one. A peer gets 4-bit
    weights as they were rounded, because that error would be large enough to hide a fault.
    """
    weights, sites = _RandomWeights({}, device, dtype), shape.sites()
    for site in sites:
        for name, rows, depth in site.stacks if isinstance(site, ExpertsSite) else ():
            weights.stored(name, site.experts, rows, depth)
    build(weights)
    floats = dict(weights.tensors)
    at_run_time = (site for site in linear_sites(sites) if site.smoothed and site.source is None)
    maxima = {site: torch.ones(site.inputs, device=device) for site in at_run_time}
    quantize_sites(weights, sites, describe(bits, sites, []), maxima)
    network = build(weights)
    for site, projection in network.projections.items():
        if isinstance(projection.weight, Quantized4):
            rounded = projection.weight.dequantize(dtype).T.split(site.outputs)
            floats |= {f"{name}.weight": each for name, each in zip(site.names, rounded, strict=True)}
    return network, floats


def stack_shape(layers: int, width: int, attention: GroupedShape, mlp: DenseShape | SparseShape) -> StackShape:
    frequencies = tuple(ROPE_BASE ** (-pair / attention.dim) for pair in range(0, attention.dim, 2))
    return StackShape((LayerShape(attention, mlp),) * layers, width, 8_192, Rotation(frequencies))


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
    network, floats = random_network(partial(Bert, shape), shape, "int8", torch.float16, device)
    batch = _random_batch(lengths, shape.vocabulary, device)
    kept = torch.arange(max(lengths), device=device) < batch.starts.diff()[:, None]
    ids = torch.zeros_like(kept, dtype=torch.int64).masked_scatter_(kept, batch.ids.long())
    peer = _built_when_called(partial(transformers_peers.bert, shape, floats, ids, kept))
    error = _against(lambda: peer(eagerly)[kept])
    peers = {_PEER: partial(peer, transformers_peers.compiled)}
    return Trial(partial(network, batch), peers, error, {_PEER: lambda out: error(out[kept])})


def _decoder_trial(
    shape: StackShape, bits: str, sequences: int, length: int, decodes: bool, device: torch.device
) -> Trial:
    """Return a prefill of `length` tokens into a bf16 cache, or a decode step that fills a cache to `length`.

    That cache is in 8 bits if the weights are.
    """
    dtype, (attention, mlp) = transformers_peers.DTYPE, shape.layers[0]
    assert isinstance(attention, GroupedShape)
    build = partial(Stack, shape, cache=CacheFormat(FORMATS.get(bits) if decodes else None))
    network, floats = random_network(build, shape, bits, dtype, device)
    pages = Pages([length] * sequences, device)
    caches = network.empty_caches(pages.count)
    step = pages.prefill(caches, _random_batch([length] * sequences, 1, device))
    positions = torch.arange(length - 1 if decodes else 0, length, device=device)
    dense = []
    for paged in caches:
        k, v = torch.randn(2, sequences, length, attention.kv_heads, attention.dim, dtype=dtype, device=device)
        v += v[:, :1].clone()  # or the mean of so many values would be too small for a check to miss it
        if decodes:
            paged.write(k.flatten(0, 1), v.flatten(0, 1), step.slots)
        dense.append(StaticCache(k.transpose(1, 2).contiguous(), v.transpose(1, 2).contiguous(), positions))
    if decodes:
        step = pages.decode(caches, step.lengths - 1)
    embedded = torch.randn(sequences, len(positions), shape.width, dtype=dtype, device=device)
    ours = partial(network, embedded.flatten(0, 1), step)
    new_peer = partial(transformers_peers.decoder, shape, floats, embedded, dense)
    peer = _built_when_called(new_peer)
    error = _against(partial(peer, eagerly))
    if isinstance(mlp, SparseShape):  # `batched_mm` copies an expert's weights for each token, too many in a prefill

        def on_experts(name: str) -> Peer:
            return Peer(partial(new_peer(name), transformers_peers.compiled))

        names = ("grouped_mm", "batched_mm") if decodes else ("grouped_mm",)
        return Trial(ours, {}, error, optional_peers={name: partial(on_experts, name) for name in names})
    peers = {_PEER: partial(peer, transformers_peers.compiled)}
    if decodes:  # `generate` masks a static cache, which costs far more; this one is full, and can do without
        mask = torch.ones(sequences, 1, 1, length, dtype=torch.bool, device=device)
        peers = {_PEER: partial(peer, transformers_peers.compiled, mask), "unmasked": peers[_PEER]}
    return Trial(ours, peers, error)


def _case(name: str, shape: BertShape | StackShape, bits: str, trial: Callable[[torch.device], Trial]) -> Case:
    values = sum(
        sum(site.outputs) * site.inputs if isinstance(site, Site) else 3 * site.experts * site.hidden * site.width
        for site in shape.sites()
    )
    has_experts = any(isinstance(site, ExpertsSite) for site in shape.sites())
    tolerance = _EXPERTS_TOLERANCE if has_experts else _TOLERANCES[bits]
    return Case(name, 1, values if bits in FORMATS else values // 2, tolerance, trial)


def bert_case(shape: BertShape, lengths: Sequence[int]) -> Case:
    return _case(f"{len(lengths)}×{max(lengths)} int8", shape, "int8", partial(_bert_trial, shape, lengths))


def decoder_case(shape: StackShape, bits: str, sequences: int, length: int, decodes: bool) -> Case:
    trial = partial(_decoder_trial, shape, bits, sequences, length, decodes)
    return _case(f"{sequences}×{length} {bits}", shape, bits, trial)


_BERT_BASE = BertShape(layers=12, width=768, heads=12, mlp_width=3_072, vocabulary=30_522, positions=512)
_LLAMA_3_8B = stack_shape(4, 4_096, GroupedShape(heads=32, kv_heads=8, dim=128), DenseShape(14_336))
_QWEN3_30B_A3B = stack_shape(
    4, 2_048, GroupedShape(heads=32, kv_heads=4, dim=128, head_norms=True), SparseShape(experts=128, top_k=8, width=768)
)

SUITE = Suite(
    "models",
    "Race whole networks in 8 or 4 bits against transformers in bf16, with SDPA and torch.compile.",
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
            [decoder_case(_LLAMA_3_8B, bits, 4, 2_048, decodes=False) for bits in FORMATS],
        ),
        Group(
            "decode",
            "Four layers of Llama-3-8B: a decode step, with the cache in 8 bits too",
            "µs",
            [decoder_case(_LLAMA_3_8B, bits, 32, 4_096, decodes=True) for bits in FORMATS],
        ),
        Group(
            "decode-int4",
            "Four layers of Llama-3-8B: a decode step of one sequence, with the cache in bf16",
            "µs",
            [decoder_case(_LLAMA_3_8B, "int4", 1, 2_048, decodes=True)],
        ),
        Group(
            "moe-prefill",
            "Four layers of Qwen3-30B-A3B: prefill",
            "µs",
            [decoder_case(_QWEN3_30B_A3B, "fp8", 4, 2_048, decodes=False)],
        ),
        Group(
            "moe-decode",
            "Four layers of Qwen3-30B-A3B: a decode step, with the cache in 8 bits too",
            "µs",
            [decoder_case(_QWEN3_30B_A3B, "fp8", 32, 4_096, decodes=True)],
        ),
    ],
)
