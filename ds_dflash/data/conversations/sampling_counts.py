"""Counting how the requests in some sources ask to be sampled, without reading all of them."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from ds_dflash.config.data import DataConfig, Source
from ds_dflash.data.conversations.fields import Fields
from ds_dflash.data.conversations.layouts import find_layout
from ds_dflash.data.conversations.read import SourceReader
from ds_dflash.data.conversations.sampling import read_sampling
from ds_dflash.data.files.records import RecordError
from ds_dflash.data.files.sources import resolve
from ds_dflash.errors import UserError

MAX_RECORDS = 5000
"""The most records that are read of one source."""
_MAX_FILES = 50

Items = tuple[tuple[str, float], ...]
"""The sorted items of what a request states."""


@dataclass
class SamplingCounts:
    """What the requests that were read state."""

    requests: Counter[Items] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    """The place and the problem of each request that is not counted, for a bad value."""


def count_samplings(sources: Sequence[Source], data: DataConfig) -> SamplingCounts:
    """Count the first records of each source's files.

    A source in which no record states a sampling is taken for a data set, and not for a log, so it
    is left out. In any other, such a record is a request that leaves the choice to the server.
    """
    counts = SamplingCounts()
    for source in sources:
        requests = Counter[Items]()
        # Whatever needs the data reports why it cannot be read, and `plan` works without it.
        with suppress(UserError):
            for fields in _first_records(source, data):
                stated, fault = read_sampling(fields)
                if fault:
                    counts.faults.append(f"{fields.location}: {fault}")
                else:
                    requests[tuple(sorted(stated.items()))] += 1
        if any(requests):
            counts.requests += requests
    return counts


def _first_records(source: Source, data: DataConfig) -> Iterator[Fields]:
    """Yield the records that hold a prompt, from files that are spread over the whole source."""
    columns = data.columns_of(source)
    parts = resolve(source.path)
    parts = parts[:: math.ceil(len(parts) / _MAX_FILES)]
    for part in parts:
        records = SourceReader([part], data, columns).all_records()
        for location, record in islice(records, MAX_RECORDS // len(parts)):
            if not isinstance(record, dict):
                continue
            with suppress(RecordError):
                fields = Fields(record, location, columns, prompts_only=True)
                if find_layout(fields):
                    yield fields
