"""Sentence embeddings from a transformers encoder: the mean of its token vectors, scaled to length 1."""

from collections.abc import Sequence

import torch

from octile import trace
from octile.cli._models import (
    DEFAULT_ENCODER,
    check_finite,
    default_device,
    describe_run,
    import_transformers,
    load_pretrained,
)
from octile.cli._terminal import fail, warn, with_progress
from octile.models._source import load_tokenizer

_BATCH_SIZE = 64


class Embedder:
    """A model and its tokenizer, on the GPU if there is one."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._device = default_device()
        self._dtype = torch.float16 if self._device.type == "cuda" else torch.float32  # the Hopper kernel is 16-bit
        self._transformers = import_transformers()
        config = load_pretrained(self._transformers.AutoConfig, name)
        self._tokenizer = load_tokenizer(name)
        if self._tokenizer.pad_token is None or not hasattr(config, "max_position_embeddings"):
            fail(f"{name} is a {config.model_type} model; this command takes a text encoder such as {DEFAULT_ENCODER}")
        self._token_limit = min(self._tokenizer.model_max_length, config.max_position_embeddings)

    def __str__(self) -> str:
        return describe_run(self._name, self._dtype, self._device)

    def with_octile(self, sentences: Sequence[str]) -> tuple[torch.Tensor, list[str]]:
        """Return the embeddings with Octile's attention, and the name of every kernel that it launched."""
        cut = sum(len(self._tokenizer(sentence).input_ids) > self._token_limit for sentence in sentences)
        if cut:
            warn(f"cutting {cut} of {len(sentences)} sentences to the model's limit of {self._token_limit} tokens")
        with trace() as calls:
            embeddings = self._embed(sentences, "octile", self._dtype)
        if not calls:
            fail(f"{self._name} does not use transformers' attention interface, so Octile never ran")
        return embeddings, [call.name for call in calls]

    def with_transformers(self, sentences: Sequence[str]) -> torch.Tensor:
        """Return the embeddings with transformers' own eager attention, in fp32."""
        return self._embed(sentences, "eager", torch.float32)

    @torch.no_grad()
    def _embed(self, sentences: Sequence[str], attention: str, dtype: torch.dtype) -> torch.Tensor:
        model = load_pretrained(self._transformers.AutoModel, self._name, attn_implementation=attention, dtype=dtype)
        model.to(self._device)
        sums = []
        for start in with_progress(range(0, len(sentences), _BATCH_SIZE), f"Embedding with {attention} attention"):
            batch = self._tokenizer(
                list(sentences[start : start + _BATCH_SIZE]),
                padding=True,
                truncation=True,
                max_length=self._token_limit,
                return_tensors="pt",
            ).to(self._device)
            try:
                tokens = model(**batch).last_hidden_state
            except ValueError as error:
                fail(f"cannot run {self._name}: {error}")
            sums.append((tokens.float() * batch.attention_mask[..., None]).sum(dim=1))
        embeddings = torch.nn.functional.normalize(torch.cat(sums)).cpu()
        check_finite(f"the embeddings from {self._name} with {attention} attention", embeddings)
        return embeddings
