"""Each form of input and of model that `model.generate` takes, and the processor on a batch that is not its own."""

import copy
import dataclasses

import peft
import pytest
import torch
import transformers
from engines.workload import left_padded
from integrations.small_models import (
    END,
    IDS,
    LENGTH,
    MASK,
    PARAMS,
    REQUESTS,
    VOCAB,
    alone,
    outputs_of,
    small_gpt2,
    small_t5,
    together,
)

from rowseed import SamplingParams
from rowseed.integrations.transformers import RowseedLogitsProcessor, generate

# Without the ids of its prompt, a request cannot have their repetition penalty.
UNPENALISED = [request.changed(repetition_penalty=1) for request in REQUESTS]
UNPENALISED_PARAMS = [request.params for request in UNPENALISED]


@pytest.fixture(scope="module")
def model():
    return small_gpt2()


def test_embeddings_give_the_tokens_of_their_ids(model):
    embedded = {"inputs_embeds": model.get_input_embeddings()(IDS), "attention_mask": MASK, "max_new_tokens": LENGTH}
    assert outputs_of(generate(model, IDS, PARAMS, **embedded)) == alone(model)
    assert outputs_of(generate(model, None, UNPENALISED_PARAMS, **embedded), 0) == alone(model, UNPENALISED)

    unmasked = {"inputs_embeds": embedded["inputs_embeds"][:1], "max_new_tokens": LENGTH, "num_return_sequences": 2}
    assert outputs_of(generate(model, None, PARAMS[0], **unmasked), 0) == alone(model, REQUESTS[0].split(2))


