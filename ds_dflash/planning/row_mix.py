"""How a run's rows divide into packed rows and chains, and what the chains make a target keep."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ds_dflash.data.prepare import Prepared
from ds_dflash.data.rows.pieces import ChainLayout
from ds_dflash.distributed.routing import count_tasks

SIMULATED_ROWS = 8192
"""The size of the sample on which the schedule is run."""


@dataclass(frozen=True)
class RowMix:
    """A sample of the training rows, and the maxima over all chains, held-out ones included."""

    packed: float = 1
    chains: Sequence[ChainLayout] = ()
    """The sample has these chains for every ``packed`` packed rows."""
    long_conversations: int = 0
    """How many conversations are in chains, in all the data."""
    longest: int = 0
    """The tokens in the longest segment of any chain. It is 0 without chains."""
    sure_longest: int = 0
    """The same, if no response that is yet to be written is longer than the mean."""
    kept_passes: int = 0
    """The most payloads of passes that the last stage keeps at once."""
    chain_tasks: int = 0
    """The most tasks that a chain takes."""
    branch_points: int = 0
    """The most positions at which the target keeps a state to come back to."""

    @classmethod
    def of(
        cls,
        packed: float,
        chains: Sequence[ChainLayout],
        others: Sequence[ChainLayout],
        long_conversations: int,
    ) -> "RowMix":
        """The mix of these training rows. The ``others`` count only for the maxima."""
        every = [*chains, *others]
        if not every:
            return cls()
        longest = max(each.chain.longest for each in every)
        return cls(
            packed=packed,
            chains=chains,
            long_conversations=long_conversations,
            longest=longest,
            sure_longest=longest,
            kept_passes=max(map(_most_kept_passes, every)),
            chain_tasks=max(count_tasks(each.last_passes) for each in every),
            branch_points=max(each.chain.most_kept_states for each in every),
        )

    @classmethod
    def counted(cls, prepared: Prepared) -> "RowMix":
        train = prepared.train
        conversations = prepared.stats.long_conversations
        return cls.of(train.packed, train.chains, prepared.eval.chains, conversations)

    @classmethod
    def joined(cls, mixes: Sequence["RowMix"], rows: Sequence[float]) -> "RowMix":
        """The mix of several sources, which give so many training ``rows``."""
        packed = 0.0
        chains: list[ChainLayout] = []
        for mix, count in zip(mixes, rows, strict=True):
            sample = mix.resampled(SIMULATED_ROWS * count / sum(rows))
            packed += sample.packed
            chains += sample.chains
        return cls(
            packed=packed,
            chains=chains,
            long_conversations=sum(mix.long_conversations for mix in mixes),
            longest=max(mix.longest for mix in mixes),
            sure_longest=max(mix.sure_longest for mix in mixes),
            kept_passes=max(mix.kept_passes for mix in mixes),
            chain_tasks=max(mix.chain_tasks for mix in mixes),
            branch_points=max(mix.branch_points for mix in mixes),
        )

    @property
    def rows(self) -> float:
        """The rows in the sample."""
        return self.packed + sum(map(len, self.chains))

    @property
    def passes_per_row(self) -> float:
        """How many passes the target makes for a row of the drafter, on average."""
        return (self.packed + sum(each.chain.passes for each in self.chains)) / self.rows

    def resampled(self, rows: float) -> "RowMix":
        """The same mix in a sample of about so many rows."""
        scale = rows / self.rows
        count = round(len(self.chains) * scale)
        indices = (int((number + 0.5) * len(self.chains) / count) for number in range(count))
        chains = [self.chains[index] for index in indices]
        return replace(self, packed=self.packed * scale, chains=chains)


def _most_kept_passes(layout: ChainLayout) -> int:
    """The peak of ``ChainStates``, which comes just before some row is put together."""
    kept = sorted(layout.last_rows)
    last_rows = sorted(layout.last_rows.values())
    return max(
        bisect_right(kept, last_pass) - bisect_left(last_rows, row)
        for row, last_pass in enumerate(layout.last_passes)
    )
