"""``plan``'s speed-ups and draft lengths against vLLM's, with dummy weights and set acceptance.

    python -m benchmarks.payoff OUT [-- FLAGS FOR VLLM]   # measures, on a GPU
    python -m benchmarks.payoff OUT --report              # compares again, anywhere

Points are appended to OUT/points.jsonl, and those that it has are not measured again.
"""

import argparse
import json
import math
import shlex
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import httpx2
import torch

from benchmarks import dummy_server, steady_rate
from benchmarks.servers import Server, ServerFailed, running
from benchmarks.shapes import TARGETS, write_target
from ds_dflash.exports.advice import BATCH_SIZES, Advice
from ds_dflash.exports.engines import graph_flags
from ds_dflash.planning.gpus import GPUS
from ds_dflash.planning.memory import GIB
from ds_dflash.planning.payoff import Payoff, advised_tokens

Point = dict[str, Any]
_CACHE_MARGIN = 1.15
_SERVER_OVERHEAD = 5 * GIB
"""A server's CUDA context, graphs, activations and logits."""
_HEADER = (
    "| Requests | Advised draft | plan's speed-up | vLLM's | Error | Plain tokens/s | Best draft "
    "| Advised / best |\n|---|---|---|---|---|---|---|---|"
)


@dataclass(frozen=True)
class Workload:
    """All that a prediction depends on. Each point stores it."""

    gpu: str
    shape: str
    variant: str
    accepted_length: float
    context: int
    temperature: float
    batch_sizes: tuple[int, ...]

    @classmethod
    def of(cls, point: Point) -> "Workload":
        stored = point["workload"]
        return cls(**stored | {"batch_sizes": tuple(stored["batch_sizes"])})

    @cached_property
    def payoff(self) -> Payoff:
        keys = (f"drafter.variant={self.variant}",)
        cost = dummy_server.serving_cost(self.gpu, self.shape, keys, self.temperature, self.context)
        return Payoff(cost, self.context, self.accepted_length)

    @cached_property
    def advice(self) -> Advice:
        return self.payoff.advice(self.batch_sizes)


@dataclass(frozen=True)
class Setting:
    """One server. It has no drafter if ``proposed`` is 0."""

    proposed: int
    ranges: tuple[tuple[int, int, int], ...] = ()

    @property
    def name(self) -> str:
        if self.ranges:
            return "advised-" + "-".join(f"{tokens}to{last}" for _, last, tokens in self.ranges)
        return f"draft-{self.proposed}" if self.proposed else "plain"

    def verified(self, requests: int) -> int:
        matches = (tokens for first, last, tokens in self.ranges if first <= requests <= last)
        return next(matches, self.proposed)


