"""Engines give a drafter unscaled token embeddings, so that is what an export expects."""

import pytest

import ds_dflash
from ds_dflash.drafter.model import Drafter
from ds_dflash.evaluation.decode import speculate
from ds_dflash.exports import engines
from ds_dflash.exports.embedding_scale import exported_shape, exported_weights
from ds_dflash.exports.files import read_shape, read_weights
from ds_dflash.run.resolve import resolve_run
from tests.jobs import final_weights
from tests.saved_drafters import PROMPT, VARIANTS, make_drafter


@pytest.mark.parametrize("variant", [*VARIANTS, "lilicorr"])
def test_a_scaled_drafter_is_exported_as_one_with_the_same_drafts(target_model, variant):
    scaled = make_drafter(variant, embedding_scale=48.0, attention_bias=True, rms_norm_eps=1e-9)
    plain = Drafter(exported_shape(scaled.shape, "gemma4")).eval()

    def drafts(drafter, weights):
        drafter.load_state_dict(weights)
        return [one.draft for one in speculate(target_model("gemma3_text"), drafter, PROMPT, 6).rounds]

    weights = scaled.state_dict()
    assert plain.shape.embedding_scale == 1
    assert (
        drafts(plain, exported_weights(scaled.shape, "gemma4", weights))
        == drafts(scaled, weights)
        != drafts(plain, weights)
    )


@pytest.mark.slow
def test_a_gemma_run_trains_unscaled_unless_it_began_with_a_scale(run_config, tiny_target, tmp_path, monkeypatch):
    def config(name):
        target = f"target.model={tiny_target('gemma3_text')}"
        return ds_dflash.load_config(run_config, [target, f"output_dir={tmp_path / name}", "train.max_steps=1"])

    def scale(name):
        return resolve_run(config(name), [0]).resolved.shape.embedding_scale

    # Neither vLLM nor SGLang serves this family, and transformers applies its scale.
    export = str(ds_dflash.fit(config("old")).drafter)
    assert scale("new") == read_shape(export).embedding_scale == pytest.approx(32**0.5)
    monkeypatch.setitem(engines.FAMILIES, (True, True), "gemma3_text")
    assert (scale("new"), scale("old")) == (1, pytest.approx(32**0.5))
    ds_dflash.fit(config("old"))
    assert (read_shape(export).embedding_scale, read_shape(f"{export}/earlier-1").embedding_scale) == (1, scale("old"))
    name = "layers.0.down_proj.weight"
    assert read_weights(export)[name].equal(final_weights(tmp_path / "old")[name] / scale("old"))
