"""`batch_invariant`, on a tiny random model of each family."""

import copy
import hashlib
import os
import pickle
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from tiny_models import FAMILIES, GROUPED, PROMPTS, SIZES, invariant, padded, same_bits, stock

import rowseed
from rowseed._invariant import ARITHMETIC, heads, kernels
from rowseed._invariant.mode import InvariantMode
from rowseed.integrations.transformers import batch_invariant, generate, rollout

DTYPES = torch.float32, torch.bfloat16, torch.float16
PARAMS = rowseed.SamplingParams(seed=1, temperature=0.8, top_k=20).split(len(PROMPTS))
NEW = 5
IDS, MASK = padded(PROMPTS)


def assert_invariant(model, **options):
    """Decoding in a padded batch, against one pass over each row alone, and over a batch that is padded at its end."""
    options |= {"max_new_tokens": NEW, "return_dict_in_generate": True, "output_logits": True}
    output = generate(model, IDS, PARAMS, attention_mask=MASK, **options)
    decoded = torch.stack(output.logits, 1)
    rows = [prompt + new for prompt, new in zip(PROMPTS, output.sequences[:, -NEW:-1].tolist(), strict=True)]
    left, right = (model(ids, attention_mask=mask).logits.float() for ids, mask in (padded(rows), padded(rows, False)))
    assert left.requires_grad and same_bits(left[:, -NEW:], decoded)
    for number, row in enumerate(rows):
        with torch.inference_mode():
            alone = model(torch.tensor([row])).logits[0].float()
        assert same_bits(alone[-NEW:], decoded[number]) and same_bits(alone, right[number, : len(row)])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_depend_on_their_own_tokens_alone(family, dtype):
    assert_invariant(invariant(family, dtype))


def test_stock_logits_do_not():
    with pytest.raises(AssertionError):
        assert_invariant(stock("llama"))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_static_cache(family):
    assert_invariant(invariant(family), cache_implementation="static")


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert_invariant(model := invariant("qwen3"))
        assert model(IDS).logits.dtype == torch.bfloat16


@torch.no_grad()
def test_positions_skip_the_padding_in_a_loop_with_a_cache():
    model = invariant("gpt2")
    whole, first = model(IDS, attention_mask=MASK).logits, model(IDS[:, :-3], attention_mask=MASK[:, :-3])
    cache = {name: it for name, it in first.items() if isinstance(it, transformers.Cache)}
    assert same_bits(model(IDS[:, -3:], attention_mask=MASK, **cache).logits[:, -1], whole[:, -1])


@pytest.mark.parametrize("family", FAMILIES)
def test_values_and_gradients_are_those_of_the_stock_model(family):
    ids, models = torch.tensor(PROMPTS[2:]), (invariant(family), stock(family))
    ours, theirs = outputs = [model(ids, labels=ids) for model in models]
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=1e-4)
    grads = [torch.autograd.grad(it.loss, list(model.parameters())) for it, model in zip(outputs, models, strict=True)]
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
def test_gradient_checkpointing_gives_the_same_gradients(reentrant):
    plain, checkpointed = models = [invariant("gemma2").train() for _ in range(2)]
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for model in models:
        model(IDS, attention_mask=MASK, labels=IDS, use_cache=False).loss.backward()
    for a, b in zip(plain.parameters(), checkpointed.parameters(), strict=True):
        assert a.grad.isfinite().all() and torch.equal(a.grad, b.grad)


def digest(family, dtype):
    """Of the logits of a model whose weights come from integers, since torch's `randn` differs between processors."""
    model = stock(family, getattr(torch, dtype), **({"head_dim": 128} if family == "llama" else {}))
    for number, (_, weight) in enumerate(sorted(model.named_parameters())):
        whole = (torch.arange(weight.numel()) + 977 * number) ** 2 * 7919 % 2003 - 1001
        weight.data.copy_(whole.view(weight.shape) / 2048)
    with torch.no_grad():
        logits = batch_invariant(model)(torch.arange(70)[None]).logits
    return hashlib.sha256(logits.float().numpy().tobytes()).hexdigest()[:12]


KNOWN = {
    ("llama", "float32"): "3f58b4955d74",
    ("llama", "bfloat16"): "6a04e497a82f",
    ("gemma2", "float16"): "fd0095565f67",
    ("gpt2", "bfloat16"): "954620a59abc",
    ("gpt_neox", "float32"): "56d542e3b925",
}


def test_each_build_gives_the_known_logits_of_this_arithmetic(builds, monkeypatch):
    """If these change, runs that were made before no longer replay: raise ARITHMETIC."""
    for build in builds:
        monkeypatch.setattr(kernels, "native", lambda build=build: build)
        assert ARITHMETIC == 1 and {case: digest(*case) for case in KNOWN} == KNOWN


