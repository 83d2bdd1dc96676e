"""Loads a Hugging Face causal language model, and says which one it is. Importing this needs transformers."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
import transformers

import rowseed
from rowseed._invariant import ARITHMETIC
from rowseed.integrations.transformers import batch_invariant

from . import DTYPES
from .context import context_of
from .source import Source

_DIGESTED = "config.json", "adapter_config.json", "*.safetensors", "*model*.bin"


class Model:
    """With no device, it has no `network`: a server has the weights."""

    def __init__(self, name: str, revision: str | None, dtype: str | None, device: torch.device | None) -> None:
        if dtype not in (None, *DTYPES):
            raise ValueError(f'"dtype" must be one of {", ".join(DTYPES)}, got {dtype!r}')
        transformers.logging.disable_progress_bar()
        try:
            revision = _commit(name, revision)
            where = {"revision": revision or "main", "trust_remote_code": False}
            if device is None:
                config = transformers.AutoConfig.from_pretrained(name, **where)
                generation = _generation_config(name, revision, config)
            else:
                self.network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype or "auto", **where)
                config, generation = self.network.config, self.network.generation_config
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, **where)
        except (OSError, ValueError) as error:
            raise ValueError(f"cannot load the model {name!r}: {str(error).splitlines()[0]}") from None
        self.context = context_of(config.get_text_config())
        self.settings: dict[str, Any] = generation.to_diff_dict()
        self.stated_end_tokens: list[int] = torch.tensor(self.settings.get("eos_token_id", [])).flatten().tolist()
        # vLLM and SGLang also end a text at the tokenizer's end token, which many a config leaves out.
        self.end_tokens: list[int] = sorted({*self.stated_end_tokens, self.tokenizer.eos_token_id} - {None})
        versions = {package.__name__: str(package.__version__) for package in (rowseed, torch, transformers)}
        self.source = Source(model=name, revision=revision, versions=versions)
        if device is not None:
            self.network.to(device)
            self.source.digest = _digest(Path(name)) if revision is None else None
            self.source.dtype, self.source.device = str(self.network.dtype).removeprefix("torch."), device.type
            self.source.processor = _processor(device)

    def make_batch_invariant(self) -> None:
        """A model that is not covered raises a ValueError, and stays as it is."""
        batch_invariant(self.network)
        self.source.batch_invariant, self.source.processor = ARITHMETIC, None

    def leave_settings_to_params(self) -> None:
        """transformers will then apply none of `settings` itself, since no audit could follow that."""
        self.network.generation_config = transformers.GenerationConfig()


def _commit(model: str, revision: str | None) -> str | None:
    """The Hub's commit that a revision stands for now. A folder has none."""
    if Path(model).is_dir():
        if revision is not None:
            raise ValueError(f"it is a folder, which has no revision {revision!r}")
        return None
    if model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise ValueError("there is no such folder")
    return Path(transformers.utils.cached_file(model, "config.json", revision=revision)).parent.name


def _digest(folder: Path) -> str:
    """The first 128 bits of a SHA-256, over the files that the logits depend on."""
    digest = hashlib.sha256()
    for path in sorted({path for pattern in _DIGESTED for path in folder.glob(pattern)}):
        digest.update(f"{path.name} {path.stat().st_size}\n".encode())
        with path.open("rb") as file:
            while piece := file.read(1 << 20):
                digest.update(piece)
    # transformers puts an adapter on the model that it names, unless the folder has a whole one.
    if (adapter := folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        base = json.loads(adapter.read_bytes())["base_model_name_or_path"]
        digest.update((_commit(base, None) or _digest(Path(base))).encode())
    return digest.hexdigest()[:32]


def _processor(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{torch.backends.cpu.get_cpu_capability()} x {torch.get_num_threads()}"


def _generation_config(name: str, revision: str | None, config: Any) -> Any:
    try:
        return transformers.GenerationConfig.from_pretrained(name, revision=revision or "main")
    except OSError:  # the model has no such file
        return transformers.GenerationConfig.from_model_config(config)
