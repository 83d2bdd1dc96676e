"""What the commands and the benchmarks share: progress, and the choice of a device."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn


def console(stderr: bool = False) -> Console:
    """Prints text as it is, never as markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def printable(text: str) -> str:
    """With the control characters that a terminal would obey written as escapes, but for tabs and newlines."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda it: one_line(it[0]), text)


def one_line(text: str) -> str:
    """With an escape for each character that cannot be seen, so that a user's text cannot forge or reorder a line."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


@contextlib.contextmanager
def progress(title: str) -> Iterator[Callable[[str], None]]:
    """Gives a function that names the current step, on stderr. A log gets the title alone."""
    errors = console(stderr=True)
    if not errors.is_terminal:
        errors.print(f"{title} ...", soft_wrap=True)
        yield lambda step: None
        return
    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    # Drawing only when told keeps a second thread out of the benchmarks.
    with Progress(*columns, console=errors, transient=True, auto_refresh=False, redirect_stdout=False) as display:
        task = display.add_task(title)
        yield lambda step: display.update(task, description=f"{title}: {step}", refresh=True)


@contextlib.contextmanager
def bar(title: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Gives a function that counts finished work and notes the rest, on stderr. A log gets a line for each tenth."""
    errors = console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    # What is printed to the same terminal goes above the bar.
    display = Progress(*columns, console=errors, redirect_stdout=sys.stdout.isatty())
    task = display.add_task(title, total=total, completed=done)

    def advance(count: int, note: str = "") -> None:
        nonlocal done
        before, done = done, done + count
        display.update(task, advance=count, description=title + note)
        if not errors.is_terminal and 10 * done // total > 10 * before // total:
            errors.print(f"{title}: {done} of {total}")

    with display if errors.is_terminal else contextlib.nullcontext():
        yield advance


def tell(message: str) -> None:
    """On stderr. It may quote a user's text."""
    print(one_line(message), file=sys.stderr)


def choose_device(name: str | None) -> torch.device:
    """The named device, or a GPU where there is one."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    gpus = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    names = ["cpu", *(["cuda"] if gpus else []), *gpus]
    if name not in names:
        raise ValueError(f"this machine has no device {name!r}: pass --device with one of {', '.join(names)}")
    if name == "cpu":
        return torch.device("cpu")
    if name != "cuda":
        torch.cuda.set_device(name)
    return torch.device("cuda", torch.cuda.current_device())
