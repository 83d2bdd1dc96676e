"""One request's seed and settings, as plain values that can be logged, sent and replayed."""

import dataclasses
import json
import math
import secrets
from typing import Annotated, Any, Literal

import msgspec

from rowseed._api.seeds import derive_seed
from rowseed._api.storing import pickled_by_public_name
from rowseed._core import values
from rowseed._core.batch import STREAM

from . import loaders
from .json_values import checked, parsed
from .samplers import FIELDS, MAX_END_TOKENS, ON_HISTORY, SAMPLERS, Fields

# Every release knows these. Any other is stored only while it is set, since a release refuses fields that it lacks.
_ALWAYS_STORED = (
    *("seed", "temperature", "top_k", "top_p", "min_p", "filter_order"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty", "logit_bias"),
)
# JSON has no infinity, and JavaScript rounds integers past 2**53. So those and the seed are stored as text.
_Real = float | Literal["inf", "-inf"]
_KINDS = {name: _Real if field.kind is float else field.kind for name, field in FIELDS.items()}
_KINDS["seed"] = int | Annotated[str, msgspec.Meta(pattern=r"^-?[0-9]{1,20}$")]
_KINDS["logit_bias"] = dict[str, _Real] | list[tuple[int, float]]
_Stored = msgspec.defstruct(
    "Stored", [(name, kind | None, None) for name, kind in _KINDS.items()], forbid_unknown_fields=True
)


@pickled_by_public_name
@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class SamplingParams(Fields):
    """The seed and settings of one request: frozen, and checked when made. For any field, None stands for the default.

    Each sampler is off by default, and docs/samplers.md describes them.

    Args:
        (an entry for each of `Fields`)

    Example:
        >>> params = rowseed.SamplingParams(seed=42, top_p=0.9, logit_bias={13: -100})
        >>> params.top_p, params.logit_bias
        (0.9, ((13, -100.0),))
    """

    def __post_init__(self) -> None:
        for name, field in FIELDS.items():
            if (given := getattr(self, name)) is not field.default:
                object.__setattr__(self, name, field.default if given is None else field.check(name, given))
        if self.seed is None:
            object.__setattr__(self, "seed", secrets.randbits(63))  # which fit every engine's field, signed or not
        if len(self.end_tokens) > MAX_END_TOKENS:
            raise ValueError(f"end_tokens must have at most {MAX_END_TOKENS} ids, got {len(self.end_tokens)}")
        if self.samplers is None:
            return
        if self.filter_order != "top_k_first":
            raise ValueError("samplers gives the order of top_k, top_p and min_p, so leave filter_order out")
        for name, sampler in SAMPLERS.items():
            if name not in (*self.samplers, *ON_HISTORY) and sampler.is_on(self):
                raise ValueError(f"{' or '.join(sampler.switches)} is set, but samplers does not name {name!r}")

    def __repr__(self) -> str:
        return f"SamplingParams({', '.join(f'{name}={value!r}' for name, value in self._stored().items())})"

    def _stored(self) -> dict[str, Any]:
        """The fields that its JSON has."""
        return {name: it for name, it in vars(self).items() if name in _ALWAYS_STORED or it != FIELDS[name].default}

    def split(self, n: int) -> list["SamplingParams"]:
        """Copies with independent noise: copy i has the seed `derive_seed(seed, i)`.

        Args:
            n: how many.

        Example:
            >>> [child.seed == rowseed.derive_seed(42, 1) for child in rowseed.SamplingParams(seed=42).split(2)]
            [False, True]
        """
        if values.integer("n", n) < 0:
            raise ValueError(f"n must be at least 0, got {n}")
        return [dataclasses.replace(self, seed=derive_seed(self.seed, i)) for i in range(n)]

    def to_json(self) -> str:
        """Standard JSON. The seed is a decimal string, since JavaScript rounds integers past 2**53.

        Example:
            >>> rowseed.SamplingParams(seed=42).to_json()
            '{"stream": 1, "seed": "42", "temperature": 1.0, ...}'
        """
        stored = {name: _text_if_infinite(value) for name, value in self._stored().items()}
        bias = {token: _text_if_infinite(value) for token, value in self.logit_bias}
        return json.dumps({"stream": STREAM, **stored, "seed": str(self.seed), "logit_bias": bias})

    @classmethod
    def from_json(cls, text: str | bytes) -> "SamplingParams":
        """Reads what `to_json` wrote, in this release or an earlier one.

        Args:
            text: a JSON object with "stream" and "seed". A setting that is left out takes its default.

        Example:
            >>> rowseed.SamplingParams.from_json('{"stream": 1, "seed": "42", "top_k": 5}').top_k
            5
        """
        stored = checked("SamplingParams JSON", parsed("SamplingParams JSON", text), dict)
        stream = stored.pop("stream", None)
        if type(stream) is not int or stored.get("seed") is None:  # a request body's "stream" is true or false
            raise ValueError(
                'SamplingParams JSON needs a "stream" that is a number, and a "seed", or it cannot be replayed; '
                "for other programs' settings, use from_openai, from_llama_cpp or from_generation_config"
            )
        if stream != STREAM:
            raise ValueError(f"SamplingParams JSON is for stream {stream}, but this rowseed has only stream {STREAM}")
        checked("SamplingParams JSON", stored, _Stored)
        stored |= {name: float(it) for name, it in stored.items() if FIELDS[name].kind is float and type(it) is str}
        if isinstance(bias := stored.get("logit_bias"), dict):
            stored["logit_bias"] = {token: float(value) for token, value in bias.items()}
        return cls._loaded({**stored, "seed": int(stored["seed"])}, {})

    @classmethod
    def from_generation_config(cls, config_or_dict: Any, **overrides: Any) -> "SamplingParams":
        """The settings that transformers would sample with. As there, `top_k` is 50, and the draw is greedy without
        `do_sample`. A key that changes the draw is honoured or refused by name, and any other is passed over.

        Args:
            config_or_dict: a `GenerationConfig`, a dict, JSON text, or the `Path` of a generation_config.json.
            overrides: keywords of `SamplingParams`, such as the seed. They take the place of what is loaded.

        Example:
            >>> params = rowseed.SamplingParams.from_generation_config({"do_sample": True, "top_p": 0.9}, seed=1)
            >>> params.temperature, params.top_k, params.top_p
            (1.0, 50, 0.9)
        """
        return cls._loaded(loaders.generation_config(config_or_dict, overrides), overrides)

    @classmethod
    def from_openai(cls, body: Any, **overrides: Any) -> "SamplingParams":
        """The settings of a request to an OpenAI-compatible server, with vLLM's and SGLang's extra ones.

        A request does not say in which order its server filters. For vLLM's tokens pass `filter_order="min_p_first"`,
        and for SGLang's, `"joint"`.

        Args:
            body: a dict, JSON text or a `Path`.
            overrides: keywords of `SamplingParams`. They take the place of what is loaded.

        Example:
            >>> body = {"model": "m", "stream": True, "seed": 7, "top_p": None, "logit_bias": {"50256": -100}}
            >>> rowseed.SamplingParams.from_openai(body).logit_bias
            ((50256, -100.0),)
        """
        return cls._loaded(loaders.openai(body, overrides), overrides)

    @classmethod
    def from_llama_cpp(cls, body: Any, *, tokenizer: Any = None, **overrides: Any) -> "SamplingParams":
        """The settings of a request to llama.cpp's server, with its defaults and order. A body with `options`, or
        with one of Ollama's own such as `num_ctx`, gets Ollama's defaults.

        Args:
            body: a dict, JSON text or a `Path`. It may also be a GGUF file's metadata, or a SillyTavern preset.
            tokenizer: the model's, from transformers. It is needed for DRY's breakers, and for a bias on text.
            overrides: keywords of `SamplingParams`. They take the place of what is loaded.

        Example:
            >>> params = rowseed.SamplingParams.from_llama_cpp({"prompt": "Hi", "logit_bias": [[15043, False]]})
            >>> params.temperature, params.samplers[-1], params.logit_bias
            (0.8, 'temperature', ((15043, -inf),))
        """
        return cls._loaded(loaders.llama_cpp(body, tokenizer, overrides), overrides)

    @classmethod
    def _loaded(cls, loaded: dict[str, Any], overrides: dict[str, Any]) -> "SamplingParams":
        """A value of the wrong type is here a fault of the data, not of the program."""
        if unknown := overrides.keys() - FIELDS.keys():
            raise TypeError(f"SamplingParams has no setting {min(unknown)!r}")
        try:
            return cls(**{**loaded, **overrides})
        except TypeError as error:
            raise ValueError(str(error)) from None

    # A pickle holds the JSON, so there is one stored format, and it names its stream.
    def __getstate__(self) -> str:
        return self.to_json()

    def __setstate__(self, text: str) -> None:
        vars(self).update(vars(self.from_json(text)))


def _text_if_infinite(value: Any) -> Any:
    return str(value) if value in (math.inf, -math.inf) else value


SamplingParams.__doc__ = (SamplingParams.__doc__ or "").replace(
    "(an entry for each of `Fields`)", "\n        ".join(f"{name}: {field.about}." for name, field in FIELDS.items())
)
