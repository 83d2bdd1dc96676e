"""`model.generate` with rowseed drawing each token."""

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers import LogitsProcessorList, PrefixConstrainedLogitsProcessor

from rowseed import SamplingParams
from rowseed._requests.samplers import FIELDS

from ._rows import one_for_each_row, token_ids
from ._settings import IN_PARAMS, WARPERS, Settings
from ._step import Step, Watcher


def generate(
    model: Any,
    input_ids: Tensor | None,
    params: SamplingParams | Sequence[SamplingParams],
    *,
    attention_mask: Tensor | None = None,
    **generate_kwargs: Any,
) -> Any:
    """`model.generate`, where each row's tokens depend only on its own logits and its `SamplingParams`.

    With `num_return_sequences=n`, sample i of a row has the seed `derive_seed(seed, i)`. A row with no token to draw
    gets the end-of-sequence token. The global RNG is not used.

    Args:
        model: a transformers model that can generate.
        input_ids: [B, P], the prompts, padded on the left; or the model's other main input, such as audio features.
            None if the input comes as a keyword, such as `inputs_embeds`.
        params: one `SamplingParams` for each row. They take the place of the temperature, filters and repetition
            penalty in the model's generation config. Without `end_tokens`, `min_tokens` holds back the model's.
        attention_mask: 0 at padding, as for `model.generate`.
        **generate_kwargs: as for `model.generate`. One that rowseed cannot honour is refused by name.

    Returns:
        What `model.generate` returns.

    Example:
        >>> import torch
        >>> from transformers import AutoModelForCausalLM
        >>> from rowseed import SamplingParams
        >>> model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        >>> prompts = torch.tensor([[7454, 2402, 257, 640]] * 2)  # "Once upon a time"
        >>> params = [SamplingParams(seed=1, top_p=0.9), SamplingParams(seed=2, top_k=40)]
        >>> together = generate(model, prompts, params, max_new_tokens=4)
        >>> alone = generate(model, prompts[1:], params[1], max_new_tokens=4)
        >>> torch.equal(together[1:], alone)
        True
    """
    if attention_mask is not None:
        generate_kwargs["attention_mask"] = attention_mask
    return generate_from(model, input_ids, params, generate_kwargs)


def generate_from(
    model: Any,
    input_ids: Tensor | None,
    params: SamplingParams | Sequence[SamplingParams],
    arguments: dict[str, Any],
    watch: Watcher | None = None,
) -> Any:
    """`generate`, where `arguments` may have an "input_ids" too, as for a model whose main input is an image."""
    if input_ids is not None and (not isinstance(input_ids, Tensor) or input_ids.dim() < 2):
        raise ValueError(f"input_ids must be a tensor with a row for each prompt, got {input_ids!r}")
    # Without input_ids, it takes the model to say how many rows there are, and `Step` checks that.
    rows = len(input_ids) if input_ids is not None else len(params) if isinstance(params, Sequence) else 1
    params = one_for_each_row(params, rows)
    settings = Settings(model, arguments)
    keywords = settings.keywords
    if keywords.get("max_length", 0) is None:  # transformers would compare lengths with it
        del keywords["max_length"]
    _check_shapes(input_ids, settings)

    asked = settings.take_over_sampling(params)
    params = [_with_warpers(own, asked) for own in params]
    processors = list(keywords.pop("logits_processor", None) or ())
    params = _repeat_rows(params, settings, processors)
    step = Step(
        params,
        token_ids(settings["eos_token_id"]),
        mask=keywords.get("decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask"),
        renormalize=settings["renormalize_logits"] is True,
        keeps_scores=bool(settings["return_dict_in_generate"] and settings["output_scores"]),
        watch=watch,
    )
    if step.renormalize:
        settings["renormalize_logits"] = False
    keywords["logits_processor"] = LogitsProcessorList([*processors, step])
    if model.config.model_type == "whisper" and model.config.is_encoder_decoder:
        _follow_whisper(step, keywords)

    output = _call(model, input_ids, settings.as_keywords())
    if step.run is None:
        raise ValueError(f"{type(model).__name__}.generate ran no logits processor, so rowseed drew none of its tokens")
    if step.scores and getattr(output, "scores", None):
        output.scores = tuple(step.scores[length] for length in sorted(step.scores)[: len(output.scores)])
    return output


def _with_warpers(params: SamplingParams, asked: dict[str, Any]) -> SamplingParams:
    """The settings that came as keywords or in a config are for every row."""
    for name, value in asked.items():
        if getattr(params, name) not in (value, FIELDS[name].default):
            raise ValueError(f"{name} is {value} for generate, but {getattr(params, name)} in params: give it once")
    return dataclasses.replace(params, **asked) if asked else params


def _check_shapes(input_ids: Tensor | None, settings: Settings) -> None:
    # Embeddings and caches stand for tokens that the mask covers and the ids do not.
    all_ids = all(settings[name] is None for name in ("inputs_embeds", "cache", "past_key_values"))
    if input_ids is not None and not input_ids.is_floating_point() and input_ids.dim() == 2 and all_ids:
        if not input_ids.shape[1]:
            raise ValueError("input_ids is empty, and a prompt needs at least one token")
        if (mask := settings["attention_mask"]) is not None and mask.shape != input_ids.shape:
            raise ValueError(f"attention_mask must have the shape {list(input_ids.shape)}, got {list(mask.shape)}")


def _repeat_rows(params: list[SamplingParams], settings: Settings, processors: list[Any]) -> list[SamplingParams]:
    """Has transformers repeat each row `num_return_sequences` times, and returns the params of the repeated rows."""
    samples = 1 if settings["num_return_sequences"] is None else settings["num_return_sequences"]
    if not isinstance(samples, int) or samples < 1:
        raise ValueError(f"num_return_sequences must be an integer of at least 1, got {samples!r}")
    settings["num_return_sequences"] = samples
    if samples == 1:
        return params
    # It does so only when it samples. With its warpers off, all that it does with `Step`'s scores is choose.
    settings["do_sample"], settings["top_k"] = True, 0
    for name, off in {**IN_PARAMS, **WARPERS, "min_p": None}.items():
        if settings[name] not in (None, off):
            settings[name] = off
    if allowed := settings["prefix_allowed_tokens_fn"]:
        # This takes the place of transformers' own, which in older releases counts rows and not prompts.
        processors.append(PrefixConstrainedLogitsProcessor(allowed, samples))
    return [child for parent in params for child in parent.split(samples)]


def _follow_whisper(step: Step, keywords: dict[str, Any]) -> None:
    """Whisper decodes long audio a window at a time, and leaves out the rows whose audio has ended."""
    monitor = keywords.get("monitor_progress")

    def note_unfinished(progress: Tensor) -> None:
        step.unfinished = [row for row, (done, frames) in enumerate(progress.tolist()) if done < frames]
        if monitor is not None:
            monitor(progress)

    keywords["monitor_progress"] = note_unfinished


def _call(model: Any, inputs: Tensor | None, keywords: dict[str, Any]) -> Any:
    if inputs is None:
        return model.generate(**keywords)
    first = next(iter(inspect.signature(model.generate).parameters.values()))
    if first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD):  # as in PEFT's wrapper of encoder-decoder models
        return model.generate(**{model.main_input_name: inputs}, **keywords)
    return model.generate(inputs, **keywords)
