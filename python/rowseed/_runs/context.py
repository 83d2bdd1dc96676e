"""How long a text a model takes, and from which length on transformers gives it other rotary frequencies."""

from typing import Any, NamedTuple

# At the switch, these models drop their cache and read the whole text again.
_READ_AGAIN = "phi3", "phimoe", "phi4_multimodal"


class Context(NamedTuple):
    longest: int | None = None  # of a prompt with its output
    switch: int | None = None  # a pass whose longest row is past this length has other frequencies, in every row
    keeps_moving: bool = False  # past the switch, each length has its own
    reads_again: bool = False

    def check(self, place: str, prompt: int, new: int) -> None:
        if self.longest is not None and prompt + new > self.longest:
            raise ValueError(
                f"{place} has {prompt} tokens; with {new} new ones that is past the model's {self.longest}"
            )

    def is_past_the_switch(self, length: int) -> bool:
        return self.switch is not None and length > self.switch


def context_of(config: Any) -> Context:
    stated = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if stated is None:
        return Context()
    # A config may state the length before its scaling, as Qwen's advice for YaRN does, or the length after it.
    original = rope.get("original_max_position_embeddings") or stated
    factor = 1 if rope.get("rope_type") == "llama3" else rope.get("factor") or 1  # Llama 3's is no ratio of lengths
    longest = max(stated, int(original * factor))
    switch = {"longrope": original, "dynamic": stated}.get(rope.get("rope_type", ""))
    return Context(longest, switch, rope.get("rope_type") == "dynamic", config.model_type in _READ_AGAIN)
