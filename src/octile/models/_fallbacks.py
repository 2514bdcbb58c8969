"""What the commands do with a family that `Decoder` or `Encoder` lacks: the same tasks, on a model from `load`."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from octile.models._continuation import Continuation
from octile.models._language_model import summed_loss
from octile.models._load import load_as, model_class
from octile.models._model import Device, chosen_device
from octile.models._pooling import Pooling, has_pooling
from octile.models._progress import tracked
from octile.models._quantizing import WeightFormat
from octile.models._sampling import Sampling
from octile.models._source import Source, load_tokenizer, loading
from octile.models._text_model import Request, TextModel, end_tokens
from octile.models._text_options import TextOptions
from octile.models._tokens import Packed, Tokens, checked_texts, pack, tokenize

_NO_LIMIT = 2**24  # for a model that states none
_BATCH_TEXTS = 32


def _positions(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or _NO_LIMIT


class AnyDecoder(TextModel):
    """transformers generates, one prompt at a time. The options mean what they do in `Decoder`."""

    def __init__(self, source: Source, weights: WeightFormat | None, device: Device) -> None:
        from transformers import GenerationConfig

        self._source, self.device, kind = source, chosen_device(device), model_class(source)
        with loading(source.name):
            if not kind.can_generate() or source.config.is_encoder_decoder:
                raise ValueError(f"it is a {kind.__name__}, which is no causal language model")
            self._stops = end_tokens(source)
        self.tokenizer = load_tokenizer(source.name, source.commit)
        self.tokenizer.truncation_side = "left"
        self._model = load_as(kind, source, weights, self.device)
        self._model.generation_config = GenerationConfig()  # or the checkpoint's penalties would apply
        self.dtype: torch.dtype = self._model.dtype

    @property
    def max_tokens(self) -> int:
        return _positions(self._source.config)

    def _complete(self, request: Request, watcher: Callable[[], None] | None = None) -> None:
        for continuation in request.continuations:
            self._extend(continuation, request.most_tokens, request.sampling, watcher)

    def _extend(
        self, continuation: Continuation, most_tokens: int, sampling: Sampling, watcher: Callable[[], None] | None
    ) -> None:
        def leave_one_token(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            token = sampling.choose(logits, sampling.draw(torch.empty_like(logits)))
            continuation.extend(token.tolist())
            if watcher is not None:
                watcher()
            return torch.zeros_like(logits).scatter_(1, token[:, None], 1.0)

        def has_ended(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            return torch.tensor([continuation.ended], device=ids.device)

        ids = self._ids(continuation.ids)
        hooks = {"logits_processor": [leave_one_token], "stopping_criteria": [has_ended]}
        self._model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=most_tokens, **hooks)

    def _loss(self, ids: list[int]) -> torch.Tensor:
        row = self._ids(ids)
        logits = self._model(row, attention_mask=torch.ones_like(row)).logits[0]
        return summed_loss(logits, row[0], torch.Tensor.float)

    def _ids(self, ids: list[int]) -> torch.Tensor:
        return pack([Tokens(ids)], self._source.config.get_text_config().vocab_size, self.device).ids.long()[None]


class AnyEncoder:
    """Embeds as `Encoder.encode` does, but in padded batches."""

    _is_reranker = False

    def __init__(self, source: Source, weights: WeightFormat | None, device: Device) -> None:
        self.device, kind = chosen_device(device), model_class(source)
        with loading(source.name):
            is_plain_encoder = not kind.can_generate() and not kind.__name__.endswith("ForSequenceClassification")
            if source.config.is_encoder_decoder or not (is_plain_encoder or has_pooling(source)):
                raise ValueError(
                    f"it is a {kind.__name__}, and no embedder: it has no pooling of sentence-transformers"
                )
            self._pooling, self._options = Pooling.of(source), TextOptions.of(source)
        self.tokenizer = load_tokenizer(source.name, source.commit)
        self._model = load_as(model_class(source, headless=True), source, weights, self.device)
        self.dtype: torch.dtype = self._model.dtype
        table = getattr(getattr(self._model, "embeddings", None), "position_embeddings", None)
        unused = getattr(table, "padding_idx", None)  # RoBERTa's and MPNet's positions start after it
        positions = _positions(source.config) - (0 if unused is None else unused + 1)
        self.max_tokens = int(min(self._options.max_tokens or self.tokenizer.model_max_length, positions))

    @torch.no_grad()
    def encode(self, texts: Iterable[str]) -> torch.Tensor:
        rows = tokenize(self.tokenizer, self._options.cased(checked_texts("texts", texts)), self.max_tokens)
        if not all(row.ids for row in rows):
            raise ValueError("a text is empty, and this model's tokenizer adds no token that could be embedded")
        order = torch.tensor([len(row.ids) for row in rows]).argsort()  # so that a batch holds little padding
        vocabulary = self._model.config.get_text_config().vocab_size
        runs = tracked(order.split(_BATCH_TEXTS), "Embedding")
        pooled = [self._pooled(pack([rows[index] for index in run], vocabulary, self.device)) for run in runs]
        return torch.cat(pooled)[order.argsort()]

    def _pooled(self, batch: Packed) -> torch.Tensor:
        lengths = batch.starts.diff()
        kept = torch.arange(int(lengths.max()), device=self.device) < lengths[:, None]
        ids = torch.full_like(kept, self.tokenizer.pad_token_id or 0, dtype=torch.int64)
        hidden = self._model(ids.masked_scatter(kept, batch.ids.long()), attention_mask=kept.long()).last_hidden_state
        return self._pooling(hidden[kept], batch.starts)
