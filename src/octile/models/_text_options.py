"""How texts are prepared for an encoder, as the settings of sentence-transformers' Transformer module say."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from octile.checkpoints.scheme import check_option
from octile.models._numbers import check_whole
from octile.models._source import Source

# Each limits a text's tokens, and overrules those after it.
_LIMITS = (
    "processing_kwargs.common.max_length",
    "processing_kwargs.text.max_length",
    "tokenizer_args.model_max_length",
    "processor_kwargs.model_max_length",
    "max_seq_length",
)
_NO_LIMIT = int(1e30)  # what transformers gives a tokenizer that has none
# These choose how the work is done, or apply only to `encode_query` and `encode_document`.
_WITHOUT_EFFECT = ("backend", "unpad_inputs", "query_length", "document_length", "query_expansion")
_CALL_OPTIONS: dict[str, list[Any]] = {
    "padding": [True, "longest", "max_length"],
    "truncation": [True, "longest_first"],
    "add_special_tokens": [True],
}
_SUPPORTED: dict[str, list[Any]] = {
    "do_lower_case": [False, True],
    "transformer_task": ["feature-extraction", "sequence-classification"],
    "module_output_name": ["token_embeddings", "scores"],
    "modality_config.text.method": ["forward"],
    "modality_config.text.method_output_name": ["last_hidden_state", "logits"],
    **{f"processing_kwargs.{part}.{key}": each for part in ("common", "text") for key, each in _CALL_OPTIONS.items()},
}


class TextOptions(NamedTuple):
    max_tokens: int | None
    lower_case: bool

    @staticmethod
    def of(source: Source) -> "TextOptions":
        """An option that is not known here is refused, since it could change the result."""
        # The first releases of sentence-transformers named the file after the model's family.
        saved = source.json("sentence_bert_config.json") or source.json(f"sentence_{source.model_type}_config.json")
        settings = _flattened(saved)
        for key, value in settings.items():
            if key in _LIMITS:
                check_whole(key, value, 1, _NO_LIMIT)
            elif key in _SUPPORTED:
                check_option(key, value, _SUPPORTED[key])
            elif key.partition(".")[0] not in _WITHOUT_EFFECT:
                raise ValueError(f"sentence-transformers' option {key} is {value!r}, and Octile does not support it")
        limit = next((settings[key] for key in _LIMITS if key in settings), None)
        return TextOptions(limit, settings.get("do_lower_case", False))

    def cased(self, texts: list[str]) -> list[str]:
        return [text.lower() for text in texts] if self.lower_case else texts


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return each value that is not null, under its keys joined by dots."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            flat |= _flattened(value, f"{prefix}{key}.")
        elif value is not None:
            flat[prefix + key] = value
    return flat
