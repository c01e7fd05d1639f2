"""Targets that write prompts: a tiny one with real weights, and a scripted backend."""

import random

import torch
from transformers import AutoModelForCausalLM

from ds_dflash.generation.generator import Generator
from tests import tiny


def save_babbler(folder):
    """A random model that writes only a few letters, and ends after a dozen or so."""
    tiny.save_target(folder, num_hidden_layers=2, num_attention_heads=2)
    model = AutoModelForCausalLM.from_pretrained(folder)
    allowed = [*tiny.byte_tokenizer().encode("abcdefghij "), 257]
    with torch.no_grad():
        # One large, constant channel serves as the head's bias.
        model.model.embed_tokens.weight[:, 0] = 50
        model.model.norm.weight[0] = 1
        model.lm_head.weight[:, 0] = -10
        model.lm_head.weight[allowed, 0] = 0
    for shard in folder.glob("model*"):
        shard.unlink()
    model.save_pretrained(folder)
    return folder


def new_text(request):
    return f"question {request.seed % 10**9}"


class Script:
    """Stands in for the engine. ``reply(request)`` gives a text, or None for one that never ends.

    Requests end in a shuffled order, as they do in a batch.
    """

    batch_size = 8

    def __init__(self, monkeypatch):
        self.reply = new_text
        self.seen = []
        self.batches = []
        """How many requests were under way at each step."""
        self._tokenizer = tiny.byte_tokenizer()
        self._rng = random.Random(0)
        monkeypatch.setattr(Generator, "backend", lambda generator, *_: self._attach(generator))

    def _attach(self, generator):
        self._parser = generator.parser
        self._waiting = {}
        return self, self.batch_size

    def text(self, request):
        return self._tokenizer.decode(request.prompt_ids)

    def is_continuation(self, request):
        return not self.text(request).endswith("assistant\n")

    def submit(self, key, request):
        self.seen.append(request)
        self._waiting[key] = request

    def collect(self):
        self.batches.append(len(self._waiting))
        key = self._rng.choice(list(self._waiting)[: self.batch_size])
        request = self._waiting.pop(key)
        text = self.reply(request)
        ids = self._tokenizer.encode("and on") if text is None else [*self._tokenizer.encode(text), 257]
        return {key: self._parser.parse(ids, request.prompt_ids, {257})}
