"""Which of transformers' generation settings rowseed replaces, applies itself, or refuses. All others pass through."""

import copy
from collections.abc import Sequence
from typing import Any

from transformers import GenerationConfig

from rowseed import SamplingParams

# Each with the value that turns it off.
IN_PARAMS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
WARPERS = {"top_h": None, "typical_p": 1.0, "epsilon_cutoff": 0.0, "eta_cutoff": 0.0}

# Each of these picks tokens in its own way, or shows the processor other ids than the prompts'.
_OTHER_DECODERS = (
    *("constraints", "force_words_ids", "penalty_alpha", "dola_layers", "watermarking_config", "custom_generate"),
    *("assistant_ensemble_weight", "assistant_tokenizer", "token_healing"),
)


def bias_pairs(sequence_bias: Any) -> set[tuple[Any, ...]]:
    """A bias on one token becomes an entry of `SamplingParams.logit_bias`."""
    entries = sequence_bias.items() if isinstance(sequence_bias, dict) else sequence_bias or ()
    return {(*ids, value) for ids, value in entries}


class Settings:
    """The keywords of a `generate` call, over its `generation_config`, over the model's. The first two are copies."""

    def __init__(self, model: Any, keywords: dict[str, Any]) -> None:
        self.keywords = dict(keywords)
        self.config = copy.deepcopy(self.keywords.pop("generation_config", None))
        if self.config is not None and not isinstance(self.config, GenerationConfig):
            raise TypeError(f"generation_config must be a GenerationConfig, got {type(self.config).__name__}")
        self._models = model.generation_config

    def __getitem__(self, name: str) -> Any:
        """As in transformers, None in a config means "not set", and None as a keyword means "off"."""
        if name in self.keywords:
            return self.keywords[name]
        value = getattr(self.config, name, None)
        return getattr(self._models, name, None) if value is None else value

    def __setitem__(self, name: str, value: Any) -> None:
        # transformers deprecates keywords beside a config, so they are used only where a config cannot say it.
        self.keywords.pop(name, None)
        if self.config is not None:
            setattr(self.config, name, value)
        if self[name] != value:
            self.keywords[name] = value

    def as_keywords(self) -> dict[str, Any]:
        return self.keywords if self.config is None else {**self.keywords, "generation_config": self.config}

    def take_over_sampling(self, params: Sequence[SamplingParams]) -> dict[str, float]:
        """Turns transformers' own sampling off, and returns the `WARPERS` that the caller asked for."""
        self._refuse_other_decoders()
        if self.keywords.get("do_sample") is False or (
            self._asked("do_sample", True) is False and not (params and all(p.temperature == 0 for p in params))
        ):
            raise ValueError("do_sample=False would ignore params: ask for greedy rows with temperature=0 in those")
        for name, off in IN_PARAMS.items():
            repeated = {getattr(p, name) for p in params} == {self[name]}
            if self.keywords.get(name) is not None or (not repeated and self._asked(name, off) is not None):
                raise ValueError(
                    f"rowseed takes {name} neither as a keyword nor in a generation_config: "
                    "set it in each row's SamplingParams, as SamplingParams.from_generation_config does"
                )
        warpers = {name: value for name, off in WARPERS.items() if (value := self._asked(name, off)) is not None}
        for name in "epsilon_cutoff", "eta_cutoff":  # transformers takes any other value for "off"
            if not 0 < warpers.get(name, 0.5) < 1:
                del warpers[name]

        for name in (*IN_PARAMS, *WARPERS):
            self.keywords.pop(name, None)
            if self.config is not None:
                setattr(self.config, name, None)
        if self._is_bias_in(params):
            self["sequence_bias"] = None
        self["do_sample"], self["num_beams"], self["repetition_penalty"] = False, 1, 1.0
        return warpers

    def _is_bias_in(self, params: Sequence[SamplingParams]) -> bool:
        """`from_generation_config` copies `sequence_bias` into params, and it must not count twice."""
        pairs = bias_pairs(self["sequence_bias"])
        shared = [pairs & {*own.logit_bias} for own in params]
        if any(shared) and any(own != pairs for own in shared):
            raise ValueError("only some of sequence_bias is in params too: give it all in params, and pass it as None")
        return any(shared)

    def _asked(self, name: str, off: Any) -> Any:
        """The caller's value, unless it is off."""
        value = self.keywords.get(name, getattr(self.config, name, None))
        return None if value == off else value

    def _refuse_other_decoders(self) -> None:
        if self["num_beams"] not in (None, 1):
            raise ValueError(
                f"beam search does not sample, so rowseed cannot run num_beams={self['num_beams']}: pass 1"
            )
        refused = [name for name in _OTHER_DECODERS if self[name]]
        # Whisper judges a window by the scores and the temperature of transformers' own sampling.
        refused += [name for name in ("logprob_threshold", "no_speech_threshold") if self[name] is not None]
        if self["cache_implementation"] == "paged":
            refused.append('cache_implementation="paged" (use continuous_batching)')
        if refused:
            raise ValueError(f"rowseed does not support {', '.join(refused)}")
