"""SGLang's speculative decoding gives the tokens of plain decoding."""

import pytest
import stand_in_kernels
import torch
from engines import workload
from engines.contract import assert_follows_pattern, assert_scores
from engines.workload import all_requests, expected, with_other_samplers
from safetensors.torch import save_file
from sglang.srt.arg_groups import speculative_hook
from sglang.srt.entrypoints.engine import Engine
from sglang_engine import params, started
from transformers import LlamaConfig, LlamaForCausalLM


class Speculating(Engine):
    run_scheduler_process_func = staticmethod(stand_in_kernels.run_scheduler)


@pytest.fixture
def schedule(monkeypatch, overlap):
    """Overlap is the default on a GPU."""
    monkeypatch.setattr(speculative_hook, "_disable_overlap_schedule_for_cpu", lambda arguments: None)
    return {"kind": Speculating, "disable_overlap_schedule": not overlap}


def tokens_with_some_drafts_accepted(engine, schedule, requests, **options):
    assert engine.engine.get_server_info()["disable_overlap_schedule"] == schedule["disable_overlap_schedule"]
    results = engine.generate(requests, [params(request, **options) for request in requests])
    steps = sum(result["meta_info"]["spec_verify_ct"] for result in results)
    outputs = [result["output_ids"] for result in results]
    assert 0 < steps < sum(len(output) - 1 for output in outputs)
    return outputs


def without_min_p():
    """SGLang refuses it with any speculation."""
    return [request.changed(min_p=0) for request in [*all_requests(), *with_other_samplers()]]


@pytest.mark.parametrize("overlap", [False, True])
def test_ngram(schedule):
    requests = without_min_p()
    with started(speculative_algorithm="NGRAM", speculative_num_draft_tokens=5, **schedule) as engine:
        assert tokens_with_some_drafts_accepted(engine, schedule, requests) == expected(requests)
        for request, (tokens, reported) in zip(requests[5:10], engine.scores(requests[5:10]), strict=True):
            assert_scores(request, tokens, reported, processed=True)
        assert_follows_pattern(engine, requests[3:6])


def save_llama_and_drafter(folder):
    """Their weights are random. With 16 tokens, a draft is often right by chance."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=16, initializer_range=0.2, **sizes)).eval()
    model.save_pretrained(folder / "model")
    model.config.architectures = ["LlamaForCausalLMEagle"]
    model.config.save_pretrained(folder / "drafter")
    layers = {name: value for name, value in model.model.state_dict().items() if name.startswith("layers")}
    mixer = torch.nn.Linear(128, 64).state_dict(prefix="fc.")
    save_file(layers | mixer, folder / "drafter/model.safetensors")
    return model


@pytest.mark.parametrize(("steps", "top_k", "overlap"), [(3, 1, True), (2, 3, True), (2, 3, False)])
def test_eagle(schedule, tmp_path, steps, top_k):
    model = save_llama_and_drafter(tmp_path)
    requests = [workload.Request(tuple(token % 16 for token in r.prompt), r.params) for r in without_min_p()]
    requests[8] = requests[8].changed(logit_bias={6: 3, 11: -20})
    paths = {"model_path": str(tmp_path / "model"), "speculative_draft_model_path": str(tmp_path / "drafter")}
    tree = {"speculative_num_steps": steps, "speculative_eagle_topk": top_k, "speculative_num_draft_tokens": 4}
    with started(speculative_algorithm="EAGLE", skip_tokenizer_init=True, **paths, **tree, **schedule) as engine:
        outputs = tokens_with_some_drafts_accepted(engine, schedule, requests, ignore_eos=True)
    assert outputs == [workload.decode_alone(request, model=model) for request in requests]
