"""The BERT and RoBERTa families, over tokens that lie end to end."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from octile import Quant, layer_norm, packed_attention
from octile.checkpoints.reader import Weights
from octile.checkpoints.scheme import check_option
from octile.checkpoints.sites import Site
from octile.models._numbers import check_divides, check_whole, checked_head_size
from octile.models._projection import Activation, Projection, joined_heads
from octile.models._tokens import Packed

MODEL_TYPES = ("bert", "roberta", "xlm-roberta", "camembert")

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
}

_Norm = tuple[torch.Tensor, torch.Tensor]  # weight, bias


@dataclass(frozen=True)
class BertShape:
    layers: int
    width: int
    heads: int
    mlp_width: int
    vocabulary: int
    positions: int
    token_types: int = 2
    first_position: int = 0
    activation: str = "gelu"
    eps: float = 1e-12
    prefix: str = ""  # of every name in the checkpoint, if that has a head too

    @staticmethod
    def of(config: Any) -> "BertShape":
        check_option("hidden_act", config.hidden_act, _ACTIVATIONS)
        for name, supported in (
            ("position_embedding_type", "absolute"),
            ("is_decoder", False),
            ("add_cross_attention", False),
        ):
            check_option(name, getattr(config, name, supported), [supported])
        check_divides(config, "num_attention_heads", "hidden_size")
        checked_head_size(config)
        if config.model_type != "bert":  # positions are numbered from the one after it
            check_whole("pad_token_id", config.pad_token_id, 0, config.max_position_embeddings - 2)
        return BertShape(
            layers=config.num_hidden_layers,
            width=config.hidden_size,
            heads=config.num_attention_heads,
            mlp_width=config.intermediate_size,
            vocabulary=config.vocab_size,
            positions=config.max_position_embeddings,
            token_types=config.type_vocab_size,
            first_position=0 if config.model_type == "bert" else config.pad_token_id + 1,
            activation=_ACTIVATIONS[config.hidden_act],
            eps=config.layer_norm_eps,
        )

    def layer_name(self, index: int) -> str:
        return f"{self.prefix}encoder.layer.{index}"

    def layer_sites(self, index: int) -> tuple[Site, Site, Site, Site]:
        """A norm here also feeds the residual, so it cannot absorb smoothing factors; nor can GELU."""
        layer, width = self.layer_name(index), self.width
        qkv = tuple(f"{layer}.attention.self.{part}" for part in ("query", "key", "value"))
        return (
            Site(qkv, (width,) * 3, width),
            Site((f"{layer}.attention.output.dense",), (width,), width, source=qkv[2]),
            Site((f"{layer}.intermediate.dense",), (self.mlp_width,), width),
            Site((f"{layer}.output.dense",), (width,), self.mlp_width),
        )

    def sites(self) -> list[Site]:
        return [site for index in range(self.layers) for site in self.layer_sites(index)]


class _Layer(NamedTuple):
    qkv: Projection
    out: Projection
    up: Projection
    down: Projection
    attention_norm: _Norm
    mlp_norm: _Norm


class Bert:
    def __init__(self, shape: BertShape, weights: Weights) -> None:
        def table(name: str, rows: int) -> torch.Tensor:
            return weights.floats(f"{shape.prefix}embeddings.{name}_embeddings.weight", rows, shape.width)

        def norm(name: str) -> _Norm:
            weight, bias = (weights.floats(f"{name}.LayerNorm.{part}", shape.width) for part in ("weight", "bias"))
            return weight, bias

        def layer(index: int) -> _Layer:
            qkv, out, up, down = (self.projections[site] for site in shape.layer_sites(index))
            name = shape.layer_name(index)
            return _Layer(qkv, out, up, down, norm(f"{name}.attention.output"), norm(f"{name}.output"))

        self.shape = shape
        self.projections = {site: Projection.of(weights.matrix(site), weights.dtype) for site in shape.sites()}
        self._words = table("word", shape.vocabulary)
        positions = table("position", shape.positions)[shape.first_position :]
        self._places = table("token_type", shape.token_types)[:, None] + positions  # one look-up in place of two
        self._embedding_norm = norm(f"{shape.prefix}embeddings")
        self._layers = list(map(layer, range(shape.layers)))

    def __call__(self, batch: Packed) -> torch.Tensor:
        """Return each token's vector, `[tokens, width]`."""
        places = batch.positions.add(batch.types, alpha=self._places.shape[1])
        update = self._words.index_select(0, batch.ids)
        hidden = self._places.flatten(0, 1).index_select(0, places)
        norm = self._embedding_norm
        for layer in self._layers:
            x, hidden = self._add_and_norm(update, hidden, norm, layer.qkv.quant)
            qkv = layer.qkv(x).unflatten(1, (3, self.shape.heads, -1))
            update = layer.out(joined_heads(packed_attention(qkv, batch.seqs, quant=layer.out.static_quant)))
            x, hidden = self._add_and_norm(update, hidden, layer.attention_norm, layer.up.quant)
            update = layer.down(layer.up.activated(x, self.shape.activation, layer.down))
            norm = layer.mlp_norm
        return self._add_and_norm(update, hidden, norm, None)[1]

    def _add_and_norm(
        self, update: torch.Tensor, hidden: torch.Tensor, norm: _Norm, quant: Quant | None
    ) -> tuple[Activation, torch.Tensor]:
        """Return the result twice: as the next GEMM reads it, and in floats for the next residual."""
        kept = None if quant is None else torch.empty_like(hidden)
        x, _ = layer_norm(update, *norm, eps=self.shape.eps, residual=hidden, quant=quant, keep=kept)
        return x, x if kept is None else kept
