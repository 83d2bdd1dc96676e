"""transformers' pipelines, with a seed and settings for each input."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from rowseed import SamplingParams

from ._generate import generate_from
from ._rows import one_for_each_row
from ._settings import IN_PARAMS, WARPERS


def run_pipeline(pipe: Any, inputs: Any, params: SamplingParams | Sequence[SamplingParams], **kwargs: Any) -> Any:
    """`pipe(inputs, **kwargs)`, where input i is sampled with `params[i]`, whatever the batch size.

    Args:
        pipe: a pipeline that calls its model's `generate`, with one row for each input. It is not changed.
        inputs: whatever the pipeline takes.
        params: one `SamplingParams` for each input. They take the place of the pipeline's default sampling settings.
        **kwargs: passed to the pipeline. Those for `model.generate` mean what they do for rowseed's `generate`.

    Returns:
        What the pipeline returns.

    Example:
        >>> from transformers import pipeline
        >>> from rowseed import SamplingParams
        >>> pipe = pipeline("text-generation", "distilbert/distilgpt2")
        >>> params = SamplingParams(seed=1, top_p=0.9).split(2)
        >>> both = run_pipeline(pipe, ["Once upon a time", "Hello"], params, max_new_tokens=4)
        >>> both[1] == run_pipeline(pipe, "Hello", params[1], max_new_tokens=4)
        True
    """
    params = one_for_each_row(params, len(params) if isinstance(params, Sequence) else 1)
    seeded = copy.copy(pipe)
    given = {**kwargs, **(kwargs.get("generate_kwargs") or {})}
    in_config = getattr(given.get("generation_config"), "__dict__", {})
    named = {*given, *(name for name, value in in_config.items() if value is not None)}
    seeded.model = model = _SeededModel(pipe, params, named)
    outputs = seeded(inputs, **kwargs)
    if not isinstance(outputs, Iterator) and model.used != len(params):
        raise ValueError(f"params has {len(params)} entries, but the pipeline generated from {model.used} inputs")
    return outputs


class _SeededModel:
    """The pipeline's model, whose `generate` is rowseed's. A pipeline keeps its inputs in order."""

    def __init__(self, pipe: Any, params: list[SamplingParams], named: set[str]) -> None:
        self._model, self._params, self._named, self.used = pipe.model, params, named, 0
        self._defaults = pipe._default_generation_config

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_model"), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError("this pipeline does not call its model's generate, so rowseed has nothing to draw")

    def generate(self, **keywords: Any) -> Any:
        rows = len(first) if isinstance(first := keywords.get(self._model.main_input_name), Tensor) else 1
        params = self._params[self.used : self.used + rows]
        self.used += rows
        if len(params) < rows:
            raise ValueError(
                f"params has {len(self._params)} entries, but the pipeline has come to row {self.used}: "
                "pass one for each input, and do not have inputs cut into chunks"
            )
        self._drop_default_sampling(keywords)
        return generate_from(self._model, None, params, keywords)

    def _drop_default_sampling(self, keywords: dict[str, Any]) -> None:
        """The pipeline adds its defaults as keywords, or in a config along with the model's and transformers' own."""
        config = keywords["generation_config"] = copy.deepcopy(keywords.get("generation_config"))
        common = self._model.generation_config._get_default_generation_params()
        for name in {"do_sample", "num_beams", *IN_PARAMS, *WARPERS} - self._named:
            default = getattr(self._defaults, name, None)
            if keywords.get(name, default) == default:
                keywords.pop(name, None)
            inherited = default, getattr(self._model.generation_config, name), common.get(name)
            if config is not None and getattr(config, name) in inherited:
                setattr(config, name, None)
