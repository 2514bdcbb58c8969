"""The transformers suite: layers of Llama 3 8B's shape with random weights, under `"octile"` and under `"sdpa"`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from octile import attention
from octile.bench.harness.numerics import row_error
from octile.bench.harness.suite import Case, Group, Suite, Trial

_DTYPE = torch.bfloat16
_VOCABULARY = 1_024
_MOST_STEPS = 4_096  # more than a race has calls
_REFERENCE_CHUNK = 1_024  # tokens, so that eager attention's scores stay small
_LOGITS_TOLERANCE = 0.06  # bf16 layers give about 0.02; attention to the wrong keys gives about 1
_SDPA_WITHOUT_A_MASK = "sdpa_without_a_mask"
# cuDNN would spend milliseconds on planning for each new length.
_DECODE_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Llama:
    layers: int = 2
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    intermediate: int = 14_336

    @property
    def weight_bytes(self) -> int:
        columns = 2 * (self.heads + self.kv_heads) * self.dim + 3 * self.intermediate
        return self.layers * self.heads * self.dim * columns * _DTYPE.itemsize

    def models(self, device: torch.device, peer: str) -> tuple[Any, Any, Any]:
        """One set of weights three times: on Octile, on the peer, and in fp32 on eager attention."""
        ours = self._model("octile", _DTYPE, device)
        theirs, exact = self._model(peer, _DTYPE, device), self._model("eager", torch.float32, device)
        theirs.load_state_dict(ours.state_dict(), assign=True)
        exact.load_state_dict(ours.state_dict())
        return ours, theirs, exact

    def _model(self, implementation: str, dtype: torch.dtype, device: torch.device) -> Any:
        transformers = _transformers()
        config = transformers.LlamaConfig(
            vocab_size=_VOCABULARY,
            hidden_size=self.heads * self.dim,
            intermediate_size=self.intermediate,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
        )
        with device:
            model = transformers.AutoModelForCausalLM.from_config(
                config, attn_implementation=implementation, dtype=dtype
            )
        return model.eval()


def _transformers() -> Any:
    """Imported late, because it is optional and slow."""
    import transformers

    from octile.compat.transformers import register

    register()
    # While a graph is captured, transformers 5.17 gives "sdpa" a dense mask that an eager call is spared. A name with
    # no mask function gets none.
    transformers.AttentionInterface.register(_SDPA_WITHOUT_A_MASK, transformers.AttentionInterface()["sdpa"])
    return transformers


class _Text:
    """A model that reads a text piece by piece, into a cache that grows as `generate`'s does."""

    def __init__(self, model: Any, tokens: torch.Tensor, new_cache: Callable[[], Any]) -> None:
        self._model, self._tokens, self._cache, self.length = model, tokens, new_cache(), 0

    def read(self, count: int, mask: torch.Tensor | None = None) -> tuple[int, torch.Tensor]:
        """Return the number of tokens so far, and the logits of the next."""
        start, self.length = self.length, self.length + count
        tokens, mask = self._tokens[:, start : self.length], None if mask is None else mask[:, : self.length]
        return self.length, self._model(tokens, mask, None, self._cache, logits_to_keep=1).logits


def _texts(length: int, device: torch.device) -> Callable[[Any], _Text]:
    tokens = torch.randint(_VOCABULARY, (1, length), device=device)
    return partial(_Text, tokens=tokens, new_cache=_transformers().DynamicCache)


def _error(new_text: Callable[[], _Text], result: tuple[int, torch.Tensor]) -> float:
    text, (length, logits) = new_text(), result
    while text.length < length:
        _, expected = text.read(min(_REFERENCE_CHUNK, length - text.length))
    return row_error(logits, expected).item()


def _prefill(llama: Llama, length: int, device: torch.device) -> Trial:
    ours, theirs, exact = llama.models(device, _SDPA_WITHOUT_A_MASK)
    text = _texts(length, device)
    peers = {"sdpa": lambda: text(theirs).read(length)}
    return Trial(lambda: text(ours).read(length), peers, partial(_error, partial(text, exact)))


def _decode(llama: Llama, prompt: int, device: torch.device) -> Trial:
    ours, theirs, exact = llama.models(device, "sdpa")
    new_text = _texts(prompt + _MOST_STEPS, device)
    mask = torch.ones(1, prompt + _MOST_STEPS, dtype=torch.int64, device=device)  # as a tokenizer gives

    def advance(text: _Text, count: int) -> tuple[int, torch.Tensor]:
        with sdpa_kernel(_DECODE_KERNELS):
            return text.read(count, mask)

    def steps(model: Any) -> Callable[[], Any]:
        advance(text := new_text(model), prompt)
        return partial(advance, text, 1)

    return Trial(steps(ours), {"sdpa": steps(theirs)}, partial(_error, partial(new_text, exact)))


def _attention_alone(llama: Llama, queries: int, keys: int, device: torch.device) -> Trial:
    """One layer's call, which takes the model's kernels and needs no transformers."""
    q = torch.randn(1, queries, llama.heads, llama.dim, dtype=_DTYPE, device=device)
    k, v = torch.randn(2, 1, llama.kv_heads, keys, llama.dim, dtype=_DTYPE, device=device).transpose(2, 3)
    is_token = q.new_ones(1, 1, 1, keys, dtype=torch.bool) if queries == 1 else None
    call = partial(attention, q, k, v, causal=True, bias=is_token)
    return Trial(call, {}, lambda out: row_error(out, call(out_dtype=torch.float32, backend="reference")).item())


def prefill_case(llama: Llama, length: int) -> Case:
    alone = partial(_attention_alone, llama, length, length)
    name = f"{llama.layers} layers, {length} tokens"
    return Case(name, 1, llama.weight_bytes, _LOGITS_TOLERANCE, partial(_prefill, llama, length), alone)


def decode_case(llama: Llama, prompt: int) -> Case:
    alone = partial(_attention_alone, llama, 1, prompt + 1)
    name = f"{llama.layers} layers, from {prompt} tokens on"
    return Case(name, 1, llama.weight_bytes, _LOGITS_TOLERANCE, partial(_decode, llama, prompt), alone, on_host=True)


SUITE = Suite(
    "transformers",
    "Race a Llama-shaped transformers model on Octile against the same on SDPA.",
    [
        Group("prefill", "Prefill", "µs", [prefill_case(Llama(), 8_192)]),
        Group("decode", "An eager decode step over a cache that grows", "µs", [decode_case(Llama(), 1_024)]),
    ],
)
