"""The parts of ``eval --endpoint`` that need no server."""

import asyncio
import dataclasses
import random
import re
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from transformers import AutoTokenizer

from ds_dflash.config.data import DataConfig
from ds_dflash.decoding.sampling import GREEDY
from ds_dflash.evaluation.intervals import ratio
from ds_dflash.evaluation.prompts import Prompt
from ds_dflash.evaluation.server.client import run
from ds_dflash.evaluation.server.counters import Interval, Page
from ds_dflash.evaluation.server.engines import Reply, Request
from ds_dflash.evaluation.server.load import time_requests, timed_halves
from ds_dflash.evaluation.server.report import Code, ServerReport, latency, percentiles, throughput_samples
from ds_dflash.evaluation.server.templates import prompt_cause, tokenizer_notes
from tests.jobs import REPOSITORY


class TickingServer:
    """In each tick, the first ``capacity`` requests gain a token and the others wait. Its seconds are ticks."""

    has_drafter = False

    def __init__(self, capacity):
        self.counters = SimpleNamespace(settle=lambda: asyncio.sleep(0, Interval(Counter(), 1, 0)))
        self.under_way = []
        self.fewest_beside = {}
        self._capacity = capacity
        self._now = 0

    async def stream(self, request):
        state = SimpleNamespace(request=request, tokens=0, started=self._now, first=0, done=asyncio.Event())
        self.under_way.append(state)
        await state.done.wait()
        return Reply(state.tokens, None, state.first - state.started, self._now - state.started)

    async def tick(self):
        while True:
            for _ in range(4):  # The client gets its turns before the clock moves.
                await asyncio.sleep(0)
            self._now += 1
            for state in self.under_way:
                known = self.fewest_beside.get(id(state.request), len(self.under_way))
                self.fewest_beside[id(state.request)] = min(known, len(self.under_way))
            for state in self.under_way[: self._capacity]:
                state.tokens += 1
                state.first = state.first or self._now
                if state.tokens == state.request.max_tokens:
                    self.under_way.remove(state)
                    state.done.set()


@pytest.mark.parametrize(("concurrency", "capacity"), [(1, 4), (8, 8), (16, 6), (32, 64)])
def test_the_batch_is_full_throughout_and_the_throughput_is_the_servers(concurrency, capacity):
    rng = random.Random(concurrency)
    requests = [Request(Prompt([1], "", index), GREEDY, rng.randrange(10, 30)) for index in range(3 * concurrency)]
    server = TickingServer(capacity)

    async def measure():
        clock = asyncio.create_task(server.tick())
        halves = [await time_requests(server, half, concurrency) for half in timed_halves(requests, concurrency)]
        clock.cancel()
        return halves

    halves = run(measure())
    assert {server.fewest_beside[id(request)] for half in halves for request in half.requests} == {concurrency}
    assert ratio(throughput_samples(halves, concurrency)) == pytest.approx(min(concurrency, capacity), rel=0.05)
    figures = latency(halves)
    assert figures["time_per_output_token_s"]["p95"] == 1
    assert (figures["time_to_first_token_s"]["median"] > 1) == (capacity < concurrency)


def test_the_interval_of_a_median_covers_it_although_a_conversations_requests_are_alike():
    rng = np.random.default_rng(0)
    conversations = np.arange(30).repeat(5)
    intervals = [
        percentiles(conversations, rng.normal(size=30).repeat(5) + rng.normal(0, 0.1, 150))["median_interval"]
        for _ in range(20)
    ]
    assert sum(low < 0 < high for low, high in intervals) >= 17
    assert all(high - low < 2 for low, high in intervals)


def test_a_metrics_page_is_read_for_one_model_over_all_its_engines():
    text = r"""# HELP vllm:generation_tokens_total Number of generation tokens processed.
process_start_time_seconds 1.79872108253e+09
vllm:generation_tokens_total{engine="0",model_name="a \"b\" {c}"} 1.2345678e+07
vllm:generation_tokens_total{engine="1",model_name="a \"b\" {c}"} 2.0 1798721082530
vllm:generation_tokens_total{engine="0",model_name="a"} 5.0
vllm:generation_tokens_created{engine="0",model_name="a \"b\" {c}"} 1.79872108253e+09
vllm:kv_cache_usage_perc{engine="0",model_name="a \"b\" {c}"} NaN
"""
    values = Page.parse(text, ["an alias", 'a "b" {c}', "a"]).values
    assert values == {"vllm:generation_tokens_total": 12_345_680, "process_start_time_seconds": 1_798_721_083}


def test_the_docs_have_every_key_and_code():
    documented = set(re.findall(r"`(\w+)`", (REPOSITORY / "docs/endpoint.md").read_text()))
    assert {field.name for field in dataclasses.fields(ServerReport)} | set(Code.__args__) <= documented


@pytest.mark.parametrize(("retokenised", "code"), [(0, None), (1, None), (3, "other_target")])
def test_our_text_in_other_tokens_is_not_another_template(tiny_target, retokenised, code):
    tokenizer = AutoTokenizer.from_pretrained(tiny_target())
    prompt = Prompt([tokenizer.eos_token_id], "line 1", messages=[{"role": "user", "content": "a"}])
    spelt_out = [
        token for letter in tokenizer.eos_token for token in tokenizer.encode(letter, add_special_tokens=False)
    ]
    pairs = [(prompt, spelt_out if index < retokenised else prompt.ids) for index in range(4)]
    cause = prompt_cause(pairs, tokenizer, DataConfig(train="chats.jsonl"))
    assert (cause and cause.code) == code
    assert [f"cuts {retokenised} of 4" in note for note in tokenizer_notes(pairs, tokenizer)] == [True][:retokenised]
