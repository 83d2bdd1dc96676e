"""One request's seed and settings, as plain values that can be logged, sent and replayed."""

import dataclasses
import json
import math
import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

from rowseed._api.seeds import derive_seed
from rowseed._api.storing import load_json, pickled_by_public_name
from rowseed._core import values
from rowseed._core.batch import MAX_VOCAB, STREAM
from rowseed._core.settings import PENALTIES, SETTINGS, FilterOrder

from . import loaders
from . import samplers as chain

# The settings that a request keeps, by the names of its fields. The first are those of the fused calls.
FUSED_FIELDS = {name: setting for name, setting in SETTINGS.items() if name != "offset"}
FUSED_FIELDS |= {f"{name}_penalty": setting for name, setting in PENALTIES.items()}
FIELDS = FUSED_FIELDS | chain.SAMPLER_SETTINGS
_REAL_FIELDS = [name for name, setting in FIELDS.items() if setting.dtype.is_floating_point]
# Every release knows these. Any other is stored only while it is on, since a release refuses fields that it lacks.
_ALWAYS_STORED = "seed temperature top_k top_p min_p filter_order repetition_penalty frequency_penalty presence_penalty"
_ALWAYS_STORED += " logit_bias"
_bias_value = values.real(-math.inf, math.inf, "a number or an infinity")


