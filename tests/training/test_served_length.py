"""The estimate of what a server accepts when it samples."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ds_dflash.config.models import VARIANTS as REGISTERED
from ds_dflash.config.models import ResolvedLoss
from ds_dflash.data.rows.row import Row, candidates
from ds_dflash.decoding.engine import Engine
from ds_dflash.decoding.sampling import GREEDY, Sampling, distribution
from ds_dflash.drafter import proposals as proposals_module
from ds_dflash.drafter.batch import labelled, make_batch
from ds_dflash.drafter.logits import FrozenHead
from ds_dflash.drafter.loss import Objective, Teacher
from ds_dflash.drafter.model import Drafter
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.drafter.slots import all_slots
from ds_dflash.evaluation.comparison import accepted_length
from ds_dflash.run_folder import RunFolder
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.checkpoints.storage import ACCEPTED_LENGTH, SERVED_LENGTH
from ds_dflash.training.served_length import ServedLength, expected_rounds, served_teacher
from tests import tiny
from tests.drafters import CPU, count_rounds, random_row
from tests.jobs import distance, final_weights
from tests.saved_drafters import SIZES, make_drafter, scramble

VOCAB = 12
LOSS = ResolvedLoss(ce=1, kl=0, tv=0, gamma=3)


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setattr("ds_dflash.training.served_length.dist", SimpleNamespace(all_reduce=lambda sums: None))


@pytest.fixture(scope="module")
def target():
    """With so few tokens, even an untrained drafter has many of its sampled drafts accepted."""
    torch.manual_seed(0)
    sizes = tiny.SIZES | {"vocab_size": VOCAB, "num_hidden_layers": 2, "initializer_range": 0.2}
    special = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    return (
        AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", **sizes | special)).eval().requires_grad_(False)
    )


def drafter_for(variant):
    sizes = {"vocab_size": VOCAB, "mask_token_id": 0, "target_layer_ids": (0,), "num_target_layers": 2, "num_layers": 1}
    if variant == "echo":
        return scramble(Drafter(DrafterShape(variant="echo", echo_width=4, **SIZES | sizes))).requires_grad_(False)
    if variant == "lilicorr":
        sizes["lilicorr_candidate_topk"] = 8
    return make_drafter(variant, **sizes)


def decode(target, drafter, sampling):
    engine = Engine(target, batch_size=64, context_tokens=48, cache_tokens=64 * 128, sampling=sampling, drafter=drafter)
    for seed in range(64):
        engine.submit(seed, [seed % VOCAB, seed // VOCAB, 3], 40, seed)
    return list(engine.drain())


def estimate(target, drafter, responses, sampling):
    """The served length, and that of greedy drafts against the responses' tokens."""
    objective = Objective(drafter, FrozenHead(target.lm_head.weight), LOSS)
    served = ServedLength(objective, sampling)
    tokens = torch.tensor([response.all_tokens for response in responses])
    output = target(tokens, output_hidden_states=True)
    positions = np.arange(tokens.shape[1])
    counts = np.zeros(2)
    for ids, logits, states in zip(tokens.numpy(), output.logits, output.hidden_states[1], strict=True):
        row = Row(ids, positions, positions >= 3)
        anchors = candidates(row)
        slots = all_slots(len(anchors) + 2, drafter.shape.draft_tokens)
        batch = make_batch(drafter.shape, row, anchors, slots, target.get_input_embeddings().weight, CPU, False)
        top = logits.softmax(1).topk(8)
        with torch.no_grad():
            hidden = objective.slot_states(states[None], batch)
            correct = objective.score(hidden, states[None], None, batch).correct
        served.add_batch(hidden, Teacher(top.indices.int(), top.values), batch)
        served.end_row(anchors)
        counts += count_rounds(anchors, correct.cumprod(1).sum(1)[: len(anchors)].numpy())
    return served.pooled(), counts[0] / counts[1]


@pytest.mark.parametrize(
    ("variant", "sampling"),
    [
        ("dflash", Sampling(1.0)),
        ("dflash2", Sampling(1.5, top_k=6)),
        ("dspark", Sampling(1.3, top_p=0.9)),
        ("lilicorr", Sampling(1.5)),
        ("echo", Sampling(0.8)),
    ],
)
def test_the_estimate_is_what_decoding_accepts(one_rank, target, monkeypatch, variant, sampling):
    monkeypatch.setitem(REGISTERED, "echo", "tests.drafter.toy_variant:Echo")
    monkeypatch.setattr(proposals_module, "_CHUNK_LOGITS", 50 * VOCAB)
    drafter = drafter_for(variant)
    responses = decode(target, drafter, sampling)
    served, greedy = estimate(target, drafter, responses, sampling)
    assert served == pytest.approx(accepted_length(responses), rel=0.04)
    assert greedy < 0.85 * served


