"""The features of `model.generate`, through rowseed's `generate` and its processor, on small random models."""

import pickle
import runpy
import subprocess
import sys

import pytest
import torch
import transformers
from engines import workload
from engines.workload import Request, left_padded
from integrations.small_models import (
    END,
    IDS,
    LENGTH,
    MASK,
    PARAMS,
    REQUESTS,
    VOCAB,
    alone,
    small_gpt2,
    small_t5,
    together,
)

from rowseed import SamplingParams
from rowseed.integrations.transformers import RowseedLogitsProcessor, _run, generate


@pytest.fixture(scope="module")
def model():
    return small_gpt2()


@pytest.mark.parametrize(
    "kwargs",
    [{}, {"do_sample": True}, {"use_cache": False}, {"cache_implementation": "static"}, {"renormalize_logits": True}],
)
def test_any_order_of_rows_gives_the_tokens_of_each_alone(model, kwargs):
    assert together(model, **kwargs) == alone(model)
    assert together(model, REQUESTS[::-1], **kwargs) == alone(model)[::-1]


def test_rows_that_end_early_leave_the_others_alone(model):
    end = alone(model)[0][3]
    wanted = alone(model, end=end)
    assert min(map(len, wanted)) <= 4 < max(map(len, wanted))
    assert together(model, end=end) == wanted


def test_padding_is_not_penalised(model):
    nearly_ends = Request((9,), SamplingParams(seed=0, temperature=0, repetition_penalty=100, logit_bias={END: 30}))
    assert together(model, [REQUESTS[0], nearly_ends])[1] == [END]


def test_without_a_mask_the_pad_token_marks_padding(model):
    rows = generate(model, left_padded(REQUESTS, 0)[0], PARAMS, pad_token_id=0, max_new_tokens=1)
    assert rows[:, -1].tolist() == [tokens[0] for tokens in alone(model)]


def test_sample_i_has_the_derived_seed(model):
    children = [child for request in REQUESTS for child in request.split(3)]
    outputs = together(model, num_return_sequences=3)
    assert outputs == alone(model, children)
    assert len({tuple(tokens) for tokens in outputs[:3]}) == 3


def test_allowed_tokens_go_by_prompt_with_several_samples(model):
    outputs = together(model, num_return_sequences=2, prefix_allowed_tokens_fn=lambda row, ids: [10 + row])
    assert outputs == [[10 + row] * LENGTH for row in range(4) for _ in range(2)]


def test_the_global_rng_is_untouched(model):
    state = torch.get_rng_state()
    together(model, num_return_sequences=2, do_sample=True)
    together(model, REQUESTS[:1], assistant_model=model)
    assert torch.equal(torch.get_rng_state(), state)


def test_params_replace_the_models_own_sampling_settings(model):
    tuned = small_gpt2()
    tuned.generation_config.update(do_sample=True, temperature=0.1, top_k=2, repetition_penalty=3.0, typical_p=0.2)
    before = tuned.generation_config.to_dict()
    assert together(tuned) == alone(model)
    assert tuned.generation_config.to_dict() == before


def test_a_streamer_gets_the_tokens(model):
    chunks = []

    class Collector(transformers.generation.BaseStreamer):
        def put(self, value):
            chunks.extend(value.flatten().tolist())

        def end(self):
            chunks.append("end")

    together(model, REQUESTS[:1], streamer=Collector())
    assert chunks == [*REQUESTS[0].prompt, *alone(model)[0], "end"]


def count_passes(model, run):
    passes = []
    with model.register_forward_hook(lambda *_: passes.append(None)):
        return run(), len(passes)


def test_prompt_lookup_accepts_drafts_and_changes_nothing(model):
    repetitive = REQUESTS[0].changed(logit_bias={5: 20, 6: 20})
    for request in [*REQUESTS, repetitive]:
        outputs, passes = count_passes(model, lambda r=request: together(model, [r], prompt_lookup_num_tokens=3))
        assert outputs == alone(model, [request])
    assert passes < len(outputs[0])


@pytest.mark.parametrize("assistant_seed", [0, 1], ids=["a twin", "a stranger"])
def test_an_assistant_changes_nothing(model, assistant_seed):
    assistant = small_gpt2(assistant_seed)
    for request in REQUESTS:
        outputs, passes = count_passes(model, lambda r=request: together(model, [r], assistant_model=assistant))
        assert outputs == alone(model, [request])
        assert passes == 1 or assistant_seed  # a twin shares the noise, so all its drafts are accepted


@pytest.mark.parametrize("drafts", [{}, {"prompt_lookup_num_tokens": 3}])
def test_scores_are_what_warpers_would_leave(model, drafts):
    request = REQUESTS[0].changed(logit_bias={5: 3, 6: 3})
    outputs = dict(return_dict_in_generate=True, output_scores=True, output_logits=True)
    run = generate(model, IDS[:1], request.params, max_new_tokens=LENGTH, **outputs, **drafts)
    tokens = run.sequences[0, IDS.shape[1] :].tolist()
    warpers = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(0.9),
            transformers.TopKLogitsWarper(20),
            transformers.TopPLogitsWarper(0.9),
        ]
    )
    assert len(run.scores) == len(tokens)
    for step, (scores, logits) in enumerate(zip(run.scores, run.logits, strict=True)):
        torch.testing.assert_close(scores, warpers(None, workload.penalised(request, tokens[:step], logits)))
    assert pickle.loads(pickle.dumps(run.sequences)).tolist() == run.sequences.tolist()
    assert {type(run.sequences), *map(type, run.scores)} == {torch.Tensor}


