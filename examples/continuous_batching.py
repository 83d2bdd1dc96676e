"""A continuous-batching loop. Requests join, leave and are preempted, and each gets the tokens that it would alone."""

import random
from collections import deque
from dataclasses import dataclass, field

import torch

import rowseed
from rowseed import NO_TOKEN, History, SamplingBatch, SamplingParams

VOCAB, END, LONGEST, MAX_OUTPUT = 512, 0, 32, 24


@dataclass(eq=False)
class Request:
    prompt: list[int]
    params: SamplingParams
    output: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    failed: bool = False


class Engine:
    """A slot holds a request for as long as it runs. A row holds it for one step."""

    def __init__(self, slots: int, rows: int, device: str) -> None:
        # A stand-in for the model: a row's logits depend on its last token.
        self.model = 3 * torch.randn(VOCAB, VOCAB, generator=torch.Generator().manual_seed(0)).to(device)
        self.batch = SamplingBatch([SamplingParams(seed=0)] * slots, device)
        self.running: dict[int, Request] = {}
        self.waiting: deque[Request] = deque()
        self.preemptions = 0
        # All that `forward` reads. These never move or change shape, so a CUDA graph can hold them.
        self.tokens = torch.zeros(slots, LONGEST, dtype=torch.int32, device=device)  # a prompt, and then its output
        self.prompt_lengths = torch.zeros(slots, dtype=torch.int32, device=device)
        self.rows = torch.full((2, rows), -1, device=device)  # each row's slot and offset
        self.launch = self.forward
        if device == "cuda":
            rowseed.warm_up(device, dtype=self.model.dtype, vocab_size=VOCAB)  # a capture cannot load a kernel
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self.forward()
            self.launch = graph.replay

    def forward(self) -> None:
        """No host sync, and no state. A padding row has the slot -1, and gets NO_TOKEN."""
        slot, offset = self.rows
        logits = self.model[self.tokens[slot, offset - 1]]
        history = History.by_slot(self.tokens, self.prompt_lengths)
        self.drawn = self.batch.sample_with_logprobs(logits, offset, slot, history=history)

    def admit(self, slot: int, request: Request) -> None:
        """The graph serves this request too, whichever samplers it has."""
        so_far = request.prompt + request.output
        self.running[slot], self.batch[slot] = request, request.params
        self.tokens[slot, : len(so_far)] = torch.tensor(so_far)
        self.prompt_lengths[slot] = len(request.prompt)

    def preempt(self, slot: int) -> None:
        """There is no generator to save: the request's length says where its noise goes on."""
        self.waiting.append(self.running.pop(slot))
        self.preemptions += 1

    def step(self, scheduler: random.Random) -> None:
        for slot in range(len(self.batch)):
            if slot not in self.running and self.waiting:
                self.admit(slot, self.waiting.popleft())
        width = self.rows.shape[1]
        scheduled = scheduler.sample(list(self.running.items()), min(len(self.running), width))
        rows = [(slot, len(request.prompt) + len(request.output)) for slot, request in scheduled]
        self.rows.copy_(torch.tensor(rows + [(-1, 0)] * (width - len(rows))).T)
        self.launch()

        for (slot, offset), token, logprob in zip(
            rows, self.drawn.tokens.tolist(), self.drawn.logprobs.tolist(), strict=False
        ):
            request = self.running[slot]
            request.failed = token == NO_TOKEN
            if not request.failed:
                self.tokens[slot, offset] = token
                request.output.append(token)
                request.logprobs.append(logprob)
            if token in (NO_TOKEN, END) or len(request.output) == MAX_OUTPUT:
                del self.running[slot]
            elif scheduler.random() < 0.1:  # as if the KV cache were full
                self.preempt(slot)

    def serve(self, requests: list[Request], scheduler: random.Random) -> list[list[int]]:
        arriving = deque(requests)
        while arriving or self.waiting or self.running:
            if arriving and scheduler.random() < 0.3:
                self.waiting.append(arriving.popleft())
            self.step(scheduler)
        return [request.output for request in requests]


def make_requests() -> list[Request]:
    kinds = [
        SamplingParams(seed=1, temperature=0.8, top_k=40),
        SamplingParams(seed=2, top_p=0.9, repetition_penalty=1.3),
        SamplingParams(seed=3, min_p=0.05, frequency_penalty=0.5, logit_bias={END: 5.0}),
        SamplingParams(seed=4, temperature=0),
        SamplingParams(
            seed=5, dry_multiplier=0.8, xtc_probability=0.5, logit_bias={END: 9.0}, min_tokens=6, end_tokens=[END]
        ),
    ]
    return [Request([7, 8, 9][: i + 1], params) for kind in kinds for i, params in enumerate(kind.split(3))]


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    engine = Engine(slots=6, rows=4, device=device)
    together = engine.serve(make_requests(), random.Random(0))
    alone = [Engine(1, 1, device).serve([request], random.Random(1))[0] for request in make_requests()]
    print(f"{len(together)} requests, {sum(map(len, together))} tokens, {engine.preemptions} preemptions")
    print("the same tokens as each request alone:", together == alone)
