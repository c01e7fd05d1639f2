"""A variant is one file and the line that registers it."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from ds_dflash.config.load import validate_config
from ds_dflash.config.models import VARIANTS
from ds_dflash.config.reference import reference
from ds_dflash.data.rows.row import Row
from ds_dflash.drafter.batch import make_batch
from ds_dflash.drafter.logits import FrozenHead
from ds_dflash.drafter.loss import Objective
from ds_dflash.drafter.model import Drafter
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.drafter.slots import all_slots
from ds_dflash.errors import UserError
from ds_dflash.evaluation.decode import speculate
from ds_dflash.exports.files import load_drafter
from ds_dflash.target.model import Target
from ds_dflash.training.defaults import Recipe
from ds_dflash.training.resolved import checked_shape
from tests.drafters import count_rounds
from tests.saved_drafters import PROMPT, export, make_drafter, propose, random_features

PRODUCED = 12


@pytest.fixture
def resolve(tiny_target, monkeypatch):
    """From a drafter section to the shape and the loss, with the toy variant registered."""
    monkeypatch.setitem(VARIANTS, "echo", "tests.drafter.toy_variant:Echo")

    def resolve(**drafter):
        config = validate_config({"target": {"model": str(tiny_target())}, "recipe": "paper", "drafter": drafter})
        shape = checked_shape(config, Target(config.target).facts)
        return shape, Recipe(config, {}).loss(shape)

    return resolve


def test_an_added_variant_is_configured_trained_exported_and_decoded(resolve, target_model, tmp_path):
    sizes = {"num_layers": 1, "block_size": 4, "mask_token_id": 280, "variant_sizes": {"echo_width": 3}}
    target, (shape, loss) = target_model(), resolve(variant="echo", **sizes)
    assert loss.ce == 0.5
    assert DrafterShape.model_validate_json(shape.model_dump_json()) == shape

    tokens = np.array(PROMPT + speculate(target, None, PROMPT, PRODUCED + 1).tokens)
    positions = np.arange(len(tokens))
    row, anchors = Row(tokens, positions, positions >= len(PROMPT)), positions[len(PROMPT) : -1]
    embedding, slots = target.get_input_embeddings().weight, all_slots(PRODUCED, shape.draft_tokens)
    batch = make_batch(shape, row, anchors, slots, embedding, target.device, sparse=False)
    states = target(torch.tensor(tokens)[None], output_hidden_states=True).hidden_states
    features = torch.cat([states[layer + 1] for layer in shape.target_layer_ids])
    torch.manual_seed(0)
    drafter = Drafter(shape)
    objective = Objective(drafter, FrozenHead(target.lm_head.weight), loss)
    optimizer = torch.optim.Adam(objective.parameters(), lr=1e-2)
    for _ in range(20):
        objective(features, None, batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert drafter.echo_head[-1].weight.count_nonzero() == 3, "only the variant's loss term reaches its head"

    folder = export(drafter, tmp_path)
    config = json.loads(Path(folder, "config.json").read_text())
    assert config["architectures"] == ["EchoDraftModel"]
    assert (config["echo_boost"], config["dflash_config"]["echo_width"]) == (4, 3)
    assert "No engine serves Echo." in Path(folder, "README.md").read_text()
    loaded = load_drafter(folder, "cpu", torch.float32)
    assert loaded.shape == shape == resolve(variant="echo", init_from=folder)[0]
    torch.testing.assert_close(loaded.state_dict(), drafter.state_dict(), atol=0, rtol=0)

    response = speculate(target, loaded, PROMPT, PRODUCED + 1)
    runs = objective(features, None, batch).correct.cumprod(1).sum(1).numpy()
    assert response.tokens == tokens[len(PROMPT) :].tolist()
    assert count_rounds(anchors, runs) == (PRODUCED, len(response.rounds))
    assert len(response.rounds) < PRODUCED


def test_an_added_variant_starts_from_a_plain_drafter_and_proposes_in_its_own_way(resolve, target_model, tmp_path):
    target, plain, features = target_model(), make_drafter(), random_features(5)
    echo = Drafter(resolve(variant="echo", init_from=export(plain, tmp_path))[0]).requires_grad_(False)
    echo.load_state_dict(echo.state_dict() | plain.state_dict())
    draft = propose(plain, target, features, 9)[0].tolist()
    assert propose(echo, target, features, 9)[0].tolist() == draft != [9, 9, 9]
    echo.echo_head[0].bias.fill_(100)
    echo.echo_head[-1].weight.fill_(100)
    assert propose(echo, target, features, 9)[0].tolist() == [9, 9, 9]


@pytest.mark.parametrize(
    ("drafter", "message"),
    [
        ({"variant": "eagle"}, "drafter.variant: must be one of dflash, dflash2, dspark, lilicorr, echo, not 'eagle'"),
        ({"variant": "echo", "markov_rank": 4}, "belongs to drafter.variant=dspark"),
        ({"variant": "echo", "variant_sizes": {"echo_wdith": 4}}, r"has echo_wdith, but echo takes \['echo_width'\]"),
        ({"variant": "echo", "variant_sizes": {"echo_width": 0}}, "greater than 0"),
        ({"variant": "dspark", "variant_sizes": {"markov_rank": 4}}, "dspark takes none there"),
        ({"variant": "dflash2", "selector_top_k": 289}, "selector_top_k must be at most"),
        ({"variant": "dflash2", "conv_group_size": 5}, "conv_group_size must divide"),
    ],
)
def test_a_wrong_variant_or_size_is_refused_by_name(resolve, drafter, message):
    with pytest.raises(UserError, match=message):
        resolve(**drafter)


def test_the_config_reference_lists_the_variants():
    assert "One of `dflash`, `dflash2`, `dspark`, `lilicorr`." in reference()
