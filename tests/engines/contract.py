"""What every serving engine must do with rowseed turned on.

A subclass supplies the fixture `engine`, with `run(requests, length, **options)`, which returns each sample's tokens,
`regex(pattern)`, the options for structured output, `extra(settings)`, those for rowseed's own settings,
and `scored`, as in `assert_one_log_probability`.
"""

import dataclasses
import random
import re

import pytest
import torch
import xgrammar
from engines import workload
from engines.workload import END, LENGTH, all_requests, expected, movable_requests, on_transformers, with_other_samplers
from transformers import GPT2Config, GPT2LMHeadModel

import rowseed


def unseeded(**settings):
    return dataclasses.replace(workload.request("My name is", **settings), seeded=False)


def assert_follows_pattern(engine, requests=None):
    """The tokens match the pattern, and are those that `rowseed.sample` draws under the grammar's masks."""
    pattern, requests = r"( [a-z]{2,5}){2} [0-9]{3}\.", requests or all_requests()[3:6]
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo.from_huggingface(workload.tokenizer()))
    allowed = xgrammar.allocate_token_bitmask(1, END + 1)
    for request, tokens in zip(requests, engine.run(requests, **engine.regex(pattern)), strict=True):
        assert re.fullmatch(pattern, workload.tokenizer().decode(tokens, skip_special_tokens=True))
        matcher = xgrammar.GrammarMatcher(compiler.compile_regex(pattern))
        for step, logits in enumerate(workload.logits_before(request, tokens)):
            matcher.fill_next_token_bitmask(allowed)
            assert tokens[step] == workload.draw(request, tokens[:step], logits[None], allowed)
            assert matcher.accept_token(tokens[step])


def assert_scores(request, tokens, reported, processed=False, filtered=False, normalised=True):
    """`reported` has a {token: score} for each step. The textbook's come from transformers' logits, in float64."""
    assert [tokens] == [output[: len(tokens)] for output in expected([request])]
    steps = zip(workload.logits_before(request, tokens), reported, strict=True)
    for step, (logits, scores) in enumerate(steps):
        if processed:
            logits = workload.processed(request, tokens[:step], logits[None], filtered)[0]
        wanted = logits.double().log_softmax(0) if normalised else logits.double()
        best = [token for token in wanted.topk(3).indices.tolist() if wanted[token].isfinite()]
        assert {tokens[step], *best} <= scores.keys()
        # The two models' float32 logits are near -100 and up to 2e-4 apart, which a temperature of 0.5 doubles.
        got = torch.tensor(list(scores.values()), dtype=torch.float64)
        torch.testing.assert_close(got, wanted[list(scores)], rtol=0, atol=1e-3)


def assert_kept_sets(request, tokens, reported):
    kept = rowseed.filter_logits(workload.logits_before(request, tokens), **workload.settings(request.params))
    assert [sorted(ids) for ids in reported] == [row.isfinite().nonzero().flatten().tolist() for row in kept]


def save_model_with_exact_logits(folder):
    """A GPT-2 whose logits are one row of exact sums, so a prompt's pass and a decoding step give the same bits."""
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=64)).requires_grad_(False)
    generator, head, norm = torch.Generator().manual_seed(0), model.lm_head.weight, model.transformer.ln_f
    head.copy_(torch.randint(-64, 65, head.shape, generator=generator) / 256)
    norm.weight.zero_()
    norm.bias.copy_(torch.randint(-3, 4, norm.bias.shape, generator=generator))
    model.save_pretrained(folder)
    workload.tokenizer().save_pretrained(folder)
    return head @ norm.bias


def assert_one_log_probability(engine, logits):
    """`engine.scored(request, length)` gives the prompt's log-probabilities, the output, and the output's."""
    request = all_requests()[0]
    _, tokens, when_sampled = engine.scored(request, LENGTH)
    when_scored = engine.scored(request.after(tokens), 1)[0][-LENGTH:]
    assert when_scored == when_sampled == rowseed.logprobs(logits[None], torch.tensor([tokens]))[0].tolist()
    assert when_scored != logits.log_softmax(0)[tokens].tolist()


