"""What a measurement of a drafter reports."""

from dataclasses import dataclass, field
from typing import Any

from ds_dflash.exports.advice import (
    DraftSampling,
    ServingFigures,
)
from ds_dflash.exports.by_depth import DepthFigures


@dataclass(frozen=True)
class Report:
    """The figures of one measurement. Its fields are the keys of ``ds-dflash eval --json``."""

    accepted_length: float
    """The tokens after each response's first, divided by the rounds, both summed over prompts."""
    acceptance_by_slot: list[float]
    """For each draft token, the share of rounds in which it went into the response."""
    speedup: float
    lossless: bool | None
    """Whether every response equals plain decoding's. None if no greedy ones were decoded."""
    tokens_per_s: float
    plain_tokens_per_s: float
    prompts: int
    tokens: int
    rounds: int
    notes: list[str]
    draft_tokens: int | None = None
    batch_size: int = 1
    bandwidth_share: float | None = None
    """How close plain decoding of one sequence came to the limit that memory bandwidth sets."""
    by_category: dict[str, dict[str, Any]] = field(default_factory=dict)
    by_images: dict[str, dict[str, Any]] = field(default_factory=dict, kw_only=True)
    """As ``by_category``, for requests with images and without. Empty if none has one."""
    by_depth: list[DepthFigures] = field(default_factory=list)
    """The accepted length in each range of depth that has rounds, in ascending order."""
    recommended_draft_tokens: int | None = None
    """The fastest draft length tried for this drafter, prompt set and batch size, or 0 if none
    pays."""
    accepted_length_interval: list[float] | None = None
    """[low, high] of the 95% confidence interval, with each conversation as one sample."""
    speedup_interval: list[float] | None = None
    """The same, which also counts how the speed varied while it was timed."""
    draft_sampling: DraftSampling = "greedy"
    greedy_accepted_length: float | None = None
    """In a proof of sampled responses, the accepted length of greedy ones."""
    serving: list[ServingFigures] = field(default_factory=list)
    """The figures of the serving command, for each batch size."""
    settings: dict[str, Any] = field(default_factory=dict)
