"""What the trainer learns and counts is what a decoder gets from the export."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from dflash.model import DFlash2DraftModel, DFlashDraftModel

from ds_dflash.config.models import ResolvedLoss
from ds_dflash.config.schema import RunConfig
from ds_dflash.drafter.batch import make_batch
from ds_dflash.drafter.logits import FrozenHead
from ds_dflash.drafter.loss import Objective
from ds_dflash.drafter.model import Drafter
from ds_dflash.drafter.slots import all_slots
from ds_dflash.evaluation.decode import speculate
from ds_dflash.exports.files import load_drafter
from ds_dflash.target.model import Target
from ds_dflash.training.defaults import default_gamma
from ds_dflash.training.resolved import checked_shape
from tests import tiny
from tests.drafters import count_rounds
from tests.saved_drafters import PROMPT, VARIANTS, export, make_shape

pytestmark = pytest.mark.slow
PEERS = {"dflash": DFlashDraftModel, "dflash2": DFlash2DraftModel}
PRODUCED = 40


def package_rounds(peer, target):
    """The package shortens its last blocks, so it is given more room than is counted."""
    starts = []
    with target.register_forward_pre_hook(lambda _, __, kw: starts.append(kw["position_ids"][0, 0]), with_kwargs=True):
        peer.spec_generate(target, torch.tensor([PROMPT]), PRODUCED + 5, None)
    return sum(len(PROMPT) <= int(start) < len(PROMPT) + PRODUCED for start in starts)


@pytest.mark.parametrize("variant", [*VARIANTS, "lilicorr"])
def test_the_trainer_eval_and_the_dflash_package_count_the_same_rounds(target_model, tmp_path, variant):
    target, shape = target_model(), make_shape(variant)
    tokens = np.array(PROMPT + speculate(target, None, PROMPT, PRODUCED + 1).tokens)
    positions = np.arange(len(tokens))
    row = SimpleNamespace(tokens=tokens, positions=positions, supervised=positions >= len(PROMPT))
    anchors, embedding = positions[len(PROMPT) : -1], target.get_input_embeddings().weight
    batch = make_batch(shape, row, anchors, all_slots(PRODUCED, shape.draft_tokens), embedding, target.device, False)
    states = target(torch.tensor(tokens)[None], output_hidden_states=True).hidden_states
    features = torch.cat([states[2], states[4]])
    torch.manual_seed(0)
    loss = ResolvedLoss(ce=1, kl=0, tv=0, gamma=default_gamma(shape.block_size))
    objective = Objective(Drafter(shape), FrozenHead(target.lm_head.weight), loss)
    optimizer = torch.optim.Adam(objective.parameters(), lr=1e-2)

    def served_rounds():
        runs = objective(features, None, batch).correct.cumprod(1).sum(1).numpy()
        folder = export(objective.drafter, tmp_path)
        rounds = len(speculate(target, load_drafter(folder, "cpu", torch.float32), PROMPT, PRODUCED + 1).rounds)
        assert count_rounds(anchors, runs) == (PRODUCED, rounds)
        if variant in PEERS:
            assert package_rounds(PEERS[variant].from_pretrained(folder), target) == rounds
        return rounds

    def train(steps):
        for _ in range(steps):
            objective(features, None, batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    whole_blocks = PRODUCED // (shape.draft_tokens + 1)
    train(15)
    assert whole_blocks + 2 < served_rounds() < PRODUCED - 2
    train(135)
    assert served_rounds() == whole_blocks


@pytest.mark.parametrize(
    ("family", "base"), [("qwen3_5", 1e7), ("gemma3_text", 1e6), ("gpt_oss", 15e4), ("llama", 777)]
)
def test_only_the_base_of_the_targets_rotary_settings_is_exported(tiny_target, tmp_path, family, base):
    target = tiny_target(family)
    if family == "llama":
        target = tiny.save_target(tmp_path / "flat", family)
        old_style = json.loads((target / "config.json").read_text()) | {"rope_theta": base}
        del old_style["rope_parameters"]
        (target / "config.json").write_text(json.dumps(old_style))
    config = RunConfig(target={"model": str(target)}, data={"train": "unread"}, drafter={"mask_token_id": 280})
    export(Drafter(checked_shape(config, Target(config.target).facts)), tmp_path / "drafter")
    written = json.loads((tmp_path / "drafter" / "config.json").read_text())
    rotary = {key: value for key, value in written.items() if "rope" in key or "rotary" in key}
    assert rotary == {"rope_theta": base, "rope_parameters": {"rope_type": "default", "rope_theta": base}}
