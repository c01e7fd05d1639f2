"""The time of a round in vLLM for several drafters and flags, in steps of a server with no drafter.

The weights are dummies, and drafts are accepted at set rates. An entry is one argument: a name,
then config keys, keys of vLLM's speculative config, and vLLM's flags.

    python -m benchmarks.rounds OUT drafter.block_size=8 --entry "two drafter.num_layers=2" \\
      --entry "fp8 speculative.quantization=fp8" --entry "deeper --async-scheduling-depth=3" \\
      [-- FLAGS FOR ALL SERVERS]
"""

import argparse
import json
import shlex
import sys
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median

import httpx2
import torch
import yaml

from benchmarks import dummy_server, steady_rate
from benchmarks.servers import Server, ServerFailed, running
from benchmarks.shapes import TARGETS, write_target
from benchmarks.side_by_side import print_cells, print_header
from ds_dflash.planning.acceptance import acceptance_rates
from ds_dflash.planning.gpus import GPUS
from ds_dflash.planning.serving_cost import ServingCost

_PLAIN = "plain"
_SPECULATIVE = "speculative."


@dataclass(frozen=True)
class Entry:
    """One server. It has no drafter if it is the plain one."""

    name: str
    words: list[str]
    options: argparse.Namespace

    def cost(self, temperature: float = 0) -> ServingCost:
        options = self.options
        own = (word for word in self.words if not word.startswith(("--", _SPECULATIVE)))
        keys = (*options.overrides, *own)
        return dummy_server.serving_cost(
            options.gpu, options.shape, keys, temperature, options.context
        )

    @property
    def rates(self) -> tuple[float, ...]:
        if self.name == _PLAIN:
            return ()
        return acceptance_rates(self.options.accepted_length, self.cost().shape.draft_tokens)

    @property
    def max_model_len(self) -> int:
        return 4 * self.options.context

    def prepare(self, target: Path) -> list[str]:
        """Write the drafter's config beside the target's, and return the server's command."""
        options = self.options
        cost = self.cost()
        # vLLM reserves a prompt's whole length for sliding layers too.
        size = 2 * cost.cache_bytes(1, options.requests, self.max_model_len)
        command = shlex.split(options.vllm)
        command += dummy_server.serve_words(target, options.requests, self.max_model_len, int(size))
        if self.rates:
            folder = target.parent / "drafters" / self.name
            dummy_server.write_drafter(folder, cost.shape)
            is_sampled = options.draft_sampling == "probabilistic"
            config = dummy_server.synthetic_config(folder, cost.shape, self.rates, is_sampled)
            for word in self.words:
                if word.startswith(_SPECULATIVE):
                    key, _, value = word.removeprefix(_SPECULATIVE).partition("=")
                    config[key] = yaml.safe_load(value)
            command += ["--speculative-config", json.dumps(config)]
        return command + options.flags + [word for word in self.words if word.startswith("--")]

    def round_ms(self, server: Server, temperature: float) -> float:
        context = self.options.context
        batch = steady_rate.Batch(self.options.requests, context, context, temperature, self.rates)
        point = steady_rate.measure(server, batch, self.cost().shape.vocab_size, self.max_model_len)
        if point["problems"]:
            raise ServerFailed("; ".join(point["problems"]))
        return point["round_ms"]

    def planned_ms(self, temperature: float) -> float:
        load = (self.options.requests, self.options.context)
        return 1000 * self.cost(temperature).seconds(len(self.rates), len(self.rates), *load)


def time_in_turns(
    entries: list[Entry], options: argparse.Namespace
) -> dict[tuple[str, float], list[float]]:
    """Start all servers, and return each one's timings by temperature. Failures are printed."""
    target = write_target(options.out.absolute() / "target", options.shape)
    commands = {entry.name: entry.prepare(target) for entry in entries}
    timings: dict[tuple[str, float], list[float]] = {
        (name, temperature): [] for name, temperature in product(commands, options.temperatures)
    }
    with running(commands, options.out / "logs") as servers:
        ready = [entry for entry in entries if servers[entry.name].starts(options.start_timeout)]
        for turn, temperature, entry in product(range(options.turns), options.temperatures, ready):
            try:
                ms = entry.round_ms(servers[entry.name], temperature)
            except (ServerFailed, httpx2.HTTPError, OSError) as error:
                print(f"{entry.name} has no timing in turn {turn + 1}: {error}", flush=True)
                continue
            print(f"{entry.name} at {temperature:g}: {ms:.2f} ms", flush=True)
            timings[entry.name, temperature].append(ms)
    return timings


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("out", type=Path, help="a folder for the configs and the servers' logs")
    add("overrides", nargs="*", metavar="section.key=value", help="for every entry")
    add("--entry", action="append", type=shlex.split, required=True)
    add("--gpu", choices=GPUS, help="default: this machine's")
    add("--shape", choices=TARGETS, default="qwen3-8b")
    add("--accepted-length", type=float, default=3.0)
    add("--draft-sampling", choices=("greedy", "probabilistic"), default="greedy")
    add("--requests", type=int, default=1, help="at a time")
    add("--context", type=int, default=512, help="the mean, and the tokens that are timed")
    add("--temperatures", type=float, nargs="+", default=[0.0, 0.7])
    add("--turns", type=int, default=5, help="timings of each server")
    add("--start-timeout", type=float, default=400.0, help="in seconds")
    add("--vllm", default="vllm", help="the command")
    words = sys.argv[1:]
    cut = words.index("--") if "--" in words else len(words)
    options = parser.parse_args(words[:cut], argparse.Namespace(flags=words[cut + 1 :]))
    options.gpu = options.gpu or torch.cuda.get_device_name()
    entries = [Entry(name, rest, options) for name, *rest in [[_PLAIN], *options.entry]]
    if len({entry.name for entry in entries}) < len(entries):
        parser.error(f"each entry needs a name of its own, other than {_PLAIN}")

    timings = time_in_turns(entries, options)
    print_header("Entry", "Temperature", "Median round, ms", "Range", "Plain steps", "plan's, ms")
    for temperature, entry in product(options.temperatures, entries):
        if (own := timings[entry.name, temperature]) and (plain := timings[_PLAIN, temperature]):
            figures = (f"{median(own):.2f}", f"{min(own):.2f} to {max(own):.2f}")
            steps = median(own) / median(plain)
            planned = entry.planned_ms(temperature)
            print_cells(entry.name, f"{temperature:g}", *figures, f"{steps:.2f}", f"{planned:.2f}")
    if missing := {name for (name, _), own in timings.items() if not own}:
        sys.exit(f"No timing for {', '.join(sorted(missing))}.")


if __name__ == "__main__":
    main()