def bigram_estimate(tokens, target_probs, logits):
    """The estimate for one response of 0s and 1s. The drafter has a row of ``logits`` for each token before."""
    length = len(tokens)
    row = Row(tokens, np.arange(length), np.ones(length, bool))
    anchors = candidates(row)
    source = torch.from_numpy(anchors[:, None] + np.arange(3)).flatten().clamp(max=length - 2)
    batch = SimpleNamespace(
        source=source,
        previous=torch.from_numpy(tokens)[source],
        labels=torch.from_numpy(tokens)[source + 1],
        weights=torch.from_numpy(labelled(row, anchors, 3)).float(),
    )
    served = ServedLength(Objective(drafter_for("dflash"), FrozenHead(torch.eye(2)), LOSS), Sampling(1.0))
    teacher = Teacher(torch.arange(2).expand(length, 2), target_probs.expand(length, 2))
    served.add_batch(logits[batch.previous], teacher, batch)
    served.end_row(anchors)
    return served.pooled()


@pytest.mark.parametrize("share_of_zeros", [0.7, 1.0, 0.4], ids=["sampled", "greedy", "another author"])
@pytest.mark.parametrize(("q", "chance"), [(0.9, 0.8), (0.52, 0.82), (0.0, 0.3), (float("nan"), 0.7)])
def test_the_estimate_holds_whoever_wrote_the_responses(one_rank, share_of_zeros, q, chance):
    """Everywhere, the target gives token 0 a chance of 0.7 and the drafter ``q``. Token 1 has the rest.

    Without finite scores no sampled draft counts, and a greedy one is token 0.
    """
    tokens = (np.random.default_rng(0).random(6000) >= share_of_zeros).astype(np.int64)
    logits = torch.tensor([[q, 1 - q]]).clamp_min(1e-9).log().expand(2, 2)
    found = bigram_estimate(tokens, torch.tensor([0.7, 0.3]), logits)
    assert found == pytest.approx(1 + chance + chance**2 + chance**3, rel=0.02)


def test_a_drafter_gains_nothing_from_knowing_an_author_whom_the_target_does_not(one_rank):
    """The tokens alternate, so each is as common as the target, which tosses a coin, would make it."""
    found = bigram_estimate(np.arange(600) % 2, torch.tensor([0.5, 0.5]), 20 * (1 - torch.eye(2)))
    assert found == pytest.approx(1 + 0.5 + 0.25 + 0.125, rel=0.02)


def test_greedy_drafts_count_where_they_do_better(one_rank, target):
    """The target keeps only its likeliest token, while sampled drafts are all but uniform."""
    served, greedy = estimate(target, drafter_for("dflash"), decode(target, None, GREEDY), Sampling(50.0, top_k=1))
    assert served == pytest.approx(greedy)


@pytest.mark.parametrize("seed", range(5))
def test_sure_drafts_take_the_rounds_that_are_counted_for_them(seed):
    rng = np.random.default_rng(seed)
    row = random_row(rng, 200)
    anchors = candidates(row)
    correct = (rng.random((len(anchors), 4, 3)) < 0.7) & labelled(row, anchors, 4)[..., None]
    counted = [count_rounds(anchors, runs)[1] for runs in correct.cumprod(1).sum(1).T]
    assert expected_rounds(anchors, correct.astype(float)).tolist() == counted


def test_the_expected_rounds_are_the_mean_over_all_outcomes():
    anchors = np.array([3, 4, 5, 6])
    chances = np.random.default_rng(0).random((4, 2)) * [[1, 1], [1, 1], [1, 1], [1, 0]]
    mean = 0
    for outcome in itertools.product([False, True], repeat=8):
        accepted = np.reshape(outcome, (4, 2))
        mean += np.where(accepted, chances, 1 - chances).prod() * count_rounds(anchors, accepted.cumprod(1).sum(1))[1]
    assert expected_rounds(anchors, chances[..., None]) == pytest.approx([mean])
    assert expected_rounds(anchors[:0], chances[:0, :, None]) == [0]


@pytest.mark.parametrize(
    "sampling", [Sampling(1.0), Sampling(0.6, 0.8), Sampling(1.4, 0.95, 20), Sampling(0.7, top_k=3), Sampling(1e-40)]
)
def test_the_teachers_top_tokens_get_the_samplers_probabilities(sampling):
    logits = -torch.linspace(0.2, 3, 15)[:, None] * torch.arange(300)
    found = served_teacher(logits.softmax(1)[:, :8], sampling).probs
    torch.testing.assert_close(found, distribution(logits, sampling)[:, :8], atol=1e-3, rtol=0)


def test_a_sampled_run_logs_the_served_length_and_trains_the_same_weights(train):
    loss = "loss={ce: 1, kl: 1}"
    greedy, sampled = train(1, loss), train(1, loss, "generate.temperature=0.7")
    assert distance(final_weights(sampled.folder), final_weights(greedy.folder)) == 0
    assert sampled.metric(ACCEPTED_LENGTH) == greedy.metric(ACCEPTED_LENGTH)
    assert not greedy.metric(SERVED_LENGTH)
    lengths = sampled.metric(SERVED_LENGTH)
    assert lengths[6] != pytest.approx(sampled.metric(ACCEPTED_LENGTH)[6])
    checkpoints = Checkpoints(RunFolder(sampled.folder))
    assert (checkpoints.best_metric(), checkpoints.best()) == (SERVED_LENGTH, max(lengths, key=lengths.get))
    assert f"held-out data {lengths[6]:.3f} at temperature 0.7 (greedy drafts: " in sampled.output