@pytest.mark.whole
@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_torch_s_own_instruction_set_changes_nothing(capability):
    program = "import test_invariant_models as t; assert {case: t.digest(*case) for case in t.KNOWN} == t.KNOWN"
    environment = os.environ | {"ATEN_CPU_CAPABILITY": capability}
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parent, env=environment, check=True)


def with_lora(model, **options):
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=3, target_modules="all-linear", init_lora_weights=False, **options
    )
    return peft.get_peft_model(model, config).eval()


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_lora_added_before_or_after(family):
    before, after = (
        batch_invariant(with_lora(stock(family, torch.bfloat16))),
        with_lora(invariant(family, torch.bfloat16)),
    )
    assert_invariant(before)
    assert same_bits(before(IDS).logits, after(IDS).logits)
    assert not torch.equal(after(IDS).logits, invariant(family, torch.bfloat16)(IDS).logits)
    after(IDS, labels=IDS).loss.backward()
    assert all(weight.grad.any() for weight in after.parameters() if weight.requires_grad)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_a_trainer_has_the_log_probabilities_of_the_rollout(family, dtype):
    model = copy.deepcopy(invariant(family, dtype))  # as a reference model is made
    options = {"attention_mask": MASK, "max_new_tokens": NEW}
    drawn = rollout(model, IDS, PARAMS, kept_width=20, **options)
    ids, mask = torch.cat([IDS, drawn.tokens], 1), torch.cat([MASK, torch.ones_like(drawn.tokens)], 1)
    hidden = model.base_model(ids, attention_mask=mask).last_hidden_state[:, -NEW - 1 : -1]
    head = {"softcap": getattr(model.config, "final_logit_softcapping", None), "temperature": 0.8}
    for replay in {"kept_tokens": drawn.kept_tokens, "mode": "scaled"}, {"top_k": 20, "mode": "filtered"}:
        for weight in model.lm_head.weight, model.lm_head.weight.detach():
            new = rowseed.linear_logprobs(hidden, weight, drawn.tokens, **head, **replay).logprobs
            assert same_bits(new, drawn.logprobs)
        assert torch.autograd.grad(new.sum(), hidden)[0].any()
    assert same_bits(model.lm_head(hidden)[1, 2], model.lm_head(hidden[1, 2]))


@pytest.mark.whole
def test_a_compiled_loss_has_the_model_s_soft_cap():
    model, tokens = invariant("gemma2"), IDS.flip(1)
    hidden, kept = model.base_model(IDS).last_hidden_state, torch.arange(SIZES["vocab_size"]).expand(*IDS.shape, -1)

    def replay(hidden):
        return rowseed.linear_logprobs(hidden, model.lm_head.weight, tokens, softcap=3.0, kept_tokens=kept).logprobs

    eager, compiled = replay(hidden), torch.compile(replay, backend="aot_eager", fullgraph=True)(hidden)
    assert same_bits(compiled, rowseed.logprobs(model(IDS).logits, tokens))
    torch.testing.assert_close(*(torch.autograd.grad(it.sum(), hidden) for it in (compiled, eager)))


def test_a_head_with_a_bias():
    model = invariant("phi", partial_rotary_factor=0.4)
    hidden, head, tokens = model.base_model(IDS).last_hidden_state, model.lm_head, IDS.flip(1)
    expected = rowseed.logprobs(model(IDS).logits, tokens)
    for kept in None, torch.arange(SIZES["vocab_size"]).expand(*IDS.shape, -1):
        new = rowseed.linear_logprobs(hidden, head.weight, tokens, bias=head.bias, kept_tokens=kept)
        assert same_bits(new.logprobs, expected)


@torch.no_grad()
def test_copies_use_their_own_weights_and_saved_weights_load(tmp_path):
    model = invariant("gpt2")
    expected = model(IDS).logits
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert same_bits(loaded(IDS).logits, stock("gpt2")(IDS).logits)
    others = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), batch_invariant(batch_invariant(loaded))]
    model.transformer.h[0].mlp.c_fc.weight.zero_()
    assert all(same_bits(other(IDS).logits, expected) for other in others)


@torch.no_grad()
def test_torch_compile_leaves_the_model_as_it_is():
    def backend(graph, inputs):
        raise AssertionError(graph)

    model = invariant("llama")
    assert same_bits(torch.compile(model, backend=backend)(IDS).logits, model(IDS).logits)


@torch.no_grad()
def test_other_models_are_untouched():
    other = stock("llama")
    before, sharing = other(IDS, MASK).logits, type(other)(other.config)
    assert sharing.config is other.config
    batch_invariant(sharing)(IDS)
    assert same_bits(other(IDS, MASK).logits, before) and not heads.is_marked(other.lm_head.weight)


