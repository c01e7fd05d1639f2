"""A whole variant in one file: a head that predicts whether a slot repeats the token before it."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import nn

from ds_dflash.drafter.variants.dflash import DFlash

BOOST = 4.0


class Echo(DFlash):
    default_sizes: ClassVar = {"echo_width": 4}
    default_loss: ClassVar = {"ce": 0.5}

    title = "Echo"
    architectures = ("EchoDraftModel",)
    caveats = ("No engine serves Echo.",)

    def add_heads(self, drafter):
        width = self.sizes["echo_width"]
        self.head = nn.Sequential(nn.Linear(self.shape.hidden_size, width), nn.Tanh(), nn.Linear(width, 1, bias=False))
        nn.init.zeros_(self.head[-1].weight)
        drafter.echo_head = self.head

    def add_loss(self, terms, chunk):
        repeats = (chunk.ids[:, -1] == chunk.previous).to(terms.dtype)
        guess = self.head(chunk.logits.hidden)[:, 0].to(terms.dtype)
        with torch.no_grad():
            scores = chunk.logits.values.clone()
            self.rescore(scores, chunk.logits.hidden, chunk.previous)
        return terms + F.binary_cross_entropy_with_logits(guess, repeats, reduction="none"), scores.argmax(1)

    def rescore(self, scores, hidden, previous):
        scores.scatter_add_(1, previous[:, None], BOOST * self.head(hidden).to(scores.dtype))

    def served_keys(self):
        return {"echo_boost": BOOST}, self.sizes
