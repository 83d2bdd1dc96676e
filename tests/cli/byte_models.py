"""Small random models with a token for each byte, which load in a moment, and helpers for their runs."""

import json
from pathlib import Path

import tokenizers
import torch
import transformers

BOS, EOS, START, END = range(256, 260)
_SIZES = dict(vocab_size=260, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)


def byte_tokenizer(template=None, adds_bos=False):
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(["<s>", "</s>", "<|start|>", "<|end|>"])
    if adds_bos:
        inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def saved(folder, family="llama", seed=0, tokenizer=None, generation=None, **config):
    torch.manual_seed(seed)
    tokens = dict(bos_token_id=BOS, eos_token_id=EOS, pad_token_id=None)
    config = dict(num_key_value_heads=2, head_dim=8, initializer_range=0.5) | _SIZES | tokens | config
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **config))
    model.generation_config.update(**generation or {})
    model.save_pretrained(folder)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    return folder


def lines(data):
    return [json.loads(line) for line in (data if isinstance(data, bytes) else Path(data).read_bytes()).splitlines()]


def save(name, listed):
    Path(name).write_text("".join(json.dumps(line) + "\n" for line in listed))
    return name
