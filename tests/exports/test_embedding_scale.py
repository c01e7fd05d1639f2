"""Engines give a drafter unscaled token embeddings, so that is what an export expects."""

import pytest

from ds_dflash.drafter.model import Drafter
from ds_dflash.evaluation.decode import speculate
from ds_dflash.exports.embedding_scale import exported_shape, exported_weights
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
