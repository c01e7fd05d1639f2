"""A server's Prometheus counters, reconciled with the tokens of our own requests."""

import asyncio
import re
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ds_dflash.errors import UserError
from ds_dflash.evaluation.server.client import Client

LAG_S = 15.0
"""How long counters may take to show the tokens that a server has already sent."""
_POLL_S = 0.1
_STARTED = "process_start_time_seconds"
_SAMPLE = re.compile(r"^([A-Za-z_:][\w:]*)(?:\{(.*)\})? +(\S+)", re.MULTILINE)
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')
_ESCAPE = re.compile(r"\\(.)")


@dataclass(frozen=True)
class Page:
    """What ``/metrics`` says of one model."""

    values: Counter[str]
    """Each metric's sum over its labels, and so over the engines of a data-parallel server."""
    positions: int = 0
    """For how many draft tokens it counts acceptance."""
    unknown_models: tuple[str, ...] = ()
    """The page's models, if it has several and none has a served name."""

    @classmethod
    def parse(cls, text: str, names: Sequence[str]) -> "Page":
        """Read the samples of the first of the model's ``names`` on the page, or of its only model.

        A label need not be a served name: with HF_HUB_OFFLINE, vLLM's is the model's folder.
        """
        samples = [
            (metric, dict(_LABEL.findall(labels)), value)
            for metric, labels, value in _SAMPLE.findall(text)
            if metric.endswith("_total") or metric == _STARTED
        ]
        models = [_ESCAPE.sub(r"\1", labels.get("model_name", "")) for _, labels, _ in samples]
        labelled = sorted(set(models) - {""})
        candidates = labelled if len(labelled) == 1 else names
        own = next((name for name in candidates if name in labelled), "")
        values = Counter[str]()
        positions = set()
        for model, (metric, labels, value) in zip(models, samples, strict=True):
            if model in (own, ""):
                values[metric] += round(float(value))
                positions.add(labels.get("position"))
        return cls(values, len(positions - {None}), () if own else tuple(labelled))


@dataclass(frozen=True)
class Interval:
    """What a server counted between two moments at which none of our requests was under way."""

    increases: Counter[str]
    our_tokens: int
    other_tokens: int
    """The tokens that it wrote for others."""


class Counters:
    """Keeps the account between a server's counter of written tokens and our responses.

    The server may leave up to ``uncounted`` tokens of each response out of that counter.
    """

    def __init__(
        self, client: Client, names: Sequence[str], tokens_metric: str, uncounted: int = 0
    ) -> None:
        self._client = client
        self._names = names
        self._tokens_metric = tokens_metric
        self._uncounted = uncounted
        self._tokens = 0
        self._responses = 0
        self.page = Page(Counter())
        """The reading from which the next interval counts."""
        self.exist = False
        self._has_page = False

    async def start(self) -> None:
        """Take the first reading, and find out whether the server has counters."""
        answer = await self._client.page("/metrics")
        # SGLang shows a counter only once it has counted something, but its other metrics at once.
        prefix = self._tokens_metric.partition(":")[0]
        self.exist = answer is not None and f"{prefix}:".encode() in answer.body
        self._has_page = answer is not None
        if self._has_page:
            self.page = await self.read()

    def add(self, tokens: int) -> None:
        """Enter one of our responses."""
        self._tokens += tokens
        self._responses += 1

    async def read(self) -> Page:
        answer = await self._client.page("/metrics")
        if answer is None:
            raise restarted(self._client)
        with self._client.reading("/metrics"):
            page = Page.parse(answer.body.decode(), self._names)
        if page.unknown_models:
            listed = self._client.excerpt(", ".join(page.unknown_models))
            raise self._client.error(
                f"counts {listed} at /metrics, and none of them is "
                f"{self._client.excerpt(self._names[0])}. Give the address of one engine."
            )
        known = self.page.values
        has_fallen = page.values[self._tokens_metric] < known[self._tokens_metric]
        if has_fallen or known[_STARTED] not in (0, page.values[_STARTED]):
            raise restarted(self._client)
        return page

    async def settle(self) -> Interval:
        """Wait until the counters show our responses, and start a new interval."""
        before = self.page.values
        if self.exist:
            self.page = await self._caught_up()
        elif self._has_page:
            await self.read()  # Even without counters, vLLM's page shows a restart.
        increases = self.page.values - before
        others = max(increases[self._tokens_metric] - self._tokens, 0)
        interval = Interval(increases, self._tokens, others)
        self._tokens = 0
        self._responses = 0
        return interval

    async def _caught_up(self) -> Page:
        deadline = time.monotonic() + LAG_S
        least = self._tokens - self._uncounted * self._responses
        while True:
            page = await self.read()
            counted = page.values[self._tokens_metric] - self.page.values[self._tokens_metric]
            if counted >= least:
                # A page is not written in one instant, so the others may be older than this one.
                return await self.read()
            if time.monotonic() > deadline:
                raise self._client.error(
                    f"counted only {counted:,} of the {self._tokens:,} tokens that it sent us, so "
                    "there is no figure. It has restarted, or the address leads to several "
                    "servers: give that of one."
                )
            await asyncio.sleep(_POLL_S)


def restarted(client: Client) -> UserError:
    return client.error("restarted while it was measured, so there is no figure. See its log.")
