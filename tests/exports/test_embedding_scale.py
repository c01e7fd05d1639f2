"""Engines give a drafter unscaled token embeddings, so that is what an export expects."""

import pytest

import ds_dflash
from ds_dflash.drafter.model import Drafter
from ds_dflash.evaluation.decode import speculate
from ds_dflash.exports.embedding_scale import exported_shape, exported_weights
from ds_dflash.exports.files import read_shape, read_weights
from ds_dflash.run.resolve import resolve_run
from ds_dflash.training import defaults
from tests.jobs import final_weights
from tests.saved_drafters import PROMPT, VARIANTS, make_drafter


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_scaled_drafter_is_exported_as_one_with_the_same_drafts(target_model, variant):
    scaled = make_drafter(variant, embedding_scale=48.0, attention_bias=True, rms_norm_eps=1e-9)
    plain = Drafter(exported_shape(scaled.shape)).eval()

    def drafts(drafter, weights):
        drafter.load_state_dict(weights)
        return [one.draft for one in speculate(target_model("gemma3_text"), drafter, PROMPT, 6).rounds]

    weights = scaled.state_dict()
    assert plain.shape.embedding_scale == 1
    assert drafts(plain, exported_weights(scaled.shape, weights)) == drafts(scaled, weights) != drafts(plain, weights)


@pytest.mark.slow
def test_a_gemma_run_trains_unscaled_unless_it_began_with_a_scale(run_config, tiny_target, tmp_path, monkeypatch):
    def config(name, *more):
        target = f"target.model={tiny_target('gemma3_text')}"
        return ds_dflash.load_config(run_config, [target, f"output_dir={tmp_path / name}", "train.max_steps=1", *more])

    def scale(run):
        return resolve_run(run, [0]).resolved.shape.embedding_scale

    sizes = defaults._default_sizes
    with monkeypatch.context() as earlier:
        earlier.setattr(defaults, "_default_sizes", lambda facts: sizes(facts) | {"embedding_scale": 4.0})
        export = ds_dflash.fit(config("old")).drafter
    assert (scale(config("new")), scale(config("old")), read_shape(str(export)).embedding_scale) == (1, 4, 1)
    name = "layers.0.down_proj.weight"
    assert read_weights(str(export))[name].equal(final_weights(tmp_path / "old")[name] / 4)
