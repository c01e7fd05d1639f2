"""The first share of a run's prompts: which they are, and what has been written for them."""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from ds_dflash.generation.job import GenerationJob


class FirstShare:
    """``size`` of the records of these ``jobs``, which are the same on any number of ranks."""

    def __init__(self, jobs: Sequence[GenerationJob], size: int) -> None:
        totals = [job.journal.total for job in jobs]
        self.records = dict(zip(jobs, spread(totals, size), strict=True))
        """For each job, the indices of its records that are in the share."""

    def others(self) -> dict[GenerationJob, list[int]]:
        """For each job, the indices of all its other records."""
        return {
            job: np.delete(np.arange(job.journal.total), records).tolist()
            for job, records in self.records.items()
        }

    def counts(self) -> Counter[str]:
        """The sums of the stored results' counts, and how many have a response as ``answered``."""
        counts = Counter[str]()
        for job, records in self.records.items():
            for result in job.journal.results(records):
                counts.update(result.counts, answered=int(result.output is not None))
        return counts

    def lines(self, stop_ids: Collection[int]) -> Iterator[str]:
        """The stored conversations, as a first drafter is trained on them."""
        for job, records in self.records.items():
            results = job.journal.results(records)
            lines = (job.journal.output_line(result) for result in results if result.output)
            yield from (_with_earlier_answers_as_text(line, stop_ids) for line in lines)


def _with_earlier_answers_as_text(line: str, stop_ids: Collection[int]) -> str:
    """Keep the ids of a chat's last answer alone.

    A chat branches wherever an earlier answer's text is tokenised to other ids than were written,
    and each branch repeats a window. That costs a first drafter more than a few inexact labels do.
    """
    chat = json.loads(line)
    for message in chat["messages"][:-1]:
        ids = message.pop("token_ids", None)
        if ids and ids[-1] not in stop_ids:
            # Only the ids showed that it was cut, and its text would be given a stop token.
            message.setdefault("finish_reason", "length")
    return json.dumps(chat)


def spread(totals: Sequence[int], size: int) -> list[list[int]]:
    """Choose ``size`` records from files of so many ``totals``, and return each file's indices.

    Files are often sorted, so each of ``size`` equal stretches gives one record. It is a random
    one, since a fixed stride could fall in step with kinds of prompts that take turns.
    """
    total = sum(totals)
    assert 0 < size <= total
    edges = np.arange(size + 1) * total // size
    chosen = np.random.default_rng(0).integers(edges[:-1], edges[1:])
    starts = np.cumsum([0, *totals[:-1]])
    return [
        (chosen[(start <= chosen) & (chosen < start + count)] - start).tolist()
        for start, count in zip(starts, totals, strict=True)
    ]
