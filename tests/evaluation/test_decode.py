"""Greedy speculative decoding: its text, its caches and its counts."""

import copy

import pytest
import torch

from ds_dflash.drafter.propose import Proposer
from ds_dflash.errors import UserError
from ds_dflash.evaluation import measure
from ds_dflash.evaluation.cached_target import CachedTarget
from ds_dflash.evaluation.decode import Response, decode_plainly, speculate
from ds_dflash.evaluation.measure import evaluate
from ds_dflash.generation.sampling import Sampling
from tests import tiny
from tests.exports import PROMPT, VARIANTS, make_drafter, propose


@pytest.fixture
def script_drafts(monkeypatch):
    """Random drafters are never right. This makes the drafts follow ``text`` for 3, 2, 1, 0, 3, ... tokens."""

    def script(text):
        real = Proposer.propose

        def scripted(self, features, anchor, choose):
            draft, scores = real(self, features, anchor, choose)
            self.calls = getattr(self, "calls", -1) + 1
            right = torch.tensor(text[self.length + 1 :][: len(draft)], device=draft.device)
            wrong = torch.arange(len(draft), device=draft.device) >= 3 - self.calls % 4
            return (right + wrong) % tiny.VOCAB, scores

        monkeypatch.setattr(Proposer, "propose", scripted)

    return script


def greedy_text(target, prompt, count):
    """With no cache at all."""
    text = list(prompt)
    for _ in range(count):
        text.append(int(target(torch.tensor([text], device=target.device), use_cache=False).logits[0, -1].argmax()))
    return text


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_greedy_output_equals_plain_decoding(target_model, script_drafts, family):
    # The prompt is shorter than the window and the recurrent layers' convolution, and the response outgrows both.
    target, prompt = target_model(family), PROMPT[:2]
    text = greedy_text(target, prompt, 24)
    script_drafts(text)
    response = speculate(target, make_drafter(), prompt, 21)
    assert response.tokens == decode_plainly(target, prompt, 21).tokens == text[2:23]
    assert [one.accepted for one in response.rounds] == [3, 2, 1, 0] * 2


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_rejected_tokens_leave_no_trace_in_logits_or_features(target_model, family):
    target = target_model(family)
    text = torch.tensor(PROMPT + PROMPT[::-1])
    whole = target(text[None], use_cache=False, output_hidden_states=True)
    features = torch.cat([whole.hidden_states[2], whole.hidden_states[4]])
    with torch.no_grad(), CachedTarget(target, (1, 3)) as cached:
        cached.prefill(text[:20])
        at = 20
        for count in (1, 4, 2, 3, 1, 4):
            logits = cached.verify(torch.cat([text[at : at + count], torch.full((4 - count,), 7)]))
            cached.keep(count)
            torch.testing.assert_close(logits[:count], whole.logits[0, at : at + count], atol=1e-3, rtol=1e-3)
            torch.testing.assert_close(cached.features()[:, :count], features[:, at : at + count], atol=1e-3, rtol=1e-3)
            at += count


@pytest.mark.parametrize("variant", VARIANTS)
def test_cached_drafts_equal_drafts_from_scratch(target_model, monkeypatch, script_drafts, variant):
    target, drafter = target_model(), make_drafter(variant, sliding_window=6, sliding_layers=(0,))
    text, real, drafts = greedy_text(target, PROMPT, 20), Proposer.propose, {}

    def noted(self, *args):
        result = real(self, *args)
        drafts[self.length] = result[1]
        return result

    monkeypatch.setattr(Proposer, "propose", noted)
    script_drafts(text)
    speculate(target, drafter, PROMPT, 14)
    monkeypatch.undo()
    states = target(torch.tensor([text]), output_hidden_states=True).hidden_states
    assert list(drafts) == [20, 24, 27, 29, 30]
    for at, scores in drafts.items():
        fresh = propose(drafter, target, torch.cat([states[2], states[4]])[:, :at], text[at])[1]
        torch.testing.assert_close(scores, fresh, atol=1e-3, rtol=1e-3)


