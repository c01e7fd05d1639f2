"""What ``eval`` concludes: how drafters compare, which to serve, and what falls short."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypedDict

from ds_dflash.config.evaluation import EvalOptions, flag
from ds_dflash.evaluation.intervals import Samples, paired_ratio
from ds_dflash.evaluation.report import Report
from ds_dflash.exports.advice import ServingFigures, describe_drafts, why_not_advised


class Pairing(TypedDict):
    """A drafter's accepted length over the first drafter's, on the same requests and seeds."""

    drafter: str
    """The first drafter."""
    accepted_length_ratio: float
    accepted_length_ratio_interval: list[float]
    verdict: str
    """It is "better" or "worse" if the interval leaves out 1, and else "no clear difference"."""


@dataclass(frozen=True)
class EvalReport(Report):
    """A report with the conclusions. Its fields are the keys of ``ds-dflash eval --json``."""

    versus_first: Pairing | None = None
    """None for the first drafter."""
    serve_command: str | None = None
    """The vLLM command that ``serving`` describes. None if the drafter should not be served."""
    shortfalls: list[str] = field(default_factory=list)
    """A sentence for each threshold that this drafter misses on this prompt set and batch size."""


def compare(samples: Samples, first_samples: Samples, first_drafter: str) -> Pairing:
    ratio, (low, high) = paired_ratio(samples, first_samples)
    verdict = "no clear difference"
    if low > 1:
        verdict = "better"
    elif high < 1:
        verdict = "worse"
    return Pairing(
        drafter=first_drafter,
        accepted_length_ratio=ratio,
        accepted_length_ratio_interval=[low, high],
        verdict=verdict,
    )


def shortfalls(
    options: EvalOptions, case: str, accepted_length: float, speedup: float | None
) -> list[str]:
    """Say which thresholds the figures of ``case`` miss. A speed-up of None was not measured."""
    checks = [
        ("accepted length", accepted_length, "min_accepted_length", options.min_accepted_length),
        ("speed-up", speedup, "min_speedup", options.min_speedup),
    ]
    return [
        f"The {name} of {case} is {_rounded_down(value)}, below {flag(option)} {least:g}."
        for name, value, option, least in checks
        if least is not None and value is not None and value < least
    ]


def command_shortfalls(options: EvalOptions, subject: str, figures: ServingFigures) -> list[str]:
    """Say which thresholds the serving command misses at the batch size of ``figures``.

    Where it drafts nothing it gives no speed-up, whatever the drafts that were tried gave.
    """
    load = f"{figures['batch_size']} at a time"
    drafts = describe_drafts(figures["draft_tokens"], figures["proposed_tokens"])
    case = f"{subject}, with {drafts} and {load},"
    missed = shortfalls(options, case, figures["accepted_length"], figures["speedup"])
    least = options.min_speedup
    if not figures["recommended_draft_tokens"] and least and 1 <= least <= figures["speedup"]:
        missed.append(
            f"No drafts are advised for {subject} with {load}, so --min-speedup {least:g} is not "
            f"met: {why_not_advised(figures)}."
        )
    return missed


def _rounded_down(value: float) -> str:
    # Rounding up could show the threshold itself.
    return f"{math.floor(value * 1000) / 1000:.3f}"


def fastest(reports: Sequence[EvalReport]) -> EvalReport | None:
    """Return a report of the drafter that gains most over all batch sizes, if any drafter pays."""

    def gains(report: EvalReport) -> list[float]:
        return [each["speedup"] for each in report.serving if each["recommended_draft_tokens"]]

    return max(filter(gains, reports), key=lambda report: math.prod(gains(report)), default=None)
