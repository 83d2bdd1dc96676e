"""Reads other programs' settings as keywords of `SamplingParams`.

A key that changes the draw is honoured, or refused by name. Any other key is passed over. Clients send one program's
keys to another, so every loader knows them all:

    samplers.py   the names that other programs have for each field
    refused.py    for each program, the keys that no field stands for, and the value that turns each off
    keys.py       finds the keys in a file or a body, and turns them into fields
    texts.py      the token ids that a text stands for
    sources.py    each source's defaults and special values
"""

from .sources import generation_config, llama_cpp, openai
from .texts import BREAKERS, breaker_ids

__all__ = ["BREAKERS", "breaker_ids", "generation_config", "llama_cpp", "openai"]
