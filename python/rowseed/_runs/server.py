"""Draws samples from an OpenAI-compatible vLLM or SGLang server. Importing this needs the openai package."""

import os
import re
import urllib.parse
from collections.abc import Iterator, Mapping, Set
from multiprocessing.pool import ThreadPool
from typing import Annotated, Any, TypeVar, cast

import msgspec
import openai

from rowseed import SamplingParams, _terminal
from rowseed._requests.json_values import checked

from .bodies import body_of
from .ends import Ends
from .evidence import USUAL_MISSES, binomial_evidence
from .samples import Key, Sample, Tokens, common

_Reply = TypeVar("_Reply")
_TRIAL_SAMPLES, _TRIAL_TOKENS = 32, 16


class Card(msgspec.Struct):
    id: str
    root: str | None = None  # where vLLM loaded it from
    owned_by: str = "unknown"
    max_model_len: int | None = None


class _Cards(msgspec.Struct):
    data: Annotated[list[Card], msgspec.Meta(min_length=1)]


class Choice(msgspec.Struct):
    finish_reason: str | None = None
    token_ids: Tokens | None = None
    prompt_token_ids: Tokens | None = None


class _Completion(msgspec.Struct):
    choices: tuple[Choice]


class Server:
    """The one place that talks to it, and so the one that knows its key. Each fault is a ConnectionError."""

    def __init__(self, url: str, timeout: float) -> None:
        parts = urllib.parse.urlsplit(url)
        if "@" in url or parts.query or parts.fragment:
            raise ValueError("--base-url must have no user, password or query: give a key in ROWSEED_API_KEY")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("--base-url must be like http://localhost:8000/v1")
        self.url, self._key = url.rstrip("/") + ("" if parts.path.strip("/") else "/v1"), _key()
        # The client would send what these hold: a key, an organisation and headers that are for another service.
        hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("OPENAI_")}
        try:
            self._client = openai.OpenAI(base_url=self.url, api_key=self._key or "none", timeout=timeout)
        finally:
            os.environ.update(hidden)

    def card(self, name: str | None) -> Card:
        """The served model of that name, or the only one."""
        cards = self._ask(_Cards, "/models").data
        found = [it for it in cards if it.id == name] or [it for it in cards if name in (None, it.root)]
        if not found or (name is None and len(cards) > 1):
            served = ", ".join(repr(it.id) for it in cards)
            advice = "pass --model" if name is None else f"if one is {name!r}, name it with --served-model"
            raise ValueError(f"{self.url} serves {served}: {advice}")
        return found[0]

    def complete(self, card: Card, prompt: list[int], params: SamplingParams, **limits: Any) -> Choice:
        """A choice that has at least one token, and that the server ended in an ordinary way."""
        body = {"model": card.id, "prompt": prompt, "return_token_ids": True, **body_of(params), **limits}
        [choice] = self._ask(_Completion, "/completions", body).choices
        if choice.finish_reason not in ("stop", "length"):
            raise self._fault(f"gave up on a request, with the finish reason {choice.finish_reason!r}")
        if not choice.token_ids:
            raise self._fault("gives no token ids, so a run from it could not be audited")
        if choice.prompt_token_ids not in (None, prompt):
            raise self._fault("changed a prompt's tokens")
        return choice

    def _ask(self, kind: type[_Reply], path: str, body: dict[str, Any] | None = None) -> _Reply:
        client = self._client
        try:
            reply = client.get(path, cast_to=object) if body is None else client.post(path, body=body, cast_to=object)
            return cast(_Reply, checked("its reply", reply, kind))
        except openai.APITimeoutError:
            raise self._fault(f"did not answer within --timeout {client.timeout} seconds") from None
        except openai.APIConnectionError as error:
            raise self._fault(f"cannot be reached: {error.__cause__ or error}") from None
        except (openai.AuthenticationError, openai.PermissionDeniedError):
            raise self._fault(
                "refuses the key in ROWSEED_API_KEY" if self._key else "needs a key in ROWSEED_API_KEY"
            ) from None
        except openai.APIStatusError as error:
            said = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
            raise self._fault(f"answered {path} with status {error.status_code}: {said}") from None
        except (openai.OpenAIError, ValueError) as error:
            raise self._fault(f"does not answer {path} as vLLM or SGLang would: {error}") from None

    def _fault(self, what: str) -> ConnectionError:
        """A server may quote the request's headers."""
        message = f"the server at {self.url} {what}"
        return ConnectionError((message.replace(self._key, "[the key]") if self._key else message)[:600])


