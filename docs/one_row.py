"""Draws one_row.png, the picture in how-it-works.md, from a real draw."""

import math
from pathlib import Path

import matplotlib.pyplot as plt
import torch

import rowseed
from rowseed._backends.reference import stream
from rowseed._core import constants

BLOCKS, SEED, OFFSET, TOP_K = 8, 2, 0, 12
ids = torch.arange(32 * BLOCKS)
logits = -1.5 * (torch.randperm(len(ids), generator=torch.Generator().manual_seed(3)) + 1.0).log()
kept = rowseed.filter_logits(logits[None], top_k=TOP_K)[0] > -math.inf
token = int(rowseed.sample(logits[None], SEED, OFFSET, top_k=TOP_K))
noise = stream.noise(torch.tensor([SEED]), torch.tensor([OFFSET]), 0, len(ids)) / constants.UNITS_PER_NAT
noise -= 17 * math.log(2) + math.log(math.log(2))  # the stream adds this constant to standard Gumbel noise
scores, maxima = logits + noise, logits.view(-1, 32).amax(1)
bounds = maxima + noise.view(-1, 32).amax(1)

figure, (scan, race) = plt.subplots(2, figsize=(9, 5.6), sharex=True, layout="constrained")
scan.set(title="Scan and cut", ylabel="logit")
scan.scatter(ids, logits, 10, torch.where(kept, 1, 0), cmap="Blues", vmin=-0.5)
scan.hlines(maxima, ids[::32], ids[31::32], "C1", label="a block's maximum")
scan.axhline(float(logits[kept].min()), color="C0", linestyle=":", label=f"the cut of top-k {TOP_K}")
race.set(title="Race", xlabel="token id", ylabel="logit + noise", xticks=range(0, len(ids) + 1, 32))
race.scatter(ids[kept], scores[kept], 10, "navy", label="a kept token's score")
race.hlines(bounds, ids[::32], ids[31::32], "C1", label="a block's bound")
race.axhline(float(scores[token]), color="C2", linestyle=":", label="blocks below this are skipped")
race.scatter(token, scores[token], 120, "C2", marker="*", label="the token")
for axes in scan, race:
    axes.grid(axis="x")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
figure.savefig(Path(__file__).with_suffix(".png"), dpi=100)
