"""Time and peak memory of `prepare` as the number of conversations grows: python -m benchmarks.prepare_scale"""

import argparse
import json
import multiprocessing
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from ds_dflash.config.load import validate_config
from ds_dflash.data.prepare import prepare
from ds_dflash.target.tokenizer import load_tokenizer

WORDS = ("the", "a", "drafter", "target", "reads", "writes", "long", "short", "rows", "of", "tokens", "and", "then")


def write_chats(path: Path, count: int) -> None:
    """Distinct one-turn conversations of uneven length."""
    rng = random.Random(0)
    with path.open("w") as file:
        for number in range(count):
            question = f"Question {number}: {' '.join(rng.choices(WORDS, k=rng.randint(3, 12)))}?"
            answer = " ".join(rng.choices(WORDS, k=rng.randint(5, 40)))
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            file.write(json.dumps({"messages": messages}) + "\n")


def peak_megabytes() -> float:
    """This process's largest resident size so far. Linux gives it in KiB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def measure(model: str, count: int) -> dict[str, float]:
    """Prepare that many conversations, then open them again from the cache."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "chats.jsonl")
        write_chats(path, count)
        config = validate_config({"target": {"model": model}, "data": {"train": str(path), "cache_dir": folder}})
        tokenizer = load_tokenizer(config.target)
        before = peak_megabytes()
        start, cpu_start = time.perf_counter(), time.process_time()
        stats = prepare(config, tokenizer, len(tokenizer)).stats
        built, cpu_built = time.perf_counter(), time.process_time()
        prepare(config, tokenizer, len(tokenizer))
        return {
            "conversations": stats.conversations,
            "tokens": stats.tokens,
            "seconds": round(built - start, 1),
            "cpu_seconds": round(cpu_built - cpu_start, 1),
            "cache_hit_seconds": round(time.perf_counter() - built, 2),
            "peak_mb_before": round(before),
            "peak_mb": round(peak_megabytes()),
            "padding_share": round(stats.padding_share, 5),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[100_000, 1_000_000], help="numbers of conversations")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="whose tokenizer to use")
    args = parser.parse_args()
    for count in args.counts:
        # A process for each size, since a process's peak never falls.
        with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
            print(json.dumps(pool.submit(measure, args.model, count).result()), flush=True)


if __name__ == "__main__":
    main()
