"""Awkward calls, each made from one integer: sizes, dtypes, strides, ties, NaN, infinities and mixed settings."""

import math
import random

import torch

from rowseed import History, SamplingParams
from rowseed._requests.samplers import ON_HISTORY, SWITCHES

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
SIZES = [1, 2, 3, 31, 32, 33, 63, 64, 65, 100, 511, 512, 513, 1025, 2047, 2049, 4099, 9000, 20011, 50257, 70001]
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 3e38, -3e38, 1e-40, -1e-40, 65504.0, -1e9]


class Cases:
    def __init__(self, number, max_vocab=SIZES[-1]):
        self.random = random.Random(number)
        self.generator = torch.Generator().manual_seed(number)
        self.pick = self.random.choice
        self.vocab = min(self.pick([size for size in SIZES if size <= max_vocab]) + self.pick([0, 0, 7]), max_vocab)
        self.rows = self.random.randint(1, 6)

    def chance(self, probability):
        return self.random.random() < probability

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def integers(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self.generator)

    def row(self, dtype):
        vocab, normal = self.vocab, self.normal(self.vocab)
        row = self.pick(
            [
                lambda: normal * self.pick([1e-6, 0.1, 1, 3, 10, 1e4]) + self.pick([0, 0, -100, 1e6]),
                lambda: normal * 3,
                lambda: -1.5 * (normal.argsort() + 1.0).log(),
                lambda: (normal * self.pick([0.3, 1, 4])).round(),
                lambda: torch.full((vocab,), self.pick([0.0, -0.0, -7.5, 2e11, -3e38])),
                lambda: normal.sort(descending=self.chance(0.5)).values,
                lambda: self.integers(0, 256, vocab * dtype.itemsize).to(torch.uint8).view(dtype),
            ]
        )().to(dtype)
        if self.chance(0.3):
            row[self.normal(vocab) < self.pick([-1, 1, 3])] = self.pick([-math.inf, math.nan])
        for _ in range(self.pick([0, 0, 0, 1, 3])):
            row[self.random.randrange(vocab)] = torch.tensor(self.pick(SPECIAL))
        return row

    def view(self, values):
        """The same values with other strides or another alignment, among values that would win if they were read."""
        filler, width = (1000 if values.is_floating_point() else 3), values.shape[-1]
        kind = self.pick(["plain", "plain", "slice", "step", "transpose"])
        if kind == "plain":
            return values
        if kind == "transpose":
            return values.transpose(0, -1).contiguous().transpose(0, -1)
        start, step = self.random.randint(0, 9), 1 if kind == "slice" else 2
        wide = values.new_full((*values.shape[:-1], start + width * step + self.random.randint(0, 9)), filler)
        return wide[..., start : start + width * step : step].copy_(values)

    def logits(self, *positions):
        dtype = self.pick(DTYPES)
        rows = torch.stack([self.row(dtype) for _ in range(self.rows * math.prod(positions))])
        logits = self.view(rows.reshape(self.rows, *positions, self.vocab))
        return logits[:1].expand_as(logits) if self.chance(0.1) else logits

    def column(self, length, good, bad, dtypes):
        if self.chance(0.3):
            return self.pick(good)
        if self.chance(0.15):
            return [self.pick(good) for _ in range(length)]
        values = [self.pick(bad if bad and self.chance(0.03) else good) for _ in range(length)]
        exact = torch.float64 if dtypes[0].is_floating_point else torch.int64
        return self.view(torch.tensor(values, dtype=exact).to(self.pick(dtypes)))

    def words(self, length):
        near_ends = [0, -1, 2**32 - 2, 2**63 - 1, -(2**63)]
        return self.column(
            length, near_ends + [self.random.getrandbits(63) for _ in range(9)], [], [torch.int64] * 3 + [torch.int32]
        )

    def slots(self):
        """The tables' length, and the keyword for `index` if there is one."""
        if self.chance(0.75):
            return self.rows, {}
        slots = self.random.randint(1, 8)
        return slots, {
            "index": self.view(self.integers(-1, slots + 1, self.rows).to(self.pick([torch.int64, torch.int32])))
        }

    def call(self, *positions):
        """logits, seed, offset and the keyword settings."""
        slots, settings = self.slots()
        reals, integers = [torch.float32] * 4 + [torch.float64, *DTYPES], [torch.int64, torch.int32]
        large_k = [1024, 1025, 3000, self.vocab // 2, self.vocab - 1, self.vocab, 2**31]
        for name, good, bad, dtypes in [
            ("temperature", [1.0, 1.0, 0.7, 0.95, 2.0, 50.0, 0.0, 1e-5, 1e-3, math.inf], [-1.0, math.nan], reals),
            ("top_k", [0, -1, 1, 2, 5, 50, 200, *large_k], [], integers),
            ("top_p", [1.0, 0.9, 0.9, 0.5, 0.1, 0.003, 0.999999, 1e-8, 0.0, 1.5], [-0.1, math.nan], reals),
            ("min_p", [0.0, 0.0, 0.05, 0.5, 1e-4, 1e-12, 1.0], [-0.1, 1.1, math.nan], reals),
        ]:
            if self.chance(0.6):
                settings[name] = self.column(slots, good, bad, dtypes)
        if self.chance(0.7):
            orders = [self.pick([3, -1] if self.chance(0.02) else [0, 1, 2]) for _ in range(slots)]
            settings["filter_order"] = torch.tensor(orders, dtype=self.pick([torch.int8, *integers]))
        if self.chance(0.3):
            masks = self.integers(-(2**31), 2**31, self.pick([1, 4, 9]), self.rows, *positions, (self.vocab + 31) // 32)
            for mask in masks[1:]:
                masks[0] &= mask
            settings["allowed"] = self.view(masks[0].int())
        return self.logits(*positions), self.words(slots), self.words(self.rows), settings

    def ids(self, *shape):
        """Token ids with repeats, padding and a few past the vocabulary."""
        ids = self.integers(0, self.pick([min(self.vocab, 4), self.vocab]), *shape)
        ids[self.normal(*shape) > 1] = self.pick([-1, -100])
        ids[self.normal(*shape) > 2.3] = self.vocab + self.pick([0, 40, 2**30])
        return self.view(ids.to(self.pick([torch.int64, torch.int32])))

    def penalties(self):
        """logits, prompt_tokens, output_tokens and the keyword settings."""
        slots, settings = self.slots()
        reals = [torch.float32, torch.float64, torch.bfloat16]
        settings["repetition"] = self.column(slots, [1.0, 1.1, 0.7, 3.0], [0.0, -1.0, math.nan, math.inf], reals)
        for name in ("frequency", "presence"):
            settings[name] = self.column(slots, [0.0, 0.1, -0.3, 2.0], [math.nan, math.inf], reals)
        if self.chance(0.6):
            width = self.pick([0, 1, 5, 40])
            values = self.normal(slots, width)
            values[values > 2.4] = self.pick(SPECIAL)
            settings.update(bias_tokens=self.ids(slots, width), bias_values=self.view(values.to(self.pick(reals))))
        histories = [self.ids(self.rows, self.pick([0, 1, 7, 70, 300])) for _ in range(2)]
        return self.logits(), *histories, settings

    def filter(self):
        """The name of a filter, its arguments after the logits, and the keywords."""
        shares, bad = [0.0, 1e-9, 3e-4, 0.02, 0.2, 0.5, 0.9, 0.999, 1.0], [-0.1, math.nan]
        name = self.pick(["typical", "typical", "epsilon", "eta", "top_h", "top_n_sigma", "xtc"])
        good = [-1.0, 0.01, 0.5, 1.0, 2.5, 1e30] if name == "top_n_sigma" else shares
        values = [self.column(self.rows, good, bad, [torch.float32, torch.float64]) for _ in range(1 + (name == "xtc"))]
        coin = [self.words(self.rows), self.words(self.rows)] if name == "xtc" else []
        temperatures = [1.0, 1.0, 0.7, 2.0, 50.0, 0.0, 1e-3, math.inf]
        return name, [*coin, *values], {"temperature": self.column(self.rows, temperatures, bad, [torch.float32])}

    def params(self, late_edits=True):
        """A request with a few samplers, often in an order of its own."""
        some_bias = {self.random.randrange(self.vocab): self.random.gauss(0, 5) for _ in range(self.pick([3, 40, 700]))}
        choices = {
            "temperature": [0, 0.7, 1.5, 20],
            "top_k": [1, 5, 50, 2000],
            "top_p": [0.5, 0.95],
            "min_p": [0.001, 0.1],
            "repetition_penalty": [0.8, 1.3],
            "frequency_penalty": [-0.5, 0.3],
            "penalty_last_n": [-1, 0, 3, 64],
            "logit_bias": [{0: 5.0}, {self.vocab - 1: -math.inf}, {0: math.inf}, {self.vocab: 1}, some_bias, some_bias],
            "presence_penalty": [-2, 0.7],
            "min_tokens": [1, 5, 60],
            "typical_p": [0.2, 0.9],
            "epsilon_cutoff": [3e-4, 0.1],
            "eta_cutoff": [3e-4, 0.1],
            "top_h": [0.4, 0.9],
            "top_n_sigma": [0.5, 2],
            "xtc_probability": [0.5, 1],
            "xtc_threshold": [0.001, 0.2],
            "dynatemp_range": [0.5, 3],
            "dynatemp_exponent": [0, 0.5, 2],
            "dry_multiplier": [0.8, 1e30],
            "dry_base": [1, 30],
            "dry_allowed_length": [0, 1, 4],
            "dry_penalty_last_n": [5, 100],
            "dry_breakers": [[1], [2, 3, 300_000]],
            "no_repeat_ngram_size": [1, 2, 5],
        }
        settings = {name: self.pick(values) for name, values in choices.items() if self.chance(0.2)}
        order = self.random.sample([*SWITCHES], len(SWITCHES)) if self.chance(0.5) else None
        if order and not late_edits:
            order.sort(key=lambda name: name not in ON_HISTORY)
        if not order and self.chance(0.3):
            settings["filter_order"] = self.pick(["min_p_first", "joint"])
        if "min_tokens" in settings:
            settings["end_tokens"] = self.pick([[0], [1, 2, self.vocab + 5], range(100)])
        return SamplingParams(seed=self.random.getrandbits(64), samplers=order, **settings)

    def history(self, logits, rows, length):
        """Ids that are often among the likeliest, since only those show an edit, and often repeat earlier runs."""
        if self.chance(0.3):
            return self.ids(rows, length)
        best = logits.float().nan_to_num(-1e9).topk(min(self.pick([2, 10, 200]), self.vocab)).indices.unique()
        ids = best[self.integers(0, len(best), rows, length)]
        period = self.pick([1, 3, 20])
        ids = torch.where(self.normal(rows, length) < self.pick([-9, 1, 9]), ids[:, torch.arange(length) % period], ids)
        places, padding = torch.arange(length), self.integers(0, length + 1, rows, 1)
        ids[self.pick([places < padding, places >= padding, self.normal(rows, length) > 2, ids < 0])] = -1
        return self.view(ids.to(self.pick([torch.int64, torch.int32])))

    def step(self, *positions):
        """The slots' requests, logits, offset, and the keywords of `Target.batched`."""
        logits, _, offset, settings = self.call(*positions)
        slots, keywords = self.slots()
        late_edits, lengths = self.chance(0.15), [0, 1, 7, 70, 150, 600]
        if self.chance(0.6):
            keywords["history"] = History, *(self.history(logits, self.rows, self.pick(lengths)) for _ in range(2))
        else:
            width = self.pick(lengths)
            prompt_lengths = self.view(self.integers(-self.chance(0.1), width + 2, slots).int())
            keywords["history"] = History.by_slot, self.history(logits, slots, width), prompt_lengths
            offset = self.pick(
                [width, self.integers(width // 2, width + 1 + self.chance(0.2), self.rows), offset, width]
            )
        keywords["allowed"] = settings.get("allowed")
        return [self.params(late_edits) for _ in range(slots)], logits, offset, keywords


class WildCases(Cases):
    """For the CPU alone: any size, pointers that are not aligned to their dtype, and raw bits as settings."""

    def __init__(self, number):
        super().__init__(number)
        if self.chance(0.7):
            self.vocab = int(2 ** self.random.uniform(0, 18.5 if self.chance(0.1) else 13))

    def view(self, values):
        if not values.numel() or self.chance(0.7):
            return super().view(values)
        skipped = self.random.randint(1, 63)
        buffer = torch.empty(skipped + values.nbytes, dtype=torch.uint8).numpy()
        return torch.frombuffer(buffer, dtype=values.dtype, offset=skipped).view(values.shape).copy_(values)

    def column(self, length, good, bad, dtypes):
        if self.chance(0.8):
            return super().column(length, good, bad, dtypes)
        dtype = self.pick(dtypes)
        raw = self.integers(0, 256, length * dtype.itemsize).to(torch.uint8).view(dtype)
        return self.view(raw.abs() if self.chance(0.8) else raw)
