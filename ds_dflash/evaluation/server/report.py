"""The figures of a measured server."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypedDict

import numpy as np

from ds_dflash.evaluation.intervals import (
    Samples,
    grouped,
    interval,
    length_interval,
    paired_ratio,
    ratio,
    ratio_margin,
)
from ds_dflash.evaluation.server.engines import Server
from ds_dflash.evaluation.server.load import Acceptance, Timed
from ds_dflash.exports.advice import WORTHWHILE_SPEEDUP

Code = Literal[
    "template",
    "thinking_mode",
    "image_size",
    "sampling",
    "draft_length",
    "other_drafter",
    "other_target",
    "other_weights",
]
Verdict = Literal["pays", "does not pay", "unclear"]
_SHARES = (0.5, 0.95)
_RESAMPLES = 400
_BUSY_CLIENT = 0.9
_TIMING_SLACK = 1.05


@dataclass(frozen=True)
class Cause:
    """A way in which a server differs from our decoder."""

    code: Code
    text: str
    where: str = ""
    """The place in a prompt that shows it. It quotes the user's text."""


class Percentiles(TypedDict):
    """Seconds, over the timed requests."""

    median: float
    median_interval: list[float]
    p95: float
    p95_interval: list[float]


@dataclass(frozen=True)
class ServerReport:
    """One server at one concurrency. The fields are the keys of ``eval --endpoint --json``.

    Each interval is [low, high], at 95%. Times are None if other traffic spoiled them, and the
    ``plain_`` figures, which are the baseline's, also if there is no baseline.
    """

    batch_size: int
    draft_tokens: int
    """The tokens that the target verified in a round. With 0, the drafter was off."""
    accepted_length: float
    accepted_length_interval: list[float]
    counted_by: str
    """Where the rounds come from: each of the "requests", or the server-wide "counters"."""
    prompts: int
    tokens: int
    rounds: int
    tokens_per_s: float | None = None
    tokens_per_s_interval: list[float] | None = None
    latency: dict[str, Percentiles] | None = None
    plain_tokens_per_s: float | None = None
    plain_tokens_per_s_interval: list[float] | None = None
    plain_latency: dict[str, Percentiles] | None = None
    speedup: float | None = None
    speedup_interval: list[float] | None = None
    verdict: Verdict | None = None
    """What the speed-up says of the drafter. None without a speed-up, or if the drafter was off."""
    decoder_accepted_length: float | None = None
    """Our own decoder's, on the same requests and at the same draft length."""
    decoder_ratio: float | None = None
    """The server's accepted length over our decoder's."""
    decoder_ratio_interval: list[float] | None = None
    by_images: dict[str, dict[str, Any]] = field(default_factory=dict, kw_only=True)
    """The accepted length of requests with images, and of those without. Empty if none has one."""
    causes: list[Cause] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    shortfalls: list[str] = field(default_factory=list)
    """A sentence for each threshold that is missed."""
    settings: dict[str, Any] = field(default_factory=dict)


def describe_requests(report: ServerReport) -> str:
    """Name the prompt set, with the --depth at which it was asked."""
    source = report.settings["source"]
    depth = report.settings["depth"]
    return f"{source} at depth {depth:,}" if depth else source


def report_of(
    timed: Mapping[Server, Sequence[Timed]], acceptance: Acceptance, prompts: int, concurrency: int
) -> ServerReport:
    """Compute the figures. The first server in ``timed`` is the endpoint, a second the baseline."""
    server = next(iter(timed))
    rounds = acceptance.rounds
    if not rounds.total:
        raise server.client.error(
            "ended every response with its first token, so nothing was drafted. Check that the "
            "prompts and its chat template suit the target."
        )
    draft_tokens = server.draft_tokens(rounds)
    longest_draft = max(server.proposed_tokens or 0, draft_tokens)
    figures: dict[str, Any] = {}
    notes = []
    if not draft_tokens:
        notes.append(f"With {concurrency} at a time the server does not use its drafter.")
    has_images = any(request.prompt.images for request in acceptance.requests)
    if has_images and acceptance.replies:
        figures["by_images"] = _by_images(acceptance, longest_draft)
    elif has_images:
        notes.append(
            f"With {concurrency} at a time the server's counters cannot tell requests with images "
            "from those without. Start it with --per-request-spec-decode-metrics summary."
        )

    rates = []
    for prefix, (each, halves) in zip(("", "plain_"), timed.items(), strict=False):
        other_tokens = sum(half.other_tokens for half in halves)
        if other_tokens:
            notes.append(
                f"{each.client.name} wrote {other_tokens:,} tokens of other traffic while it was "
                f"timed with {concurrency} at a time, so its speed is not given."
            )
            continue
        if max(half.client_share for half in halves) > _BUSY_CLIENT:
            notes.append(
                f"With {concurrency} at a time this process was hardly ever idle, so "
                f"{each.client.name} may be faster than it seems."
            )
        samples = throughput_samples(halves, concurrency)
        rates.append(samples)
        figures |= {
            f"{prefix}tokens_per_s": ratio(samples),
            f"{prefix}tokens_per_s_interval": interval(ratio(samples), [ratio_margin(samples)]),
            f"{prefix}latency": latency(halves),
        }
    if len(rates) == 2:
        figures["speedup"], figures["speedup_interval"] = paired_ratio(*rates)
        if draft_tokens:
            figures["verdict"] = verdict_on(figures["speedup"], figures["speedup_interval"])
    return ServerReport(
        batch_size=concurrency,
        draft_tokens=draft_tokens,
        accepted_length=ratio(acceptance.samples),
        accepted_length_interval=length_interval(acceptance.samples, longest_draft),
        counted_by=acceptance.counted_by,
        prompts=prompts,
        tokens=sum(tally.tokens for tally in acceptance.tallies) + prompts,
        rounds=rounds.total,
        notes=notes,
        **figures,
    )