def test_runs_of_3_2_1_0_give_an_accepted_length_of_two_and_a_half(target_model, script_drafts):
    target = target_model()
    script_drafts(greedy_text(target, PROMPT, 16))
    report = evaluate(target, make_drafter(), [PROMPT], 11)
    assert (report.accepted_length, report.acceptance_by_slot) == (2.5, [0.75, 0.5, 0.25])
    assert (report.tokens, report.rounds, report.lossless) == (11, 4, True)


def test_accepted_length_is_pooled_over_prompts():
    assert measure.accepted_length([Response([0] * 5, 1, [None]), Response([0] * 5, 1, [None] * 4)]) == 8 / 5


def test_a_response_ends_inside_an_accepted_draft(target_model, script_drafts):
    target, drafter = target_model(), make_drafter()
    texts = (greedy_text(target, PROMPT[start:], 8) for start in range(20))
    text = next(text for text in texts if len(set(text[-8:-5])) == 3)
    prompt, answer = text[:-8], text[-8:]
    script_drafts(text)
    for response in speculate(target, drafter, prompt, 8, {answer[2]}), speculate(target, drafter, prompt, 3):
        assert response.tokens == answer[:3]
        assert [(one.accepted, one.produced) for one in response.rounds] == [(2, 2)]
    with pytest.raises(UserError, match="nothing was drafted"):
        evaluate(target, drafter, [prompt], 8, {answer[0]})


@pytest.mark.parametrize(("seconds", "said"), [(2.0, True), (0.5, False)])
def test_no_speedup_is_said_plainly(target_model, monkeypatch, seconds, said):
    monkeypatch.setattr(measure, "speculate", lambda *a: Response([1, 2], seconds, speculate(*a).rounds[:1]))
    monkeypatch.setattr(measure, "decode_plainly", lambda *_: Response([1, 2], 1.0))
    report = evaluate(target_model(), make_drafter(), [PROMPT], 2)
    assert report.speedup == 1 / seconds
    assert any(note.startswith("No speed-up") for note in report.notes) == said


@pytest.mark.parametrize(("tied", "verdict"), [(True, "These are near ties"), (False, "more than a near tie")])
def test_a_changed_output_is_reported_and_explained(target_model, monkeypatch, tied, verdict):
    target = copy.deepcopy(target_model())
    first, second = decode_plainly(target, PROMPT, 2).tokens
    if tied:
        target.lm_head.weight[-1] = target.lm_head.weight[second]
    monkeypatch.setattr(measure, "decode_plainly", lambda *_: Response([first, tiny.VOCAB - 1], 1.0))
    report = evaluate(target, make_drafter(), [PROMPT], 2)
    assert report.lossless is False
    assert verdict in report.notes[-1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 64}, "hidden size 64, not 32"),
        ({"vocab_size": 300}, "vocabulary size 300, not 288"),
        ({"num_target_layers": 8}, "number of layers 8, not 6"),
        ({"num_target_layers": None, "target_layer_ids": (1, 5)}, "reads target layer 5"),
    ],
)
def test_a_drafter_for_another_target_is_refused(target_model, changes, message):
    with pytest.raises(UserError, match=message):
        speculate(target_model(), make_drafter(**changes), PROMPT, 4)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "qwen3_5"])
def test_decoding_on_a_gpu(target_model, monkeypatch, script_drafts, family, variant):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    expected = speculate(target_model(family), make_drafter(variant), PROMPT, 12)
    target, drafter = copy.deepcopy(target_model(family)).cuda(), make_drafter(variant).cuda()
    assert speculate(target, drafter, PROMPT, 12).rounds == expected.rounds
    halved = copy.deepcopy(target).bfloat16(), copy.deepcopy(drafter).bfloat16()
    assert evaluate(*halved, [PROMPT], 12, sampling=Sampling(0.8, 0.9, 20)).tokens == 12
    script_drafts(greedy_text(target, PROMPT, 20))
    report = evaluate(target, drafter, [PROMPT], 11)
    assert (report.accepted_length, report.lossless) == (2.5, True)
