"""Choosing how many tokens to draft at each concurrency, as one vLLM command can set it.

In vLLM the drafter always *proposes* ``num_speculative_tokens``. A range of batch sizes can have
the target verify fewer of them, or none. So a long block that suits one request is still paid for
at many, and its length is chosen for all the batch sizes together.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Self, TypedDict

BATCH_SIZES = (1, 8, 32, 128)
"""The default of ``proof.batch_sizes`` on a GPU."""
WORTHWHILE_SPEEDUP = 1.05
"""A drafter pays from this speed-up on. Less is within what two timings or two engines differ."""
_GAIN_FOR_SAMPLED_DRAFTS = 1.02
"""Sampled drafts cost a pass over their logits and memory to keep them, so they must gain this."""

DraftSampling = Literal["probabilistic", "greedy"]
"""vLLM's names for drafts that are sampled, and for drafts of each slot's likeliest token."""
Speedup = Callable[[int, int, int], float]
"""Gives the speed-up for the proposed tokens, the verified tokens and the batch size."""


class ServingFigures(TypedDict):
    """What was measured at one batch size, with the fastest drafts that the command can have."""

    batch_size: int
    draft_tokens: int
    proposed_tokens: int
    draft_sampling: DraftSampling
    recommended_draft_tokens: int
    """``draft_tokens``, or 0 if they do not pay."""
    accepted_length: float
    accepted_length_interval: list[float]
    speedup: float
    speedup_interval: list[float]
    tokens_per_s: float
    plain_tokens_per_s: float
    context_limit: int | None
    """The length to which the timed contexts were cut, or None if they were whole."""


@dataclass(frozen=True)
class Advice:
    """The settings of a serving command."""

    proposed_tokens: int
    draft_tokens: dict[int, int]
    """The tokens to verify, by ascending batch size. 0 means plain decoding."""
    draft_sampling: DraftSampling = "greedy"

    @classmethod
    def of(cls, serving: Sequence[ServingFigures]) -> Self:
        """Return the advice that these measurements were made for."""
        return cls(
            max(figures["proposed_tokens"] for figures in serving),
            {figures["batch_size"]: figures["recommended_draft_tokens"] for figures in serving},
            serving[0]["draft_sampling"],
        )

    @classmethod
    def fixed(cls, draft_tokens: int, draft_sampling: DraftSampling) -> Self:
        """Return the settings that draft so many tokens at every batch size."""
        return cls(draft_tokens, {1: draft_tokens}, draft_sampling)

    @property
    def pays(self) -> bool:
        return any(self.draft_tokens.values())

    def ranges(self) -> list[tuple[int, int, int]]:
        """Return vLLM's ranges: the first and last batch size of each, and its draft tokens.

        Drafts that pay at one batch size pay at smaller ones, so each range ends at a size that was
        measured. Above the largest nothing is known, and the drafter is off: vLLM extends the last
        range to its own limit. A single batch size is the one that is served, and needs no ranges.
        """
        if len(self.draft_tokens) == 1:
            return []
        ranges: list[tuple[int, int, int]] = []
        above_all = max(self.draft_tokens) + 1
        for last, tokens in [*self.draft_tokens.items(), (above_all, 0)]:
            first = ranges[-1][1] + 1 if ranges else 1
            if ranges and ranges[-1][2] == tokens:
                first = ranges.pop()[0]
            ranges.append((first, last, tokens))
        return ranges


def better_draft_sampling(sampled_length: float, greedy_length: float) -> DraftSampling:
    """Choose between sampled and greedy drafts, given the accepted length of each."""
    gains = sampled_length > greedy_length * _GAIN_FOR_SAMPLED_DRAFTS
    return "probabilistic" if gains else "greedy"


def draft_lengths(most: int) -> list[int]:
    """Return the draft lengths worth timing: ``most``, and blocks of each smaller power of two."""
    blocks = [2**power for power in range(1, most.bit_length())]
    return [block - 1 for block in blocks if block < most] + [most]


def advise(speedup: Speedup, lengths: Sequence[int], batch_sizes: Sequence[int]) -> Advice:
    """Choose among ``lengths`` the settings with the highest geometric mean of the speed-ups.

    ``speedup`` may be costly. It is asked for each length verified whole, and for few others.
    """
    winners = {
        size: max(lengths, key=lambda tokens: speedup(tokens, tokens, size))
        for size in sorted(batch_sizes)
    }

    def best_in_block(proposed: int, size: int) -> int:
        def gain(tokens: int) -> float:
            return speedup(proposed, tokens, size)

        best = max(min(winners[size], proposed), proposed, key=gain)
        if gain(best) >= WORTHWHILE_SPEEDUP:
            return best
        # A length that does not pay as a block of its own costs more yet in a longer one.
        others = [
            tokens
            for tokens in lengths
            if tokens < proposed and speedup(tokens, tokens, size) >= WORTHWHILE_SPEEDUP
        ]
        return max([best, *others], key=gain)

    def with_block(proposed: int) -> tuple[float, Advice]:
        chosen = {}
        product = 1.0
        for size in winners:
            tokens = best_in_block(proposed, size)
            gain = speedup(proposed, tokens, size)
            pays = gain >= WORTHWHILE_SPEEDUP
            chosen[size] = tokens if pays else 0
            product *= gain if pays else 1.0
        return product, Advice(proposed, chosen)

    blocks = {
        winner
        for size, winner in winners.items()
        if speedup(winner, winner, size) >= WORTHWHILE_SPEEDUP
    }
    if not blocks:
        return Advice(max(winners.values()), dict.fromkeys(winners, 0))
    return max(map(with_block, sorted(blocks)), key=lambda scored: scored[0])[1]


def describe_drafts(draft_tokens: int, proposed_tokens: int) -> str:
    """Write a draft length as in "drafts of 3", or "drafts of 3 out of 7 proposed"."""
    block = f" out of {proposed_tokens} proposed" if proposed_tokens > draft_tokens else ""
    return f"drafts of {draft_tokens}{block}"


def why_not_advised(figures: ServingFigures) -> str:
    """Give the figure for which the command has no drafts at a batch size, as a clause."""
    drafts = describe_drafts(figures["draft_tokens"], figures["proposed_tokens"])
    speedup = with_interval(figures["speedup"], figures["speedup_interval"], "x")
    reason = "may be chance"
    if figures["speedup"] < WORTHWHILE_SPEEDUP:
        reason = f"is below the {WORTHWHILE_SPEEDUP}x that pays"
    if figures["proposed_tokens"] > figures["draft_tokens"]:
        reason += " (one command proposes equally many at every batch size)"
    return f"{drafts} gave {speedup}, which {reason}"


def evidence_caveats(serving: Sequence[ServingFigures]) -> list[str]:
    """Warn if the advice rests on a speed-up whose interval does not rule out a slow-down."""
    sizes = [
        str(figures["batch_size"])
        for figures in serving
        if figures["speedup"] >= WORTHWHILE_SPEEDUP and figures["speedup_interval"][0] <= 1
    ]
    if not sizes:
        return []
    return [
        f"There is too little evidence to be sure of a speed-up for {', '.join(sizes)} at a time: "
        "its interval reaches below 1. Measure more conversations, 30 or so, on an idle device."
    ]


def timing_notes(serving: Sequence[ServingFigures]) -> list[str]:
    """Point out the batch sizes that were timed with shorter contexts than the prompts have."""
    cuts = [
        f"{figures['context_limit']:,} tokens for {figures['batch_size']} at a time"
        for figures in serving
        if figures["context_limit"]
    ]
    if not cuts:
        return []
    return [
        f"To bound the timing's memory and cost, its contexts were cut to {', '.join(cuts)}. The "
        "accepted length is that of the whole prompts. `ds-dflash eval` times them whole."
    ]


def with_interval(value: float, interval: Sequence[float] | None, unit: str = "") -> str:
    """Write a figure as in "2.61x (2.50 to 2.73)"."""
    if interval is None:
        return f"{value:.2f}{unit}"
    return f"{value:.2f}{unit} ({interval[0]:.2f} to {interval[1]:.2f})"
