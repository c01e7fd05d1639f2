"""What a target would write, and drafts that follow it for a set number of tokens. Random drafters are never right."""

import torch

from ds_dflash.decoding.drafting import DraftRunner
from ds_dflash.target.linear_attention import allow_cpu
from tests import tiny

RUNS = {0: 3, 4: 2, 7: 1, 9: 0}
"""By the place in the response, modulo 10, at which a round starts: so rounds accept 3, 2, 1, 0, 3, ... tokens."""
PROPOSE = DraftRunner.propose


def alone(model, prompt, limit, stop_ids=None):
    allow_cpu(model)
    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=limit, do_sample=False, eos_token_id=stop_ids
    )
    return output[0, len(prompt) :].tolist()


def script_drafts(monkeypatch, prompts, responses, device="cpu"):
    """The real drafter still runs. Returns a list that gets each round's lengths and its scores."""
    script, seen = torch.zeros(512, tiny.VOCAB, 3, dtype=torch.long), []
    for prompt, response in zip(prompts, responses, strict=True):
        for at, anchor in enumerate(response):
            right = torch.tensor([*response[at + 1 :], 0, 0, 0][:3])
            script[len(prompt) + at, anchor] = (right + (torch.arange(3) >= RUNS.get(at % 10, 1))) % tiny.VOCAB
    script = script.to(device)

    def propose(self, cache, table, lengths, anchors, choose):
        _, scores = PROPOSE(self, cache, table, lengths, anchors, choose)
        seen.append((lengths.clone(), scores))
        return script[lengths, anchors, : self.draft_tokens], scores

    monkeypatch.setattr(DraftRunner, "propose", propose)
    return seen
