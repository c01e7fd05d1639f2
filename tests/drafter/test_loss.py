"""What a block sees, what it is asked for, and the loss on it."""

import numpy as np
import pytest
import torch

from ds_dflash.compiler import Compiler
from ds_dflash.data.rows.row import Row, candidates, draw_anchors
from ds_dflash.drafter import slots as slots_module
from ds_dflash.drafter.logits import FrozenHead, Logits
from ds_dflash.drafter.loss import divergences
from ds_dflash.drafter.slots import decay_weights, sample_slots
from ds_dflash.training.defaults import default_gamma
from tests.drafters import VARIANTS, Case, count_rounds, relative_error, small_shape
from tests.saved_drafters import propose_with

LOSSES = {
    "ce": {"ce": 1},
    "own-labels-dpace": {"ce": 1, "labels": "target", "weights": "dpace"},
    "kl": {"kl": 1},
    "mixed-dpace": {"ce": 0.1, "kl": 0.3, "tv": 1.8, "weights": "dpace"},
    "tuned": {"ce": 1, "kl": 2, "features": 6, "selector_soft": 0.67, "top_k": 30, "weights": "dpace"},
}


def one_response(tokens):
    return Row(np.array(tokens), np.arange(len(tokens)), np.ones(len(tokens), bool))


