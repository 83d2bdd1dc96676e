"""From a prompt to its token ids, as transformers' pipeline and vLLM make them, and from drawn ids to their text."""

import datetime
import functools
import re
from typing import Any, cast

from .prompts import Messages, Prompt


def ids_of(tokenizer: Any, prompt: Prompt, date: str | None) -> list[int]:
    is_plain = isinstance(prompt.content, str)
    text = prompt.content if is_plain else _chat_text(tokenizer, prompt, date)
    # A chat template writes the special tokens itself.
    special = prompt.options.get("add_special_tokens", is_plain)
    ids: list[int] = tokenizer.encode(text, add_special_tokens=special, verbose=False)
    if not ids and tokenizer.bos_token_id is None:
        raise ValueError(f"{prompt.place} is empty, and this model has no start token")
    return ids or [tokenizer.bos_token_id]


def _chat_text(tokenizer: Any, prompt: Prompt, date: str | None) -> str:
    if not tokenizer.chat_template:
        raise ValueError(f"{prompt.place} is a chat, but {tokenizer.name_or_path} has no chat template")
    options, messages = prompt.options, cast(Messages, prompt.content)
    keywords = {name: options[name] for name in ("tools", "documents") if options.get(name)}
    keywords |= options.get("chat_template_kwargs", {})
    template = _dated(tokenizer.get_chat_template(tools=keywords.get("tools")), date)
    if keywords and (unread := keywords.keys() - _variables(template)):
        raise ValueError(f'{prompt.place} has "{min(unread)}", which the model\'s chat template does not read')
    if not _reads_parts(template):  # vLLM then joins them too
        messages = [_joined(message) for message in messages]
    may_go_on = prompt.ends_in_an_answer and not options.get("add_generation_prompt")
    goes_on = options.get("continue_final_message", may_go_on)
    form = {"chat_template": template, "tokenize": False, "continue_final_message": goes_on}
    form["add_generation_prompt"] = options.get("add_generation_prompt", not goes_on)

    def rendered(keywords: dict[str, Any]) -> str:
        try:
            return str(tokenizer.apply_chat_template(messages, **form, **keywords))
        except Exception as error:  # a template raises what it likes
            raise ValueError(f"the model's chat template refuses {prompt.place}: {error}") from None

    text = rendered(keywords)
    for name, value in prompt.columns.items():
        if name in _variables(template) and rendered(keywords | {name: value}) != text:
            raise ValueError(
                f'{prompt.place} has "{name}", which the model\'s chat template reads: '
                'put it in "chat_template_kwargs", or rename it'
            )
    return text


def _joined(message: dict[str, Any]) -> dict[str, Any]:
    parts = message["content"]
    return message if isinstance(parts, str) else {**message, "content": "\n".join(part["text"] for part in parts)}


def _reads_parts(template: str) -> bool:
    return bool(re.search(r"""\bfor\s+\w+\s+in\s+\(?\s*(\w+\.content\b|\w+\[["']content["']\]|content\b)""", template))


@functools.cache
def _variables(template: str) -> frozenset[str]:
    """Those that it takes from its caller."""
    import jinja2.meta

    plain = re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", template)  # transformers' own tag, which writes nothing
    tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
    return frozenset(jinja2.meta.find_undeclared_variables(tree))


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
    form = {"skip_special_tokens": not special, "clean_up_tokenization_spaces": False}
    start, whole = (tokenizer.decode(it, **form) for it in (before, before + ids))
    return str(whole[len(start) :])
