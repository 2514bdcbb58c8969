"""`octile.models.Encoder`: embeddings and reranking."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import torch

from octile.checkpoints.sites import Site
from octile.models import _bert
from octile.models._model import Device, Model
from octile.models._pooling import Pooling
from octile.models._progress import tracked
from octile.models._projection import Projection
from octile.models._quantizing import WeightFormat
from octile.models._text_options import TextOptions
from octile.models._tokens import Packed, Tokens, batches, checked_texts, pack, tokenize

_BATCH_TOKENS = 16_384
_HEADS = (r"re:(.*\.)?pooler\.", "re:classifier", r"re:cls\.", r"re:lm_head\.", "qa_outputs")


class Encoder(Model):
    """A model of the BERT or RoBERTa families. Texts lie end to end, so no time goes on padding.

    >>> encoder = Encoder.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", weights="int8")
    >>> encoder.encode(["A cat is asleep.", "The kitten dozed off."]).shape
    torch.Size([2, 384])
    """

    _MODEL_TYPES = _bert.MODEL_TYPES
    _shape: _bert.BertShape

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        *,
        weights: WeightFormat | None = None,
        calibration: Iterable[str] | None = None,
        device: Device = None,
    ) -> "Encoder":
        """Load a model from the Hugging Face hub or a folder. What Octile cannot run raises ValueError.

        Args:
            name_or_folder: A float checkpoint, or a quantized one.
            weights: `"int8"` or `"fp8"` quantizes the layers' weights and inputs, and `"int4"` or `"mxfp4"` their
                weights alone. By default they stay as stored.
            calibration: Texts like those that the model will see, for SmoothQuant. A hundred will do.
            device: By default the GPU, if there is one.
        """
        return cls(name_or_folder, weights, calibration, device)

    @property
    def max_tokens(self) -> int:
        """The most tokens of a text or a pair. Longer ones are cut, with a warning."""
        asked = self._text_options.max_tokens or self.tokenizer.model_max_length
        return int(min(asked, self._shape.positions - self._shape.first_position))

    @torch.no_grad()
    def encode(self, texts: str | Iterable[str], *, batch_tokens: int = _BATCH_TOKENS) -> torch.Tensor:
        """Return `[texts, width]` in fp32 on the model's device, pooled and normalized as the model's files ask.

        A single string gives `[width]`. `batch_tokens` is the most tokens that run at once.
        """
        if isinstance(texts, str):
            return self.encode([texts], batch_tokens=batch_tokens)[0]
        rows = self._tokenize(checked_texts("texts", texts))
        return self._run(rows, batch_tokens, "Embedding", self._pooling, self._pooling.width(self._shape.width))

    @torch.no_grad()
    def score(self, pairs: Iterable[Sequence[str]], *, batch_tokens: int = _BATCH_TOKENS) -> torch.Tensor:
        """Return a reranker's logits for (query, passage) pairs in fp32: `[pairs]`, or `[pairs, labels]`."""
        dense, classifier = self._head
        rows = tokenize(self.tokenizer, [self._pair(index, pair) for index, pair in enumerate(pairs)], self.max_tokens)

        def classify(hidden: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
            logits: torch.Tensor = classifier(dense(hidden[starts[:-1]]).tanh(), out_dtype=torch.float32)
            return logits

        return self._run(rows, batch_tokens, "Scoring", classify, self._source.config.num_labels).squeeze(1)

    def _run(
        self,
        rows: list[Tokens],
        batch_tokens: int,
        description: str,
        reduce: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
        width: int,
    ) -> torch.Tensor:
        packs = map(self._pack, tracked(batches(rows, batch_tokens), description))
        results = [reduce(self._network(batch), batch.starts) for batch in packs]
        return torch.cat(results) if results else torch.empty(0, width, device=self.device)

    def _pack(self, batch: list[Tokens]) -> Packed:
        if any(max(row.types) >= self._shape.token_types for row in batch if row.types):
            raise ValueError(f"the tokenizer marks a second text, but type_vocab_size is {self._shape.token_types}")
        return pack(batch, self._shape.vocabulary, self.device)

    def _pair(self, index: int, pair: Sequence[str]) -> tuple[str, str]:
        texts = self._text_options.cased(checked_texts(f"pairs[{index}]", pair))
        if len(texts) != 2:
            raise ValueError(f"pairs[{index}] has {len(texts)} texts, but must have two")
        return texts[0], texts[1]

    @property
    def _is_reranker(self) -> bool:
        return any(name.endswith("ForSequenceClassification") for name in self._source.config.architectures or ())

    @cached_property
    def _head(self) -> tuple[Projection, Projection]:
        """Both families put a dense layer and tanh on the first token, under different names."""
        if not self._is_reranker:
            raise ValueError(f"{self._source.name} has no head for sequence classification; compare encode's results")
        is_bert, width = self._source.model_type == "bert", self._shape.width
        dense, last = ("bert.pooler.dense", "classifier") if is_bert else ("classifier.dense", "classifier.out_proj")
        sites = Site((dense,), (width,), width), Site((last,), (self._source.config.num_labels,), width)
        first, second = (Projection.of(self._weights.matrix(site), self.dtype) for site in sites)
        return first, second

    def _see_tensors(self) -> None:
        table = "embeddings.word_embeddings.weight"
        prefix = next((name.removesuffix(table) for name in self._weights.tensors if name.endswith(table)), "")
        self._shape = dataclasses.replace(self._shape, prefix=prefix)
        self._weights.check_layers(self._shape.layers, self._shape.layer_name)

    def _configure(self) -> None:
        self._shape = _bert.BertShape.of(self._source.config)
        self._pooling = Pooling.of(self._source)
        self._text_options = TextOptions.of(self._source)

    def _gpu_dtype(self) -> torch.dtype:
        return torch.float16  # every layer ends in a norm, so its precision is worth more than bf16's range

    def _float_layers(self) -> Sequence[str]:
        return _HEADS

    def _sites(self) -> list[Site]:
        return self._shape.sites()

    def _build(self) -> _bert.Bert:
        return _bert.Bert(self._shape, self._weights)

    def _tokenize(self, texts: list[str]) -> list[Tokens]:
        return tokenize(self.tokenizer, self._text_options.cased(texts), self.max_tokens)

    def _read(self, network: _bert.Bert, batch: list[Tokens]) -> torch.Tensor:
        return network(self._pack(batch))
