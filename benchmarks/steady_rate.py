"""A vLLM server's rate of decoding while a fixed batch runs, read from its own counters."""

import http.client
import json
import math
import select
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from statistics import linear_regression
from typing import Any

import httpx2
import numpy as np

from benchmarks.servers import Server

LEAD_TOKENS = 32
"""Each request writes so many before the timing starts."""
_POLL_S = 0.04
_DROP_S = 0.25
"""For the server to drop its requests. Any that ran on would show in the next batch's size."""
_TIMEOUT_S = 30
_STANDARD_ERRORS = 5

_TOKENS = "vllm:generation_tokens_total"
_PREFILLED = "vllm:prompt_tokens_total"
_PREEMPTED = "vllm:num_preemptions_total"
_RUNNING = "vllm:num_requests_running"
_ROUNDS = "vllm:spec_decode_num_drafts_total"
_DRAFTED = "vllm:spec_decode_num_draft_tokens_total"
_VERIFIED = "vllm:spec_decode_num_verified_tokens_total"
_ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"

Reading = dict[str, float]
"""The server's metrics by name, and the ``time`` at which they were read."""


@dataclass(frozen=True)
class Batch:
    """Requests that are timed over ``span`` tokens each, with ``context`` in the middle of them."""

    requests: int
    context: int
    span: int
    temperature: float
    rates: Sequence[float]
    """The synthetic acceptance rates of the tokens that the server verifies at this batch size."""

    @property
    def prompt_tokens(self) -> int:
        return self.context - self.span // 2 - LEAD_TOKENS


def measure(server: Server, batch: Batch, vocab: int, max_model_len: int) -> dict[str, Any]:
    """Time the batch. ``problems`` lists the reasons, if any, that the figures do not count."""
    prompts = np.random.default_rng(0).integers(vocab, size=(batch.requests, batch.prompt_tokens))
    body = {
        "prompt": prompts.tolist(),
        "max_tokens": max_model_len - batch.prompt_tokens,
        "temperature": batch.temperature,
        "ignore_eos": True,
    }
    # The reply is never waited for: closing the connection makes vLLM drop the requests.
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=_TIMEOUT_S)
    with httpx2.Client(base_url=server.url, timeout=_TIMEOUT_S, trust_env=False) as client:

        def read_until(is_done: Callable[[Reading], bool], what: str) -> list[Reading]:
            readings = [_read(client)]
            while not is_done(readings[-1]):
                if readings[-1]["time"] > readings[0]["time"] + _TIMEOUT_S:
                    raise server.failure(f"did not {what} in {_TIMEOUT_S} s")
                if select.select([connection.sock], [], [], 0)[0]:
                    reply = connection.getresponse().read(500).decode(errors="replace")
                    raise server.failure(f"answered before it could {what}: {reply}")
                time.sleep(_POLL_S)
                readings.append(_read(client))
            return readings

        idle = _read(client)

        def written(reading: Reading) -> float:
            return (reading[_TOKENS] - idle[_TOKENS]) / batch.requests

        with closing(connection):
            headers = {"Content-Type": "application/json"}
            connection.request("POST", "/v1/completions", json.dumps(body), headers)
            read_until(lambda now: now[_PREFILLED] >= idle[_PREFILLED] + prompts.size, "prefill")
            start = written(read_until(lambda now: written(now) >= LEAD_TOKENS, "start")[-1])
            readings = read_until(lambda now: written(now) >= start + batch.span, "decode")
    time.sleep(_DROP_S)

    figures = _figures(readings, batch)
    if readings[-1][_PREEMPTED] > idle[_PREEMPTED]:
        figures["problems"].append("requests were preempted")
    middle = (written(readings[0]) + written(readings[-1])) / 2
    return {"mean_context": batch.prompt_tokens + middle, **figures}


def _read(client: httpx2.Client) -> Reading:
    text = client.get("/metrics").raise_for_status().text
    # A server without a drafter has no counters for one.
    totals: Reading = defaultdict(float, time=time.monotonic())
    for line in text.splitlines():
        if line.startswith("vllm:"):
            series, value = line.rsplit(" ", 1)
            totals[series.partition("{")[0]] += float(value)
    return totals


def _figures(readings: Sequence[Reading], batch: Batch) -> dict[str, Any]:
    """The rate is that of the rounds, times the accepted length that was set.

    The tokens that a few hundred rounds happen to accept vary by several percent, and so they only
    serve as a check. A slope through all readings is finer than one round.
    """
    first = readings[0]
    last = readings[-1]
    counter = _ROUNDS if batch.rates else _TOKENS
    rounds = last[counter] - first[counter]
    if len(readings) < 3 or not rounds:
        return {"problems": [f"{rounds:g} rounds were counted in {len(readings)} readings"]}
    times = [reading["time"] for reading in readings]
    rounds_per_s = linear_regression(times, [reading[counter] for reading in readings]).slope
    accepted = (last[_ACCEPTED] - first[_ACCEPTED]) / rounds
    # A vLLM that counts the verified tokens apart counts all proposed ones as drafted.
    verified = _VERIFIED if _VERIFIED in last else _DRAFTED
    drafted = (last[verified] - first[verified]) / rounds

    mean = sum(batch.rates)
    mean_square = sum((2 * slot + 1) * rate for slot, rate in enumerate(batch.rates))
    standard_error = math.sqrt(max(mean_square - mean**2, 0) / rounds)
    problems = []
    if abs(accepted - mean) > _STANDARD_ERRORS * standard_error:
        problems.append(f"the accepted length was {1 + accepted:.2f}, not {1 + mean:.2f}")
    if not math.isclose(drafted, len(batch.rates), rel_tol=0.02):
        problems.append(f"drafts had {drafted:.2f} tokens, not {len(batch.rates)}")
    if any(reading[_RUNNING] != batch.requests for reading in readings):
        problems.append("not all requests ran throughout")
    return {
        "tokens_per_s": rounds_per_s * (1 + mean),
        "round_ms": 1000 * batch.requests / rounds_per_s,
        "measured_length": 1 + accepted,
        "seconds": times[-1] - times[0],
        "problems": problems,
    }