LONG_ROPE = dict(rope_type="longrope", short_factor=[1.0] * 5, long_factor=[2.0] * 5, rope_theta=1e4)


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("mixtral", GROUPED | dict(num_local_experts=2), "the operation softmax"),
        ("llama", dict(hidden_act="mish"), "the operation mish"),
        ("gpt2", dict(activation_function="hardswish"), "the operation hardswish"),
        ("opt", dict(ffn_dim=8, word_embed_proj_dim=40), "the operation cumsum"),  # only where it has no mask
        ("mpt", dict(n_heads=4), "the operation "),
        ("llama", dict(rope_parameters=dict(rope_type="dynamic", factor=2.0, rope_theta=1e4)), "'dynamic'"),
        ("phi3", dict(rope_parameters=LONG_ROPE), "'longrope'"),
        ("gemma3_text", dict(use_bidirectional_attention=True), "later tokens"),
        ("llama", dict(dtype=torch.float64), "torch.float64"),
    ],
)
@torch.no_grad()
def test_a_model_that_is_not_covered_is_refused_and_left_as_it_was(family, changes, words):
    model = stock(family, **changes)
    before, config = model(IDS, attention_mask=MASK).logits, model.config
    with pytest.raises(ValueError, match=words):
        batch_invariant(model)
    assert torch.equal(model(IDS, attention_mask=MASK).logits, before) and model.config is config
    assert not heads.is_marked(model.lm_head.weight)


def test_a_model_that_is_not_on_the_cpu_is_refused():
    with pytest.raises(ValueError, match="a model on meta"):
        batch_invariant(stock("llama").to("meta"))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_what_runs_out_of_sight_is_refused():
    with pytest.raises(TypeError, match="of transformers or PEFT, got Sequential"):
        batch_invariant(torch.nn.Sequential(stock("llama"), torch.nn.Linear(101, 1)))
    tuning = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=4)
    with pytest.raises(ValueError, match=r"prompt_encoder.* outside the model"):
        batch_invariant(peft.get_peft_model(stock("llama"), tuning))
    model = stock("llama")
    model.model.layers[0].mlp.act_fn = torch.jit.trace(torch.nn.SiLU(), torch.ones(2))
    with pytest.raises(ValueError, match=r"silu.*, in TorchScript"):
        batch_invariant(model)


def test_a_cache_that_forgets_what_a_prefill_sees_is_refused():
    with pytest.raises(ValueError, match="a cache that drops keys"):
        assert_invariant(invariant("llama", sliding_window=5))
    assert_invariant(invariant("gemma3_text", layer_types=["sliding_attention"] * 2))


def test_gemma_3_with_its_vision_tower_reads_text():
    text = SIZES | FAMILIES["gemma3_text"]
    vision = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=32)
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    assert_invariant(batch_invariant(transformers.AutoModelForCausalLM.from_config(config).eval()))


def test_a_product_of_one_term_is_covered():
    a, b = torch.randn(2, 5, 1), torch.randn(2, 1, 7)
    with InvariantMode():
        product = a @ b
    assert same_bits(product, a @ b)


@torch.library.custom_op("rowseed_tests::test_fused", mutates_args=["x"])
def fused_in_place(x: torch.Tensor) -> None:
    x.exp_()


def test_what_a_model_gains_later_is_refused_when_it_runs():
    def with_hook(hook):
        model = invariant("llama")
        model.model.norm.register_forward_hook(lambda module, inputs, output: hook(output))
        return model

    eager = invariant("llama")
    eager.set_attn_implementation("eager")
    for words, model in [
        ("dropout, whose", invariant("gpt2").train()),
        ("dropout in attention", invariant("llama", attention_dropout=0.1).train()),
        ("the operation linalg_norm", with_lora(invariant("llama"), use_dora=True)),
        ("the operation matmul", eager),
        ("the operation mean", with_hook(lambda x: x - x.mean(0))),
        ("the operation add with alpha", with_hook(lambda x: x.add(x, alpha=0.3))),
        ("the operation numpy", with_hook(lambda x: torch.from_numpy(x.detach().numpy().cumsum(0)))),
        ("the operation test_fused", with_hook(lambda x: fused_in_place(x.detach()))),
        ("float32, bfloat16 or float16", invariant("llama").double()),
    ]:
        with pytest.raises(ValueError, match=words):
            model(IDS)
    assert torch.ones(2).softmax(0).tolist() == [0.5, 0.5]  # the mode has ended


@torch.no_grad()
def test_padding_between_tokens():
    holes, row = torch.tensor([[1, 1, 0, 0, 1, 1, 0, 1, 1]]), torch.arange(3, 12)[None]
    model = invariant("llama")
    assert same_bits(model(row, holes).logits[holes == 1], model(row[holes == 1][None]).logits[0])
    with pytest.raises(ValueError, match="a sliding window over padding"):
        invariant("mistral")(row, holes)


def test_flushed_subnormals_are_refused():
    model = invariant("llama")
    try:
        if torch.set_flush_denormal(True):
            with pytest.raises(ValueError, match="set_flush_denormal"):
                model(IDS)
    finally:
        torch.set_flush_denormal(False)
