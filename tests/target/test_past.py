"""Conversations that go through a stage in chunks give what each of their branches gives alone."""

import pytest
import torch

from ds_dflash.compiler import Compiler
from tests import tiny
from tests.stress.every_family import their_model
from tests.target.checkpoints import target_at
from tests.target.miniatures import REACH, save_tiny
from tests.target.test_families import LONGROPE
from tests.target.trees import random_walk

CPU = torch.device("cpu")
ROW = 24
LONGEST = 70
LENGTHS = (5, LONGEST, 1, 3, 9, 30, 2)
TAPS = (0, 1, 2)
MINIATURES = {
    "own mixer": ("qwen3_next", {}),
    "latent attention": ("deepseek_v3", {}),
    "two attentions in a layer": ("diffllama", {}),
    "scaled by position": ("ministral3", {}),
    "longrope": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": REACH}),
    "dynamic rope": (
        "llama",
        {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": REACH},
    ),
}


@pytest.fixture
def folder(request, tiny_target, tmp_path):
    if request.param in tiny.FAMILIES:
        return tiny_target(request.param)
    model_type, changes = MINIATURES[request.param]
    save_tiny(tmp_path, model_type, **changes)
    return tmp_path


def stage_of(folder, layers=range(3), device=CPU, compiler=None, precision="fp32", tokens=LONGEST, row=ROW):
    compiler = compiler or Compiler("none", device)
    stage = target_at(folder).load_stage(layers, TAPS, False, precision, device, compiler)
    stage.reserve_past(tokens, row)
    return stage


@torch.no_grad()
def alone(model, walk):
    """transformers' own hidden states for each branch, in the order of the walk."""
    features = []
    for branch in walk.branches:
        tokens = torch.from_numpy(branch)[None]
        # Dynamic RoPE keeps the frequencies of a long sequence until it meets a short one.
        model(tokens[:, :1], use_cache=False)
        states = model(tokens, output_hidden_states=True, use_cache=False).hidden_states
        features.append(torch.cat([states[tap + 1] for tap in TAPS]))
    return torch.cat(features, 1)[:, walk.places]


def errors(ours, theirs):
    return (ours.cpu() - theirs).norm(dim=-1) / theirs.norm(dim=-1)


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["qwen3", "qwen3_5", "gemma2", "gpt_oss", *MINIATURES], indirect=True)
def test_random_trees_in_two_stages_give_what_transformers_gives_for_each_branch(folder):
    model = their_model(folder)
    hidden = model.config.get_text_config().hidden_size
    first = stage_of(folder, range(1))
    second = stage_of(folder, range(1, 3))
    for seed in range(3):
        walk = random_walk(seed, LENGTHS, ROW)
        early, stream = walk.run(first, hidden)
        late, _ = walk.run(second, hidden, stream)
        assert errors(torch.cat([early, late]), alone(model, walk)).max() < 1e-4
