"""Sampling keeps the target's distribution, with and without a drafter."""

import itertools
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from transformers import AutoConfig, AutoModelForCausalLM, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from ds_dflash.decoding import sampling as acceptance
from ds_dflash.decoding.draft_length import DraftLengthPicker
from ds_dflash.decoding.engine import Engine
from ds_dflash.decoding.sampling import Sampling
from ds_dflash.evaluation.decode import speculate
from tests import tiny
from tests.saved_drafters import PROMPT, VARIANTS, make_drafter

pytestmark = pytest.mark.slow
# So few tokens that every whole response can be counted, and a random drafter is often right.
VOCAB, LENGTH, START = 3, 4, [0, 1, 2, 1]


@pytest.fixture(scope="module")
def target():
    ids = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    sizes = {**tiny.SIZES, **ids, "vocab_size": VOCAB, "num_hidden_layers": 2}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **sizes)).eval().requires_grad_(False)
    # Drawn here, so that the test's power does not depend on how a version of transformers initialises.
    torch.manual_seed(3)
    for _, weight in sorted(model.named_parameters()):
        if weight.dim() == 2:
            weight.normal_(std=0.15)
    return model


def warped(logits, sampling):
    """By transformers' own rules."""
    logits = TemperatureLogitsWarper(sampling.temperature)(None, logits)
    logits = TopKLogitsWarper(sampling.top_k or logits.shape[-1])(None, logits)
    return TopPLogitsWarper(sampling.top_p)(None, logits).softmax(-1)


def fit(target, variant, sampling, draws, adaptive=False):
    """The p-value of whole responses against their exact chances, and how often each count of drafts was accepted."""
    sizes = {"vocab_size": VOCAB, "mask_token_id": 0, "num_layers": 1, "target_layer_ids": (0,), "num_target_layers": 2}
    extras = {"dflash2": {"selector_top_k": 2}, "lilicorr": {"lilicorr_candidate_topk": 2}}.get(variant, {})
    drafter = make_drafter(variant, block_size=2 if variant == "dspark" else 3, **sizes, **extras)
    texts = torch.tensor(list(itertools.product(range(VOCAB), repeat=LENGTH)))
    logits = target(torch.cat([torch.tensor(START).expand(len(texts), -1), texts], 1)).logits[:, -LENGTH - 1 : -1]
    chances = warped(logits.flatten(0, 1), sampling).gather(1, texts.view(-1, 1)).view_as(texts).double().prod(1)
    engine = Engine(target, batch_size=200, context_tokens=8, sampling=sampling, drafter=drafter, adaptive=adaptive)
    for seed in range(draws):
        engine.submit(seed, START, LENGTH, seed)
    responses = list(engine.drain())
    counts = Counter(tuple(response.tokens) for response in responses)
    seen = torch.tensor([counts[tuple(text)] for text in texts.tolist()]).double()
    assert not seen[chances == 0].any()
    # The test needs five expected responses in a group, so the rare ones share one.
    due = chances / chances.sum() * draws
    group = torch.arange(1, len(texts) + 1) * (due >= 5)
    observed, expected = group.bincount(seen), group.bincount(due)
    p_value = chisquare(observed[expected > 0], expected[expected > 0]).pvalue
    return p_value, engine.counts if adaptive else Counter(response.rounds[0].accepted for response in responses)


@pytest.mark.parametrize("sampling", [Sampling(0.9), Sampling(1.5, 0.9, 2)])
def test_an_adaptive_drafter_keeps_the_targets_distribution(target, monkeypatch, sampling):
    lengths = itertools.cycle([2, 0, 2])
    monkeypatch.setattr(DraftLengthPicker, "pick", lambda *_: (next(lengths), False))
    p_value, counts = fit(target, "dflash", sampling, 2000, adaptive=True)
    assert p_value > 0.01
    assert counts.produced_by_length[2] > counts.rounds_by_length[2] + 100