class Benchmark:
    """Measures each setting on each workload, with several servers on the GPU at a time."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._out: Path = arguments.out.absolute()
        gpu = arguments.gpu or torch.cuda.get_device_name()
        fixed = (gpu, arguments.shape, arguments.variant, arguments.accepted_length)
        self._sizes = tuple(sorted(arguments.batch_sizes))
        self._workloads = [
            Workload(*fixed, context, temperature, self._sizes)
            for context, temperature in product(arguments.contexts, arguments.temperatures)
        ]
        self._cost = self._workloads[0].payoff.cost
        self._max_model_len = 2 * max(arguments.contexts) + 512
        self._capacity = dummy_server.known_gpu(gpu).gib * GIB
        self._done = {
            (Workload.of(point), point["requests"], point["server"])
            for point in _sound_points(self._out)
        }

    def run(self) -> None:
        write_target(self._out / "target", self._arguments.shape)
        dummy_server.write_drafter(self._out / "drafter", self._cost.shape)
        timeout_s = self._arguments.start_timeout
        for wave in self._waves():
            print(f"Starting {', '.join(setting.name for setting in wave)}.", flush=True)
            commands = {setting.name: self._command(setting) for setting in wave}
            with running(commands, self._out / "logs") as servers:
                # None is timed while another is starting, which takes the GPU too.
                ready = [each for each in wave if servers[each.name].starts(timeout_s)]
                for setting in ready:
                    try:
                        self._measure(setting, servers[setting.name])
                    except (ServerFailed, httpx2.HTTPError, OSError) as error:
                        print(f"{setting.name} failed: {error}", flush=True)
                    servers[setting.name].stop()

    def _waves(self) -> Iterator[list[Setting]]:
        """Groups of the servers with points to measure. The plain and advised ones come first."""
        advised = [
            Setting(workload.advice.proposed_tokens, tuple(workload.advice.ranges()))
            for workload in self._workloads
            if workload.advice.pays
        ]
        fixed = map(Setting, self._arguments.draft_tokens)
        wave: list[Setting] = []
        for setting in dict.fromkeys([Setting(0), *advised, *fixed]):
            if not self._missing(setting):
                continue
            has_room = sum(map(self._server_bytes, [*wave, setting])) <= self._capacity
            if self._arguments.at_once:
                has_room = len(wave) < self._arguments.at_once
            if wave and not has_room:
                yield wave
                wave = []
            wave.append(setting)
        if wave:
            yield wave

    def _missing(self, setting: Setting) -> list[tuple[Workload, int]]:
        return [
            (workload, requests)
            for workload, requests in product(self._workloads, self._sizes)
            if (workload, requests, setting.name) not in self._done
        ]

    def _batch(self, setting: Setting, workload: Workload, requests: int) -> steady_rate.Batch:
        verified = setting.verified(requests)
        rate = workload.payoff.tokens_per_s(setting.proposed, verified, requests) / requests
        span = min(round(rate * self._arguments.seconds), workload.context)
        rates = workload.payoff.rates[:verified]
        return steady_rate.Batch(requests, workload.context, span, workload.temperature, rates)

    def _cache_bytes(self, setting: Setting) -> int:
        batches = [self._batch(setting, *point) for point in self._missing(setting)]
        lengths = [
            (batch.requests, batch.context + batch.span / 2 + 2 * steady_rate.LEAD_TOKENS)
            for batch in batches
        ]
        lengths.append((1, self._max_model_len))
        most = max(self._cost.cache_bytes(setting.proposed, *each) for each in lengths)
        return math.ceil(_CACHE_MARGIN * most)

    def _server_bytes(self, setting: Setting) -> float:
        weights = self._cost.weight_bytes(setting.proposed)
        return weights + self._cache_bytes(setting) + _SERVER_OVERHEAD

    def _command(self, setting: Setting) -> list[str]:
        command = shlex.split(self._arguments.vllm)
        command += dummy_server.serve_words(
            self._out / "target", self._sizes[-1], self._max_model_len, self._cache_bytes(setting)
        )
        if setting.proposed:
            rates = self._workloads[0].payoff.rates[: setting.proposed]
            config = dummy_server.synthetic_config(
                self._out / "drafter", self._cost.shape, rates, any(self._arguments.temperatures)
            )
            config["num_speculative_tokens_per_batch_size"] = setting.ranges or None
            verified = {requests: setting.verified(requests) for requests in self._sizes}
            command += graph_flags(Advice(setting.proposed, verified))
            command += ["--speculative-config", json.dumps(config)]
        return command + self._arguments.flags

    def _measure(self, setting: Setting, server: Server) -> None:
        vocab = self._cost.shape.vocab_size
        for workload, requests in self._missing(setting):
            batch = self._batch(setting, workload, requests)
            point = {
                "workload": asdict(workload),
                "server": setting.name,
                "proposed": setting.proposed,
                "verified": len(batch.rates),
                "requests": requests,
                "flags": self._arguments.flags,
                **steady_rate.measure(server, batch, vocab, self._max_model_len),
            }
            with (self._out / "points.jsonl").open("a") as file:
                print(json.dumps(point), file=file)
            print(_describe(point), flush=True)


def _sound_points(out: Path) -> list[Point]:
    path = out / "points.jsonl"
    lines = path.read_text().splitlines() if path.exists() else []
    return [point for point in map(json.loads, lines) if not point["problems"]]


def _describe(point: Point) -> str:
    workload = Workload.of(point)
    text = f"{point['server']}, {point['requests']} requests, context {point['mean_context']:.0f}"
    if "round_ms" in point:
        shape = (point["proposed"], point["verified"], point["requests"], workload.context)
        text += (
            f", temperature {workload.temperature:g}: {point['tokens_per_s']:,.0f} tokens/s, "
            f"length {point['measured_length']:.2f}, {point['round_ms']:.2f} ms a round "
            f"(plan: {1000 * workload.payoff.cost.seconds(*shape):.2f})"
        )
    return "; ".join([text, *point["problems"]])


def report(points: Sequence[Point]) -> None:
    """Print today's predictions beside the points.

    One table is for the draft that is advised to a server with that one batch size. The other is
    for the one command that serves them all, whose drafter always proposes the same number.
    """
    for workload in dict.fromkeys(map(Workload.of, points)):
        print(
            f"\n{workload.shape} with {workload.variant} on {workload.gpu}: context "
            f"{workload.context}, temperature {workload.temperature:g}, accepted length "
            f"{workload.accepted_length:g}. Drafts are given as verified/proposed."
        )
        own = [point for point in points if Workload.of(point) == workload]
        print(f"\nAdvised for each batch size alone:\n{_HEADER}")
        for requests in workload.batch_sizes:
            print(_compare(workload, workload.payoff.advice([requests]), requests, own))
        print(f"\nAdvised for all of them in one command:\n{_HEADER}")
        for requests in workload.batch_sizes:
            print(_compare(workload, workload.advice, requests, own))


def _compare(workload: Workload, advice: Advice, requests: int, points: Sequence[Point]) -> str:
    """One row of a table. Servers that drafted alike at this batch size are averaged."""
    timings = defaultdict(list)
    for point in points:
        if point["requests"] == requests:
            timings[point["proposed"], point["verified"]].append(point["tokens_per_s"])
    rates = {draft: fmean(values) for draft, values in timings.items()}
    proposed, verified = advised_tokens(advice, requests)
    predicted = workload.payoff.speedup(proposed, verified, requests)
    row = f"| {requests} | {verified}/{proposed} | {predicted:.2f} |"
    if not {(0, 0), (proposed, verified)} <= rates.keys():
        return f"{row} not measured |"
    measured = rates[proposed, verified] / rates[0, 0]
    best = max(rates, key=rates.__getitem__)
    return (
        f"{row} {measured:.2f} | {predicted / measured - 1:+.0%} | {rates[0, 0]:,.0f} "
        f"| {best[1]}/{best[0]} | {rates[proposed, verified] / rates[best]:.1%} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path)
    parser.add_argument("--report", action="store_true", help="measure nothing")
    parser.add_argument("--gpu", choices=GPUS, help="default: this machine's")
    parser.add_argument("--shape", choices=TARGETS, default="qwen3-8b")
    parser.add_argument("--variant", default="dflash")
    parser.add_argument("--accepted-length", type=float, default=4.0, help="with the whole block")
    parser.add_argument("--draft-tokens", type=int, nargs="*", default=[15, 7, 3, 1, 5, 2, 11])
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=BATCH_SIZES)
    parser.add_argument("--contexts", type=int, nargs="+", default=[512])
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0.0])
    parser.add_argument("--seconds", type=float, default=2.0, help="for each point, at most")
    parser.add_argument("--at-once", type=int, help="servers; default: as many as fit")
    parser.add_argument("--start-timeout", type=float, default=400.0, help="in seconds")
    parser.add_argument("--vllm", default="vllm", help="the command")
    words = sys.argv[1:]
    cut = words.index("--") if "--" in words else len(words)
    arguments = parser.parse_args(words[:cut], argparse.Namespace(flags=words[cut + 1 :]))
    if min(arguments.contexts) < 4 * steady_rate.LEAD_TOKENS:
        parser.error(f"--contexts must be at least {4 * steady_rate.LEAD_TOKENS}")

    if not arguments.report:
        Benchmark(arguments).run()
    points = _sound_points(arguments.out)
    if not points:
        sys.exit(f"{arguments.out} has no sound point.")
    if arguments.report:
        print("\n".join(map(_describe, points)))
    report(points)


if __name__ == "__main__":
    main()
