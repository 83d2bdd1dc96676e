"""What the commands that run a model share: its loading, and the flags of the sampling settings."""

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from rowseed import _terminal
from rowseed._core.settings import FILTER_ORDERS
from rowseed._requests.samplers import FIELDS

if TYPE_CHECKING:
    from rowseed._runs.model import Model

DEFAULT_MODEL, DEFAULT_LENGTH = "distilbert/distilgpt2", 40
_METAVARS = {float: "X", int: "N"}
SETTINGS = [name for name, it in FIELDS.items() if it.kind in _METAVARS or name in ("filter_order", "samplers")]


def flag(name: str) -> str:
    return "-n" if name == "n" else "--" + name.replace("_", "-")


def add_settings(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling settings (see docs/samplers.md)")
    for name, field in FIELDS.items():
        about = field.about + ("" if field.default in (None, 0) else f" (default: {field.default})")
        if name == "filter_order":
            group.add_argument(flag(name), choices=FILTER_ORDERS, action="append", help=about)
        elif field.kind in _METAVARS:
            group.add_argument(flag(name), type=field.kind, action="append", metavar=_METAVARS[field.kind], help=about)
    about = "their order, such as top_k,min_p,temperature (default: that of transformers)"
    group.add_argument("--samplers", type=_names, action="append", metavar="NAMES", help=about)
    about = 'a character that ends a repeat; give it for each (default: a newline, :, " and *)'
    group.add_argument("--dry-breaker", action="append", metavar="TEXT", help=about)


def _names(text: str) -> list[str]:
    return re.findall(r"[^,;\s]+", text.replace("-", "_"))


def settings(arguments: argparse.Namespace) -> dict[str, list[Any]]:
    """The values of each flag that is given."""
    given = {name: values for name in SETTINGS if (values := getattr(arguments, name))}
    if arguments.dry_breaker and not any(given.get("dry_multiplier", ())):
        raise ValueError("--dry-breaker needs --dry-multiplier")
    return given


def check_folder(name: str | None) -> None:
    """For a model that was a folder. Once that is gone, its name would be looked up on the Hub."""
    if name is not None and not Path(name).is_dir():
        raise ValueError(f"the model was the folder {name}, which is not here: pass --model")


def load_model(name: str, revision: str | None, dtype: str | None, device: torch.device | None) -> "Model":
    with _terminal.progress("Loading the model"):
        try:
            from rowseed._runs.model import Model
        except ModuleNotFoundError as error:
            raise ValueError(f"this needs {error.name}: install rowseed with its transformers extra") from None
        return Model(name, revision, dtype, device)
