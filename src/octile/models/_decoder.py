"""`octile.models.Decoder`: text generation and perplexity."""

import os
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing

import torch

from octile.checkpoints.description import cache_dtype
from octile.checkpoints.sites import ExpertsSite, Site
from octile.models import _families
from octile.models._attention_blocks import CacheFormat
from octile.models._continuation import Continuation
from octile.models._graph import graph_lock
from octile.models._language_model import LanguageModel
from octile.models._model import Device, Model, sixteen_bits
from octile.models._prompts import Prompt, listed
from octile.models._quantizing import ROUTERS, WeightFormat
from octile.models._smoothing import Format, format_dtype
from octile.models._stack import Stack
from octile.models._text_model import Request, TextModel, end_tokens
from octile.models._tokens import Tokens

_STEPS_BETWEEN_LOOKS = 8  # on a GPU, where looking at the tokens makes the host wait


class Decoder(Model, TextModel):
    """A language model on fused layers, with ragged prefill, a paged cache and graph-captured decode.

    It runs Llama, Mistral, Mixtral, Qwen2, Qwen3, Qwen3-MoE, gpt-oss and DeepSeek-V3. `load` runs other families.

    >>> decoder = Decoder.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", weights="fp8", kv="int8")
    >>> decoder.generate(["One, two, three,"], max_new_tokens=2)
    [' four,']
    """

    _MODEL_TYPES = tuple(_families.FAMILIES)

    def __init__(
        self,
        name: str | os.PathLike[str],
        weights: WeightFormat | None,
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
        weights: WeightFormat | None = None,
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

    def stream(
        self,
        prompt: Prompt,
        *,
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Iterable[str] = (),
        chat: bool = False,
    ) -> Iterator[str]:
        """Yield one prompt's continuation in pieces, as it is generated. The arguments are those of `generate`.

        Nothing is computed ahead, so to stop early, stop iterating.
        """
        each, is_single = listed(prompt)
        if not is_single:
            raise TypeError(
                "prompt must be one text, one list of messages or one list of token ids; generate takes many"
            )
        sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        request = self._request(each, max_new_tokens, sampling, stop, chat)
        (batch,) = request.batches
        return (piece for _ in self._looks(batch, request, 1) if (piece := batch[0].take()))

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write the model and its tokenizer to a new or empty folder. A failure leaves nothing behind.

        A checkpoint describes only a cache with static scales, so `kv` is left out, with a warning.
        """
        if self._kv not in (None, cache_dtype(self._weights.quantization)):
            warnings.warn("kv is not saved with a model; pass it to from_pretrained again", stacklevel=2)
        if self._source.model_type == "gpt_oss" and self._weights.quantization.get("quant_method") not in (
            None,
            "mxfp4",
        ):
            warnings.warn("other programs load a quantized gpt-oss only if its weights are 'mxfp4'", stacklevel=2)
        super().save_pretrained(folder)

    def _complete(self, request: Request, watcher: Callable[[], None] | None = None) -> None:
        at_once = _STEPS_BETWEEN_LOOKS if self.device.type == "cuda" and watcher is None else 1
        for batch in request.batches:
            with graph_lock(self.device):  # batches take turns, so that a GPU holds one cache at a time
                for _ in self._looks(batch, request, at_once):
                    if watcher is not None:
                        watcher()

    def _looks(self, batch: list[Continuation], request: Request, at_once: int) -> Generator[None, None, None]:
        """Extend a batch by `at_once` tokens before each yield, until all of it has ended."""
        prompts = [Tokens(each.ids) for each in batch]
        with closing(self._network.new_tokens(prompts, request.most_tokens, request.sampling, at_once)) as looks:
            for rows in looks:
                for continuation, tokens in zip(batch, rows, strict=True):
                    continuation.extend(tokens)
                yield
                if all(each.ended for each in batch):
                    return

    def _loss(self, ids: list[int]) -> torch.Tensor:
        loss: torch.Tensor = self._network.loss(ids)
        return loss

    def _configure(self) -> None:
        self._shape = _families.shape_of(self._source.config)
        self._stops = end_tokens(self._source)

    def _see_tensors(self) -> None:
        self._weights.check_layers(len(self._shape.layers), self._shape.layer_name, self._shape.unused_layers)

    def _gpu_dtype(self) -> torch.dtype:
        return sixteen_bits(self._source.config)

    def _sites(self) -> list[Site | ExpertsSite]:
        return self._shape.sites()

    def _float_layers(self) -> list[str]:
        return ["lm_head", ROUTERS] if any(isinstance(site, ExpertsSite) for site in self._sites()) else ["lm_head"]

    def _build(self) -> LanguageModel:
        stored = cache_dtype(self._weights.quantization)
        cache = CacheFormat(self._kv or stored, static=stored is not None and self._kv in (None, stored))
        return LanguageModel(Stack(self._shape, self._weights, cache), self._weights, self._source.config)

    def _tokenize(self, texts: list[str]) -> list[Tokens]:
        return self._prompt_tokens(texts, self.max_tokens)

    def _read(self, network: LanguageModel, batch: list[Tokens]) -> torch.Tensor:
        return network.prefill(batch).hidden
