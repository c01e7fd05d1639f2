"""Data of which only the sizes are known, as rows of random tokens on which real work can be timed."""

import math
from bisect import bisect
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from ds_dflash.config.schema import RunConfig
from ds_dflash.data.prepare import Prepared
from ds_dflash.data.rows.build import Stats
from ds_dflash.data.rows.row import Row
from ds_dflash.data.rows.store import Rows

_SPREAD = np.exp([0.7 * NormalDist().inv_cdf((index + 0.5) / 256) for index in range(256)])
"""Equally likely multiples of a median length: log-normal, as in the benchmark of generation."""


def spread_lengths(median: float, longest: float) -> NDArray[np.float64]:
    return np.minimum(median * _SPREAD, longest)


@dataclass(frozen=True)
class Corpus:
    """Conversations, by their mean sizes. The tokens are those of all turns together."""

    conversations: int
    prompt_tokens: float
    response_tokens: float
    most_response_tokens: float
    turns: float = 1.0
    repeats: float = 1.0
    """Times that a token occurs in an epoch, for the source's weight and for a template that rewrites its history."""
    answered: bool = False

    @cached_property
    def responses(self) -> NDArray[np.float64]:
        """Equally likely lengths, ascending, with the mean ``response_tokens``."""
        medians = self.response_tokens * np.geomspace(0.5, 10, 3000)
        longest = self.most_response_tokens
        found = bisect(
            medians, self.response_tokens, key=lambda median: spread_lengths(median, longest).mean()
        )
        return spread_lengths(medians[min(found, len(medians) - 1)], longest)

    def tokens(self, row_tokens: int) -> float:
        """In an epoch. A conversation is cut at the end of a row."""
        return (
            self.conversations
            * self.repeats
            * min(self.prompt_tokens + self.response_tokens, row_tokens)
        )


class RandomRows(Rows):
    """Each is made from its number when it is asked for."""

    def __init__(
        self, count: int, corpora: Sequence[Corpus], row_tokens: int, vocab_size: int, seed: int
    ) -> None:
        self._count, self._corpora, self._seed = count, corpora, seed
        self._row_tokens, self._vocab_size = row_tokens, vocab_size

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Row:
        rng, size = np.random.default_rng([self._seed, range(self._count)[index]]), self._row_tokens
        shares = np.cumsum([corpus.conversations * corpus.repeats for corpus in self._corpora])
        positions, supervised, start = np.zeros(size, np.int64), np.zeros(size, np.bool_), 0
        while start < size:
            corpus = self._corpora[np.searchsorted(shares, rng.random() * shares[-1])]
            prompt = min(round(corpus.prompt_tokens), size - 2)
            stop = min(start + prompt + max(round(rng.choice(corpus.responses)), 2), size)
            positions[start:stop], supervised[start + prompt : stop], start = (
                np.arange(stop - start),
                True,
                stop,
            )
        return Row(rng.integers(self._vocab_size, size=size), positions, supervised)


@dataclass(frozen=True)
class StandIn(Prepared):
    """Its ``stats`` are expectations, and its ``folder`` holds nothing of it."""

    corpora: Sequence[Corpus] = ()
    """The training sources."""
    eval_corpus: Corpus | None = None
    basis: Sequence[str] = ()
    """Where the sizes come from, in sentences."""

    @classmethod
    def of(
        cls,
        config: RunConfig,
        vocab_size: int,
        corpora: Sequence[Corpus],
        eval_corpus: Corpus | None = None,
        used: Collection[int] = (),
    ) -> "StandIn":
        """``used`` are ids that the real data is known to hold."""
        data, every = config.data, [*corpora, *filter(None, [eval_corpus])]
        tokens = sum(corpus.tokens(data.row_tokens) for corpus in corpora)
        held = eval_corpus.tokens(data.row_tokens) if eval_corpus else data.eval_share * tokens
        held = min(held, data.max_eval_rows * data.row_tokens)
        trained = tokens if eval_corpus else tokens - held
        rows, eval_rows = (math.ceil(each / data.row_tokens) for each in (trained, held))
        conversations = sum(corpus.conversations for corpus in every)
        written = sum(corpus.conversations * corpus.response_tokens for corpus in every)
        read = written + sum(corpus.conversations * corpus.prompt_tokens for corpus in every)
        stats = Stats(
            conversations=conversations,
            skipped=0,
            truncated=0,
            segments=conversations,
            tokens=round(read),
            supervised_tokens=round(written),
            rows=rows,
            train_tokens=round(trained),
            train_supervised_tokens=round(trained * written / read),
            eval_conversations=math.ceil(held * conversations / read),
            eval_rows=eval_rows,
            padding_share=0.0,
            anchors_per_supervised_token=min(
                data.anchors_per_row * read / (data.row_tokens * written), 1.0
            ),
        )
        train = RandomRows(rows, corpora, data.row_tokens, vocab_size, 0)
        evaluation = RandomRows(
            eval_rows, [eval_corpus] if eval_corpus else corpora, data.row_tokens, vocab_size, 1
        )
        bits = np.packbits(np.isin(np.arange(vocab_size), list(used)), bitorder="little").tobytes()
        return cls(
            train,
            evaluation,
            "stand-in",
            stats,
            [],
            config.output_dir,
            bits,
            (),
            corpora,
            eval_corpus,
        )

    @property
    def unanswered(self) -> list[Corpus]:
        return [
            corpus for corpus in (*self.corpora, self.eval_corpus) if corpus and not corpus.answered
        ]