@pytest.mark.parametrize(
    ("variant", "sampling"),
    [
        *((name, Sampling(0.9)) for name in VARIANTS),
        ("dflash", Sampling(1.5, 0.9, 2)),
        ("dspark", Sampling(1.5, greedy_drafts=True)),
        ("lilicorr", Sampling(0.9)),
    ],
)
def test_sampling_keeps_the_targets_distribution(target, variant, sampling):
    p_value, runs = fit(target, variant, sampling, 2000)
    assert p_value > 0.01
    assert min(runs[0], runs[1], runs[2]) >= 10, "rejections at each slot and whole drafts must all occur"


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("part", "wrong"), [("is_accepted", lambda p, q, uniforms: uniforms * q < 3 * p), ("residual", lambda p, q: p)]
)
def test_a_wrong_acceptance_rule_fails_that_test(target, monkeypatch, variant, part, wrong):
    monkeypatch.setattr(acceptance, part, wrong)
    assert fit(target, variant, Sampling(0.9), 2000)[0] < 0.001


@pytest.mark.parametrize("sampling", [Sampling(0.7), Sampling(1.3, 0.8), Sampling(1.0, 1.0, 5), Sampling(2.0, 0.5, 9)])
def test_filters_equal_those_of_transformers(sampling):
    logits = 3 * torch.randn(6, 50, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(acceptance.distribution(logits, sampling), warped(logits, sampling))


@pytest.mark.parametrize("greedy_drafts", [False, True])
def test_drafts_are_accepted_as_often_as_in_vllm_whose_drafts_ignore_top_k(greedy_drafts):
    torch.manual_seed(0)
    sampling, draws = Sampling(0.8, top_k=2, greedy_drafts=greedy_drafts), 20_000
    logits, scores = torch.tensor([[1.0, 0.5, 0, 0]]), torch.tensor([[0.8, 0.2, 0.5, 0]])
    p = warped(logits, sampling)
    due = p[0, 0] if greedy_drafts else torch.minimum(p, (scores / 0.8).softmax(1)).sum()
    draft = sampling.choose_draft(scores.expand(draws, -1), torch.rand(draws))[:, None]
    accepted, _ = sampling.verify(draft, scores.expand(draws, 1, -1), logits.expand(draws, 2, -1), torch.rand(draws, 2))
    assert accepted.float().mean().item() == pytest.approx(due.item(), abs=0.01)


def test_a_seed_fixes_the_response(target_model):
    texts = [speculate(target_model(), make_drafter(), PROMPT, 8, (), Sampling(1.0), seed).tokens for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize("sampling", [Sampling(0.7), Sampling(1.3, 0.8), Sampling(1.0, 1.0, 4), Sampling(2.0, 0.7, 6)])
def test_samples_have_the_distribution_of_transformers(sampling):
    torch.manual_seed(0)
    logits, draws = torch.randn(1, 12), 20_000
    warped = TemperatureLogitsWarper(sampling.temperature)(None, logits.double())
    warped = TopPLogitsWarper(sampling.top_p)(None, TopKLogitsWarper(sampling.top_k or 12)(None, warped))
    expected = {token: share * draws for token, share in enumerate(warped.softmax(-1)[0].tolist()) if share}
    seen = Counter(sampling.choose(logits.expand(draws, -1), torch.rand(draws, dtype=torch.float64)).tolist())
    assert seen.keys() == expected.keys()
    assert chisquare([seen[token] for token in expected], list(expected.values())).pvalue > 0.001


def test_a_draw_reaches_the_tail_of_a_large_vocabulary_and_nothing_without_weight():
    weights = torch.full((1, 150_001), 1e-9).index_fill(1, torch.tensor([0, 5, 150_000]), 0)
    weights[0, 3] = 1
    running = weights.double().cumsum(1)[0]
    wanted = torch.tensor([1, 3, 4, 6, 127, 128, 99_999, 149_999])
    middles = (running[wanted] - weights[0, wanted] / 2) / running[-1]
    found = acceptance.draw(weights.expand(10, -1), torch.cat([middles, torch.tensor([0.0, 1.0]).double()]))
    # A group's own sum is in fp32, which shifts what follows the large weight by a few tiny ones.
    assert (found[:8] - wanted).abs().max() <= 128
    assert found[[1, 8, 9]].tolist() == [3, 1, 149_999]


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.7), Sampling(0.7, top_p=0.9, top_k=5)])
@pytest.mark.parametrize("overflow", [torch.nan, torch.inf, -torch.inf])
def test_a_drafter_that_overflows_still_guesses_tokens_that_exist(sampling, overflow):
    scores = torch.zeros(4, 300)
    scores[:2], scores[2:, 7] = overflow, overflow
    tokens = sampling.choose_draft(scores, torch.tensor([0.0, 0.999, 0.0, 0.999]))
    assert tokens.min() >= 0 and tokens.max() < 300
