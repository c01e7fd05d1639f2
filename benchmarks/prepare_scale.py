"""How `prepare` scales with turns, cores and data."""

import argparse
import json
import multiprocessing
import os
import random
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from ds_dflash.config.load import validate_config
from ds_dflash.config.models import TargetConfig
from ds_dflash.data.prepare import prepare
from ds_dflash.target.model import Target

Figures = dict[str, Any]
Case = Callable[[], Figures]


def chats(words: list[str], count: int, turns: int) -> Iterator[list[dict[str, str]]]:
    """Yield distinct chats of about 375 tokens a turn, with a language's word frequencies."""
    rng = random.Random(0)

    def text(least: int, most: int) -> str:
        length = rng.randint(least, most)
        ranks = [int(len(words) ** rng.random()) for _ in range(length)]
        return " ".join(words[rank - 1] for rank in ranks) + "."

    for _ in range(count):
        messages = []
        for _ in range(turns):
            messages.append({"role": "user", "content": text(20, 80)})
            messages.append({"role": "assistant", "content": text(150, 470)})
        yield messages


def write_chats(path: Path, words: list[str], count: int, turns: int) -> None:
    with path.open("w") as file:
        for messages in chats(words, count, turns):
            file.write(json.dumps({"messages": messages}) + "\n")


def write_log(path: Path, words: list[str], count: int, turns: int) -> None:
    """Write the same chats as a server's log: a line for each request, shuffled."""
    lines = [
        json.dumps({"messages": messages[:end], "response": messages[end]}) + "\n"
        for messages in chats(words, count, turns)
        for end in range(1, len(messages), 2)
    ]
    random.Random(0).shuffle(lines)
    path.write_text("".join(lines))


def cpu_seconds() -> float:
    """The CPU time of this process and of the workers that it has ended."""
    return sum(os.times()[:4])


def peak_mb(who: int) -> int:
    # Linux gives it in KiB.
    return round(resource.getrusage(who).ru_maxrss * 1024 / 1e6)


def measure(model: str, tokenizer: Any, path: Path, cores: int, row_tokens: int) -> Figures:
    """Prepare the file on that many cores, then open it again from the cache."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    with tempfile.TemporaryDirectory() as folder:
        data = {"train": str(path), "cache_dir": folder, "row_tokens": row_tokens}
        config = validate_config({"target": {"model": model}, "data": data})
        start = time.perf_counter()
        cpu_start = cpu_seconds()
        parent_start = time.process_time()
        prepared = prepare(config.data, tokenizer, len(tokenizer))
        built = time.perf_counter()
        cpu = cpu_seconds() - cpu_start
        parent_cpu = time.process_time() - parent_start
        prepare(config.data, tokenizer, len(tokenizer))
    assert not prepared.stats.truncated
    return {
        "cores": cores,
        "bytes": path.stat().st_size,
        "conversations": prepared.stats.conversations,
        "tokens": prepared.stats.tokens,
        "seconds": round(built - start, 2),
        "cpu_seconds": round(cpu, 2),
        # More cores do not shorten this part.
        "parent_cpu_seconds": round(parent_cpu, 2),
        "cache_hit_seconds": round(time.perf_counter() - built, 2),
        "peak_mb": peak_mb(resource.RUSAGE_SELF),
        "worker_peak_mb": peak_mb(resource.RUSAGE_CHILDREN),
        "fingerprint": prepared.fingerprint,
    }


def in_new_process(call: Callable[[], Any]) -> Any:
    """Make the call in a process of its own, since a process's peak memory never falls."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("fork")) as pool:
        return pool.submit(call).result()


def best_of(cases: list[Case], by: str, repeats: int = 3) -> list[Figures]:
    """Return each case's best run. They take turns, so that a busy minute falls on all of them."""
    turns = [[in_new_process(case) for case in cases] for _ in range(repeats)]
    best = [min(runs, key=lambda figures: figures[by]) for runs in zip(*turns, strict=True)]
    print(*map(json.dumps, best), sep="\n", flush=True)
    return best


