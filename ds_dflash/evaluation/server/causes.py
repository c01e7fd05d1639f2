"""Comparing a server's accepted length with our decoder's, and finding why it differs.

Each step changes one thing, on our side or on the server's, and sees whether the gap closes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ds_dflash.decoding.sampling import GREEDY
from ds_dflash.evaluation.intervals import Samples, paired_ratio, ratio
from ds_dflash.evaluation.server.client import run
from ds_dflash.evaluation.server.decoder import Drafts, OwnDecoder
from ds_dflash.evaluation.server.engines import Request, Server
from ds_dflash.evaluation.server.load import Acceptance, count_rounds
from ds_dflash.evaluation.server.report import Cause

HEALTHY_RATIO = 0.97
"""A server is below our decoder if the whole interval of the ratio is under this. Engines round
differently, so even a healthy one does not give exactly our figure."""
_UNEVEN_SHARE = 0.02
_GREEDY_REQUESTS = 128
_GREEDY_WAVES = 32
_RESPONSES_EXAMINED = 16
_TOKENS_EXAMINED = 64
_UNLIKELY_SHARE = 0.03
"""With more such tokens than this in its greedy responses, a server has another target."""


@dataclass(frozen=True)
class Diagnosis:
    """Compares what one server accepted at one concurrency with our decoder."""

    server: Server
    acceptance: Acceptance
    concurrency: int
    decoder: OwnDecoder
    tokenizer: Any
    as_rendered: Callable[[Request], Request]
    """Gives a request the prompt ids that the server makes of it."""

    def ours(self) -> Samples:
        """Our decoder's tokens and rounds on the same requests, at the server's draft length."""
        return self._decoded(self.acceptance, self._drafts(self.acceptance))

    def causes(self) -> list[Cause]:
        """Name what sets the server apart from our decoder, beside the prompts that it renders."""
        return [*self._short_block(), *self._remaining_gap()]

    def _short_block(self) -> list[Cause]:
        intended = self.decoder.intended_tokens
        drafts = self._drafts(self.acceptance)
        if drafts.proposed >= intended:
            return []
        longer = self._decoded(self.acceptance, Drafts(intended, intended, drafts.sampling))
        if not (_is_below(self.acceptance.samples, longer) and _is_below(self.ours(), longer)):
            return []
        text = (
            f"The server's draft length is {drafts.proposed}, not {intended}. Our decoder's "
            f"accepted length is {ratio(self.ours()):.2f} with the one and {ratio(longer):.2f} "
            f"with the other. If that is meant, give --draft-tokens {drafts.proposed}."
        )
        return [Cause("draft_length", text)]

    def _remaining_gap(self) -> list[Cause]:
        theirs = self.acceptance.samples
        if not _differ(theirs, self.ours()):
            return []
        drafts = self._drafts(self.acceptance)
        ours = self._decoded(self.acceptance, drafts, rendered=True)
        if not _differ(theirs, ours):
            return []
        gap = ratio(theirs) / ratio(ours)
        length = self.server.draft_tokens(self.acceptance.rounds)
        if gap > 1 and length > drafts.verified:
            text = (
                f"The server's draft length is {length}, and this drafter was trained for "
                f"{drafts.verified}. Check that the server has loaded this one."
            )
            return [Cause("draft_length", text)]

        # A batch that crosses the ranges of a schedule mixes draft lengths. One request does not.
        is_uneven = self._has_uneven_drafts(self.acceptance)
        greedy = self._greedy_acceptance(1 if is_uneven else self.concurrency)
        our_greedy = self._decoded(greedy, self._drafts(greedy), rendered=True)
        figures = f"{ratio(greedy.samples):.2f} to our {ratio(our_greedy):.2f}"
        if not _closes(greedy.samples, our_greedy, gap):
            if self._has_uneven_drafts(greedy):
                return [self._uneven_drafts(greedy)]
            return [self._other_weights(greedy, figures)]

        if drafts.sampling == "probabilistic":
            unsampled = self._decoded(
                self.acceptance, drafts._replace(sampling="greedy"), rendered=True
            )
            if _closes(theirs, unsampled, gap):
                text = (
                    "The server takes its drafts greedily, for which our decoder gives "
                    f"{ratio(unsampled):.2f}. Sampled drafts give {ratio(ours):.2f}: add "
                    '"draft_sample_method": "probabilistic" to --speculative-config.'
                )
                return [Cause("sampling", text)]
        if is_uneven or gap > 1:
            return []  # Neither a schedule nor a sampling that accepts more is a fault.
        text = (
            f"The server's sampling differs from ours: greedy and without penalties, it gives "
            f"{figures}. Look for defaults such as repetition_penalty or min_p in its flags and in "
            "generation_config.json."
        )
        return [Cause("sampling", text)]

    def _has_uneven_drafts(self, acceptance: Acceptance) -> bool:
        rounds = acceptance.rounds
        length = self.server.draft_tokens(rounds)
        slack = _UNEVEN_SHARE
        if self.server.shortens_last_drafts:
            slack += length * len(acceptance.requests) / acceptance.samples[:, 0].sum()
        return abs(rounds.verified / rounds.total - length) > length * slack

    def _uneven_drafts(self, acceptance: Acceptance) -> Cause:
        rounds = acceptance.rounds
        return Cause(
            "draft_length",
            f"The server's draft length varies: it verifies {rounds.verified / rounds.total:.1f} "
            "tokens a round on average. llama.cpp cuts drafts unless --spec-draft-p-min is 0, and "
            "vLLM with enable_adaptive_verification.",
        )

    def _greedy_acceptance(self, concurrency: int) -> Acceptance:
        most = min(_GREEDY_REQUESTS, _GREEDY_WAVES * concurrency)
        requests = [
            replace(request, sampling=GREEDY, no_defaults=True)
            for request in self.acceptance.requests[:most]
        ]
        return run(count_rounds(self.server, requests, concurrency))

    def _other_weights(self, greedy: Acceptance, figures: str) -> Cause:
        finding = f"Even greedy and on the same prompt ids, its accepted length is {figures}"
        tokens = 0
        unlikely = 0
        pairs = list(zip(greedy.requests, greedy.replies, strict=True))
        for request, reply in pairs[:_RESPONSES_EXAMINED]:
            ids = reply.ids or self._ids_of(reply.text, reply.tokens)
            examined = ids[:_TOKENS_EXAMINED]
            if examined and max(examined) < len(self.tokenizer):
                prompt = self.as_rendered(request).prompt.ids
                unlikely += self.decoder.unlikely_tokens(prompt, examined)
                tokens += len(examined)
        if not tokens:
            text = f"The server has other weights, in its drafter or its target. {finding}."
            return Cause("other_weights", text)
        if unlikely > _UNLIKELY_SHARE * tokens:
            return Cause(
                "other_target",
                f"The server has other weights in its target. {finding}, and our target would not "
                f"write {unlikely / tokens:.0%} of its tokens. Check its model, revision, adapter "
                "and quantisation.",
            )
        return Cause(
            "other_drafter",
            f"The server has other weights in its drafter. {finding}, although its responses are "
            "our target's. It has loaded another drafter, or computes this one differently.",
        )

    def _ids_of(self, text: str, tokens: int) -> list[int]:
        """Tokenise a response, unless a part such as its reasoning is missing from the text."""
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False)
        return ids if tokens - len(ids) in (0, 1) else []

    def _drafts(self, acceptance: Acceptance) -> Drafts:
        """The server's draft length, with the better draft sampling that its engine has."""
        most = self.decoder.most_tokens
        verified = min(max(self.server.draft_tokens(acceptance.rounds), 1), most)
        proposed = min(max(self.server.proposed_tokens or 0, verified), most)
        greedy = Drafts(verified, proposed, "greedy")
        is_sampled = any(request.sampling.temperature for request in acceptance.requests)
        if not (is_sampled and self.server.can_sample_drafts):
            return greedy
        if self.decoder.draft_sampling:
            return Drafts(verified, proposed, self.decoder.draft_sampling)
        choices = [greedy, Drafts(verified, proposed, "probabilistic")]
        return max(choices, key=lambda drafts: ratio(self._decoded(acceptance, drafts)))

    def _decoded(self, acceptance: Acceptance, drafts: Drafts, rendered: bool = False) -> Samples:
        groups: list[Sequence[Request]] = [tally.requests for tally in acceptance.tallies]
        if rendered:
            groups = [list(map(self.as_rendered, group)) for group in groups]
        return self.decoder.samples(groups, drafts)


def _is_below(theirs: Samples, ours: Samples) -> bool:
    _, (_, high) = paired_ratio(theirs, ours)
    return high < HEALTHY_RATIO


def _differ(theirs: Samples, ours: Samples) -> bool:
    """A server that is clearly better than our decoder does not have our weights either."""
    return _is_below(theirs, ours) or _is_below(ours, theirs)


def _closes(theirs: Samples, ours: Samples, gap: float) -> bool:
    """Say whether these agree, where an earlier comparison gave the ratio ``gap``.

    A wide interval alone is no agreement, so at least half of the gap must be gone too.
    """
    remaining = math.log(ratio(theirs) / ratio(ours))
    return not _differ(theirs, ours) and remaining / math.log(gap) <= 0.5