@pytest.mark.parametrize("decoder_prompt", [(), (7, 8)])
def test_an_encoder_decoder_counts_the_decoders_tokens(decoder_prompt):
    t5 = small_t5()
    wanted = []
    for child in (child for request in REQUESTS for child in request.split(2)):
        decoder, output = Request((0, *decoder_prompt), child.params), []
        for _ in range(6):
            step = t5(torch.tensor([child.prompt]), decoder_input_ids=torch.tensor([[*decoder.prompt, *output]]))
            output.append(workload.draw(decoder, output, step.logits[:, -1]))
        wanted.append([*decoder.prompt, *output])
    kwargs = {}
    if decoder_prompt:
        start = torch.tensor([decoder_prompt] * 4)
        kwargs = {"decoder_input_ids": start, "decoder_attention_mask": torch.ones_like(start)}
    rows = generate(t5, IDS, PARAMS, attention_mask=MASK, max_new_tokens=6, num_return_sequences=2, **kwargs)
    assert rows.tolist() == wanted


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_row_with_no_token_ends_and_the_others_go_on(model, value):
    def spoil_row_1(ids, scores):
        return scores.index_fill(0, torch.tensor([1]), value)

    wanted = alone(model)
    assert together(model, logits_processor=[spoil_row_1]) == [wanted[0], [END], *wanted[2:]]


def test_the_processor_works_in_plain_generate_and_copies_its_arguments(model):
    params, mask = list(PARAMS), MASK.clone()
    processor = RowseedLogitsProcessor(params, mask, eos_token_id=END)
    params.reverse()
    mask.fill_(1)
    wanted = generate(model, IDS, PARAMS, attention_mask=MASK, max_new_tokens=LENGTH)
    for _ in range(2):
        rows = model.generate(IDS, attention_mask=MASK, logits_processor=[processor], max_new_tokens=LENGTH)
        assert torch.equal(rows, wanted)
    with pytest.raises(ValueError, match="beam search"):
        model.generate(IDS, attention_mask=MASK, logits_processor=[processor], num_beams=2, max_new_tokens=2)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"params": PARAMS[0]}, ValueError, r"params\.split\(4\)"),
        ({"params": PARAMS[:3]}, ValueError, "each of the 4 rows, got 3"),
        ({"params": [{"seed": 1}] * 4}, TypeError, "list of rowseed.SamplingParams"),
        ({"params": [SamplingParams(logit_bias={VOCAB: 1})] * 4}, ValueError, "logit_bias names token 96"),
        ({"num_beams": 2}, ValueError, "beam search"),
        ({"generation_config": transformers.GenerationConfig(num_beams=3)}, ValueError, "beam search"),
        ({"temperature": 0.5}, ValueError, "temperature.*SamplingParams"),
        ({"typical_p": -0.5}, ValueError, "typical_p"),
        ({"generation_config": {"top_k": 1}}, TypeError, "must be a GenerationConfig"),
        ({"input_ids": None, "attention_mask": None}, ValueError, "decodes 1 rows, but params gives 4"),
        ({"do_sample": False}, ValueError, "temperature=0"),
        ({"num_return_sequences": 0}, ValueError, "num_return_sequences"),
        ({"cache_implementation": "paged"}, ValueError, "paged"),
        ({"watermarking_config": transformers.WatermarkingConfig()}, ValueError, "watermarking_config"),
        ({"attention_mask": MASK.flip(1)}, ValueError, "padding_side"),
        ({"attention_mask": MASK[:2]}, ValueError, "attention_mask must have the shape"),
        ({"input_ids": IDS[:, :0], "attention_mask": None}, ValueError, "input_ids is empty"),
        ({"input_ids": IDS[0]}, ValueError, "a row for each prompt"),
    ],
)
def test_refusals_name_their_cause(model, change, error, message):
    with pytest.raises(error, match=message):
        generate(model, **{"input_ids": IDS, "params": PARAMS, "attention_mask": MASK, "max_new_tokens": 2, **change})


def test_moved_hooks_name_the_tested_versions(monkeypatch):
    def generate(self, generation_config):
        pass

    generate.__code__ = generate.__code__.replace(co_filename=transformers.generation.utils.__file__)
    monkeypatch.setattr(transformers.GenerationMixin, "generate", generate)
    with pytest.raises(RuntimeError, match=r"generate has no variable generation_mode.*Tested versions: 5"):
        runpy.run_path(_run.__file__)


def test_no_engine_is_imported_before_use():
    code = (
        "import sys; from rowseed.integrations._vllm import plugin; plugin.register();"
        "from rowseed.integrations._sglang import plugin; plugin.register();"
        "print({'transformers', 'vllm', 'sglang'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