def test_labels_are_the_tokens_after_the_anchor():
    case = Case(small_shape(), length=10, blocks=1)
    case.row = one_response(range(10, 20))
    batch = case.batch(anchors=[2])
    assert torch.equal(batch.embeddings, case.embedding[[12, 95]])
    assert batch.positions[10:].tolist() == [2, 3, 4, 5]
    assert (batch.keep.tolist(), batch.labels.tolist(), batch.previous.tolist()) == (
        [1, 2, 3],
        [13, 14, 15],
        [12, 13, 14],
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_block_sees_neither_its_future_nor_other_blocks(variant):
    case = Case(small_shape(variant), length=12, blocks=3)
    case.row = one_response(range(12))
    together = case.hidden(case.batch(anchors=[5, 6, 7]))
    for block, anchor in enumerate([5, 6, 7]):
        torch.testing.assert_close(case.hidden(case.batch(anchors=[anchor]))[0], together[block])
    case.features[:, 5:].normal_()
    changed = case.hidden(case.batch(anchors=[5, 6, 7]))
    torch.testing.assert_close(changed[0], together[0])
    assert not torch.allclose(changed[1], together[1])


@pytest.mark.parametrize("variant", VARIANTS)
def test_packed_training_judges_the_tokens_that_a_decoder_drafts(variant):
    case = Case(small_shape(variant, sliding_window=6, sliding_layers=(0,)), blocks=1)
    width = case.shape.draft_tokens
    case.row = Row(case.row.tokens, np.append(np.arange(20), np.arange(28)), np.ones(48, bool))
    draft, _ = propose_with(case.drafter, case.embedding, case.head, case.features[:, 20:35], case.row.tokens[35])
    case.row.tokens[36 : 36 + width] = draft.numpy()
    assert case.objective(case.features, None, case.batch(anchors=[35])).correct.all()
    case.row.tokens[37] ^= 1
    assert case.objective(case.features, None, case.batch(anchors=[35])).correct[0, :2].tolist() == [True, False]


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_loss_equals_its_plain_fp64_version(variant, loss, monkeypatch):
    monkeypatch.setattr(slots_module, "CHUNK_SLOTS", 16)
    case = Case(small_shape(variant), LOSSES[loss])
    assert len(case.batch().chunks) == 3
    (value, gradient), (plain_value, plain_gradient) = case.fast(), case.plain()
    assert value == pytest.approx(plain_value, rel=1e-6)
    assert relative_error(gradient, plain_gradient) < 1e-6


@pytest.mark.parametrize("loss", ["ce", "mixed-dpace"])
def test_sampled_slots_give_the_full_gradient_on_average(loss):
    case = Case(small_shape(block_size=6), LOSSES[loss], blocks=5)
    slots = sample_slots(5, case.objective.decay, np.random.default_rng(0))
    assert slots.chunks == ((5, 15),)
    # Over all rotations each block has each depth once, so their mean is the expectation, exactly.
    rotations = [case.fast(slots=type(slots)(np.roll(slots.weights, shift, 0), slots.chunks)) for shift in range(5)]
    value, gradient = case.plain()
    assert np.mean([each for each, _ in rotations]) == pytest.approx(value, rel=1e-6)
    assert relative_error(torch.stack([each for _, each in rotations]).mean(0), gradient) < 1e-6
    assert relative_error(rotations[0][1], gradient) > 0.01


@pytest.mark.parametrize("seed", range(30))
def test_sampled_slots_are_static_prefixes_of_unit_mean(seed):
    rng = np.random.default_rng(seed)
    blocks, width = int(rng.integers(1, 700)), int(rng.integers(1, 33))
    decay = decay_weights(width, rng.uniform(0.2, 30))
    first, second = sample_slots(blocks, decay, rng), sample_slots(blocks, decay, rng)
    scored = first.weights > 0
    assert first.chunks == second.chunks
    assert tuple(np.sum(first.chunks, 0)) == (blocks, scored.sum())
    assert scored[:, 0].all()
    assert (scored[:, :-1] >= scored[:, 1:]).all()
    np.testing.assert_allclose(first.weights.mean(0), 1)


def test_the_decay_is_the_papers():
    assert [default_gamma(block) for block in (16, 10, 8)] == [7, 5, 4]


@pytest.mark.parametrize("term", [0, 1], ids=["kl", "tv"])
def test_divergences_of_nearly_equal_distributions_survive_bf16(term):
    torch.manual_seed(0)
    logits = (3 * torch.randn(64, 256)).bfloat16()
    top = (logits.double() + 0.02 * torch.randn(64, 256)).softmax(-1).topk(32)

    hidden = logits.clone().requires_grad_()
    fast = Logits(FrozenHead(torch.eye(256).bfloat16()), hidden)
    fast.connect(divergences(top.values.float(), fast.pick(top.indices) - fast.lse[:, None])[term].sum()).backward()

    exact = logits.double().requires_grad_()
    divergences(top.values, exact.log_softmax(-1).gather(1, top.indices))[term].sum().backward()
    assert relative_error(hidden.grad, exact.grad) < 0.005


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_row_without_anchors_gives_every_weight_a_zero_gradient(variant):
    value, gradient = Case(small_shape(variant), LOSSES["mixed-dpace"]).fast(anchors=[])
    assert value == 0
    assert torch.equal(gradient, torch.zeros_like(gradient))


@pytest.mark.parametrize("draws", [1, 3])
def test_every_supervised_token_has_the_same_expected_weight(draws):
    rng, weights = np.random.default_rng(0), []
    for supervised in (6, 30, 60):
        row = Row(np.zeros(64, int), np.arange(64), np.arange(64) >= 64 - supervised)
        total = np.zeros(64)
        for _ in range(3000):
            earlier = []
            for _ in range(draws):
                anchors, weight = draw_anchors(row, 10, rng, earlier)
                earlier += anchors.tolist()
            assert (np.diff(anchors) > 0).all() and len(anchors) == min(10, supervised - 1)
            assert len(set(earlier)) == min(10 * draws, supervised - 1)
            total[anchors] += weight / 3000
        assert np.flatnonzero(total).tolist() == candidates(row).tolist() == list(range(64 - supervised, 63))
        weights += list(total[candidates(row)])
    np.testing.assert_allclose(weights, 1, atol=0.15)


@pytest.mark.parametrize("seed", range(20))
def test_the_walk_takes_a_decoders_rounds(seed):
    rng = np.random.default_rng(seed)
    anchors, runs, tokens, rounds, first = [], [], 0, 0, 3
    for length in rng.integers(2, 30, 4):
        accepted = np.minimum(rng.integers(0, 6, length - 1), np.arange(length - 1, 0, -1))
        written = 1
        while written < length:
            written, rounds = written + accepted[written - 1] + 1, rounds + 1
        anchors += range(first, first + length - 1)
        runs += list(accepted)
        tokens, first = tokens + length - 1, first + length + rng.integers(0, 3)
    assert count_rounds(np.array(anchors), np.array(runs)) == (tokens, rounds)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("variant", "loss", "precision", "tolerance"),
    [
        ("dflash", "ce", "fp32", 2e-3),
        ("dflash", "kl", "bf16", 0.04),
        ("dflash2", "own-labels-dpace", "bf16", 0.1),
        ("dflash2", "tuned", "bf16", 0.1),
        ("dspark", "mixed-dpace", "bf16", 0.1),
        ("dflash", "ce", "fp8", 0.3),
    ],
)
def test_the_compiled_gpu_path_equals_the_plain_one(variant, loss, precision, tolerance):
    torch.compiler.reset()
    device, shape = torch.device("cuda"), small_shape(variant, block_size=10, sliding_window=150, sliding_layers=(1,))
    value, gradient = Case(shape, LOSSES[loss], 437, 43).plain()
    dtype = torch.float32 if precision == "fp32" else torch.bfloat16
    case = Case(shape, LOSSES[loss], 437, 43, dtype, device, fp8=precision == "fp8")
    case.drafter.compile_parts(Compiler("inductor", device))
    if precision == "fp8":
        case.drafter.cast_to_fp8()
    found_value, found_gradient = case.fast(sparse=True)
    print(f"value {relative_error(found_value, value):.2g}, gradient {relative_error(found_gradient, gradient):.2g}")
    assert relative_error(found_value, value) < tolerance / 10
    assert relative_error(found_gradient, gradient) < tolerance

    torch.cuda.set_sync_debug_mode("error")
    try:
        batch = case.batch(sparse=True)
        case.objective(case.features, case.teacher, batch).loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
