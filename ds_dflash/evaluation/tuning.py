"""Finding, by measurement, how a drafter is best served: its drafts' sampling and lengths."""

from collections.abc import Sequence
from dataclasses import replace

from ds_dflash.decoding.drafting import check_draft_tokens
from ds_dflash.decoding.scheduler import Request
from ds_dflash.drafter.model import Drafter
from ds_dflash.evaluation.comparison import Comparison, accepted_length
from ds_dflash.evaluation.measure import bandwidth_note, build_report
from ds_dflash.evaluation.report import Report
from ds_dflash.exports.advice import (
    WORTHWHILE_SPEEDUP,
    DraftSampling,
    ServingFigures,
    advise,
    better_draft_sampling,
)


class Tuner:
    """Measures one drafter on a ``Comparison``'s prompts. No setting is decoded or timed twice.

    If no ``draft_sampling`` is given, the better one is found, with drafts of ``draft_tokens`` or
    else of the drafter's own length.
    """

    def __init__(
        self,
        comparison: Comparison,
        drafter: Drafter,
        draft_sampling: DraftSampling | None = None,
        draft_tokens: int | None = None,
    ) -> None:
        self._comparison = comparison
        self._drafter = drafter
        self._responses: dict[tuple[int, int, DraftSampling], list[Request]] = {}
        self.notes: list[str] = []
        """What the user should know of the choices."""
        self.draft_sampling: DraftSampling = "greedy"
        if comparison.is_sampled:
            tokens = check_draft_tokens(drafter.shape, draft_tokens)
            self.draft_sampling = draft_sampling or self._better_draft_sampling(tokens)

    def responses(self, draft_tokens: int | None = None) -> list[Request]:
        """The responses to all prompts, with drafts of that length or else the drafter's own."""
        tokens = check_draft_tokens(self._drafter.shape, draft_tokens)
        return self._decode(tokens, tokens, self.draft_sampling)

    def report(self, draft_tokens: int | None, batch_size: int) -> Report:
        """The report on one draft length at one batch size."""
        report = build_report(
            self._comparison,
            self._drafter,
            self.responses(draft_tokens),
            batch_size,
            self.draft_sampling,
        )
        return replace(report, notes=list(dict.fromkeys(report.notes + self.notes)))

    def serving(self, lengths: Sequence[int], batch_sizes: Sequence[int]) -> list[ServingFigures]:
        """Choose among the draft ``lengths``, and return the figures at each batch size.

        ``Advice.of`` makes the serving command's settings of them.
        """
        tried: dict[tuple[int, int, int], ServingFigures] = {}

        def speedup(proposed: int, verified: int, batch_size: int) -> float:
            drafted = self._decode(proposed, verified, self.draft_sampling)
            figures = self._comparison.figures(
                self._drafter, drafted, batch_size, self.draft_sampling, proposed
            )
            tried[proposed, verified, batch_size] = figures
            # A gain that may be chance counts as none.
            return (
                figures["speedup"]
                if figures["recommended_draft_tokens"]
                else min(figures["speedup"], 1.0)
            )

        advice = advise(speedup, lengths, batch_sizes)
        serving = []
        for batch_size, tokens in advice.draft_tokens.items():
            # Where the drafter is off, the figures say how near it came.
            possible = [
                figures
                for (proposed, verified, size), figures in tried.items()
                if size == batch_size
                and (proposed == advice.proposed_tokens or not advice.pays)
                and tokens in (verified, 0)
            ]
            fastest = max(possible, key=lambda figures: figures["speedup"])
            serving.append(fastest | {"recommended_draft_tokens": tokens})
            alone = [tried[length, length, batch_size] for length in lengths]
            self._note_better_command(alone, fastest["speedup"] if tokens else 1.0)
        if advice.pays and not all(advice.draft_tokens.values()):
            self.notes.append(
                "Where the command turns the drafter off, the server still keeps its cache, and is "
                "a little slower than one without it."
            )
        if advice.pays:
            self.notes.append(bandwidth_note(self._comparison))
        return serving

    def _note_better_command(self, alone: Sequence[ServingFigures], shared_speedup: float) -> None:
        """Point out a batch size that loses by sharing the block's length with the others."""
        best = max(alone, key=lambda figures: figures["speedup"])
        if (
            best["recommended_draft_tokens"]
            and best["speedup"] >= shared_speedup * WORTHWHILE_SPEEDUP
        ):
            self.notes.append(
                f"A server that always has {best['batch_size']} at a time does better, "
                f"{best['speedup']:.2f}x, with num_speculative_tokens {best['draft_tokens']} and "
                "no ranges. For its command, measure that batch size alone."
            )

    def _decode(self, proposed: int, verified: int, sampling: DraftSampling) -> list[Request]:
        key = (proposed, verified, sampling)
        if key not in self._responses:
            self._responses[key] = self._comparison.decode(
                self._drafter, verified, sampling, proposed
            )
        return self._responses[key]

    def _better_draft_sampling(self, tokens: int) -> DraftSampling:
        sampled = accepted_length(self._decode(tokens, tokens, "probabilistic"))
        greedy = accepted_length(self._decode(tokens, tokens, "greedy"))
        self.notes.append(
            f"With drafts of {tokens}, the accepted length is {sampled:.2f} if they are sampled, "
            f"and {greedy:.2f} if they are greedy."
        )
        return better_draft_sampling(sampled, greedy)