def exceeds_accepted_length(report: ServerReport) -> bool:
    """Whether a round came out faster than the baseline's plain step, though it does more."""
    if not (report.speedup and report.draft_tokens):
        return False
    most = report.accepted_length
    if report.counted_by == "counters":
        # These rounds are of other responses than the timed ones.
        most = report.accepted_length_interval[1]
    return report.speedup > most * _TIMING_SLACK


def without_speedup(report: ServerReport) -> ServerReport:
    """Remove a speed-up that ``exceeds_accepted_length``, and the baseline's times."""
    note = (
        f"With {report.batch_size} at a time the server was {report.speedup:.2f} times as fast as "
        f"the baseline, which an accepted length of {report.accepted_length:.2f} cannot explain, "
        "so no speed-up is given. Something else slowed the baseline: give both servers the same "
        "flags and the same kind of device, and keep other work off it."
    )
    notes = [*report.notes, note]
    plain = ("plain_tokens_per_s", "plain_tokens_per_s_interval", "plain_latency")
    spoiled: dict[str, Any] = dict.fromkeys(("speedup", "speedup_interval", "verdict", *plain))
    return replace(report, notes=notes, **spoiled)


def _by_images(acceptance: Acceptance, longest_draft: int) -> dict[str, dict[str, Any]]:
    parts = {"with images": acceptance.part(True), "without images": acceptance.part(False)}
    return {
        name: {
            "prompts": len(part.requests),
            "accepted_length": ratio(part.samples),
            "accepted_length_interval": length_interval(part.samples, longest_draft),
        }
        for name, part in parts.items()
        if part.tallies and part.rounds.total
    }


def verdict_on(speedup: float, speedup_interval: Sequence[float]) -> Verdict:
    low, high = speedup_interval
    if speedup >= WORTHWHILE_SPEEDUP and low > 1:
        return "pays"
    # A few conversations give a very wide interval, which must not hide a slow-down.
    return "does not pay" if speedup <= 1 or high < WORTHWHILE_SPEEDUP else "unclear"


def throughput_samples(halves: Sequence[Timed], concurrency: int) -> Samples:
    """Each conversation's tokens, and its share of the server's time.

    While ``concurrency`` requests are always under way, each has that share of every second. So the
    ratio of the sums is the server's tokens per second.
    """
    conversations = [request.prompt.conversation for half in halves for request in half.requests]
    replies = [reply for half in halves for reply in half.replies]
    return grouped(conversations, ((each.tokens, each.seconds / concurrency) for each in replies))


def latency(halves: Sequence[Timed]) -> dict[str, Percentiles]:
    """The time to the first token, for each later token, and for the whole request."""
    conversations = [request.prompt.conversation for half in halves for request in half.requests]
    replies = [reply for half in halves for reply in half.replies]
    keys = np.array(conversations)
    first = np.array([reply.first_token_s for reply in replies])
    whole = np.array([reply.seconds for reply in replies])
    later_tokens = np.array([reply.tokens - 1 for reply in replies])
    figures = {"time_to_first_token_s": percentiles(keys, first)}
    has_later = later_tokens > 0
    if has_later.any():
        per_token = (whole - first)[has_later] / later_tokens[has_later]
        figures["time_per_output_token_s"] = percentiles(keys[has_later], per_token)
    return figures | {"request_s": percentiles(keys, whole)}


def percentiles(conversations: np.ndarray, seconds: np.ndarray) -> Percentiles:
    """Return the median and the tail, with intervals from resampling whole conversations."""
    _, groups = np.unique(conversations, return_inverse=True)
    if not groups.any():
        groups = np.arange(len(seconds))  # One conversation has only its requests to resample.
    count = groups.max() + 1
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES)
    order = seconds.argsort()
    # [resamples, requests]: how many of each resample's requests are no slower than this one.
    ranks = draws[:, groups[order]].cumsum(1)
    resampled = [seconds[order][(ranks >= share * ranks[:, -1:]).argmax(1)] for share in _SHARES]
    median, tail = np.quantile(seconds, _SHARES, method="inverted_cdf").tolist()
    median_interval, tail_interval = np.quantile(resampled, [0.025, 0.975], axis=1).T.tolist()
    return Percentiles(
        median=median, median_interval=median_interval, p95=tail, p95_interval=tail_interval
    )
