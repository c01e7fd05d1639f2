"""The sizes of a run's data, as counted in its rows or as expected of corpora."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import NamedTuple

from ds_dflash.config.data import DataConfig
from ds_dflash.config.schema import RunConfig
from ds_dflash.data.prepare import Prepared
from ds_dflash.data.real_prompts import held_out_count
from ds_dflash.data.rows.window import WindowRule
from ds_dflash.generation.engine_settings import context_tokens
from ds_dflash.planning.corpus import (
    Corpus,
    RowLayout,
    draw_layout,
    expected_mix,
    expected_window,
)
from ds_dflash.planning.image_stats import ImageStats
from ds_dflash.planning.row_mix import RowMix
from ds_dflash.target.model import Target

_SAMPLE_ROWS = 16


@dataclass(frozen=True)
class DataStats:
    """All that planning and the choice of defaults know of the data."""

    counted: bool
    """Whether these are the counts of prepared rows, and not estimates."""
    conversations: int
    skipped: int
    tokens: int
    response_tokens: int
    rows: int
    """The training rows: one epoch."""
    train_response_tokens: int
    """The response tokens in those rows."""
    eval_requests: int
    """About how many requests the held-out conversations have."""
    eval_rows: int
    corpora: Sequence[Corpus]
    """The training sources, and then any ``data.eval``."""
    sample_layouts: Sequence[RowLayout]
    """The layouts of a few rows, to time or estimate attention with."""
    uses_token: Callable[[int], bool]
    """Whether a token is known to occur."""
    sources: Sequence[str] = ()
    """How each source was read, in words."""
    notes: Sequence[str] = ()
    assumptions: Sequence[str] = ()
    """A sentence for the user on each size that had to be assumed."""
    auto_window: int | None = None
    """The drafter's window, if the data decides it. It is provisional unless ``counted``."""
    mix: RowMix = field(default_factory=RowMix)
    unwritten: int = 0
    """The prompts that the target has yet to write. ``corpora`` counts them too."""
    tries: Corpus | None = None
    """What it decodes to write them."""
    images: ImageStats | None = None

    def images_per_row(self, row_tokens: int) -> float:
        """How many images the target encodes for each row of the drafter."""
        weights = [corpus.conversations * corpus.repeats for corpus in self.corpora]
        images = fmean([corpus.images for corpus in self.corpora], weights)
        tokens = [corpus.prompt_tokens + corpus.response_tokens for corpus in self.corpora]
        return images / fmean(tokens, weights) * row_tokens * self.mix.passes_per_row

    @property
    def unanswered(self) -> list[Corpus]:
        """The corpora whose responses are yet to be written."""
        return [corpus for corpus in self.corpora if not corpus.answered]

    @property
    def decoded(self) -> Corpus:
        """The conversations for which decoding is timed: the most that are written in one go."""
        return max(self.unanswered, key=lambda each: each.conversations, default=self.corpora[0])


class LengthLimit(NamedTuple):
    """The longest conversation that can be both written and trained on."""

    tokens: int
    name: str
    """What sets it, in words."""
    remedy: str

    @classmethod
    def of(cls, config: RunConfig, data: DataConfig, target: Target) -> "LengthLimit":
        """``data`` is the config's resolved section."""
        tokens = min(context_tokens(config, target), data.segment_tokens)
        if tokens == target.max_context_tokens(served=bool(config.generate.endpoint)):
            return cls(tokens, "the target's context", "Use shorter prompts")
        if tokens == config.generate.context_tokens:
            return cls(tokens, "generate.context_tokens", "Raise that key, or remove it")
        if tokens == config.data.context_tokens:
            return cls(tokens, "data.context_tokens", "Raise that key, or remove it")
        remedy = "Raise that key, or give every drafter layer a window"
        return cls(tokens, "data.row_tokens", remedy)

    def describe_overflow(self) -> str:
        """The end of a sentence about a prompt."""
        limit = f"{self.name} ({self.tokens:,} tokens)"
        return f"leaves no room for a response in {limit}. {self.remedy}."