@pytest.mark.parametrize(
    ("settings", "keywords"),
    [
        ({"repetition_penalty": 1.5}, {}),
        ({"dry_multiplier": 1}, {}),
        ({"no_repeat_ngram_size": 2}, {}),
        ({"penalty_last_n": 64, "presence_penalty": 1}, {}),
        ({}, {"no_repeat_ngram_size": 2}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Passing `no_repeat")
def test_what_reads_the_prompt_needs_its_ids(model, settings, keywords):
    embedded = {"inputs_embeds": model.get_input_embeddings()(IDS[:1]), "max_new_tokens": 2, **keywords}
    with pytest.raises(ValueError, match=f"{next(iter(settings | keywords))} reads the prompt"):
        generate(model, None, SamplingParams(**settings), **embedded)
    assert generate(model, IDS[:1], SamplingParams(**settings), **embedded).shape[1] > IDS.shape[1]


@pytest.mark.parametrize("rows", [1, 4], ids=["unpadded", "padded"])
@pytest.mark.parametrize("all_ids", [True, False])
def test_a_cache_goes_on_where_it_stopped(model, rows, all_ids):
    requests = [request.changed(frequency_penalty=0, presence_penalty=0) for request in UNPENALISED[:rows]]
    params, endless = [request.params for request in requests], {"eos_token_id": None, "pad_token_id": END}
    first = {"attention_mask": MASK[:rows], **endless}
    wanted = generate(model, IDS[:rows], params, max_new_tokens=9, **first)
    start = generate(model, IDS[:rows], params, max_new_tokens=3, return_dict_in_generate=True, **first)
    cache = {name: value for name, value in start.items() if isinstance(value, transformers.Cache)}
    mask = torch.nn.functional.pad(MASK[:rows], (0, 3), value=1)
    ids = start.sequences if all_ids else start.sequences[:, -1:]
    rest = generate(model, ids, params, attention_mask=mask, max_new_tokens=6, **cache, **endless)
    assert torch.equal(rest[:, -6:], wanted[:, -6:])


def test_an_encoders_input_may_be_embeddings_or_its_output():
    t5, arguments = small_t5(), {"attention_mask": MASK, "max_new_tokens": 6, "num_return_sequences": 2}
    wanted = generate(t5, IDS, PARAMS, **arguments)
    for given in {"inputs_embeds": t5.shared(IDS)}, {"encoder_outputs": t5.encoder(IDS, MASK)}:
        assert torch.equal(generate(t5, None, PARAMS, **given, **arguments), wanted)


def test_peft_wrappers_give_the_base_models_tokens(model):
    """A new LoRA adapter adds zero."""
    lora = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    assert together(peft.get_peft_model(copy.deepcopy(model), lora).eval()) == alone(model)
    arguments = {"attention_mask": MASK, "max_new_tokens": 6}
    wrapped = peft.get_peft_model(small_t5(), peft.LoraConfig(task_type="SEQ_2_SEQ_LM")).eval()
    assert torch.equal(generate(wrapped, IDS, PARAMS, **arguments), generate(small_t5(), IDS, PARAMS, **arguments))


def test_prompt_tuning_which_copies_the_arguments():
    tuning = peft.PromptTuningConfig(task_type="SEQ_2_SEQ_LM", num_virtual_tokens=2)
    wrapped = peft.get_peft_model(small_t5(), tuning).eval()
    rows = generate(wrapped, IDS, PARAMS, attention_mask=MASK, max_new_tokens=6)
    assert torch.equal(rows[3:], generate(wrapped, IDS[3:, -2:], PARAMS[3], max_new_tokens=6))


@pytest.fixture(scope="module")
def whisper():
    torch.manual_seed(0)
    sizes = dict(vocab_size=VOCAB, num_mel_bins=4, d_model=16, max_source_positions=10, max_target_positions=48)
    for side in "encoder", "decoder":
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 16}
    tokens = dict(pad_token_id=80, bos_token_id=80, eos_token_id=80, decoder_start_token_id=81)
    config = transformers.WhisperConfig(**sizes, **tokens, begin_suppress_tokens=None, init_std=0.3)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    # Ids from 84 up are timestamps. Without the late ones, a window never seeks past the next.
    model.generation_config = transformers.GenerationConfig(
        **tokens, prev_sot_token_id=82, no_timestamps_token_id=83, suppress_tokens=[81, 82, 94, 95], max_new_tokens=6
    )
    return model


def audio(*frames):
    features = torch.randn(len(frames), 4, max(frames), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(max(frames)) < torch.tensor(frames)[:, None]
    return features * mask[:, None], mask.long()


def spoken(row):
    return [token for token in row.tolist() if token != 80]


def test_speech_with_a_prompt_and_several_samples(whisper):
    features, params = audio(20, 20)[0], SamplingParams(seed=1, top_p=0.9, frequency_penalty=1).split(2)
    prompt = {"prompt_ids": torch.tensor([82, 5, 6])}
    rows = generate(whisper, None, params, input_features=features, num_return_sequences=2, **prompt)
    children = [(features[i : i + 1], child) for i in range(2) for child in params[i].split(2)]
    assert [spoken(row) for row in rows] == [spoken(generate(whisper, *child, **prompt)[0]) for child in children]
    assert len({tuple(row) for row in rows.tolist()}) == 4


@pytest.mark.parametrize("options", [{}, {"condition_on_prev_tokens": True}, {"cache_implementation": "static"}])
def test_long_speech_keeps_each_rows_seed_as_other_rows_end(whisper, options):
    frames, progress = (25, 70, 45), []
    (features, mask), params = audio(*frames), SamplingParams(seed=1, frequency_penalty=1).split(3)
    options = {"return_timestamps": True, **options}
    rows = generate(whisper, features, params, attention_mask=mask, monitor_progress=progress.append, **options)
    assert (progress[-1][:, 0] < progress[-1][:, 1]).tolist() in ([False, True, False], [False, False, True])
    for i, length in enumerate(frames):
        assert spoken(rows[i]) == spoken(generate(whisper, features[i : i + 1, :, :length], params[i], **options)[0])


class DropsRows:
    """A model with a decoding loop of its own, which leaves a row out after the given number of steps."""

    def __init__(self, model, steps):
        self.model, self.config, self.generation_config = model, model.config, model.generation_config
        self.steps = steps

    def generate(self, ids, attention_mask, logits_processor, **unused):
        outputs, mask, rows = [[] for _ in ids], attention_mask, list(range(len(ids)))
        while rows:
            logits = self.model(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(0)).logits[:, -1]
            tokens = logits_processor(ids, logits.detach()).argmax(-1)
            for row, token in zip(rows, tokens.tolist(), strict=True):
                outputs[row].append(token)
            kept = [place for place, row in enumerate(rows) if len(outputs[row]) < self.steps[row]]
            ids, mask = torch.cat([ids, tokens[:, None]], 1)[kept], torch.nn.functional.pad(mask, (0, 1), value=1)[kept]
            rows = [rows[place] for place in kept]
        return outputs


def test_each_row_keeps_its_seed_when_a_model_drops_others(model):
    steps = [1, 4, 2, 3]
    wanted = [tokens[:length] for tokens, length in zip(alone(model), steps, strict=True)]
    assert generate(DropsRows(model, steps), IDS, PARAMS, attention_mask=MASK) == wanted
    with pytest.raises(ValueError, match="do not show whose seed"):
        generate(DropsRows(model, [1, 2]), IDS[[2, 2]], PARAMS[2].split(2), attention_mask=MASK[[2, 2]])


def test_a_model_that_runs_no_processor_is_refused(model):
    deaf = DropsRows(model, [])
    deaf.generate = lambda ids, **unused: ids
    with pytest.raises(ValueError, match="rowseed drew none of its tokens"):
        generate(deaf, IDS, PARAMS, attention_mask=MASK)


def with_processor(model, made_for, used_on, **kwargs):
    processor = RowseedLogitsProcessor([r.params for r in used_on], left_padded(made_for, END)[1], eos_token_id=END)
    ids, mask = left_padded(used_on, END)
    rows = model.generate(ids, attention_mask=mask, logits_processor=[processor], max_new_tokens=LENGTH, **kwargs)
    return rows if kwargs else outputs_of(rows, ids.shape[1])


def test_a_processor_on_another_batch_gives_the_right_tokens_or_an_error(model):
    short, long = REQUESTS[1], REQUESTS[1].after((4, 5, 6))
    assert with_processor(model, [short], [long]) == alone(model, [long])
    for made_for, used_on in [
        ([short], [long.changed(frequency_penalty=1)]),
        ([short, long], [long, short]),
        ([long, long], [long, short]),
    ]:
        with pytest.raises(ValueError, match="make one for each batch"):
            with_processor(model, made_for, used_on)


def test_a_processor_goes_on_with_its_own_batch(model):
    processor = RowseedLogitsProcessor(PARAMS, MASK, eos_token_id=END)
    rows, endless = IDS, {"logits_processor": [processor], "eos_token_id": None, "pad_token_id": END}
    for _ in range(2):
        mask = torch.nn.functional.pad(MASK, (0, rows.shape[1] - MASK.shape[1]), value=1)
        rows = model.generate(rows, attention_mask=mask, max_new_tokens=LENGTH // 2, **endless)
    assert outputs_of(rows) == alone(model)


def test_right_padding_is_refused_however_it_comes(model):
    with pytest.raises(ValueError, match="padding_side"):
        generate(model, None, PARAMS, inputs=IDS.flip(1), pad_token_id=END, eos_token_id=None, max_new_tokens=1)
    with pytest.raises(ValueError, match="padding_side"):
        generate(
            small_t5(),
            IDS,
            PARAMS,
            decoder_input_ids=IDS.flip(1),
            decoder_attention_mask=MASK.flip(1),
            max_new_tokens=1,
        )


@pytest.mark.parametrize("name", ["logprob_threshold", "no_speech_threshold"])
def test_whisper_s_thresholds_are_refused(whisper, name):
    with pytest.raises(ValueError, match=name):
        generate(whisper, audio(20)[0], PARAMS[0], **{name: 0.0})


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("output_scores", True, "pass output_logits"),
        ("repetition_penalty", 1.5, "pass repetition_penalty=1.0"),
        ("sequence_bias", [[[3], 2.0]], "pass sequence_bias=None"),
    ],
)
def test_the_processor_refuses_what_would_differ_from_generate(model, name, value, message):
    tuned = small_gpt2()
    vars(tuned.generation_config).update({name: value, "return_dict_in_generate": True})
    for chosen, arguments in (tuned, {}), (model, {name: value, "return_dict_in_generate": True}):
        with pytest.raises(ValueError, match=message):
            with_processor(chosen, REQUESTS, REQUESTS, **arguments)


def test_the_processor_must_come_last(model):
    processors = [RowseedLogitsProcessor(PARAMS, MASK, eos_token_id=END), lambda ids, scores: scores]
    with pytest.raises(ValueError, match="put it last"):
        model.generate(IDS, attention_mask=MASK, logits_processor=processors, max_new_tokens=1)


def test_min_tokens_holds_back_the_model_s_end_tokens(model):
    eager = SamplingParams(temperature=0, logit_bias={END: 50, 7: 40}, min_tokens=3)
    options = {"max_new_tokens": 6, "eos_token_id": [END, 7], "pad_token_id": END}
    processor = RowseedLogitsProcessor(eager, MASK[:1], eos_token_id=END)
    for rows in generate(model, IDS[:1], eager, **options), model.generate(IDS[:1], None, [processor], **options):
        *held, last = rows[0, IDS.shape[1] :].tolist()
        assert len(held) == 3 and last == END
    own = dataclasses.replace(eager, end_tokens=[END])
    assert generate(model, IDS[:1], own, **options)[0, IDS.shape[1] :].tolist() == [7]
    assert generate(model, IDS[:1], eager, max_new_tokens=1, eos_token_id=None)[0, -1] == END  # which ends nothing
