"""vLLM's sampler and draft verifier, with rowseed's step in place of its bias, penalties, filters and draw.

Allowed tokens, `min_tokens`, bad words, grammars, custom processors and thinking budgets stay vLLM's, and run first.
"""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

import rowseed
from rowseed._core.values import word64
from rowseed.integrations._end_token import or_end_token
from rowseed.integrations._hooks import Hooks
from rowseed.integrations._serving import Slots

from . import end_token, translated

_FORCED = 1e9  # the logit with which a thinking budget forces its end marker
_GPU = "vllm.v1.worker.gpu"
_SAMPLER = f"{_GPU}.sample.sampler:Sampler"
_STAGES_OFF = "apply_temperature", "apply_min_p", "masks_logits"
_LAYOUT = "expanded_idx_mapping idx_mapping idx_mapping_np pos input_ids expanded_local_pos seq_lens_upper_bound_np"
HOOKS = Hooks(
    {
        **{f"{_GPU}.sample.states:SamplingStates.{name}": None for name in _STAGES_OFF},
        f"{_SAMPLER}.add_request": "self req_idx sampling_params ...",
        f"{_SAMPLER}.apply_sampling_params": f"self logits {_LAYOUT} ... skip_top_k_top_p",
        f"{_SAMPLER}.sample": f"self logits {_LAYOUT} ... return_logprobs",
        f"{_GPU}.spec_decode.rejection_sampler:RejectionSampler._verify": "self logits draft_logits draft_sampled pos "
        "cu_num_logits idx_mapping idx_mapping_np expanded_idx_mapping expanded_local_pos seq_lens_upper_bound_np ...",
    }
)


def _logprobs(logits: Tensor, token_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    # vLLM's server cannot encode the NaN of a row with no token.
    return rowseed.logprobs(logits, token_ids).nan_to_num_(-torch.inf, None, -torch.inf)


class RowseedSampler(Sampler):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.slots = Slots(kwargs["max_num_reqs"], kwargs["device"])
        self.end_tokens = torch.zeros(kwargs["max_num_reqs"], dtype=torch.int64, device=kwargs["device"])
        # vLLM still holds these settings, for its drafters and the size of its masks, but applies none of them.
        for stage in _STAGES_OFF:
            setattr(self.sampling_states, stage, lambda *args, **kwargs: False)
        # How many arguments describe a step's rows. A later release may have more, which are passed on.
        self.layout_size = [*inspect.signature(self.apply_sampling_params).parameters].index("skip_top_k_top_p") - 1

    def add_request(self, req_idx: int, sampling_params: Any, *args: Any, **kwargs: Any) -> None:
        rest = copy.copy(sampling_params)
        rest.logit_bias, rest.repetition_penalty, rest.frequency_penalty, rest.presence_penalty = None, 1.0, 0.0, 0.0
        if rest.seed is not None:  # an overflow in vLLM's int64 table would stop the engine
            rest.seed = word64("seed", rest.seed)
        super().add_request(req_idx, rest, *args, **kwargs)
        self.needs_logits_processing[req_idx] = self.may_mask_logits[req_idx]  # only its own stages need a copy
        seed = int(self.sampling_states.seeds.np[req_idx])  # it draws one for an unseeded request
        self.slots.assign(req_idx, translated(sampling_params, seed, sampling_params.logit_bias))
        self.end_tokens[req_idx].fill_(end_token(sampling_params))  # unlike a copy, this does not wait for the device

    def sample(
        self, logits: Tensor, *layout: Any, return_logprobs: bool = False, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Returns the tokens, and the logits that vLLM takes processed scores and kept sets from."""
        slots, _, idx_mapping_np, pos, _, _, seq_lens_np, *_ = layout
        logits = self.apply_sampling_params(logits, *layout[: self.layout_size], skip_top_k_top_p=True)
        batch, requests, offset, history = self.slots.batch, self.req_states, pos + 1, None
        if self.slots.reads_history():
            so_far = requests.all_token_ids.gpu[:, : seq_lens_np.max()]
            history = rowseed.History.by_slot(so_far, requests.prompt_len.gpu)
        tokens = or_end_token(batch.sample(logits, offset, slots, history=history), self.end_tokens[slots])
        if (budgets := self.thinking_budget_state).enabled and budgets.use_thinking_budget[idx_mapping_np].any():
            top = logits.max(1)  # a ban on the marker must not undo the budget
            tokens = torch.where(top.values == _FORCED, top.indices, tokens)
        if self.return_sampling_mask or (return_logprobs and self.logprobs_mode.startswith("processed")):
            logits = batch.processed_logits(logits, offset, slots, history=history)
        self.slots.keep_only(requests.index_to_req_id)
        return tokens, logits


class RowseedRejectionSampler(RejectionSampler):
    """Draws every position as plain decoding would, and accepts drafts while they equal the drawn tokens.

    Requests own runs of rows of unequal length, which `verify_draft` could take only as a padded copy of the logits.
    """

    def __init__(self, sampler: Any, spec_config: Any, *args: Any, **kwargs: Any) -> None:
        if spec_config.rejection_sample_method != "standard":
            raise ValueError(
                f"rowseed verifies drafts exactly, so rejection_sample_method must be 'standard', "
                f"got {spec_config.rejection_sample_method!r}"
            )
        super().__init__(sampler, spec_config, *args, **kwargs)

    def _verify(self, logits: Tensor, *layout: Any, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor]:
        _, input_ids, pos, row_starts, idx_mapping, idx_mapping_np, slots, local_pos, seq_lens_np, *more = layout
        sampler = self.sampler
        if sampler.slots.reads_history():
            # The drafts go past each request's last token, where vLLM reads nothing and will put the accepted ones.
            table, lengths = sampler.req_states.all_token_ids.gpu, sampler.req_states.total_len.gpu
            places = slots, pos.clamp(max=table.shape[1] - 1)
            table[places] = torch.where(pos >= lengths[slots], input_ids, table[places])
        wants_logprobs = sampler.get_logprobs_dims(idx_mapping_np) is not None
        layout = slots, idx_mapping, idx_mapping_np, pos, input_ids, local_pos, seq_lens_np, *more
        tokens, logits = sampler.sample(logits, *layout, return_logprobs=wants_logprobs)

        # A row's input is the draft of the row before it.
        rows = row_starts[:-1, None] + torch.arange(self.num_speculative_steps + 1, device=logits.device)
        drafted = rows[:, 1:] < row_starts[1:, None]
        rows = rows.clamp(max=len(tokens) - 1)
        drawn = tokens[rows]
        agree = drafted & (drawn[:, :-1] == input_ids[rows[:, 1:]])
        counts = (1 + agree.cumprod(1).sum(1)).int()
        if sampler.trace_replay_state is not None:
            sampler.trace_replay_state.apply_trace_to_verified(drawn, counts, input_ids, row_starts, idx_mapping)
        return logits, drawn, counts


HOOKS.replace(f"{_GPU}.model_runner:Sampler", RowseedSampler)
HOOKS.replace(f"{_GPU}.model_runner:RejectionSampler", RowseedRejectionSampler)
HOOKS.replace(f"{_GPU}.sample.logprob:compute_token_logprobs", _logprobs, "logits token_ids ...")
HOOKS.replace(f"{_GPU}.sample.prompt_logprob:compute_token_logprobs", _logprobs)
