"""A race of sliding windows: the accepted length at the start of a conversation, and deep in one.

Each window is trained for the same steps, on short conversations and on those with long chats
added. The target writes all responses, and some turns of the long chats ask the first question
again, so that it can copy its answer. Each drafter then answers the same held-out questions three
ways: alone, behind earlier turns, and for a second time behind those turns.
"""

import argparse
import json
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ds_dflash
from benchmarks.race import add_workload, write_workload
from benchmarks.runs import launch
from benchmarks.side_by_side import device_name, print_cells, print_header, processes_context
from ds_dflash.config.schema import RunConfig
from ds_dflash.decoding.sampling import GREEDY
from ds_dflash.device import pick_device
from ds_dflash.drafter.model import Drafter
from ds_dflash.evaluation.comparison import Comparison, accepted_length
from ds_dflash.evaluation.intervals import ratio_margin
from ds_dflash.evaluation.prompts import PromptReader
from ds_dflash.exports.files import load_drafter, read_shape
from ds_dflash.target.model import Target

_TURNS_PER_COPY = 8
_CASES = ("start", "deep", "copy")
_MEMORY_SHARE = 0.15
"""Of the GPU, for decoding while runs train on it."""
_MIXED = "mixed"
"""The entry whose last layer has no window, and whose others have the default one."""
Chat = list[dict[str, str]]


def read_chats(path: Path) -> list[Chat]:
    """The question and the answer of each record."""
    records = map(json.loads, path.read_bytes().splitlines())
    return [
        [{"role": each["role"], "content": each["content"]} for each in record["messages"][-2:]]
        for record in records
    ]


def write_lines(path: Path, records: Iterable[Any]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_long_chats(path: Path, args: argparse.Namespace) -> None:
    """Have the target answer training questions one after another, in chats of many turns."""
    questions = [chat[0]["content"] for chat in read_chats(args.out / "train.jsonl")]
    chats = []
    for number in range(args.long_chats):
        turns = [
            questions[(number * args.turns + turn) % len(questions)] for turn in range(args.turns)
        ]
        for turn in range(_TURNS_PER_COPY, args.turns, _TURNS_PER_COPY):
            turns[turn] = args.copy_turn or turns[0]
        chats.append({"turns": turns})
    prompts = write_lines(args.out / "long_prompts.jsonl", chats)
    settings = ["generate.context_tokens=null", f"generate.batch_size={args.long_chats}"]
    config = ds_dflash.load_config(path, [*args.overrides, *settings])
    ds_dflash.generate(config, prompts, args.out / "long.jsonl")


def write_cases(target: Target, args: argparse.Namespace) -> None:
    """Write the prompts of each case. The earlier turns are held-out ones that are not asked."""
    chats = read_chats(args.out / "held_out.jsonl")
    asked = chats[: args.questions]
    history: Chat = []
    for chat in chats[args.questions :]:
        history += chat
        if len(target.tokenizer.apply_chat_template(history)["input_ids"]) >= args.depth:
            break
    else:
        raise SystemExit(f"--held-out has too few prompts for a depth of {args.depth}.")
    cases = {
        "start": [chat[:1] for chat in asked],
        "deep": [[*history, chat[0]] for chat in asked],
        "copy": [[*chat, *history, chat[0]] for chat in asked],
    }
    for name, prompts in cases.items():
        write_lines(args.out / f"{name}.jsonl", ({"messages": each} for each in prompts))


def start_runs(
    pool: ThreadPoolExecutor, config: Path, name: str, files: list[Path], args: argparse.Namespace
) -> dict[Path, Future[None]]:
    """Train each window on ``files``, and return the runs by their folders."""
    layers = ds_dflash.load_config(config, args.overrides).drafter.num_layers
    assert layers is not None
    common = [*args.overrides, f"data.train={json.dumps(list(map(str, files)))}"]
    common += [f"train.max_steps={args.steps}", "proof.max_prompts=0"]
    runs = {}
    for window in args.windows:
        setting = f"drafter.sliding_window={window}"
        if window == _MIXED:
            setting = f"drafter.sliding_layers={list(range(layers - 1))}"
        folder = args.out / f"{name}-{window}"
        runs[folder] = pool.submit(launch, config, folder, [*common, setting])
    return runs


def score_cell(case: Comparison, drafter: Drafter) -> str:
    """The accepted length, and the half-width of its 95% interval."""
    drafted = case.decode(drafter, drafter.shape.draft_tokens)
    length = accepted_length(drafted)
    return f"{length:.2f} ± {length * ratio_margin(case.samples(drafted)):.2f}"


def score(config: RunConfig, runs: Mapping[Path, Future[None]], args: argparse.Namespace) -> None:
    """Print a line for each run, once it has ended."""
    target = Target(config.target)
    write_cases(target, args)
    model = target.load(pick_device(), config.target_precision)
    limit = target.facts.max_positions - args.max_new_tokens
    reader = PromptReader(config.data, target.tokenizer, target.facts.vocab_size, limit)
    cases = []
    for name in args.cases:
        prompts = reader.read(str(args.out / f"{name}.jsonl")).ids
        case = Comparison(model, prompts, args.max_new_tokens, target.eos_token_ids, GREEDY, 0)
        case.engine_options["memory_share"] = _MEMORY_SHARE
        cases.append(case)
    print(device_name())
    print_header("Run", "Window", *args.cases)
    for run, launched in runs.items():
        launched.result()
        drafter = load_drafter(run / "drafter", model.device, model.dtype)
        shape = read_shape(str(run / "drafter"))
        window = f"{shape.sliding_window}" if shape.sliding_layers else "none"
        print_cells(run.name, window, *(score_cell(case, drafter) for case in cases))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload(parser)
    add = parser.add_argument
    add("--windows", nargs="+", default=["auto", "null", "64", "512", "2048", _MIXED])
    add("--cases", nargs="+", choices=_CASES, default=_CASES)
    add("--steps", type=int, default=440)
    add("--long-chats", type=int, default=100, help="0 trains on short conversations only")
    add("--turns", type=int, default=32, help="of each long chat")
    add("--copy-turn", help="the text of every eighth turn; default: the first question again")
    add("--depth", type=int, default=7000, help="tokens of earlier turns")
    add("--questions", type=int, default=96)
    add("--max-new-tokens", type=int, default=128)
    add("--at-once", type=int, default=1, help="runs that train side by side")
    args = parser.parse_args()
    args.out = args.out.absolute()

    path = write_workload(args)
    short = args.out / "train.jsonl"
    long = args.out / "long.jsonl"
    with ThreadPoolExecutor(args.at_once) as pool:
        runs = start_runs(pool, path, "short", [short], args)
        if args.long_chats:
            if not long.exists():
                with ProcessPoolExecutor(1, processes_context()) as writer:
                    writer.submit(write_long_chats, path, args).result()
            runs |= start_runs(pool, path, "long", [short, long], args)
        score(ds_dflash.load_config(path, args.overrides), runs, args)


if __name__ == "__main__":
    main()
