"""Run a language model on a text, and record what its attention layers receive."""

from typing import Any

import torch

from octile.bench.suites.accuracy import CAPTURE_DTYPE, Capture
from octile.cli._models import import_transformers, load_pretrained
from octile.cli._terminal import fail, warn
from octile.cli._texts import TextStart
from octile.models._source import load_tokenizer
from octile.models._tokens import prefix_for

TOKENS = 1_024

_IMPLEMENTATION = "octile_recorder"


@torch.no_grad()
def record(name: str, text: TextStart, layer_step: int, device: torch.device) -> Capture:
    """Return Q, K and V of the text's first tokens, in every `layer_step`th layer of the model `name`.

    The model runs in fp32 on transformers' own attention, so that the capture owes nothing to Octile or the device.
    """
    transformers = import_transformers()
    sdpa = transformers.AttentionInterface()["sdpa"]
    operands: list[list[torch.Tensor]] = []
    scales: list[float] = []

    def attend(module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *mask: Any, **options: Any) -> Any:
        if not getattr(module, "is_causal", True):
            fail(f"{name} is not a causal language model")
        operands.append([tensor[0].transpose(0, 1).to("cpu", CAPTURE_DTYPE) for tensor in (q, k, v)])
        scales.append(options.get("scaling") or q.shape[-1] ** -0.5)
        return sdpa(module, q, k, v, *mask, **options)

    transformers.AttentionInterface.register(_IMPLEMENTATION, attend)
    transformers.AttentionMaskInterface.register(_IMPLEMENTATION, transformers.AttentionMaskInterface()["sdpa"])
    model = load_pretrained(transformers.AutoModel, name, attn_implementation=_IMPLEMENTATION, dtype=torch.float32)
    tokens = _first_tokens(name, text, min(TOKENS, getattr(model.config, "max_position_embeddings", TOKENS)))
    try:
        model.to(device)(input_ids=tokens.to(device), use_cache=False)
        if not operands:
            fail(f"{name} does not use transformers' attention interface, so there is nothing to record")
        if len({tuple(tensor.shape for tensor in layer) for layer in operands}) > 1:
            fail(f"the layers of {name} differ in their heads, and this command takes only layers of one shape")
        q, k, v = map(torch.stack, zip(*operands[::layer_step], strict=True))
        return Capture(name, torch.arange(0, len(operands), layer_step), torch.tensor(scales[::layer_step]), q, k, v)
    except ValueError as error:
        fail(f"cannot run {name}: {error}")


def _first_tokens(name: str, text: TextStart, count: int) -> torch.Tensor:
    tokenizer = load_tokenizer(name)
    tokenizer.truncation_side = "right"
    content = prefix_for(tokenizer, text, count)
    tokens: torch.Tensor = tokenizer(content, truncation=True, max_length=count, return_tensors="pt").input_ids
    if tokens.shape[1] < count:
        warn(f"the text has only {tokens.shape[1]} of the {count:,} tokens that this command would take")
    return tokens
