"""The settings with which ``init --for cpu`` keeps a trial run short."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress

from ds_dflash.config.schema import RunConfig
from ds_dflash.errors import UserError
from ds_dflash.planning.data_stats import DataStats
from ds_dflash.planning.encoder_cost import EncoderCost
from ds_dflash.scaffold.config_file import Suggestion
from ds_dflash.scaffold.input_data import InputData

_ROW_TOKENS = 256
_CONTEXT_TOKENS = 4096
"""Longer conversations are cut here, or at the first doubling that keeps most answers."""
_NEW_TOKENS = 64
_MIN_STEPS = 10
_MAX_STEPS = 100
_TARGET_TOKENS = _MAX_STEPS * 1024
"""If a row takes the target more than 1,024 tokens, the run gets fewer steps and no more time."""
_MIN_ANCHORS = 32
_MAX_ANCHORS = 128
_TOKENS_PER_ANCHOR = 16
_MAX_IMAGE_FLOPS = 5e11
"""Images that take the vision encoder more get a warning that a CPU is slow."""

SHORT_RESPONSES = Suggestion(
    "generate.max_new_tokens", _NEW_TOKENS, "short responses keep the run short"
)


def row_for_images(stats: DataStats) -> int | None:
    """A row that holds a usual conversation with the largest image, as Gemma's must be in one."""
    if stats.images is None:
        return None
    images = stats.images
    extra = images.most_tokens - images.mean_tokens
    tokens = max(
        max(each.longest_prompt, each.prompt_tokens + extra, images.most_tokens)
        + each.response_tokens
        for each in stats.corpora
    )
    return min(max(2 ** math.ceil(math.log2(tokens)), _ROW_TOKENS), _CONTEXT_TOKENS)


def slow_encoder_notes(encoder: EncoderCost) -> list[str]:
    flops = encoder.weight_flops + encoder.attention_flops
    if flops <= _MAX_IMAGE_FLOPS:
        return []
    return [
        f"An image takes the vision encoder about {flops / 1e12:.1f} TFLOP, which is slow on a "
        "CPU. For a trial, make the images smaller with target.image_args; see docs/images.md."
    ]


def suggest_settings(asked: RunConfig, image_row_tokens: int | None) -> Iterator[Suggestion]:
    row_tokens = asked.data.row_tokens
    # With a window of the user's, or none, a small row might cut conversations.
    has_auto_window = asked.drafter.sliding_window == "auto" and not asked.drafter.sliding_layers
    if has_auto_window and "row_tokens" not in asked.data.model_fields_set:
        row_tokens = _ROW_TOKENS
        comment = "small rows make quick steps; a longer conversation takes several"
        if image_row_tokens:
            row_tokens = image_row_tokens
            comment = "holds a prompt with its images, and the response"
        yield Suggestion("data.row_tokens", row_tokens, comment)
    anchors = min(max(row_tokens // _TOKENS_PER_ANCHOR, _MIN_ANCHORS), _MAX_ANCHORS)
    yield Suggestion(
        "data.anchors_per_row", anchors, "drafts trained on in a row; each adds to a step's time"
    )
    yield Suggestion(
        "data.eval_share", 0.1, "enough held-out prompts to measure on, even from a small file"
    )
    yield Suggestion(
        "loss.ce", 1, "without `kl`, it spares the CPU the target's later layers and head"
    )
    yield Suggestion("train.precision", "fp32", "most CPUs are slow in bf16")
    yield Suggestion(
        "compile.backend",
        "none",
        "compiling needs a C++ compiler, and takes longer than it saves here",
    )
    yield SHORT_RESPONSES
    yield Suggestion("generate.batch_size", 64, "responses at a time; lower it if memory runs out")


def suggest_time_limits(configured: Callable[..., RunConfig], data: InputData) -> list[Suggestion]:
    """The limits that keep a trial short. ``configured`` gives the config with more suggestions."""
    config = configured()
    mix = data.stats(config).mix
    suggestions: list[Suggestion] = []
    tokens = _CONTEXT_TOKENS
    while config.data.context_tokens is None and tokens < mix.sure_longest and not suggestions:
        comment = f"a CPU is slow further in; without this line, up to {mix.longest:,} are trained"
        cut = Suggestion("data.context_tokens", tokens, comment)
        # The uncut data has passed, so a refusal means that this cut loses too many answers.
        with suppress(UserError):
            mix = data.stats(configured(cut)).mix
            suggestions.append(cut)
        tokens *= 2
    if config.train.epochs is None:
        steps = int(_TARGET_TOKENS / (config.data.row_tokens * mix.passes_per_row))
        steps = min(max(steps, _MIN_STEPS), _MAX_STEPS)
        comment = "a first try; more steps and prompts give a better drafter"
        suggestions.append(Suggestion("train.max_steps", steps, comment))
    return suggestions
