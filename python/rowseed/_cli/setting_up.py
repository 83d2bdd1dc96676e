"""Loads the model of `rowseed generate`, or finds its server, and gives each flag that was left out its value."""

import argparse
from typing import TYPE_CHECKING, Any

from rowseed import SamplingParams, _terminal
from rowseed._invariant import ARITHMETIC, kernels
from rowseed._runs.bodies import extras_of
from rowseed._runs.ends import Ends
from rowseed._runs.probe import Probe
from rowseed._runs.record import Record
from rowseed._runs.resuming import Drawer
from rowseed._runs.samples import Sample
from rowseed._runs.settings import params_for, stops_of
from rowseed._runs.source import SOURCE_FIELDS
from rowseed._runs.texts import today

from . import flags
from .job import flags_by_prompt

if TYPE_CHECKING:
    from rowseed._runs.model import Model

DEFAULT_CONCURRENCY, DEFAULT_TIMEOUT = 32, 600


def set_up(arguments: argparse.Namespace, earlier: Record | Sample | None) -> tuple["Model", Drawer]:
    """`earlier` is the record that is replayed, or a sample of the run that is resumed."""
    if earlier is not None:
        _follow(arguments, earlier)
    _fill(arguments, max_new_tokens=flags.DEFAULT_LENGTH)
    return _in_this_process(arguments, earlier) if arguments.base_url is None else _on_a_server(arguments, earlier)


def is_of_0_1(earlier: Record | Sample | None) -> bool:
    """It goes on as it was made: with the generation config's end tokens alone, and a new turn after any chat."""
    return earlier is not None and earlier.versions is not None and earlier.end_tokens is None


def _fill(arguments: argparse.Namespace, **values: Any) -> None:
    vars(arguments).update({name: value for name, value in values.items() if getattr(arguments, name) is None})


def _follow(arguments: argparse.Namespace, earlier: Record | Sample) -> None:
    names = {"max_new_tokens", "stop", "date", "end_tokens", *SOURCE_FIELDS} & vars(arguments).keys()
    if arguments.model not in (None, earlier.model):
        names -= {"revision", "end_tokens"}
    elif earlier.digest is not None:
        flags.check_folder(earlier.model)
    _fill(arguments, **{name: getattr(earlier, name) for name in names})
    _fill(arguments, batch_invariant=False)  # what does not record it was made without it
    if arguments.batch_invariant and earlier.batch_invariant not in (None, ARITHMETIC):
        _terminal.tell(f"This was made with arithmetic {earlier.batch_invariant}, and this rowseed has {ARITHMETIC}.")
    if isinstance(earlier, Record):
        return
    if (earlier.server is None) != (arguments.base_url is None):
        made = "without a server: leave out" if earlier.server is None else "on a server: pass"
        raise ValueError(f"cannot resume {arguments.out}, which was made {made} --base-url")
    if earlier.run_seed is None and arguments.seed is None:
        raise ValueError(f"{arguments.out} was made with a seed for each prompt: pass the same --seed flags again")
    _fill(arguments, seed=None if earlier.run_seed is None else [int(earlier.run_seed)])
    if is_of_0_1(earlier):  # the model's least length did not apply
        _fill(arguments, min_tokens=[earlier.params.min_tokens])


def _fill_from_the_model(arguments: argparse.Namespace, model: "Model", earlier: Record | Sample | None) -> None:
    ends = model.stated_end_tokens if is_of_0_1(earlier) else model.end_tokens
    _fill(arguments, end_tokens=ends, date=today(model.tokenizer))
    if not (isinstance(earlier, Record) and earlier.stop is None):
        _fill(arguments, stop=[] if arguments.no_model_defaults else stops_of(model.settings))


def _in_this_process(arguments: argparse.Namespace, earlier: Record | Sample | None) -> tuple["Model", Drawer]:
    _fill(arguments, model=flags.DEFAULT_MODEL)
    if arguments.batch_invariant:
        _fill(arguments, device="cpu")
    device = _terminal.choose_device(arguments.device)
    model = flags.load_model(arguments.model, arguments.revision, arguments.dtype, device)
    from rowseed._runs.drawing import Local

    if arguments.batch_invariant:
        model.make_batch_invariant()
    elif arguments.batch_invariant is None and device.type == "cpu":
        _try_batch_invariant(model)
    _fill_from_the_model(arguments, model, earlier)
    # A generation config that stays in force may count padding, as `min_length` does.
    if model.source.batch_invariant is None or arguments.stop is None:
        _fill(arguments, batch_size=1)
        model.source.batch_size = arguments.batch_size
    if arguments.stop is not None:
        model.leave_settings_to_params()
    return model, Local(model, arguments.batch_size)


def _try_batch_invariant(model: "Model") -> None:
    try:
        if kernels.is_slow():
            raise ValueError("batch_invariant is very slow without AVX2, and is left off")
        model.make_batch_invariant()
    except ValueError as refusal:
        _terminal.tell(f"The texts may change with the batch size: {refusal}.")


def _on_a_server(arguments: argparse.Namespace, earlier: Record | Sample | None) -> tuple["Model", Drawer]:
    try:
        from rowseed._runs.server import Remote, Server
    except ModuleNotFoundError as error:
        raise ValueError(f"--base-url needs {error.name}: install rowseed with its openai extra") from None
    _fill(arguments, concurrency=DEFAULT_CONCURRENCY, timeout=DEFAULT_TIMEOUT)
    server = Server(arguments.base_url, arguments.timeout)
    card = server.card(arguments.served_model or arguments.model)
    _fill(arguments, model=card.root or card.id)
    model = flags.load_model(arguments.model, arguments.revision, None, None)
    model.source.server = card.owned_by
    model.context = context = model.context._replace(longest=card.max_model_len or model.context.longest)
    if context.keeps_moving or context.is_past_the_switch(context.longest or 0):
        advice = "" if context.keeps_moving else f": start it with a context of at most {context.switch} tokens"
        raise ValueError(f"no audit could follow the rotary frequencies that a server gives this model{advice}")
    _fill_from_the_model(arguments, model, earlier)

    def ask(prompt: list[int], params: SamplingParams) -> int:
        return (server.complete(card, prompt, params, max_tokens=1).token_ids or [-1])[0]

    with _terminal.progress("Checking the server's sampler"):
        _check_sampler(arguments, model, Probe(model.tokenizer, ask))
    return model, Remote(server, card, Ends(model.tokenizer, arguments.stop), arguments.concurrency)


def _check_sampler(arguments: argparse.Namespace, model: "Model", probe: Probe) -> None:
    if not probe.draws_our_tokens():
        raise ValueError(
            "the server does not sample with rowseed, so a run from it could not be audited: "
            "install rowseed there, and start it with ROWSEED_SAMPLER=1"
        )
    order = probe.filter_order()
    _terminal.tell(f"The server samples with rowseed, in the filter order {order}.")
    if others := set(arguments.filter_order or ()) - {order}:
        raise ValueError(
            f"for the filter order {min(others)}, start the server with ROWSEED_FILTER_ORDER={min(others)}"
        )
    if arguments.samplers is None:
        arguments.filter_order = [order]
    stated = {} if arguments.no_model_defaults else model.settings
    asked = (params_for(stated, given, arguments.end_tokens, 0) for given in flags_by_prompt(arguments))
    if (extras := [name for params in asked for name in extras_of(params)]) and not probe.takes_the_other_samplers():
        raise ValueError(f"the server would pass over {extras[0]}: it needs a newer rowseed, or a newer engine")
