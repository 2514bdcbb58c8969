"""`octile.models.Decoder`: text generation and perplexity."""

import math
import os
import warnings
from collections.abc import Iterable
from typing import overload

import torch

from octile.checkpoints.compressed_tensors import cache_dtype
from octile.models import _llama_shape
from octile.models._language_model import LanguageModel
from octile.models._llama import Llama
from octile.models._model import Device, Model
from octile.models._numbers import check_whole
from octile.models._progress import tracked
from octile.models._projection import Site
from octile.models._smoothing import Format, format_dtype
from octile.models._tokens import Tokens, batches, checked_texts, prefix_for, token_rows, tokenize
from octile.operands.checks import INT64_MAX, check_number, check_positive, check_type

_BATCH_TOKENS = 32_768


class Decoder(Model):
    """A Llama, Mistral, Qwen2 or Qwen3 model, with ragged prefill, a paged cache and graph-captured decode.

    >>> decoder = Decoder.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", weights="fp8", kv="int8")
    >>> decoder.generate(["One, two, three,"], max_new_tokens=2)
    [' four,']
    """

    _MODEL_TYPES = _llama_shape.MODEL_TYPES
    _HEADS = ("lm_head",)

    def __init__(
        self,
        name: str | os.PathLike[str],
        weights: Format | None,
        kv: Format | None,
        calibration: Iterable[str] | None,
        device: Device,
    ) -> None:
        self._kv = None if kv is None else format_dtype("kv", kv)
        super().__init__(name, weights, calibration, device)
        self.tokenizer.truncation_side = "left"  # a prompt's end is what the answer follows

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        *,
        weights: Format | None = None,
        kv: Format | None = None,
        calibration: Iterable[str] | None = None,
        device: Device = None,
    ) -> "Decoder":
        """Load a model. `kv`, `"int8"` or `"fp8"`, keeps the cache in 8 bits; by default it is as the checkpoint says.

        The other arguments are those of `Encoder.from_pretrained`.
        """
        return cls(name_or_folder, weights, kv, calibration, device)

    @property
    def max_tokens(self) -> int:
        """The most tokens of a prompt and its continuation together."""
        return self._shape.positions

    @overload
    def generate(  # type: ignore[overload-overlap]  # a string is an iterable of strings too
        self,
        prompts: str,
        *,
        max_new_tokens: int = ...,
        temperature: float = ...,
        chat: bool = ...,
        batch_tokens: int = ...,
    ) -> str: ...

    @overload
    def generate(
        self,
        prompts: Iterable[str],
        *,
        max_new_tokens: int = ...,
        temperature: float = ...,
        chat: bool = ...,
        batch_tokens: int = ...,
    ) -> list[str]: ...

    @torch.no_grad()
    def generate(
        self,
        prompts: str | Iterable[str],
        *,
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        chat: bool = False,
        batch_tokens: int = _BATCH_TOKENS,
    ) -> str | list[str]:
        """Return each prompt's continuation, without the prompt. A single string gives a single string.

        Args:
            prompts: One that leaves no room for `max_new_tokens` loses its beginning, with a warning.
            max_new_tokens: A continuation ends there, or at the model's end-of-text token.
            temperature: 0 takes the likeliest token. Above that, tokens are drawn with PyTorch's generator.
            chat: Puts each prompt into the model's chat template, as a user's message.
            batch_tokens: The most tokens, old and new, that the cache holds at once.
        """
        texts = checked_texts("prompts", [prompts] if isinstance(prompts, str) else prompts)
        check_positive("max_new_tokens", max_new_tokens)
        check_number("temperature", temperature)
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be finite and at least 0, not {temperature}")
        if (limit := self.max_tokens - max_new_tokens) <= self.tokenizer.num_special_tokens_to_add():
            raise ValueError(f"max_new_tokens is {max_new_tokens}, which leaves a prompt no room in {self.max_tokens}")
        rows = self._prompt_tokens(list(map(self._as_message, texts)) if chat else texts, limit, not chat)
        results = []
        for batch in batches(rows, batch_tokens, max_new_tokens):
            new = self._network.continuations(batch, max_new_tokens, temperature, self._stops)
            results += [self._new_text(row.ids, ids) for row, ids in zip(batch, new, strict=True)]
        return results[0] if isinstance(prompts, str) else results

    @torch.no_grad()
    def perplexity(self, text: str, *, window: int = 512, windows: int | None = None) -> float:
        """Return the perplexity on the first `windows` runs of `window` tokens, or on all of them.

        Each run starts afresh. If the cache has 8 bits, every token attends through it, as it would in decode.
        """
        check_type("text", text, str, "a string")
        check_positive("window", window)
        if not 2 <= window <= self.max_tokens:
            raise ValueError(f"window is {window}, but must be from 2 to the model's limit of {self.max_tokens}")
        if windows is not None:
            check_positive("windows", windows)
            text = prefix_for(self.tokenizer, text, window * windows)
        ids = token_rows(self.tokenizer, [text])[0].ids
        runs = [ids[start : start + window] for start in range(0, len(ids) - 1, window)][:windows]
        if not runs:
            raise ValueError(f"the text has {len(ids)} tokens, and perplexity takes at least two")
        loss = torch.stack([self._network.loss(run) for run in tracked(runs, "Scoring")]).sum()
        return float(torch.exp(loss / sum(len(run) - 1 for run in runs)))

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write the model and its tokenizer to a new or empty folder. A failure leaves nothing behind.

        A checkpoint describes only a cache with static scales, so `kv` is left out, with a warning.
        """
        if self._kv not in (None, cache_dtype(self._weights.quantization)):
            warnings.warn("kv is not saved with a model; pass it to from_pretrained again", stacklevel=2)
        super().save_pretrained(folder)

    def _as_message(self, text: str) -> str:
        if self.tokenizer.chat_template is None:
            raise ValueError(f"{self._source.name} has no chat template")
        messages = [{"role": "user", "content": text}]
        return str(self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))

    def _prompt_tokens(self, texts: list[str], limit: int, add_special_tokens: bool = True) -> list[Tokens]:
        """An empty prompt becomes the token that a text begins with, or else the one that ended the last."""
        rows = tokenize(self.tokenizer, texts, limit, add_special_tokens=add_special_tokens)
        openers = [token for token in (self.tokenizer.bos_token_id, *self._stops) if token is not None]
        if not openers and not all(row.ids for row in rows):
            raise ValueError(f"a prompt is empty, and {self._source.name} has no token to begin a text with")
        return [Tokens(row.ids or openers[:1]) for row in rows]

    def _new_text(self, prompt: list[int], new: list[int]) -> str:
        """Some tokenizers drop the space that a text begins with, so decode the continuation in its context."""
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        before, after, alone = (self.tokenizer.decode(ids, **options) for ids in (prompt, prompt + new, new))
        return str(after.removeprefix(before) if after.startswith(before) else alone)

    def _configure(self) -> None:
        self._shape = _llama_shape.LlamaShape.of(self._source.config)
        stops = self._source.json("generation_config.json").get("eos_token_id", self._source.config.eos_token_id)
        self._stops: list[int] = stops if isinstance(stops, list) else [] if stops is None else [stops]
        for stop in self._stops:
            check_whole("eos_token_id", stop, 0, INT64_MAX)

    def _gpu_dtype(self) -> torch.dtype:
        return torch.float16 if self._source.config.dtype == torch.float16 else torch.bfloat16

    def _layer_name(self, index: int) -> str:
        return self._shape.layer_name(index)

    def _sites(self) -> list[Site]:
        return self._shape.sites()

    def _build(self) -> LanguageModel:
        stored = cache_dtype(self._weights.quantization)
        dtype = self._kv or stored
        layers = Llama(self._shape, self._weights, dtype, static_cache=stored is not None and dtype == stored)
        return LanguageModel(layers, self._weights, self._source.config)

    def _tokenize(self, texts: list[str]) -> list[Tokens]:
        return self._prompt_tokens(texts, self.max_tokens)

    def _read(self, network: LanguageModel, batch: list[Tokens]) -> torch.Tensor:
        return network.prefill(batch).hidden
