"""The report on a drafter: the figures of a ``Comparison``, and the notes that qualify them."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from ds_dflash.decoding.sampling import GREEDY, Sampling
from ds_dflash.decoding.scheduler import Request
from ds_dflash.drafter.model import Drafter
from ds_dflash.evaluation.by_depth import figures_by_depth
from ds_dflash.evaluation.comparison import Comparison, accepted_length
from ds_dflash.evaluation.lossless import explain_differences
from ds_dflash.evaluation.paces import NO_DRAFTS, Drafts
from ds_dflash.evaluation.report import Report
from ds_dflash.evaluation.speed import limit_tokens_per_s
from ds_dflash.exports.advice import DraftSampling
from ds_dflash.exports.by_depth import fall_notes

_NEAR_THE_LIMIT = 0.6
"""From this share of the memory-bandwidth limit on, plain decoding counts as fast."""
_STEADY_VARIATION = 0.15
"""If the speed varies by more than this share while it is timed, the report calls it rough."""
NOT_COMPARED = (
    "Sampled responses differ from run to run, so they are not compared: rejection sampling keeps "
    "the target's distribution, not its text. Use --temperature 0 to check the text."
)


def evaluate(
    target: Any,
    drafter: Drafter,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    stop: Collection[int] = (),
    sampling: Sampling = GREEDY,
    seed: int = 0,
) -> Report:
    """Measure a drafter on ``prompts``, with the speed-up for one sequence at a time."""
    comparison = Comparison(target, prompts, max_new_tokens, stop, sampling, seed)
    draft_sampling: DraftSampling = "greedy" if sampling.greedy_drafts else "probabilistic"
    drafted = comparison.decode(drafter, None, draft_sampling)
    return build_report(comparison, drafter, drafted, 1, draft_sampling)


def build_report(
    comparison: Comparison,
    drafter: Drafter,
    drafted: Sequence[Request],
    batch_size: int,
    draft_sampling: DraftSampling = "probabilistic",
) -> Report:
    """Time the drafter at ``batch_size``, and report on ``drafted``, which ``decode`` gave."""
    figures: dict[str, Any] = dict(comparison.figures(drafter, drafted, batch_size, draft_sampling))
    draft_tokens = figures.pop("proposed_tokens")
    del figures["context_limit"]
    by_depth = figures_by_depth(drafted, comparison.conversations_of(drafted), draft_tokens)
    rounds = [each for request in drafted for each in request.rounds]
    acceptance_by_slot = [
        sum(each.accepted > slot for each in rounds) / len(rounds) for slot in range(draft_tokens)
    ]
    lossless, text_notes = compare_texts(comparison, drafted)
    bandwidth_share = _bandwidth_share(comparison)

    case = f"with drafts of {draft_tokens}, {batch_size} at a time"
    notes = list(dict.fromkeys(comparison.notes))
    if figures["recommended_draft_tokens"]:
        notes.append(bandwidth_note(comparison))
    if figures["speedup"] <= 1:
        notes.append(_no_speedup_note(case, figures["accepted_length"], figures["speedup"]))
    drafts = Drafts(draft_tokens, draft_tokens, draft_sampling)
    variation = max(
        comparison.pace(drafter, drafts, batch_size).variation,
        comparison.pace(None, NO_DRAFTS, batch_size).variation,
    )
    if variation > _STEADY_VARIATION:
        notes.append(
            f"The speed-up {case} is rough: the pace changed by {variation:.0%} while it was timed."
        )
    return Report(
        **figures,
        acceptance_by_slot=acceptance_by_slot,
        lossless=lossless,
        prompts=len(drafted),
        tokens=sum(len(request.tokens) for request in drafted),
        rounds=len(rounds),
        notes=notes + fall_notes(by_depth) + text_notes,
        bandwidth_share=bandwidth_share,
        by_category=_by_group(comparison, comparison.categories, drafted),
        by_images=_by_images(comparison, drafted),
        by_depth=by_depth,
    )


def bandwidth_note(comparison: Comparison) -> str:
    """Say whether a speed-up that was measured here should carry over to other engines."""
    share = _bandwidth_share(comparison)
    finding = (
        f"Plain decoding of one sequence ran at {share:.0%} of the limit that this device's "
        "memory bandwidth sets"
    )
    if share >= _NEAR_THE_LIMIT:
        return f"{finding}, so no engine is much faster, and the speed-up should carry over."
    return (
        f"{finding}, so a faster engine may gain less from the drafter. The accepted length "
        "carries over."
    )


def _bandwidth_share(comparison: Comparison) -> float:
    one_sequence = comparison.pace(None, NO_DRAFTS, 1)
    return one_sequence.rounds_per_s / limit_tokens_per_s(comparison.target)


def _by_images(comparison: Comparison, drafted: Sequence[Request]) -> dict[str, dict[str, Any]]:
    if not any(request.image_ids for request in drafted):
        return {}
    names = ["with images" if request.image_ids else "without images" for request in drafted]
    return dict(sorted(_by_group(comparison, names, drafted).items()))


def _by_group(
    comparison: Comparison, names: Sequence[str | None], drafted: Sequence[Request]
) -> dict[str, dict[str, Any]]:
    groups = defaultdict(list)
    for name, response in zip(names, drafted, strict=False):
        if name is not None:
            groups[name].append(response)
    return {
        name: {
            "prompts": len(group),
            "accepted_length": accepted_length(group),
            "accepted_length_interval": comparison.length_interval(group),
        }
        for name, group in groups.items()
        if any(response.rounds for response in group)
    }


def compare_texts(
    comparison: Comparison, drafted: Sequence[Request]
) -> tuple[bool | None, list[str]]:
    """Return ``Report.lossless``, and the notes that explain it."""
    if comparison.is_sampled:
        return None, [NOT_COMPARED]
    different = [
        (speculative.all_tokens, plain.all_tokens)
        for speculative, plain in zip(drafted, comparison.plain, strict=True)
        if speculative.all_tokens != plain.all_tokens
    ]
    if not different:
        return True, []
    return False, [
        explain_differences(comparison.target, different, len(drafted), comparison.vision)
    ]


def _no_speedup_note(case: str, length: float, speedup: float) -> str:
    return (
        f"No speed-up {case}: decoding ran at {speedup:.2f} times the plain speed. On this device "
        f"a round costs {length / speedup:.2f} plain steps, so the accepted length, now "
        f"{length:.2f}, must exceed that."
    )
