"""Gets rowseed into each of SGLang's schedulers, and has the process that the user started confirm it."""

import logging
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from sglang.srt.utils import kill_process_tree

from rowseed import warm_up
from rowseed.integrations._hooks import CONFIRMED, UNCONFIRMED, Hooks, filter_order

from . import FILTER_ORDER
from .sampler import RowseedSampler

HOOKS = Hooks()


def load_in_ray_actors() -> None:
    """SGLang's actor loads no plugins, and has the environment of the Ray cluster and not that of this process."""
    launcher: Any = sys.modules.get("sglang.srt.ray.engine")
    if launcher is None:
        return
    import ray

    settings = {name: value for name, value in os.environ.items() if name.startswith("ROWSEED_")}
    stock = vars(launcher).setdefault("_actor_without_rowseed", launcher.SchedulerActor.__ray_actor_class__)

    class SchedulerActor(stock):  # type: ignore[misc, valid-type]
        def __init__(self, **arguments: Any) -> None:
            from sglang.srt.plugins import load_plugins

            os.environ.update(settings)
            load_plugins()
            super().__init__(**arguments)

    launcher.SchedulerActor = ray.remote(SchedulerActor)


@HOOKS.around("sglang.srt.model_executor.model_runner:ModelRunner.initialize")
def _warm_up_first(initialize: Callable[..., None], runner: Any, *args: Any, **kwargs: Any) -> None:
    # SGLang's logits are float32 whatever the model's dtype.
    runner.rowseed_backend = warm_up(runner.device, dtype=torch.float32, vocab_size=runner.model_config.vocab_size)
    _store().set(_key(dist.get_rank()), "")
    initialize(runner, *args, **kwargs)


def _store() -> Any:
    """Where the ranks met. A collective would not do, since a rank without rowseed would never join it."""
    return dist.distributed_c10d._get_default_store()


def _key(rank: int) -> str:
    return f"rowseed/{filter_order(FILTER_ORDER)}/{rank}"


@HOOKS.around("sglang.srt.managers.scheduler:Scheduler.get_init_info")
def _report(get_init_info: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    """A scheduler answers for the other nodes' too, which report to launchers of their own.

    All have set their keys by now, since they have agreed on the size of the cache.
    """
    info, runner = get_init_info(scheduler, *args, **kwargs), scheduler.tp_worker.model_runner
    keys = [_key(rank) for rank in range(dist.get_world_size())]
    if not isinstance(runner.sampler, RowseedSampler) or not _store().check(keys):
        return info
    return {**info, "rowseed": [[runner.rowseed_backend, filter_order(FILTER_ORDER)]]}


def _reports(infos: list[dict[str, Any]]) -> list[Any]:
    """A [backend, filter order] for each scheduler, or None where it has no rowseed."""
    return [report for info in infos for report in info.get("rowseed", [None])]


@HOOKS.around("sglang.srt.managers.data_parallel_controller:DataParallelController.get_init_info")
def _pass_reports_on(get_init_info: Callable[..., Any], controller: Any, *args: Any, **kwargs: Any) -> Any:
    return {**get_init_info(controller, *args, **kwargs), "rowseed": _reports(controller._scheduler_init_infos)}


@HOOKS.around("sglang.srt.entrypoints.engine:Engine._set_startup_time", "set_startup_time scheduler_init_result ...")
def _confirm(set_startup_time: Callable[..., None], sink: Any, schedulers: Any, *args: Any, **kwargs: Any) -> None:
    """Here SGLang first uses what the schedulers sent when they were ready."""
    reports, order = _reports(schedulers.scheduler_infos), filter_order(FILTER_ORDER)
    if not all(report and report[1] == order for report in reports):
        for pid in schedulers.all_child_pids:  # or they would hold their GPUs until this process ends
            kill_process_tree(pid, wait_timeout=60)
        raise RuntimeError(UNCONFIRMED)
    backends = "/".join(sorted({backend for backend, _ in reports}))
    logging.getLogger("sglang.rowseed").info(CONFIRMED, backends, order)
    set_startup_time(sink, schedulers, *args, **kwargs)