def counted_stats(prepared: Prepared, max_new_tokens: int) -> DataStats:
    """The exact sizes of data that has been packed into rows."""
    stats = prepared.stats
    response = stats.supervised_tokens / stats.segments
    # Where segments share their start, its tokens count once.
    prompt = max(stats.tokens / stats.segments - response, 0)
    requests = stats.requests or stats.segments
    turns = max(requests / stats.segments, 1)
    longest = max(turns * max_new_tokens, response)
    corpus = Corpus(stats.segments, prompt, response, longest, turns, answered=True)
    images = ImageStats.counted(prepared.images) if prepared.images else None
    if images:
        corpus = replace(corpus, images=count_shown(prepared, images) / stats.segments)
    # Packed rows come in random order, but the chains' rows are all after them.
    stride = max(stats.rows // _SAMPLE_ROWS, 1) if prepared.train.chains else 1
    rows = [prepared.train[index] for index in range(0, stats.rows, stride)[:_SAMPLE_ROWS]]
    return DataStats(
        counted=True,
        conversations=stats.conversations,
        skipped=stats.skipped,
        tokens=stats.tokens,
        response_tokens=stats.supervised_tokens,
        rows=stats.rows,
        train_response_tokens=stats.train_supervised_tokens,
        eval_requests=round(stats.eval_conversations * requests / stats.conversations),
        eval_rows=stats.eval_rows,
        corpora=[corpus],
        sample_layouts=[RowLayout(row.positions, row.supervised) for row in rows],
        uses_token=prepared.uses_token,
        sources=describe_sources(prepared),
        notes=prepared.notes,
        auto_window=prepared.auto_window,
        mix=RowMix.counted(prepared),
        images=images,
    )


def count_shown(prepared: Prepared, images: ImageStats) -> float:
    """About how often images occur in all conversations, of which several may have the same."""
    stats = prepared.stats
    return stats.tokens * stats.train_image_tokens / stats.train_tokens / images.mean_tokens


def expected_stats(
    data: DataConfig,
    train: Sequence[Corpus],
    held_out: Corpus | None = None,
    rule: WindowRule = WindowRule(),  # noqa: B008 (it is frozen)
) -> DataStats:
    """Estimate the sizes that packing these conversations into rows will give."""
    corpora = [*train, held_out] if held_out else list(train)
    auto_window = expected_window(corpora, data, rule)
    window = auto_window or rule.window or data.row_tokens
    mixes = [expected_mix(corpus, data, window, rule.block_size) for corpus in corpora]
    # The tokens in the drafter's rows. A chain's repeat a window, and leave out long prompts.
    in_rows = [
        corpus.tokens(data.segment_tokens) / mix.passes_per_row
        for corpus, mix in zip(corpora, mixes, strict=True)
    ]
    eval_tokens = in_rows.pop() if held_out else _held_out_tokens(train, in_rows, data.eval_share)
    mix = RowMix.joined(mixes, [*in_rows, 0] if held_out else in_rows)
    eval_tokens = min(eval_tokens, data.max_eval_rows * data.row_tokens / mix.passes_per_row)
    train_tokens = sum(in_rows) if held_out else sum(in_rows) - eval_tokens
    rows = math.ceil(train_tokens / data.row_tokens)
    conversations = sum(corpus.conversations for corpus in corpora)
    requests = sum(corpus.conversations * corpus.turns for corpus in corpora)
    response_tokens = sum(corpus.conversations * corpus.response_tokens for corpus in corpora)
    prompt_tokens = sum(corpus.conversations * corpus.prompt_tokens for corpus in corpora)
    tokens = response_tokens + prompt_tokens
    sample = range(min(rows, _SAMPLE_ROWS))
    return DataStats(
        counted=False,
        conversations=conversations,
        skipped=0,
        tokens=round(tokens),
        response_tokens=round(response_tokens),
        rows=rows,
        train_response_tokens=round(train_tokens * mix.passes_per_row * response_tokens / tokens),
        eval_requests=math.ceil(eval_tokens * mix.passes_per_row * requests / tokens),
        eval_rows=math.ceil(eval_tokens / data.row_tokens),
        corpora=corpora,
        sample_layouts=[draw_layout(train, data, window, number) for number in sample],
        uses_token=lambda token: False,
        auto_window=auto_window,
        mix=mix,
    )


def _held_out_tokens(train: Sequence[Corpus], tokens: Sequence[float], eval_share: float) -> float:
    """Of corpora with so many ``tokens``. Beside synthetic prompts, only real ones are held out."""
    real = [index for index, corpus in enumerate(train) if not corpus.synthetic]
    if len(real) in (0, len(train)):
        return eval_share * sum(tokens)
    conversations = sum(train[index].conversations for index in real)
    share = held_out_count(conversations, eval_share) / conversations
    return share * sum(tokens[index] for index in real)


def describe_sources(prepared: Prepared) -> list[str]:
    """How each source was read, in words."""
    return [report.describe(name) for name, report in prepared.read_reports]
