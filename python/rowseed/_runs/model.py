"""A Hugging Face causal language model, as the commands use it. Importing this needs transformers."""

import datetime
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import rowseed
from rowseed._core.constants import GREEDY_BELOW
from rowseed.integrations.transformers._rollout import record
from rowseed.integrations.transformers._rows import Draw

from . import DTYPES
from .lines import checked_text
from .prompts import Messages
from .samples import Sample

_PIECE = 512  # positions whose logits are made at once


def _commit(model: str, revision: str | None) -> str | None:
    """The Hub's commit that a revision stands for now. A folder has none."""
    if Path(model).is_dir():
        return None
    if model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise ValueError("there is no such folder")
    return Path(transformers.utils.cached_file(model, "config.json", revision=revision)).parent.name


def _dated(template: str, date: str | None) -> str:
    """With that day in place of today. A template's keywords cannot be functions, so its calls are rewritten."""
    if date is None:
        return template
    day = datetime.date.fromisoformat(date)
    return re.sub(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", lambda call: repr(day.strftime(call[2])), template)


class Model:
    def __init__(self, name: str, revision: str | None, dtype: str | None, device: torch.device) -> None:
        if dtype not in (None, *DTYPES):
            raise ValueError(f'"dtype" must be one of {", ".join(DTYPES)}, got {dtype!r}')
        transformers.logging.disable_progress_bar()
        try:
            revision = _commit(name, revision)
            source = {"revision": revision or "main", "trust_remote_code": False}
            self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype or "auto", **source)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, **source)
        except (OSError, ValueError) as error:
            raise ValueError(f"cannot load the model {name!r}: {str(error).splitlines()[0]}") from None
        self.model.to(device)
        versions = {
            "rowseed": rowseed.__version__,
            "torch": torch.__version__,
            "transformers": transformers.__version__,
        }
        dtype = str(self.model.dtype).removeprefix("torch.")
        # What a record or a sample says of the model that made it.
        self.about: dict[str, Any] = dict(
            model=name, revision=revision, dtype=dtype, device=device.type, versions=versions
        )

    def take_settings(self) -> dict[str, Any]:
        """Those that its generation config states. transformers will apply none, as no audit could follow that."""
        stated: dict[str, Any] = self.model.generation_config.to_diff_dict()
        special = {name: stated.get(name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
        self.model.generation_config = transformers.GenerationConfig(**special)
        return stated

    def reads_the_date(self) -> bool:
        return "strftime_now" in str(self.tokenizer.chat_template)

    def encode(self, place: str, prompt: str | Messages, new_tokens: int, date: str | None = None) -> list[int]:
        ids: list[int]
        if isinstance(prompt, str):
            ids = self.tokenizer.encode(checked_text(place, prompt), verbose=False) or [self.tokenizer.bos_token_id]
        elif not self.tokenizer.chat_template:
            raise ValueError(f"{place} is a chat, but {self.about['model']} has no chat template")
        else:
            try:
                form = {"chat_template": _dated(self.tokenizer.get_chat_template(), date), "return_dict": False}
                ids = self.tokenizer.apply_chat_template(prompt, add_generation_prompt=True, **form)
            except Exception as error:  # a template raises what it likes
                raise ValueError(f"the model's chat template refuses {place}: {error}") from None
        if ids in ([None], []):
            raise ValueError(f"{place} is empty, and this model has no start token")
        self.check_length(place, len(ids), new_tokens)
        return ids

    def check_length(self, place: str, prompt: int, new: int) -> None:
        context = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        if context is not None and prompt + new > context:
            raise ValueError(f"{place} has {prompt} tokens; with {new} new ones that is past the model's {context}")

    def check(self, sample: Sample) -> None:
        """That a forward pass can take it. Its last token is no input."""
        self.check_length(f"the prompt of {sample}", len(sample.prompt_tokens), len(sample.tokens) - 1)
        vocab = self.model.get_input_embeddings().num_embeddings
        biased = [token for token, _ in sample.params.logit_bias]
        if (largest := max(sample.prompt_tokens + sample.tokens + biased)) >= vocab:
            raise ValueError(f"{sample} has the token {largest}, but the model has only {vocab}: is it the right one?")

    def text(self, before: list[int], ids: list[int], special: bool = False) -> str:
        """Decoded alone, `ids` would lose a leading space with some tokenizers."""
        start, whole = (self.tokenizer.decode(it, skip_special_tokens=not special) for it in (before, before + ids))
        return str(whole[len(start) :])

    def draw(self, samples: Sequence[Sample], step: Callable[[int], None] = lambda count: None) -> None:
        """Fills in the tokens of one batch, whose samples have the same limit and stops."""
        width, stops = max(len(sample.prompt_tokens) for sample in samples), samples[0].stop or []
        padded = [[-1] * (width - len(sample.prompt_tokens)) + sample.prompt_tokens for sample in samples]
        ids = torch.tensor(padded, device=self.model.device)
        reach = max((len(stop.encode()) for stop in stops), default=0) + 4  # in tokens, which have a byte at least

        def has_stopped(input_ids: Tensor, scores: Tensor, **unused: Any) -> Tensor:
            step(new := input_ids.shape[1] - width)
            tail = min(new, reach)
            rows = input_ids[:, -tail - 1 :].tolist()
            found = [any(stop in self.text(row[:1], row[1:], special=True) for stop in stops) for row in rows]
            return torch.tensor(found, device=input_ids.device)

        keywords = {
            "attention_mask": (ids >= 0).long(),
            "max_new_tokens": samples[0].max_new_tokens,
            "pad_token_id": self.tokenizer.eos_token_id or 0,
            "stopping_criteria": transformers.StoppingCriteriaList([has_stopped]),
        }
        tokens, [leads] = record(self.model, ids.clamp(min=0), [it.params for it in samples], keywords, _leads)
        ends = self.model.generation_config.eos_token_id
        for sample, drawn, ahead in zip(samples, tokens.tolist(), leads.tolist(), strict=True):
            sample.tokens = [token for token in drawn if token >= 0]
            sample.leads = [round(lead, 4) if 0 <= lead < torch.inf else None for lead in ahead[: len(sample.tokens)]]
            text = self.text(sample.prompt_tokens, sample.tokens)
            sample.text = text[: min((text.index(stop) for stop in stops if stop in text), default=None)]
            sample.finish = "length" if len(sample.tokens) == sample.max_new_tokens else "stop"
            if sample.text != text:
                sample.finish = "stop"
            elif sample.tokens[-1] in (ends if isinstance(ends, list) else [ends]):
                sample.finish = "end"

    @torch.no_grad()
    def logits(self, sample: Sample) -> Iterator[Tensor]:
        """One forward pass, for the logits that each token was drawn from. A long one goes in pieces, with a cache."""
        ids = torch.tensor([sample.prompt_tokens + sample.tokens[:-1]], device=self.model.device)
        takes = inspect.signature(self.model.forward).parameters
        name = next((name for name in ("cache", "past_key_values") if name in takes), None)
        piece = _PIECE if name else max(len(sample.tokens), 1)
        done, cache, first = 0, dict[str, Any](), len(sample.prompt_tokens) - 1
        for start in range(first, first + len(sample.tokens), piece):
            stop = min(start + piece, ids.shape[1])
            last = {"logits_to_keep": stop - start} if "logits_to_keep" in takes else {}
            output = self.model(ids[:, done:stop], use_cache=len(sample.tokens) > piece, **last, **cache)
            done, cache = stop, {name: output.get(name)} if name else {}
            yield output.logits[0, start - stop :]


def _leads(draw: Draw) -> list[Tensor]:
    """The runner-up wins the race without the winner, or has a greedy row's second logit. -1 if there is none."""
    logits = draw.batch.processed_logits(draw.logits, draw.offset, history=draw.history)
    temperature = [float(own.temperature + own.dynatemp_range >= GREEDY_BELOW) for own in draw.batch]
    arguments = draw.batch.seed, draw.offset
    second = rowseed.sample(logits.scatter(1, draw.tokens[:, None], -torch.inf), *arguments, temperature=temperature)
    margins = rowseed.audit_tokens(logits, second, *arguments, temperature=temperature).margins
    return [margins.masked_fill(second < 0, -1)]
