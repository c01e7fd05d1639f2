"""Sending traffic to a server at a fixed concurrency, to time it and to count its rounds."""

import asyncio
import math
import time
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count, islice, pairwise
from typing import TypeVar

import numpy as np

from ds_dflash.evaluation.intervals import Samples
from ds_dflash.evaluation.server.counters import Page
from ds_dflash.evaluation.server.engines import Reply, Request, Rounds, Server

Outcome = TypeVar("Outcome")

_FEWEST_TIMED = 8
_COUNTED_GROUPS = 16
"""Server-wide counters are read for this many groups of requests, which give the interval."""
_OTHERS_IN_COUNTS = 0.002
_OTHERS_IN_TIMING = 0.01
"""Others' tokens up to these shares of ours, as from a health check, change no figure."""
_PLAIN_SHARE = 0.1


@dataclass(frozen=True)
class Tally:
    """One sample of the accepted length: whole conversations, with their tokens and rounds."""

    requests: list[Request]
    tokens: int
    """Those after each response's first."""
    rounds: Rounds


@dataclass(frozen=True)
class Acceptance:
    """What a server accepted of its drafts."""

    tallies: list[Tally]
    counted_by: str
    """The source of the rounds: "requests" or "counters"."""
    replies: list[Reply] = field(default_factory=list)
    """The responses, in the order of ``requests``."""

    @property
    def requests(self) -> list[Request]:
        return [request for tally in self.tallies for request in tally.requests]

    @property
    def samples(self) -> Samples:
        return np.array([(tally.tokens, tally.rounds.total) for tally in self.tallies], float)

    @property
    def rounds(self) -> Rounds:
        return _summed([tally.rounds for tally in self.tallies])

    def part(self, with_images: bool) -> "Acceptance":
        """That of the requests with images, or of those without. It needs the ``replies``."""

        def belongs(request: Request) -> bool:
            return bool(request.prompt.images) == with_images

        if self.counted_by == "counters":
            tallies = [tally for tally in self.tallies if belongs(tally.requests[0])]
            return Acceptance(tallies, self.counted_by)
        pairs = zip(self.requests, self.replies, strict=True)
        replies = [reply for request, reply in pairs if belongs(request)]
        return _by_conversation(list(filter(belongs, self.requests)), replies)


@dataclass(frozen=True)
class Timed:
    """The streamed responses to some requests, each of which had a full batch beside it."""

    requests: list[Request]
    replies: list[Reply]
    other_tokens: int
    """What the server wrote for others meanwhile, if that was enough to spoil the times."""
    client_share: float
    """For how much of the time this process was busy."""
    counted: list[Tally]
    """What the server-wide counters gained while the batch was full, if they were read."""


