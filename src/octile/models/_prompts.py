"""From prompts, which are texts, conversations or token ids, to tokens."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from octile.models._tokens import Tokens, check_text, tokenize

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]


def listed(prompts: Any) -> tuple[list[Any], bool]:
    """Return a list of prompts, and whether the argument was a single one."""
    if isinstance(prompts, str):
        return [prompts], True
    if isinstance(prompts, Mapping | bytes) or not isinstance(prompts, Iterable):
        kinds = "a list of strings, of message lists or of token lists, or one of those"
        raise TypeError(f"prompts must be {kinds}, not {type(prompts).__name__}")
    items = list(_plain(prompts))
    is_single = bool(items) and isinstance(items[0], Mapping | Integral)
    return ([items] if is_single else list(map(_plain, items))), is_single


def _plain(values: Any) -> Any:
    """A tensor or an array as lists."""
    return values.tolist() if hasattr(values, "tolist") else values


def prompt_tokens(tokenizer: Any, prompts: Sequence[Any], chat: bool, limit: int, vocabulary: int) -> list[Tokens]:
    """Return each prompt's last `limit` tokens. With `chat`, a text is a user's message."""
    rows: dict[int, Tokens] = {}
    texts: dict[int, str] = {}
    chats: dict[int, str] = {}
    for index, prompt in enumerate(prompts):
        name = f"prompts[{index}]"
        if not isinstance(prompt, list | tuple):
            check_text(name, prompt)
            if chat:
                chats[index] = _in_template(tokenizer, name, [{"role": "user", "content": prompt}])
            else:
                texts[index] = prompt
        elif prompt and isinstance(prompt[0], Mapping):
            chats[index] = _in_template(tokenizer, name, prompt)
        elif chat:
            raise ValueError(f"chat is for texts, but {name} is token ids")
        else:
            rows[index] = _checked_ids(name, prompt, limit, vocabulary)
    for group, add_special_tokens in ((texts, True), (chats, False)):  # a template brings its own
        tokens = tokenize(tokenizer, list(group.values()), limit, add_special_tokens=add_special_tokens)
        rows |= dict(zip(group, tokens, strict=True))
    return [rows[index] for index in range(len(prompts))]


def _in_template(tokenizer: Any, name: str, messages: Sequence[Any]) -> str:
    """A template may print whatever it is given, so a message that is not text is refused first."""
    from jinja2 import TemplateError

    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or "role" not in message or not message.keys() & {"content", "tool_calls"}:
            raise ValueError(f"{name}[{index}] must be a message with a role and a content, not {message!r}")
        check_text(f"the role of {name}[{index}]", message["role"])
        if message.get("content") is not None or "tool_calls" not in message:
            check_text(f"the content of {name}[{index}]", message["content"])
    if tokenizer.chat_template is None:
        raise ValueError(f"{tokenizer.name_or_path} has no chat template")
    try:
        return str(tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False))
    except TemplateError as error:
        raise ValueError(f"the chat template refuses {name}: {error}") from error


def _checked_ids(name: str, ids: Sequence[Any], limit: int, vocabulary: int) -> Tokens:
    for token in ids:
        if isinstance(token, bool) or not isinstance(token, Integral):
            raise TypeError(f"{name} must hold token ids or messages, but holds {token!r}")
        if not 0 <= int(token) < vocabulary:
            raise ValueError(f"{name} holds the token {token}, but the model's are from 0 to {vocabulary - 1}")
    if len(ids) > limit:
        warnings.warn(f"cutting {name} to the limit of {limit} tokens", stacklevel=2)
    return Tokens(list(map(int, ids[-limit:])))