class Contract:
    def test_a_batch_gives_the_tokens_of_each_request_alone_and_of_transformers(self, engine):
        requests = all_requests()
        assert engine.run(requests) == expected(requests) == on_transformers(requests)

    def test_the_other_samplers_give_the_tokens_of_transformers(self, engine):
        requests = [*with_other_samplers(), all_requests()[0]]
        assert engine.run(requests, 16) == expected(requests, 16) == on_transformers(requests, 16)
        off = rowseed.SamplingParams()
        for request in requests[:-1]:  # the extra settings count
            plain = request.changed(**{name: getattr(off, name) for name in workload.extra_settings(request.params)})
            assert expected([plain], 16) != expected([request], 16)

    def test_an_unseeded_request_has_the_other_samplers_too(self, engine):
        request = dataclasses.replace(with_other_samplers()[1], seeded=False)
        [tokens] = engine.run([request], 3, **engine.extra({"no_repeat_ngram_size": 1}))
        assert len({*tokens} - {*request.prompt}) == len(tokens)

    def test_a_bad_extra_setting_fails_only_its_request(self, engine):
        requests = all_requests()[:1]
        with pytest.raises(Exception, match="xtc_probability must be between 0 and 1"):
            engine.run(requests, 2, **engine.extra({"xtc_probability": 2}))
        assert engine.run(requests, 2) == expected(requests, 2)

    def test_a_small_temperature_is_used_as_it_is(self, engine):
        """The bias brings the two best tokens to within 0.005, so that the temperature decides between them."""
        request = all_requests()[0]
        (best, next_best), (_, runner_up) = (it.tolist() for it in workload.logits_before(request, [0])[0].topk(2))
        bias = {runner_up: best - next_best - 0.005}
        requests = request.changed(temperature=2e-4, logit_bias=bias).split(8)
        assert engine.run(requests, 1) == expected(requests, 1)
        assert expected(requests, 1) != expected([each.changed(temperature=0.01) for each in requests], 1)

    def test_shuffled_among_unseeded_requests(self, engine):
        strangers = [unseeded(), unseeded(), unseeded(temperature=2.0, top_k=100), unseeded(temperature=0)]
        requests = [*all_requests(), *strangers]
        random.Random(0).shuffle(requests)
        outputs = list(zip(requests, engine.run(requests), strict=True))
        assert [tokens for r, tokens in outputs if r.seeded] == expected([r for r in requests if r.seeded])
        assert len({tuple(tokens) for r, tokens in outputs if not r.seeded}) == len(strangers)

    def test_unseeded_requests_differ_with_no_seeded_one_beside_them(self, engine):
        outputs = engine.run([unseeded()], 8, n=2) + engine.run([unseeded()], 8)
        assert len(set(map(tuple, outputs))) == 3

    def test_sample_i_has_the_derived_seed(self, engine):
        request = all_requests()[3]
        assert engine.run([request], 8, n=3) == expected(request.split(3), 8)

    def test_a_request_moves_to_and_from_transformers_half_way(self, engine):
        requests = movable_requests()
        for first, second in [(engine.run, on_transformers), (on_transformers, engine.run)]:
            starts = first(requests, LENGTH // 2)
            ends = second([request.after(start) for request, start in zip(requests, starts, strict=True)], LENGTH // 2)
            assert [start + end for start, end in zip(starts, ends, strict=True)] == expected(requests)

    def test_a_prompt_s_log_probabilities_are_the_model_s(self, engine):
        request = all_requests()[1]
        start, rest = workload.Request(request.prompt[:1], request.params), list(request.prompt[1:])
        wanted = workload.logits_before(start, rest).log_softmax(1)[range(len(rest)), rest]
        torch.testing.assert_close(torch.tensor(engine.scored(request, 1)[0]), wanted, rtol=0, atol=1e-3)

    def test_structured_output(self, engine):
        assert_follows_pattern(engine)
