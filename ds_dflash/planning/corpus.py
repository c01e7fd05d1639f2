"""Conversations that are known only by their mean sizes, and the rows that they will make."""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist, fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ds_dflash.config.data import DataConfig
from ds_dflash.data.rows.chains import Branch, Chain
from ds_dflash.data.rows.packing import pack, room_in_row
from ds_dflash.data.rows.pieces import ChainLayout
from ds_dflash.data.rows.window import WindowRule, count_anchors_from
from ds_dflash.planning.row_mix import RowMix
from ds_dflash.planning.throughput import DecodingSpeed

_LENGTH_QUANTILES = np.exp([0.7 * NormalDist().inv_cdf((i + 0.5) / 256) for i in range(256)])
"""Equally likely multiples of a median length: log-normal, as in the benchmark of generation."""


@dataclass(frozen=True)
class Corpus:
    """A set of conversations, by their mean sizes. Tokens are summed over all turns."""

    conversations: int
    prompt_tokens: float
    response_tokens: float
    max_response_tokens: float
    turns: float = 1.0
    """The responses in a conversation."""
    repeats: float = 1.0
    """Times that a token occurs in an epoch, through its source's weight or the chat template."""
    answered: bool = False
    """Whether the responses exist. If not, the target has yet to write them."""
    synthetic: bool = False
    """Whether the target writes the prompts too, or has written them."""
    user_tokens: float = 0
    """The part of ``prompt_tokens`` that is the user's own words, if that is known."""
    longest_prompt: int = 0
    """The prompt tokens of the conversation that has most, if that is known."""
    mix: RowMix | None = None
    """Its rows, if they have been prepared."""
    images: float = 0
    """Those in a conversation. Their tokens are among ``prompt_tokens``."""

    @classmethod
    def joined(cls, corpora: Sequence["Corpus"]) -> "Corpus":
        """One corpus of their mean sizes, which is yet to be answered."""
        counts = [corpus.conversations for corpus in corpora]
        return cls(
            conversations=sum(counts),
            prompt_tokens=fmean([corpus.prompt_tokens for corpus in corpora], counts),
            response_tokens=fmean([corpus.response_tokens for corpus in corpora], counts),
            max_response_tokens=max(corpus.max_response_tokens for corpus in corpora),
            turns=fmean([corpus.turns for corpus in corpora], counts),
            repeats=fmean([corpus.repeats for corpus in corpora], counts),
            user_tokens=fmean([each.user_tokens or each.prompt_tokens for each in corpora], counts),
            longest_prompt=max(corpus.longest_prompt for corpus in corpora),
            images=fmean([corpus.images for corpus in corpora], counts),
        )

    def writing_seconds(self, speed: DecodingSpeed, conversations: float) -> float:
        """The time that one engine takes to answer so many of them."""
        return speed.seconds(conversations, self.response_lengths.tolist())

    @cached_property
    def response_lengths(self) -> NDArray[np.float64]:
        """Equally likely lengths, ascending, whose mean is ``response_tokens``."""
        longest = self.max_response_tokens
        medians = self.response_tokens * np.geomspace(0.5, 10, 3000)
        index = bisect(
            medians, self.response_tokens, key=lambda median: lengths_around(median, longest).mean()
        )
        return lengths_around(medians[min(index, len(medians) - 1)], longest)

    @property
    def mean_context(self) -> float:
        """The tokens before one that is being decoded. A long response is under way for longer."""
        lengths = self.response_lengths
        return self.prompt_tokens + float(np.square(lengths).mean() / (2 * lengths.mean()))

    def tokens(self, segment_tokens: int) -> float:
        """The tokens in an epoch, if a conversation is cut at ``segment_tokens``."""
        each = min(self.prompt_tokens + self.response_tokens, segment_tokens)
        return self.conversations * self.repeats * each

    def has_chains(self, data: DataConfig) -> bool:
        """Whether any conversation is likely to take several rows."""
        if self.mix:
            return self.mix.longest > 0
        limit = data.segment_tokens
        segments = [*self.sample_segments(limit), self.with_longest_prompt(limit)]
        return any(segment.length > data.row_tokens for segment in segments)

    def sample_segments(self, segment_tokens: int) -> list[Branch]:
        """Equally likely conversations, and no more than the corpus has."""
        lengths = self.response_lengths
        count = min(self.conversations, len(lengths))
        lengths = lengths[((np.arange(count) + 0.5) * len(lengths) / count).astype(int)]
        # The sum of several responses varies less than one does.
        lengths = self.response_tokens + (lengths - self.response_tokens) / self.turns**0.5
        return [self._segment(self.prompt_tokens, each, segment_tokens) for each in lengths]

    def with_longest_prompt(self, segment_tokens: int) -> Branch:
        """The conversation with the longest prompt, if its responses have the mean length."""
        prompt = max(self.longest_prompt, self.prompt_tokens)
        return self._segment(prompt, self.response_tokens, segment_tokens)

    def _segment(self, prompt: float, response: float, segment_tokens: int) -> Branch:
        """A conversation of equal turns, each with at least one anchor."""
        turns = max(round(self.turns), 1)
        reply = max(response / turns, 2)
        turn = min(prompt / turns, segment_tokens - 2) + reply
        length = min(round(turns * turn), segment_tokens)
        stops = turn * np.arange(1, turns + 1)
        replies = [(int(stop - reply), min(round(stop), length)) for stop in stops]
        return Branch(0, length, [(start, stop) for start, stop in replies if stop - start > 1])


