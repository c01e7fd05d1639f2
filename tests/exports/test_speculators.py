"""DSpark's function, and checkpoints in speculators' format, against speculators' own modules."""

import pytest
import torch
from safetensors.torch import load_file
from speculators.config import SpeculatorsConfig, VerifierConfig
from speculators.models.dflash import DFlashDraftModel, DFlashSpeculatorConfig
from speculators.models.dflash2 import DFlash2DraftModel, DFlash2SpeculatorConfig
from speculators.models.dspark import DSparkDraftModel, DSparkSpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers import Qwen3Config

from ds_dflash.drafter.model import Drafter
from ds_dflash.errors import UserError
from ds_dflash.exports.files import check_embedding_and_head, load_drafter, read_shape, read_weights
from tests.saved_drafters import VARIANTS, export, make_drafter, propose, random_features, scramble, side_by_side

PEERS = {
    "dflash": (DFlashDraftModel, DFlashSpeculatorConfig),
    "dflash2": (DFlash2DraftModel, DFlash2SpeculatorConfig),
    "dspark": (DSparkDraftModel, DSparkSpeculatorConfig),
}
CONTEXT, ANCHOR = 20, 9


def make_peer(variant, target, vocabulary=None, layer=None, **changes):
    """Of the same sizes as ``make_drafter``'s, around the target's embedding and head."""
    vocabulary = torch.arange(288) if vocabulary is None else vocabulary
    layer_config = Qwen3Config(
        vocab_size=288,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=12,
        rms_norm_eps=1e-3,
        rope_parameters={"rope_type": "default", "rope_theta": 321.0},
        attn_implementation="eager",
        **(layer or {}),
    )
    serving = SpeculatorsConfig(
        algorithm=variant,
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=3)],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path=target.name_or_path, architectures=["Qwen3ForCausalLM"]),
    )
    model_class, config_class = PEERS[variant]
    config = config_class(
        transformer_layer_config=layer_config,
        draft_vocab_size=len(vocabulary),
        block_size=4,
        aux_hidden_state_layer_ids=[2, 4],
        mask_token_id=280,
        speculators_config=serving,
        **{**VARIANTS[variant], **changes},
    )
    peer = scramble(model_class(config)).requires_grad_(False)
    peer.embed_tokens.weight.copy_(target.get_input_embeddings().weight)
    peer.lm_head.weight.copy_(target.lm_head.weight[vocabulary])
    if peer.use_draft_vocab:
        peer.d2t.copy_(vocabulary - torch.arange(len(vocabulary)))
        peer.t2d[vocabulary] = True
    return peer


def peer_scores(peer, features, draft):
    """Its training pass over one block, each slot given our draft's token before it."""
    length = CONTEXT + 8
    states = side_by_side(torch.cat([features, torch.ones(2, 8, 32)], 1))
    at_anchor = (torch.arange(length) == CONTEXT)[None]
    hidden, logits, *_ = peer._backbone_forward(
        states, at_anchor * ANCHOR, at_anchor, states[..., :32], torch.zeros(1, length, dtype=torch.long), max_anchors=1
    )
    hidden, logits = hidden[:, -len(draft) :], logits[:, -len(draft) :]
    previous = torch.cat([torch.tensor([ANCHOR]), draft[:-1]])[None]
    if isinstance(peer, DSparkDraftModel):
        logits = logits + peer.markov_head.block_bias(prev_token_ids=previous, hidden_states=hidden)
    if isinstance(peer, DFlash2DraftModel):
        logits = torch.full_like(logits, -torch.inf).scatter(
            2, *peer.candidate_selector.select(logits, hidden, previous)
        )
    return logits[0]


def assert_same_scores(drafter, peer, target, vocabulary=slice(None)):
    features = random_features(CONTEXT)
    draft, scores = propose(drafter, target, features, ANCHOR)
    torch.testing.assert_close(scores[:, vocabulary], peer_scores(peer, features, draft), atol=1e-4, rtol=1e-4)
    return scores


@pytest.mark.parametrize("from_anchor", [True, False])
def test_a_dspark_export_gives_the_logits_and_confidence_of_speculators(target_model, tmp_path, from_anchor):
    target, drafter = target_model(), make_drafter("dspark", sample_from_anchor=from_anchor)
    peer = make_peer("dspark", target, sample_from_anchor=from_anchor)
    export(drafter, tmp_path)
    missing, unexpected = peer.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False)
    assert not unexpected
    assert {name.split(".")[0] for name in missing} == {"embed_tokens", "lm_head", "verifier_lm_head", "verifier_norm"}
    assert len(assert_same_scores(drafter, peer, target)) == 3 + from_anchor
    hidden, previous = random_features(4)[0], torch.arange(4)
    torch.testing.assert_close(
        drafter.confidence_head(hidden, drafter.markov_head.markov_w1(previous)),
        peer.confidence_head(torch.cat([hidden, peer.markov_head.prev_embeddings(previous)], -1)),
    )


# speculators trains with the window measured from the anchor, and engines measure it from each slot. A window that
# covers the context leaves only the causality to compare.
WIDE_WINDOW = {"use_sliding_window": True, "sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"]}


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        *((variant, {}) for variant in PEERS),
        ("dflash", {"layer": WIDE_WINDOW, "sliding_window_non_causal": False}),
        ("dflash", {"layer": WIDE_WINDOW, "sliding_window_non_causal": True}),
        ("dspark", {"enable_confidence_head": False}),
        ("dspark", {"confidence_head_with_markov": False}),
    ],
)
def test_a_speculators_checkpoint_loads(target_model, tmp_path, variant, changes):
    peer = make_peer(variant, target_model(), **changes)
    peer.save_pretrained(tmp_path)
    drafter = load_drafter(str(tmp_path), "cpu", torch.float32)
    assert (drafter.shape.variant, drafter.shape.target_layer_ids) == (variant, (1, 3))
    assert_same_scores(drafter, peer, target_model())


@pytest.mark.parametrize("variant", ["dflash", "dspark"])
def test_a_reduced_vocabulary_is_kept_for_decoding_and_widened_for_training(target_model, tmp_path, variant):
    target, vocabulary, source = target_model(), torch.arange(5, 288, 3), str(tmp_path)
    peer = make_peer(variant, target, vocabulary)
    peer.save_pretrained(tmp_path)
    scores = assert_same_scores(load_drafter(source, "cpu", torch.float32), peer, target, vocabulary)
    assert scores.isfinite().sum(1).tolist() == [len(vocabulary)] * len(scores)
    Drafter(read_shape(source)).load_state_dict(read_weights(source))
    embedding, head = target.get_input_embeddings().weight, target.lm_head.weight
    check_embedding_and_head(source, embedding, head)
    with pytest.raises(UserError, match=r"its own lm_head\.weight differs"):
        check_embedding_and_head(source, embedding, head.roll(1, 0))


def test_another_kind_of_markov_head_is_refused(target_model, tmp_path):
    make_peer("dspark", target_model(), markov_head_type="gated").save_pretrained(tmp_path)
    with pytest.raises(UserError, match="markov_head_type = 'gated'"):
        read_shape(str(tmp_path))
