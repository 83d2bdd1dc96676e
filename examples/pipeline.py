"""GPT-2 split over two processes. Only the last stage samples, and it can die without changing the text.

python examples/pipeline.py --kill-at 8
"""

import argparse
import multiprocessing
import tempfile
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoTokenizer, GPT2LMHeadModel

import rowseed

FIRST, LAST = 0, 1


def join_pipeline(rank: int, meeting_file: Path) -> None:
    dist.init_process_group("gloo", meeting_file.as_uri(), timedelta(minutes=2), world_size=2, rank=rank)


@torch.inference_mode()
def run_last_stage(model_name: str, meeting_file: Path) -> None:
    """Answers each (request, hidden states) with a token, and remembers nothing in between."""
    model = GPT2LMHeadModel.from_pretrained(model_name)
    del model.transformer.h[: model.config.n_layer // 2]
    join_pipeline(LAST, meeting_file)
    while True:
        message: list[Any] = [None, None]
        dist.recv_object_list(message, src=FIRST)
        request_json, length = message
        hidden = torch.empty(1, length, model.config.n_embd)
        dist.recv(hidden, src=FIRST)
        for block in model.transformer.h:
            hidden = block(hidden)
        logits = model.lm_head(model.transformer.ln_f(hidden)[:, -1])
        request = rowseed.SamplingBatch([rowseed.SamplingParams.from_json(request_json)], logits.device)
        dist.send(request.sample(logits, offset=length), dst=FIRST)


class Pipeline:
    """The first stage. It starts the last stage, and starts it again if it dies."""

    def __init__(self, model_name: str) -> None:
        self.model_name = model_name
        self.restarts = 0
        self.model = GPT2LMHeadModel.from_pretrained(model_name).transformer
        del self.model.h[self.model.config.n_layer // 2 :]
        self.start_last_stage()

    def start_last_stage(self) -> None:
        self.folder = tempfile.TemporaryDirectory()
        meeting_file = Path(self.folder.name, "meeting")
        self.last_stage = multiprocessing.get_context("spawn").Process(
            target=run_last_stage, args=(self.model_name, meeting_file), daemon=True
        )
        self.last_stage.start()
        join_pipeline(FIRST, meeting_file)

    def stop_last_stage(self) -> None:
        self.last_stage.kill()
        self.last_stage.join()
        dist.destroy_process_group()
        self.folder.cleanup()

    def ask_last_stage(self, hidden: torch.Tensor, params: rowseed.SamplingParams) -> int:
        dist.send_object_list([params.to_json(), hidden.shape[1]], dst=LAST)
        dist.send(hidden, dst=LAST)
        token = torch.empty(1, dtype=torch.int64)
        dist.recv(token, src=LAST)
        return int(token)

    @torch.inference_mode()
    def next_token(self, tokens: list[int], params: rowseed.SamplingParams) -> int:
        hidden = self.model.wte(torch.tensor([tokens])) + self.model.wpe(torch.arange(len(tokens)))
        for block in self.model.h:
            hidden = block(hidden)
        try:
            return self.ask_last_stage(hidden, params)
        except RuntimeError:  # The connection broke. There is no sampler state to restore, so just ask again.
            self.stop_last_stage()
            self.start_last_stage()
            self.restarts += 1
            return self.ask_last_stage(hidden, params)

    def generate(self, prompt: list[int], params: rowseed.SamplingParams, count: int) -> Iterator[int]:
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(self.next_token(tokens, params))
            yield tokens[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--prompt", default="The lighthouse keeper")
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--kill-at", type=int, help="kill the last stage after this many tokens")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    params = rowseed.SamplingParams(seed=args.seed, temperature=0.8, top_p=0.9)
    pipeline = Pipeline(args.model)
    output = []
    for token in pipeline.generate(tokenizer.encode(args.prompt), params, args.tokens):
        output.append(token)
        if len(output) == args.kill_at:
            pipeline.last_stage.kill()
    pipeline.stop_last_stage()
    print(f"{args.prompt}{tokenizer.decode(output)}\nrestarts of the last stage: {pipeline.restarts}")


if __name__ == "__main__":
    main()