def timed_halves(requests: Sequence[Request], concurrency: int) -> list[list[Request]]:
    """Split the requests in two. They are repeated until each half fills the batch."""
    total = max(len(requests), 2 * concurrency, _FEWEST_TIMED)
    repeated = list(islice(_cycled(requests), total))
    return [repeated[: total // 2], repeated[total // 2 :]]


async def time_requests(
    server: Server, requests: list[Request], concurrency: int, parts: int = 1
) -> Timed:
    """Stream the requests, with others before and after them that keep the batch full.

    Server-wide counters are read for this many ``parts``. Each reading slows the server a little.
    """
    fillers = _cycled(requests)
    # These warm the server up. Their lengths differ, so that later requests do not start together.
    lead_in = [
        replace(filler, max_tokens=max(filler.max_tokens * (index + 1) // concurrency, 2))
        for index, filler in enumerate(islice(fillers, concurrency))
    ]
    if concurrency > 1:
        # If the server queues requests, a measured one must not wait behind those short ones.
        lead_in += islice(fillers, concurrency)
    queue = enumerate(chain(lead_in, requests, fillers), -len(lead_in))
    replies: dict[int, Reply] = {}
    lengths: list[int] = []
    readings: list[asyncio.Task[Page]] = []

    starts = range(0, len(requests), math.ceil(len(requests) / parts))
    in_order = asyncio.Lock()

    async def read_in_order() -> Page:
        async with in_order:
            return await server.counters.read()

    def read_counters() -> None:
        if server.has_drafter and server.counts_only_in_total and concurrency > 1:
            readings.append(group.create_task(read_in_order()))

    async def keep_one_under_way() -> None:
        while len(replies) < len(requests):
            index, request = next(queue)
            if index in starts:
                read_counters()
            reply = await server.stream(request)
            lengths.append(reply.tokens)
            if 0 <= index < len(requests):
                replies[index] = reply
                if len(replies) == len(requests):
                    read_counters()

    await server.counters.settle()
    started_s = time.perf_counter()
    busy_s = time.thread_time()
    async with asyncio.TaskGroup() as group:
        for _ in range(concurrency):
            group.create_task(keep_one_under_way())
    client_share = (time.thread_time() - busy_s) / (time.perf_counter() - started_s)
    interval = await server.counters.settle()

    counted = []
    if readings:
        _require_alone(server, interval.our_tokens, interval.other_tokens)
        pages = [reading.result().values for reading in readings]
        share_after_first = 1 - len(lengths) / max(sum(lengths), 1)
        for start, (before, after) in zip(starts, pairwise(pages), strict=True):
            increases = after - before
            tokens = round(increases[server.tokens_metric] * share_after_first)
            rounds = server.counted_rounds(increases, tokens)
            counted.append(Tally(requests[start : start + starts.step], tokens, rounds))
    is_spoiled = interval.other_tokens > _OTHERS_IN_TIMING * interval.our_tokens
    other_tokens = interval.other_tokens if is_spoiled else 0
    ordered = [replies[index] for index in range(len(requests))]
    return Timed(requests, ordered, other_tokens, client_share, counted)


async def acceptance_of(
    server: Server, requests: list[Request], concurrency: int, halves: Sequence[Timed]
) -> Acceptance:
    """Count the rounds of the timed requests. If their streams did not tell, send them again."""
    replies = [reply for half in halves for reply in half.replies][: len(requests)]
    if all(reply.rounds is not None for reply in replies):
        return _by_conversation(requests, replies)
    acceptance = await count_rounds(server, requests, concurrency)
    tallies = [tally for half in halves for tally in half.counted]
    if not any(tally.tokens for tally in tallies):
        return acceptance
    # Groups of requests do not fill the batch, and the draft length may depend on its size.
    full = Acceptance(tallies, "counters")
    is_alike = server.draft_tokens(full.rounds) == server.draft_tokens(acceptance.rounds)
    plain_rounds = full.rounds.total - full.rounds.drafted
    if is_alike and plain_rounds <= _PLAIN_SHARE * full.samples[:, 0].sum():
        return acceptance
    if not server.draft_tokens(full.rounds):
        return full
    # Two samples would give a wide interval.
    again = list(islice(_cycled(requests), sum(len(half.requests) for half in halves)))
    untimed = await time_requests(server, again, concurrency, _COUNTED_GROUPS)
    return Acceptance(untimed.counted, "counters")


async def count_rounds(server: Server, requests: list[Request], concurrency: int) -> Acceptance:
    """Send the requests without streaming, and count their rounds."""
    requests = list(islice(_cycled(requests), len(requests)))
    if not server.counts_only_in_total:
        replies = await each(server.complete, requests, concurrency)
        if any(reply.rounds is None for reply in replies):
            raise server.client.error(
                f"did not tell a response's rounds. Use a later release of {server.engine}."
            )
        return _by_conversation(requests, replies)

    # Requests with images are counted apart from those without, as they are reported apart.
    groups: dict[tuple[int, bool], list[Request]] = defaultdict(list)
    for number, indices in enumerate(_conversations(requests)):
        for request in (requests[index] for index in indices):
            groups[number % _COUNTED_GROUPS, bool(request.prompt.images)].append(request)
    tallies = []
    all_replies = []
    our_tokens = 0
    other_tokens = 0
    await server.counters.settle()
    for group in groups.values():
        replies = await each(server.complete, group, concurrency)
        interval = await server.counters.settle()
        our_tokens += interval.our_tokens
        other_tokens += interval.other_tokens
        tokens = _tokens_after_first(replies)
        tallies.append(Tally(group, tokens, server.counted_rounds(interval.increases, tokens)))
        all_replies += replies
    _require_alone(server, our_tokens, other_tokens)
    return Acceptance(tallies, "counters", all_replies)


async def each(
    send: Callable[[Request], Awaitable[Outcome]], requests: Sequence[Request], concurrency: int
) -> list[Outcome]:
    """Call ``send`` for each request, ``concurrency`` at a time, and keep their order."""
    limit = asyncio.Semaphore(concurrency)

    async def in_turn(request: Request) -> Outcome:
        async with limit:
            return await send(request)

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(in_turn(request)) for request in requests]
    return [task.result() for task in tasks]


def _cycled(requests: Sequence[Request]) -> Iterator[Request]:
    """Repeat the requests for ever.

    Within a turn they share the prefix cache as real traffic does, but none finds itself there.
    """
    for _ in count():
        salt = uuid.uuid4().hex
        for request in requests:
            yield replace(request, cache_salt=salt)


def _require_alone(server: Server, our_tokens: int, other_tokens: int) -> None:
    if other_tokens > _OTHERS_IN_COUNTS * our_tokens:
        raise server.client.error(
            f"has other traffic: it wrote {other_tokens:,} tokens beside our {our_tokens:,}. Its "
            "counters cannot tell them apart, so there is no figure. Measure it while it is idle, "
            "or start it with --per-request-spec-decode-metrics summary for the accepted length."
        )


def _by_conversation(requests: Sequence[Request], replies: Sequence[Reply]) -> Acceptance:
    tallies = []
    ordered = []
    for indices in _conversations(requests):
        own = [replies[index] for index in indices]
        rounds = _summed([reply.rounds for reply in own if reply.rounds is not None])
        tallies.append(
            Tally([requests[each] for each in indices], _tokens_after_first(own), rounds)
        )
        ordered += own
    return Acceptance(tallies, "requests", ordered)


def _conversations(requests: Sequence[Request]) -> list[list[int]]:
    """The indices of each conversation's requests."""
    indices = defaultdict(list)
    for index, request in enumerate(requests):
        indices[request.prompt.conversation].append(index)
    return list(indices.values())


def _tokens_after_first(replies: Sequence[Reply]) -> int:
    return sum(max(reply.tokens - 1, 0) for reply in replies)


def _summed(rounds: Sequence[Rounds]) -> Rounds:
    return Rounds(*map(sum, zip(*rounds, strict=True)))