class RowLayout(NamedTuple):
    """How conversations lie in a row, which decides the cost of attention.

    It has nothing to do with a record's layout. Both fields are [tokens].
    """

    positions: NDArray[np.int64]
    """Each token's position in its own conversation."""
    supervised: NDArray[np.bool_]


def lengths_around(median: float, longest: float) -> NDArray[np.float64]:
    """Equally likely lengths around ``median``, cut at ``longest``."""
    return np.minimum(median * _LENGTH_QUANTILES, longest)


def expected_window(corpora: Sequence[Corpus], data: DataConfig, rule: WindowRule) -> int | None:
    """The window that ``rule`` is likely to choose, or None if the drafter keeps its own."""

    def anchors_from(depths: NDArray[np.int64]) -> NDArray[np.float64]:
        counts = np.zeros(len(depths))
        for corpus in corpora:
            segments = corpus.sample_segments(data.segment_tokens)
            anchors = count_anchors_from(segments, depths)
            counts += anchors * corpus.conversations * corpus.repeats / len(segments)
        return counts

    has_chains = any(corpus.has_chains(data) for corpus in corpora)
    return rule.choose_by(anchors_from, data.row_tokens, has_chains)


def expected_mix(corpus: Corpus, data: DataConfig, window: int, block_size: int) -> RowMix:
    """Pack a sample of the corpus's lengths as the real conversations will be packed."""
    if corpus.mix:
        return corpus.mix
    if not corpus.has_chains(data):
        return RowMix()
    row_tokens = data.row_tokens
    segments = corpus.sample_segments(data.segment_tokens)
    lengths = np.array([segment.length for segment in segments])
    packed = 0
    chains = []
    for row in pack(room_in_row(lengths, row_tokens), row_tokens):
        if lengths[row].max() > row_tokens:
            chain = Chain([segments[index] for index in row], row_tokens)
            chains.append(ChainLayout(chain, window, block_size))
        else:
            packed += 1
    sure = corpus.with_longest_prompt(data.segment_tokens)
    is_long = sure.length > row_tokens
    others = [ChainLayout(Chain([sure], row_tokens), window, block_size)] if is_long else []
    conversations = max(round(corpus.conversations * (lengths > row_tokens).mean()), 1)
    mix = RowMix.of(packed, chains, others, conversations)
    return replace(mix, sure_longest=sure.length if is_long else 0)


def draw_layout(corpora: Sequence[Corpus], data: DataConfig, window: int, number: int) -> RowLayout:
    """Fill a row with conversations of the corpora's lengths, seeded by its ``number``."""
    row_tokens = data.row_tokens
    rng = np.random.default_rng([0, number])
    cumulative = np.cumsum([corpus.conversations * corpus.repeats for corpus in corpora])
    positions = np.zeros(row_tokens, np.int64)
    supervised = np.zeros(row_tokens, np.bool_)
    start = 0
    while start < row_tokens:
        corpus = corpora[np.searchsorted(cumulative, rng.random() * cumulative[-1])]
        prompt = min(round(corpus.prompt_tokens), data.segment_tokens - 2)
        response = max(round(rng.choice(corpus.response_lengths)), 2)
        if min(prompt + response, data.segment_tokens) > row_tokens:
            # The drafter gets only the window before a long conversation's reply.
            prompt = min(prompt, window)
        stop = min(start + prompt + response, row_tokens)
        positions[start:stop] = np.arange(stop - start)
        supervised[start + prompt : stop] = True
        start = stop
    return RowLayout(positions, supervised)
