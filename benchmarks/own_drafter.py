"""Whole launches on long chats, without a drafter for the responses and with `auto`.

Each chat asks a number of questions, one after another, so its context grows to thousands of
tokens. The subject `folder` writes all responses with the first drafter that `auto` has left.
Before them, `compile` is a small launch that fills the compile cache for all.
"""

import argparse
import json
import time
from itertools import islice
from pathlib import Path

import yaml

from benchmarks.runs import launch, log_of
from benchmarks.side_by_side import device_name
from ds_dflash.run_folder import RunFolder

SUBJECTS = ("compile", "auto", "null", "folder")
_SMALL_CHATS = 8
_REPORTED = ("First drafter:", "The responses took", "With the drafter")


def write_chats(questions_file: Path, path: Path, chats: int, turns: int) -> None:
    lines = questions_file.read_bytes().splitlines()
    if chats * turns > len(lines):
        raise SystemExit(f"{chats} chats of {turns} turns need more than {len(lines)} questions.")
    questions = (json.loads(line)["question"] for line in lines)
    with path.open("w") as file:
        for _ in range(chats):
            file.write(json.dumps({"turns": list(islice(questions, turns))}) + "\n")


def write_config(args: argparse.Namespace) -> Path:
    chats = args.out / "chats.jsonl"
    write_chats(args.questions, chats, args.chats, args.turns)
    config = {
        "target": {"model": args.model},
        "data": {"prompts": str(chats), "row_tokens": 8192},
        "generate": {"max_new_tokens": 512},
        "drafter": {"variant": "dflash2", "num_layers": 3, "block_size": 8},
        "compile": {"cache_dir": str(args.out / "compiled")},
        "train": {"epochs": 1},
        "proof": {"max_prompts": 0},
        "mlflow": {"tracking_uri": f"sqlite:///{args.out.absolute()}/mlflow.db"},
    }
    path = args.out / "run.yaml"
    path.write_text(yaml.safe_dump(config))
    return path


def fill_compile_cache(config: Path, args: argparse.Namespace) -> None:
    chats = args.out / "few-chats.jsonl"
    write_chats(args.questions, chats, _SMALL_CHATS, min(args.turns, 8))
    overrides = [
        f"data.prompts={chats}",
        f"data.cache_dir={args.out}/compile-data",
        f"generate.first_prompts={_SMALL_CHATS // 2}",
        f"generate.batch_size={_SMALL_CHATS}",
        # What the long chats will get.
        "drafter.sliding_window=1024",
    ]
    launch(config, args.out / "compile", [*overrides, *args.overrides])


def measure(subject: str, config: Path, args: argparse.Namespace) -> None:
    drafter = subject
    if subject == "folder":
        drafter = str(RunFolder(RunFolder(args.out / "auto").first_drafter).drafter)
    output = args.out / subject
    started = time.monotonic()
    # A data cache that an earlier subject has filled would save this one time.
    overrides = [f"generate.drafter={drafter}", f"data.cache_dir={args.out}/{subject}-data"]
    launch(config, output, [*overrides, *args.overrides])
    wall_clock = time.monotonic() - started
    seconds = json.loads(RunFolder(output).phase_seconds.read_text())["seconds"]
    phases = ", ".join(f"{phase} {value:.0f}" for phase, value in seconds.items())
    lines = log_of(output).read_text().splitlines()
    said = [line for line in lines if any(words in line for words in _REPORTED)]
    print(f"{subject}: {wall_clock:.0f} s ({phases})", *said, sep="\n  ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="config keys for every launch")
    parser.add_argument("--questions", type=Path, required=True, help="JSONL, with `question`")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--chats", type=int, default=233)
    parser.add_argument("--turns", type=int, default=32)
    parser.add_argument("--only", nargs="+", choices=SUBJECTS, default=SUBJECTS)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    config = write_config(args)
    for subject in args.only:
        if subject == "compile":
            fill_compile_cache(config, args)
        else:
            measure(subject, config, args)
    print(f"{args.model} on {device_name()}")


if __name__ == "__main__":
    main()
