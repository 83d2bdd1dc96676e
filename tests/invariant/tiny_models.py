"""A tiny random model of each family, with sizes that are a multiple of no vector."""

import torch
import transformers

from rowseed.integrations.transformers import batch_invariant

SIZES = dict(vocab_size=101, hidden_size=40, intermediate_size=52, num_hidden_layers=2, num_attention_heads=4)
SIZES |= dict(pad_token_id=0, bos_token_id=1, eos_token_id=None, initializer_range=0.2)
GROUPED = dict(num_key_value_heads=2, head_dim=10)
LLAMA_3 = dict(rope_type="llama3", rope_theta=5e5, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
FAMILIES = {
    "llama": GROUPED | dict(rope_parameters=LLAMA_3 | dict(original_max_position_embeddings=64)),
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "mistral": GROUPED | dict(sliding_window=5),
    "gemma2": GROUPED | dict(sliding_window=5, attn_logit_softcapping=2.0, final_logit_softcapping=3.0),
    "gemma3_text": GROUPED | dict(sliding_window=5, layer_types=["sliding_attention", "full_attention"]),
    "phi3": dict(num_key_value_heads=2),
    "olmo2": dict(num_key_value_heads=2),
    "gpt2": {},
    "gpt_neox": dict(rotary_pct=0.4),
}
PROMPTS = [[7], list(range(3, 10)), list(range(60, 79))]


def stock(family, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for weight in model.parameters():
        if weight.dim() == 1:  # biases and norms start as zeros and ones, which would hide their use
            weight.data += torch.randn(weight.shape) / 4
    return model


def invariant(family, dtype=torch.float32, **changes):
    return batch_invariant(stock(family, dtype, **changes))


def padded(rows, left=True):
    """The ids and their mask."""
    ids = torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, rows)], True, -1, "left" if left else "right")
    return ids.clamp(min=0), (ids >= 0).long()


def same_bits(a, b):
    """Any NaN is as good as another."""
    whole = {2: torch.int16, 4: torch.int32}[a.itemsize]
    a, b = (it.detach().masked_fill(it.isnan(), torch.nan) for it in (a, b))
    return a.dtype == b.dtype and torch.equal(a.view(whole), b.view(whole))
