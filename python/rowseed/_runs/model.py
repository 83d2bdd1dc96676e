"""Loads a Hugging Face causal language model, and says which one it is. Importing this needs transformers."""

from pathlib import Path
from typing import Any

import torch
import transformers

import rowseed

from . import DTYPES


class Model:
    def __init__(self, name: str, revision: str | None, dtype: str | None, device: torch.device) -> None:
        if dtype not in (None, *DTYPES):
            raise ValueError(f'"dtype" must be one of {", ".join(DTYPES)}, got {dtype!r}')
        transformers.logging.disable_progress_bar()
        try:
            revision = _commit(name, revision)
            source = {"revision": revision or "main", "trust_remote_code": False}
            self.network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype or "auto", **source)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, **source)
        except (OSError, ValueError) as error:
            raise ValueError(f"cannot load the model {name!r}: {str(error).splitlines()[0]}") from None
        self.network.to(device)
        self.settings: dict[str, Any] = self.network.generation_config.to_diff_dict()
        self.end_tokens: list[int] = torch.tensor(self.settings.get("eos_token_id", [])).flatten().tolist()
        versions = {package.__name__: str(package.__version__) for package in (rowseed, torch, transformers)}
        dtype = str(self.network.dtype).removeprefix("torch.")
        # What a record or a sample says of the model that made it.
        self.about: dict[str, Any] = dict(
            model=name, revision=revision, dtype=dtype, device=device.type, versions=versions
        )

    def leave_settings_to_params(self) -> None:
        """transformers will then apply none of `settings` itself, since no audit could follow that."""
        self.network.generation_config = transformers.GenerationConfig(eos_token_id=self.end_tokens or None)

    def check_length(self, place: str, prompt: int, new: int) -> None:
        context = getattr(self.network.config.get_text_config(), "max_position_embeddings", None)
        if context is not None and prompt + new > context:
            raise ValueError(f"{place} has {prompt} tokens; with {new} new ones that is past the model's {context}")


def _commit(model: str, revision: str | None) -> str | None:
    """The Hub's commit that a revision stands for now. A folder has none."""
    if Path(model).is_dir():
        return None
    if model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise ValueError("there is no such folder")
    return Path(transformers.utils.cached_file(model, "config.json", revision=revision)).parent.name
