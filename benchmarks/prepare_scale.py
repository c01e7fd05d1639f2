"""How `prepare` scales with turns, cores and data: python -m benchmarks.prepare_scale"""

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

_REPEATS = 3


def chats(words: list[str], count: int, turns: int) -> Iterator[list[dict[str, str]]]:
    """Distinct chats of about 375 tokens a turn, in words whose frequencies fall off as a language's do."""
    rng = random.Random(0)

    def text(least: int, most: int) -> str:
        return (
            " ".join(
                words[int(len(words) ** rng.random()) - 1] for _ in range(rng.randint(least, most))
            )
            + "."
        )

    for _ in range(count):
        pairs = [(("user", text(20, 80)), ("assistant", text(150, 470))) for _ in range(turns)]
        yield [{"role": role, "content": content} for pair in pairs for role, content in pair]


def write_chats(path: Path, words: list[str], count: int, turns: int) -> None:
    with path.open("w") as file:
        file.writelines(
            json.dumps({"messages": messages}) + "\n" for messages in chats(words, count, turns)
        )


def write_log(path: Path, words: list[str], count: int, turns: int) -> None:
    """The same chats with a line for each request, shuffled."""
    lines = [
        json.dumps({"messages": messages[:end], "response": messages[end]}) + "\n"
        for messages in chats(words, count, turns)
        for end in range(1, len(messages), 2)
    ]
    random.Random(0).shuffle(lines)
    path.write_text("".join(lines))


def cpu_seconds() -> float:
    """Of this process and the workers that it has ended."""
    return sum(os.times()[:4])


def measure(model: str, tokenizer: Any, path: Path, cores: int, row_tokens: int) -> dict[str, Any]:
    """Prepare the file on that many cores, then open it again from the cache."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    with tempfile.TemporaryDirectory() as folder:
        data = {"train": str(path), "cache_dir": folder, "row_tokens": row_tokens}
        config = validate_config({"target": {"model": model}, "data": data})
        start, cpu_start, own_start = time.perf_counter(), cpu_seconds(), time.process_time()
        prepared = prepare(config.data, tokenizer, len(tokenizer))
        built, cpu, own = (
            time.perf_counter(),
            cpu_seconds() - cpu_start,
            time.process_time() - own_start,
        )
        prepare(config.data, tokenizer, len(tokenizer))
    assert not prepared.stats.truncated
    peaks = [
        resource.getrusage(who).ru_maxrss
        for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    ]
    return {
        "cores": cores,
        "bytes": path.stat().st_size,
        "conversations": prepared.stats.conversations,
        "tokens": prepared.stats.tokens,
        "seconds": round(built - start, 2),
        "cpu_seconds": round(cpu, 2),
        # More cores do not shorten this part.
        "parent_cpu_seconds": round(own, 2),
        "cache_hit_seconds": round(time.perf_counter() - built, 2),
        # Linux gives them in KiB.
        "peak_mb": round(peaks[0] * 1024 / 1e6),
        "worker_peak_mb": round(peaks[1] * 1024 / 1e6),
        "fingerprint": prepared.fingerprint,
    }


def best_of(
    *runs: Callable[[], dict[str, Any]], by: str, repeats: int = _REPEATS
) -> list[dict[str, Any]]:
    """The runs take turns, so that a busy minute does not fall on one of them alone."""
    rounds = [[apart(run) for run in runs] for _ in range(repeats)]
    best = [min(results, key=lambda result: result[by]) for results in zip(*rounds, strict=True)]
    print(*map(json.dumps, best), sep="\n", flush=True)
    return best


def apart(run: Callable[[], Any]) -> Any:
    """In a process of its own, since a process's peak never falls."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("fork")) as pool:
        return pool.submit(run).result()


def compare_logs(model: str, tokenizer: Any, words: list[str], folder: Path) -> None:
    """A log against two of ten times its bytes: one has more conversations, and the other longer ones."""
    runs = []
    for count, turns in ((100, 10), (1000, 10), (100, 33)):
        path = folder / f"log-{count}x{turns}.jsonl"
        apart(partial(write_log, path, words, count, turns))
        runs.append(partial(measure, model, tokenizer, path, 1, 32_768))
    small, *larger = best_of(*runs, by="cpu_seconds")
    for what, large in zip(("more", "longer"), larger, strict=True):
        size = large["bytes"] / small["bytes"]
        cost = large["cpu_seconds"] / small["cpu_seconds"]
        peaks = f"a peak of {large['peak_mb']} MB, against {small['peak_mb']} MB"
        print(
            f"A log of {size:.1f} times the bytes, by {what} conversations: {cost:.1f} times the cost, and {peaks}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--chats",
        type=int,
        default=2000,
        help="of four turns; memory is also taken at ten times that",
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
    tokenizer, cores = (
        Target(TargetConfig(model=args.model)).tokenizer,
        len(os.sched_getaffinity(0)),
    )
    pieces = (tokenizer.decode([token]) for token in range(len(tokenizer)))
    words = [piece[1:] for piece in pieces if piece.startswith(" ") and piece[1:].isalpha()]
    with tempfile.TemporaryDirectory() as folder:
        if args.logs:
            compare_logs(args.model, tokenizer, words, Path(folder))
            return

        def case(
            count: int, turns: int, cores: int, row_tokens: int = 4096
        ) -> Callable[[], dict[str, Any]]:
            if not (path := Path(folder, f"{count}x{turns}.jsonl")).exists():
                write_chats(path, words, count, turns)
            return partial(measure, args.model, tokenizer, path, cores, row_tokens)

        runs = best_of(
            *(case(args.chats, 4, count) for count in sorted({1, min(2, cores), cores})),
            by="seconds",
        )
        one, every = runs[0], runs[-1]
        assert len({run["fingerprint"] for run in runs}) == 1
        print(
            f"Four turns: {one['tokens'] / one['cpu_seconds']:,.0f} tokens a CPU second on one core"
        )
        for run in runs[1:]:
            print(
                f"{run['cores']} cores: {one['seconds'] / run['seconds']:.2f} times as fast as one, with equal rows"
            )
        if args.cores_only:
            return
        # The same number of tokens on both sides, so that a run's fixed cost does not flatter the longer chats.
        costs = best_of(
            *(case(2400 // turns, turns, 1, 262_144) for turns in (4, 40, 400)), by="cpu_seconds"
        )
        for turns, short, long in zip((4, 40), costs, costs[1:], strict=False):
            ratio = 10 * long["cpu_seconds"] / short["cpu_seconds"]
            print(f"A chat of {10 * turns} turns costs {ratio:.1f} times as much as one of {turns}")
        (large,) = best_of(case(10 * args.chats, 4, cores), by="seconds", repeats=1)
        print(f"Ten times the data: a peak of {large['peak_mb']} MB, against {every['peak_mb']} MB")


if __name__ == "__main__":
    main()