@pickled_by_public_name
@dataclasses.dataclass(frozen=True, init=False, repr=False)
class SamplingParams:
    """The seed and settings of one request: frozen, and checked when made.

    Args:
        seed: None draws one from the operating system, once, and `.seed` then holds it.
        temperature: it and the filters are as in `sample`, and the penalties as in `apply_penalties`. For any
            setting, None stands for the default.
        logit_bias: maps token ids to values. It is kept as pairs sorted by id.
        typical_p: it and the settings after it are those of the samplers in docs/samplers.md, which
            `SamplingBatch.step` runs. Each is off by default.
        dry_breakers: the token ids that end a repeat.
        penalty_last_n: makes all three penalties count the last n tokens of prompt and output; -1 for all.
        min_tokens: `end_tokens` are dead until the output has this many tokens.
        end_tokens: the ids that end a text, at most 128.
        samplers: their order, such as ("top_k", "min_p", "temperature"). By default, that of transformers.

    Example:
        >>> params = rowseed.SamplingParams(seed=42, top_p=0.9, logit_bias={13: -100})
        >>> params.top_p, params.logit_bias
        (0.9, ((13, -100.0),))
    """

    seed: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    filter_order: FilterOrder
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    logit_bias: tuple[tuple[int, float], ...]
    typical_p: float
    epsilon_cutoff: float
    eta_cutoff: float
    top_h: float
    top_n_sigma: float
    xtc_probability: float
    xtc_threshold: float
    dynatemp_range: float
    dynatemp_exponent: float
    dry_multiplier: float
    dry_base: float
    dry_allowed_length: int
    dry_penalty_last_n: int
    dry_breakers: tuple[int, ...]
    no_repeat_ngram_size: int
    penalty_last_n: int | None
    samplers: tuple[str, ...] | None
    min_tokens: int
    end_tokens: tuple[int, ...]

    def __init__(
        self,
        *,
        seed: int | None = None,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        filter_order: FilterOrder = "top_k_first",
        repetition_penalty: float = 1.0,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | Iterable[tuple[int, float]] | None = None,
        typical_p: float = 1.0,
        epsilon_cutoff: float = 0.0,
        eta_cutoff: float = 0.0,
        top_h: float = 0.0,
        top_n_sigma: float = 0.0,
        xtc_probability: float = 0.0,
        xtc_threshold: float = 0.1,
        dynatemp_range: float = 0.0,
        dynatemp_exponent: float = 1.0,
        dry_multiplier: float = 0.0,
        dry_base: float = 1.75,
        dry_allowed_length: int = 2,
        dry_penalty_last_n: int = -1,
        dry_breakers: Iterable[int] = (),
        no_repeat_ngram_size: int = 0,
        penalty_last_n: int | None = None,
        samplers: Iterable[str] | None = None,
        min_tokens: int = 0,
        end_tokens: Iterable[int] = (),
    ) -> None:
        # 63 bits fit every engine's seed field, signed or not.
        given = {**locals(), "seed": secrets.randbits(63) if seed is None else seed}
        for name, setting in FIELDS.items():
            if given[name] is None or given[name] is setting.default:
                vars(self)[name] = setting.default
                continue
            checked = setting.check(name, given[name])
            # An integer or a choice stays as the user wrote it, but as a plain int or str, which JSON can store.
            if not setting.dtype.is_floating_point:
                checked = str.__str__(given[name]) if isinstance(given[name], str) else int(given[name])
            vars(self)[name] = checked
        vars(self)["logit_bias"] = _bias_pairs(logit_bias)
        vars(self)["dry_breakers"] = () if dry_breakers is None else chain.checked_breakers(dry_breakers)
        vars(self)["end_tokens"] = () if end_tokens is None else chain.checked_end_tokens(end_tokens)
        vars(self)["samplers"] = None if samplers is None else chain.checked_order(samplers)
        if samplers is not None:
            chain.check_nothing_is_left_out(self)

    def __repr__(self) -> str:
        return f"SamplingParams({', '.join(f'{name}={value!r}' for name, value in self._stored().items())})"

    def _stored(self) -> dict[str, Any]:
        """The fields that its JSON has."""
        defaults, always = SamplingParams.__init__.__kwdefaults__ or {}, _ALWAYS_STORED.split()
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(SamplingParams)}
        return {name: value for name, value in fields.items() if name in always or value != defaults[name]}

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
        stored = {"stream": STREAM, **self._stored(), "seed": str(self.seed)}
        stored.update({name: _store_real(stored[name]) for name in stored.keys() & _REAL_FIELDS})
        stored["logit_bias"] = {token: _store_real(value) for token, value in self.logit_bias}
        return json.dumps(stored, allow_nan=False)

    @classmethod
    def from_json(cls, text: str | bytes) -> "SamplingParams":
        """Reads what `to_json` wrote, in this release or an earlier one.

        Args:
            text: a JSON object with "stream" and "seed". A setting that is left out takes its default.

        Example:
            >>> rowseed.SamplingParams.from_json('{"stream": 1, "seed": "42", "top_k": 5}').top_k
            5
        """
        stored = load_json(text, "SamplingParams text")
        if not isinstance(stored, dict):
            raise ValueError(f"SamplingParams JSON must be an object, got {type(stored).__name__}")
        advice = "for other programs' settings, use from_openai, from_llama_cpp or from_generation_config"
        if isinstance(stored.get("stream"), bool):
            raise ValueError(f'this is a request body, whose "stream" is not that of SamplingParams JSON: {advice}')
        for name in ("stream", "seed"):
            if stored.get(name) is None:
                raise ValueError(f'SamplingParams JSON has no "{name}", so it cannot be replayed; {advice}')
        stream = stored.pop("stream")
        if type(stream) is not int or stream != STREAM:
            raise ValueError(f"SamplingParams JSON is for stream {stream!r}, but this rowseed has only stream {STREAM}")
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := sorted(stored.keys() - known):
            raise ValueError(f"SamplingParams JSON has unknown fields {unknown}; the fields are {known}")

        stored["seed"] = _load_integer(stored["seed"])
        stored.update({name: _load_real(stored[name]) for name in stored.keys() & _REAL_FIELDS})
        if isinstance(bias := stored.get("logit_bias"), dict):
            stored["logit_bias"] = [(token, _load_real(value)) for token, value in bias.items()]
        try:
            return cls(**stored)
        except TypeError as error:
            raise ValueError(f"in SamplingParams JSON, {error}") from None

    @classmethod
    def from_generation_config(cls, config_or_dict: Any, **overrides: Any) -> "SamplingParams":
        """The settings that transformers would sample with. As there, `top_k` is 50, and the draw is greedy without
        `do_sample`. A key that is not about sampling is passed over, and one that rowseed cannot honour is refused.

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
            body: a dict, JSON text or a `Path`. It and `overrides` are as in `from_generation_config`.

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
            body: a dict, JSON text or a `Path`. It and `overrides` are as in `from_generation_config`.
            tokenizer: the model's, from transformers. It is needed for DRY's breakers, and for a bias on text.

        Example:
            >>> params = rowseed.SamplingParams.from_llama_cpp({"prompt": "Hi", "logit_bias": [[15043, False]]})
            >>> params.temperature, params.samplers[-1], params.logit_bias
            (0.8, 'temperature', ((15043, -inf),))
        """
        return cls._loaded(loaders.llama_cpp(body, tokenizer, overrides), overrides)

    @classmethod
    def _loaded(cls, loaded: dict[str, Any], overrides: dict[str, Any]) -> "SamplingParams":
        if unknown := overrides.keys() - {field.name for field in dataclasses.fields(cls)}:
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


def _bias_pairs(bias: Any) -> tuple[tuple[int, float], ...]:
    if bias is None:
        return ()
    try:
        pairs = [(token, value) for token, value in (bias.items() if isinstance(bias, Mapping) else bias)]
    except (TypeError, ValueError):
        raise TypeError(f"logit_bias must map token ids to numbers, got {bias!r}") from None
    checked: dict[int, float] = {}
    for key, value in pairs:
        token = values.integer("a token id in logit_bias", _load_integer(key))
        if not 0 <= token < MAX_VOCAB:
            raise ValueError(f"a token id in logit_bias must be in [0, 2**22), got {token}")
        if token in checked:
            raise ValueError(f"logit_bias gives token {token} twice")
        checked[token] = _bias_value(f"logit_bias[{token}]", value)
    return tuple(sorted(checked.items()))


def _store_real(value: float) -> float | str:
    return str(value) if math.isinf(value) else value


def _load_real(value: Any) -> Any:
    return float(value) if value in ("inf", "-inf") else value


def _load_integer(value: Any) -> Any:
    return int(value) if isinstance(value, str) and re.fullmatch(r"-?[0-9]+", value) else value