def _key() -> str:
    key = os.environ.get("ROWSEED_API_KEY", "").strip()
    if not re.fullmatch(r"""[^\x00-\x20\x7f-\U0010ffff"'\\]*""", key):  # a message would show those as escapes
        raise ValueError("ROWSEED_API_KEY must be ASCII, with no space, quote or backslash")
    return key


class Remote:
    """A `Drawer`. It sends token ids and cuts the replies by our own rule, so its samples are those of a local run."""

    def __init__(self, server: Server, card: Card, ends: Ends, concurrency: int) -> None:
        self.server, self.card, self.ends, self.concurrency = server, card, ends, concurrency

    def draw(self, planned: list[Sample], done: Set[Key]) -> Iterator[list[Sample]]:
        missing = [sample for sample in planned if sample.key not in done]
        for sample in missing:  # what no server takes is refused before any work
            body_of(sample.params)
        with _terminal.bar("Sampling", len(planned), len(done)) as advance:
            for sample in self._drawn(missing):
                yield [sample]
                advance(1)

    def trial(self, planned: list[Sample], stored: Mapping[Key, list[int]]) -> str | None:
        """A server's logits move with its load. So the starts of many samples may miss as often as in an audit."""
        held = [sample for sample in planned if sample.key in stored]
        chosen = held[:: -(-len(held) // _TRIAL_SAMPLES)]
        starts = [
            msgspec.structs.replace(it, max_new_tokens=min(it.max_new_tokens or 1, _TRIAL_TOKENS)) for it in chosen
        ]
        misses = tokens = 0
        for sample in self._drawn(starts):
            same = common(sample.tokens, stored[sample.key])
            misses, tokens = misses + (same < len(sample.tokens)), tokens + min(same + 1, len(sample.tokens))
        # A low bar for the evidence, since a wrong refusal costs less than a run of two models.
        if binomial_evidence(misses, tokens, USUAL_MISSES) < 1:
            return None
        return f"drawn again, {misses} of {len(starts)} samples start with other tokens: the server has another model"

    def _drawn(self, planned: list[Sample]) -> Iterator[Sample]:
        """After a fault, no request is begun, and those in flight may still finish."""
        faults: list[str] = []

        def ask(sample: Sample) -> tuple[Sample, Choice | None]:
            try:
                return sample, None if faults else self._ask(sample)
            except ConnectionError as error:
                faults.append(f"for {sample}, {error}")
                return sample, None

        with ThreadPool(self.concurrency) as pool:  # unlike an executor's, its threads do not hold up an interrupt
            for sample, choice in pool.imap_unordered(ask, planned):
                if choice is not None:
                    yield self._with_tokens(sample, choice.token_ids or [])
        if faults:
            raise ConnectionError(faults[0])

    def _ask(self, sample: Sample) -> Choice:
        limit, stops = sample.max_new_tokens or 1, self.ends.is_special
        choice = self.server.complete(
            self.card,
            sample.prompt_tokens,
            sample.params,
            max_tokens=limit,
            min_tokens=min(sample.params.min_tokens, limit),
            stop=[stop for stop, is_special in stops.items() if not is_special],
            stop_token_ids=sample.end_tokens or [],
        )
        if choice.finish_reason == "length" and len(choice.token_ids or ()) < limit:
            raise ConnectionError(f"the server cut it short of {limit} tokens: raise its context or its own limit")
        return choice

    def _with_tokens(self, planned: Sample, tokens: list[int]) -> Sample:
        sample = self.ends.replay(planned, tokens)
        if sample.finish is None:  # the server has an end token of its own
            self.ends.finish(sample, "end")
        return sample
