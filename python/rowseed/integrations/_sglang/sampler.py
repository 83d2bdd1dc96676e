"""SGLang's sampler and draft verifier, with rowseed's step in place of its bias, penalties, filters and draw.

Grammars, `min_new_tokens` and custom processors stay SGLang's, and run first.
"""

import copy
from collections.abc import Callable
from typing import Any

import msgspec
import torch
from sglang.srt.layers.sampler import BUILT_IN_SAMPLING_BACKENDS, Sampler, _SamplingMaskCapture
from sglang.srt.sampling.penalties import _tree_parents
from torch import Tensor

from rowseed import History
from rowseed.integrations._end_token import or_end_token
from rowseed.integrations._hooks import Hooks

from . import logprobs
from .requests import Requests, Step, admitted

_SAMPLER, _DRAFTS = "sglang.srt.layers.sampler", "sglang.srt.speculative.eagle_utils"
HOOKS = Hooks(
    {
        f"{_SAMPLER}:_SamplingMaskCapture": "weights token_ids selected_weight batch_rows",
        f"{_SAMPLER}:Sampler.forward": "self logits_output sampling_info return_logprob top_logprobs_nums "
        "token_ids_logprobs positions ...",
        f"{_SAMPLER}:Sampler._sync_token_ids_across_tp": "self batch_next_token_ids sampling_info",
        f"{_SAMPLER}:Sampler._build_sampling_mask_output": "self batch_next_token_ids sampling_mask_capture "
        "support_capture_indices",
        f"{_SAMPLER}:Sampler.compute_logprobs_only": "self logits_output top_logprobs_nums token_ids_logprobs "
        "... preprocess_fn",
        "sglang.srt.sampling.penalties:_tree_parents": "next_child next_sibling",
    }
)
HOOKS.replace(f"{_DRAFTS}:sampling_argmax", lambda drawn, *args, **kwargs: drawn[:, 0])  # only `_tree_accept` calls it


class RowseedSampler(Sampler):
    def forward(
        self,
        output: Any,
        info: Any,
        return_logprob: bool,
        top_counts: list[int],
        asked: list[Any],
        positions: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        requests = admitted(info, output.next_token_logits.device)
        step = requests.step(output.next_token_logits, positions + 1)
        if return_logprob:
            drawn = logprobs.draw_and_report(output, requests, step, info.temperatures[:, 0], top_counts, asked)
        else:
            drawn = requests.slots.batch.sample(**step)
        tokens = or_end_token(drawn, requests.end_token).int()
        self._sync_token_ids_across_tp(tokens, info)

        if (rows := info.sampling_mask_batch_indices) is not None:
            masked = requests.step(step["logits"][rows], step["offset"][rows], rows)
            kept = requests.slots.batch.processed_logits(**masked)
            output.sampling_mask_output = self._build_sampling_mask_output(
                tokens,
                _SamplingMaskCapture(kept.softmax(-1), None, None, rows),
                info.sampling_support_logprobs_capture_indices,
            )
        requests.append(step["offset"], tokens[:, None])
        return tokens

    def compute_logprobs_only(
        self, output: Any, top_counts: list[int], asked: list[Any], *args: Any, preprocess_fn: Any, **kwargs: Any
    ) -> None:
        """For requests that only score their prompts. They get the scores that they would get beside any others."""
        if (logits := output.next_token_logits) is not None:
            requests = admitted(info := preprocess_fn.keywords["sampling_info"], logits.device)
            step = requests.step(preprocess_fn(logits), requests.sent([req.seqlen for req in requests.reqs]))
            logprobs.draw_and_report(output, requests, step, info.temperatures[:, 0], top_counts, asked)
            output.next_token_logprobs = None


# A name of our own would not do: SGLang overwrites the backend's name on a CPU and in deterministic mode.
HOOKS.replace(f"{_SAMPLER}:_CUSTOM_SAMPLER_FACTORIES", dict.fromkeys(BUILT_IN_SAMPLING_BACKENDS, RowseedSampler))


@HOOKS.around(f"{_DRAFTS}:_tree_accept", "... verify_input batch logits_output next_token_logits sampling_info")
def _accept_drawn_tokens(tree_accept: Callable[..., Any], **arguments: Any) -> Any:
    """Draws at each node of the drafts' tree as plain decoding would. SGLang's greedy walk follows those tokens."""
    logits, tree, info, batch = (arguments[n] for n in ("next_token_logits", "verify_input", "sampling_info", "batch"))
    requests, width = admitted(info, logits.device), tree.draft_token_num
    nodes = torch.arange(len(logits), device=logits.device)
    tokens = requests.slots.batch.sample(**_step_at(requests, tree, logits, nodes))
    greedy = copy.copy(info)
    greedy.facts = msgspec.structs.replace(info.facts, all_greedy=True)
    drawn = {"next_token_logits": or_end_token(tokens, requests.end_token)[:, None], "sampling_info": greedy}
    predicted, _, path = result = tree_accept(**arguments | drawn)

    if batch.return_logprob:
        output, nodes, depth = arguments["logits_output"], path.flatten().long().clamp(min=0), path.shape[1]
        top_counts, asked = (
            [entry for entry in entries or () for _ in range(depth)]
            for entries in (batch.top_logprobs_nums, batch.token_ids_logprobs)
        )
        step = _step_at(requests, tree, logits[nodes], nodes)
        logprobs.draw_and_report(output, requests, step, info.temperatures[nodes // width, 0], top_counts, asked)
        output.next_token_logprobs = output.next_token_logprobs.view(-1, depth)
    requests.append(tree.positions[::width] + 1, predicted[path])
    return result


def _step_at(requests: Requests, tree: Any, logits: Tensor, nodes: Tensor) -> Step:
    """Each of these nodes has a history of its own: its request's tokens, and then the drafts that lead to it."""
    width = tree.draft_token_num
    step = requests.step(logits, tree.positions[nodes] + 1, nodes // width)
    if step["history"] is not None:
        parents = _tree_parents(tree.retrieve_next_token, tree.retrieve_next_sibling).clamp(min=0).flatten()
        path = [nodes]
        for _ in range(width - 2):
            path.append(nodes // width * width + parents[path[-1]])
        ancestors, places = torch.stack(path, 1), torch.arange(requests.longest, device=nodes.device)
        tokens = requests.tokens[:, : requests.longest][step["index"]]
        drafted_at = tree.positions[ancestors].long().clamp(0, len(places) - 1)
        tokens.scatter_(1, drafted_at, tree.draft_token[ancestors].int())
        tokens.masked_fill_(places >= step["offset"][:, None], -1)
        in_prompt = places < requests.prompt_lengths[step["index"], None]
        step["history"] = History(tokens.masked_fill(~in_prompt, -1), tokens.masked_fill(in_prompt, -1))
    return step
