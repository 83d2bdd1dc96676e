"""The methods of `Backend` as launches of the Triton kernels: scan and draw, and those that other outputs need."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from rowseed._core.batch import FILTERED, Batch, Outputs, Penalties
from rowseed._core.requests import Requests
from rowseed._core.settings import JOINT
from rowseed.kernels import totals
from rowseed.kernels.arguments import Columns, Job, address_of, call_of, columns_of, element_of, job_of, table_of
from rowseed.kernels.audit import audit
from rowseed.kernels.cut import weigh_tiles
from rowseed.kernels.drafts import accept_drafts
from rowseed.kernels.draw import draw
from rowseed.kernels.gradient import write_gradient
from rowseed.kernels.kept import write_kept
from rowseed.kernels.narrow import narrow
from rowseed.kernels.penalties import apply_penalties
from rowseed.kernels.repeats import penalise_repeats
from rowseed.kernels.request import draw_columns, tables_of
from rowseed.kernels.scan import scan
from rowseed.kernels.score import score
from rowseed.kernels.step import EDITS, step
from rowseed.kernels.top import list_top

from .plans import WIDEST_WARP, Plan, layout_for

UNKNOWN, ESTIMATED, EXACT = totals.UNKNOWN.value, totals.ESTIMATED.value, totals.EXACT.value


def _may_need_whole_total(batch: Batch) -> bool:
    """Whether some row may have a top-p whose Z is over all live tokens. A wrong answer would only cost time."""
    top_p, top_k, order = batch.settings["top_p"], batch.settings["top_k"], batch.settings["filter_order"]
    if type(top_p) is float and top_p >= 1:
        return False
    return not (type(top_k) is int and type(order) is int and order != JOINT and 0 < top_k < batch.logits.shape[2])


class Rows:
    """The launches over one batch's rows. `start` and `columns` are as in `call_of`. Only those that scan need a
    workspace, and with `edits` it has room for their table."""

    def __init__(
        self,
        backend: "TritonBackend",
        batch: Batch,
        start: int = 0,
        scans: bool = True,
        columns: Columns | None = None,
        edits: bool = False,
    ) -> None:
        requests, positions, vocab = batch.logits.shape
        self.plan, self.launch, self.count = backend.plan, backend.launch, requests * positions
        self.sizes, self.tiles, words, capacity = layout_for(self.plan, start + vocab, edits)
        self.workspace = batch.logits.new_empty(self.count * words * scans, dtype=torch.int64)
        self.call = call_of(batch, start, (self.workspace.data_ptr(), words, capacity), columns)
        self.element = element_of(self.call, batch.logits.dtype)

    def by_row(self, kernel: Any, *values: Any) -> None:
        self.launch(kernel, self.count, self.plan.row_warps, (self.call, *values), self.element, self.sizes)

    def by_tile(self, kernel: Any, *values: Any, tiles: int | None = None, writes: Tensor | None = None) -> None:
        tiles = tiles or self.tiles
        element = self.element if writes is None or writes.data_ptr() % 16 == 0 else tl.uint8
        warps = self.plan.scan_warps if kernel is scan else self.plan.tile_warps
        self.launch(kernel, self.count * tiles, warps, (self.call, tiles, *values), element, self.sizes)


@dataclass(frozen=True)
class TritonBackend:
    plan: Plan
    launch: Callable[..., None]  # as `Launcher`

    def offers(self, operation: str) -> bool:
        return True

    def run(self, batch: Batch, outputs: Outputs) -> None:
        writes_kept = outputs.mask is not None or outputs.filtered is not None
        wants_cut = writes_kept or outputs.counts is not None or outputs.margins is not None or batch.mode == FILTERED
        known = UNKNOWN
        if (wants_cut or outputs.tokens is not None) and _may_need_whole_total(batch):
            known = EXACT if wants_cut else ESTIMATED
        rows, job = Rows(self, batch), job_of(outputs, batch.mode, wants_cut, known)
        rows.by_tile(scan, known)
        if known == EXACT:
            rows.by_tile(weigh_tiles)
        rows.by_row(draw, job)
        if job.top_n:
            rows.by_row(list_top, job)
        self._finish(rows, job, batch, outputs)

    def step(self, batch: Batch, requests: Requests, outputs: Outputs) -> None:
        tables = tables_of(batch, requests)
        columns = draw_columns(batch, tables, requests.integers.shape[0])
        rows = Rows(self, batch, columns=columns, edits=requests.served & EDITS.value != 0)
        job = job_of(outputs, batch.mode, batch.mode == FILTERED, ESTIMATED)
        rows.by_tile(scan, ESTIMATED)
        self.launch(step, rows.count, self.plan.row_warps, (rows.call, job, tables), rows.sizes)
        self._finish(rows, job, batch, outputs)

    def _finish(self, rows: Rows, job: Job, batch: Batch, outputs: Outputs) -> None:
        """The last launch, for any output but the tokens and the counts."""
        if outputs.mask is not None or outputs.filtered is not None:
            rows.by_tile(write_kept, job, writes=outputs.filtered)
        elif outputs.logprobs is not None or outputs.scores is not None:
            # With the kept set's weight from `draw`, no tile has anything to add.
            summed = batch.mode == FILTERED and outputs.entropy is None
            rows.by_tile(score, job, table_of(batch.scored), tiles=1 if summed else None)
        elif outputs.margins is not None:
            rows.by_row(audit, job, table_of(batch.scored))
        elif (drafts := batch.drafts) is not None:
            self.launch(accept_drafts, len(drafts), 1, (table_of(drafts), outputs.tokens, outputs.accepted))

    def gradient(
        self, batch: Batch, summary: Tensor, pull: Tensor, push: Tensor, tilt: Tensor | None, grad: Tensor
    ) -> None:
        saved = (tensor.contiguous() for tensor in (summary, pull, push))
        rows, tilt = Rows(self, batch, scans=False), None if tilt is None else tilt.contiguous()
        rows.by_tile(write_gradient, table_of(batch.scored), *saved, address_of(tilt), grad.data_ptr(), writes=grad)

    def apply_penalties(self, penalties: Penalties) -> None:
        logits, warps = penalties.logits, self.plan.row_warps
        if penalties.source is not None:
            logits.copy_(penalties.source)
        history = penalties.prompt_tokens.shape[1] + penalties.output_tokens.shape[1]
        longest = max(history, 0 if penalties.bias_tokens is None else penalties.bias_tokens.shape[1])
        cells = logits, *logits.stride(), logits.shape[1], logits.new_empty(len(logits), longest), longest
        lists = penalties.prompt_tokens, penalties.output_tokens, penalties.bias_tokens, penalties.bias_values
        values = *cells, *map(table_of, lists), columns_of(penalties)
        self.launch(apply_penalties, len(logits), warps, values, WIDEST_WARP * warps)

    def narrow(self, batch: Batch, stages: Tensor, mask: Tensor, temperatures: Tensor) -> None:
        rows = Rows(self, batch)
        rows.by_tile(scan, UNKNOWN)
        rows.by_row(narrow, stages.contiguous(), temperatures)
        rows.by_tile(write_kept, job_of(Outputs(mask=mask), batch.mode, True, UNKNOWN))

    def penalise_repeats(
        self, logits: Tensor, history: Tensor, values: Tensor, breakers: Tensor, entries: Tensor
    ) -> None:
        warps = self.plan.row_warps
        room = (history.new_empty(history.shape, dtype=dtype) for dtype in (torch.int32, torch.float32))
        given = (
            logits,
            logits.shape[1],
            table_of(history),
            values.contiguous(),
            table_of(breakers),
            entries.contiguous(),
        )
        self.launch(penalise_repeats, len(logits), warps, (*given, *room), WIDEST_WARP * warps)