class Workload:
    """Writes data files in a tokenizer's own words, and makes the cases that prepare them."""

    def __init__(self, model: str, folder: Path) -> None:
        tokenizer = Target(TargetConfig(model=model)).tokenizer
        pieces = [tokenizer.decode([token]) for token in range(len(tokenizer))]
        self._words = [each[1:] for each in pieces if each.startswith(" ") and each[1:].isalpha()]
        self._measure = partial(measure, model, tokenizer)
        self._folder = folder

    def chats(self, count: int, turns: int, cores: int, row_tokens: int = 4096) -> Case:
        path = self._folder / f"{count}x{turns}.jsonl"
        if not path.exists():
            write_chats(path, self._words, count, turns)
        return partial(self._measure, path, cores, row_tokens)

    def log(self, count: int, turns: int) -> Case:
        path = self._folder / f"log-{count}x{turns}.jsonl"
        in_new_process(partial(write_log, path, self._words, count, turns))
        return partial(self._measure, path, 1, 32_768)


def compare_logs(workload: Workload) -> None:
    """Compare a log with two of ten times its bytes, which have more or longer conversations."""
    cases = [workload.log(100, 10), workload.log(1000, 10), workload.log(100, 33)]
    small, *larger = best_of(cases, by="cpu_seconds")
    for what, large in zip(("more", "longer"), larger, strict=True):
        size = large["bytes"] / small["bytes"]
        cost = large["cpu_seconds"] / small["cpu_seconds"]
        print(
            f"A log of {size:.1f} times the bytes, by {what} conversations: {cost:.1f} times the "
            f"cost, and a peak of {large['peak_mb']} MB, against {small['peak_mb']} MB"
        )


def compare_cores(workload: Workload, count: int, all_cores: int) -> Figures:
    """Compare one core with two and with all, and return the figures for all."""
    core_counts = sorted({1, min(2, all_cores), all_cores})
    runs = best_of([workload.chats(count, 4, cores) for cores in core_counts], by="seconds")
    assert len({run["fingerprint"] for run in runs}) == 1
    one = runs[0]
    print(f"Four turns: {one['tokens'] / one['cpu_seconds']:,.0f} tokens a CPU second on one core")
    for run in runs[1:]:
        speedup = one["seconds"] / run["seconds"]
        print(f"{run['cores']} cores: {speedup:.2f} times as fast as one, with equal rows")
    return runs[-1]


def compare_turns(workload: Workload) -> None:
    """Compare the cost of a chat with that of one ten times as long."""
    # All have the same number of tokens, so that a run's fixed cost does not favour longer chats.
    cases = [workload.chats(2400 // turns, turns, 1, 262_144) for turns in (4, 40, 400)]
    runs = best_of(cases, by="cpu_seconds")
    for turns, short, long in zip((4, 40), runs, runs[1:], strict=False):
        ratio = 10 * long["cpu_seconds"] / short["cpu_seconds"]
        print(f"A chat of {10 * turns} turns costs {ratio:.1f} times as much as one of {turns}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--chats", type=int, default=2000, help="of four turns; memory is also taken at ten times"
    )
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="whose tokenizer to use"
    )
    parser.add_argument(
        "--cores-only", action="store_true", help="stop after comparing the numbers of cores"
    )
    parser.add_argument(
        "--logs", action="store_true", help="measure serving logs in place of chats"
    )
    args = parser.parse_args()
    cores = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder:
        workload = Workload(args.model, Path(folder))
        if args.logs:
            compare_logs(workload)
            return
        usual = compare_cores(workload, args.chats, cores)
        if args.cores_only:
            return
        compare_turns(workload)
        (large,) = best_of([workload.chats(10 * args.chats, 4, cores)], by="seconds", repeats=1)
        print(f"Ten times the data: a peak of {large['peak_mb']} MB, against {usual['peak_mb']} MB")


if __name__ == "__main__":
    main()
