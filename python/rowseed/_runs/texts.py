"""From a prompt to its token ids, and from drawn ids to their text."""

import datetime
import re
from typing import Any

from .prompts import Prompt


def ids_of(tokenizer: Any, prompt: Prompt, date: str | None) -> list[int]:
    ids: list[int]
    if isinstance(prompt.content, str):
        ids = tokenizer.encode(prompt.content, verbose=False) or [tokenizer.bos_token_id]
    elif not tokenizer.chat_template:
        raise ValueError(f"{prompt.place} is a chat, but {tokenizer.name_or_path} has no chat template")
    else:
        try:
            form = {"chat_template": _dated(tokenizer.get_chat_template(), date), "return_dict": False}
            ids = tokenizer.apply_chat_template(prompt.content, add_generation_prompt=True, **form)
        except Exception as error:  # a template raises what it likes
            raise ValueError(f"the model's chat template refuses {prompt.place}: {error}") from None
    if ids in ([None], []):
        raise ValueError(f"{prompt.place} is empty, and this model has no start token")
    return ids


def today(tokenizer: Any) -> str | None:
    """None if the chat template does not read the date."""
    return datetime.date.today().isoformat() if "strftime_now" in str(tokenizer.chat_template) else None


def _dated(template: str, date: str | None) -> str:
    """With that day in place of today. A template's keywords cannot be functions, so its calls are rewritten."""
    if date is None:
        return template
    day = datetime.date.fromisoformat(date)
    return re.sub(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", lambda call: repr(day.strftime(call[2])), template)


def text_of(tokenizer: Any, before: list[int], ids: list[int], special: bool = False) -> str:
    """Decoded alone, `ids` would lose a leading space with some tokenizers."""
    start, whole = (tokenizer.decode(it, skip_special_tokens=not special) for it in (before, before + ids))
    return str(whole[len(start) :])
