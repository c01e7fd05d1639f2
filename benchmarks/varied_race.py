"""The varied race: recipes at equal GPU time, for sampled traffic of many kinds.

The target writes its own prompts, and answers them with each entry's sampling. The baseline's steps
set the time budget, as in the race. Each drafter then decodes MT-Bench and GSM8K, greedily and
sampled. Half of each set is for choosing a recipe, and the other half for reporting it.

An entry is the tuned recipe with the sizes that ``ds-dflash init`` proposes, and with its own keys.
"""

import argparse
import json
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from functools import cache
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import yaml

import ds_dflash
from benchmarks.race_results import steps_within
from benchmarks.race_runs import Entrant, curve, step_seconds, warm_up
from benchmarks.side_by_side import device_name, processes_context
from ds_dflash.decoding.sampling import Sampling
from ds_dflash.device import pick_device
from ds_dflash.evaluation.comparison import Comparison, accepted_length
from ds_dflash.evaluation.prompts import PromptReader
from ds_dflash.exports.files import load_drafter
from ds_dflash.generation.job_settings import JobFiles
from ds_dflash.generation.journal import journal_folder
from ds_dflash.scaffold.drafter import suggest_taps_and_widths
from ds_dflash.target.model import Target

BASELINE = "baseline"
TEMPERATURE = 0.7
HALVES = ("choose", "report")
_BASELINE_KEYS = (
    "generate.temperature=0",
    "drafter.sliding_window=null",
    "loss.ce=1",
    "loss.kl=2",
    "loss.top_k=8",
    "loss.selector_soft=0.67",
    "loss.features=6",
)
"""The DFlash2 that was tuned for greedy answers to GSM8K, with the target's own widths."""
_RATES = ("train.lr=", "train.lr_decay_share=", "train.momentum=", "train.weight_decay=")
"""Entries that differ only in these share their processes, and their step's time."""
_CACHE_TOKENS = 65536
"""For each entry's decoder, which shares the GPU with the training."""
_NEW_TOKENS = 256
_GSM8K_QUESTIONS = 200


def write_config(args: argparse.Namespace) -> Path:
    settings = {
        "output_dir": str(args.out / "data"),
        "target": {"model": args.model},
        "data": {"synthetic_prompts": args.prompts, "row_tokens": 8192, "eval_share": 0},
        "drafter": {"variant": "dflash2", "num_layers": 3, "block_size": 8},
        "generate": {
            "temperature": TEMPERATURE,
            "max_new_tokens": _NEW_TOKENS,
            "context_tokens": 1024,
        },
    }
    path = args.out / "run.yaml"
    path.write_text(yaml.safe_dump(settings))
    return path


def is_given(prompts: Path, answers: Path) -> bool:
    """Whether the user put ``answers`` there. ``generate`` checks the settings of its own."""
    return answers.exists() and not journal_folder(JobFiles(str(prompts), answers)).exists()


def write_responses(config: Path, common: Sequence[str], own: Sequence[str]) -> Path:
    """Return the answers to the target's prompts, at the temperature of an entry's ``own`` keys."""
    run = ds_dflash.load_config(config, common)
    entry = ds_dflash.load_config(config, [*common, *own])
    temperature = entry.generate.temperature
    out = config.with_name(f"responses-{temperature:g}.jsonl")
    if is_given(run.folder.prompts, out):
        return out
    answered = ds_dflash.generate(run)
    if temperature == run.generate.temperature:
        return answered
    return ds_dflash.generate(entry, run.folder.prompts, out)


def write_scoring_sets(config: Path, args: argparse.Namespace) -> dict[str, Path]:
    """Answer the half that is asked for, so that MT-Bench's second turns have a history."""
    half = HALVES.index(args.half)
    first = 0 if args.half == "report" else _GSM8K_QUESTIONS
    sets = {
        "MT-Bench": args.mt_bench.read_bytes().splitlines()[half::2],
        "GSM8K": args.gsm8k.read_bytes().splitlines()[first : first + _GSM8K_QUESTIONS],
    }
    greedy = ds_dflash.load_config(config, [*args.overrides, "generate.temperature=0"])
    answered = {}
    for name, lines in sets.items():
        prompts = args.out / f"{name}-{args.half}.jsonl"
        prompts.write_bytes(b"\n".join(lines))
        out = prompts.with_suffix(".answered.jsonl")
        answered[name] = out if is_given(prompts, out) else ds_dflash.generate(greedy, prompts, out)
    return answered


def proposed_sizes(config: Path, overrides: Sequence[str]) -> list[str]:
    """The keys that ``init`` adds for a small target."""
    run = ds_dflash.load_config(config, overrides)
    suggestions = suggest_taps_and_widths(run.drafter, Target(run.target).facts)
    return [f"{each.key}={json.dumps(each.value)}" for each in suggestions]


class Scoring(NamedTuple):
    """What every drafter decodes."""

    config: Path
    overrides: tuple[str, ...]
    sets: tuple[tuple[str, Path], ...]
    repeats: int


@cache
def _cases(scoring: Scoring) -> dict[str, Comparison]:
    run = ds_dflash.load_config(scoring.config, scoring.overrides)
    target = Target(run.target)
    new_tokens = run.generate.max_new_tokens
    limit = target.facts.max_positions - new_tokens
    reader = PromptReader(run.data, target.tokenizer, target.facts.vocab_size, limit)
    model = target.load(pick_device(), run.target_precision)
    cases = {}
    for temperature, repeats in ((0, 1), (TEMPERATURE, scoring.repeats)):
        for name, path in scoring.sets:
            prompts = reader.read(str(path)).ids * repeats
            case = Comparison(
                model, prompts, new_tokens, target.eos_token_ids, Sampling(temperature), seed=0
            )
            case.engine_options["cache_tokens"] = _CACHE_TOKENS
            cases[f"{name} at {temperature:g}"] = case
    return cases


def score(scoring: Scoring, export: Path) -> dict[str, float]:
    """The drafter's accepted length in each case."""
    cases = _cases(scoring)
    model = next(iter(cases.values())).target
    drafter = load_drafter(export, model.device, model.dtype)
    lengths = {name: accepted_length(case.decode(drafter, None)) for name, case in cases.items()}
    print(export.parent.name, lengths, flush=True)
    return lengths


class Entry(NamedTuple):
    entrant: Entrant
    rates: tuple[str, ...]

    @classmethod
    def of(cls, config: Path, keys: Sequence[str]) -> "Entry":
        rates = tuple(key for key in keys if key.startswith(_RATES))
        return cls(Entrant(config, tuple(key for key in keys if key not in rates)), rates)


def steps_in_equal_time(
    entries: Mapping[str, Entry],
    trainers: Mapping[Entrant, ProcessPoolExecutor],
    args: argparse.Namespace,
) -> dict[str, int]:
    timed = {
        each: pool.submit(step_seconds, each, args.timed_steps).result()
        for each, pool in trainers.items()
    }
    times = {name: timed[entry.entrant] for name, entry in entries.items()}
    steps = {name: steps_within(1, args.steps, times[BASELINE], times[name]) for name in entries}
    print(f"Seconds a step: {times}\nSteps: {steps}", flush=True)
    return steps


def race(entries: Mapping[str, Entry], scoring: Scoring, args: argparse.Namespace) -> None:
    """Each entrant has one process that trains its runs, and one that scores them as they come."""
    entrants = dict.fromkeys(entry.entrant for entry in entries.values())
    trainers = {each: ProcessPoolExecutor(1, processes_context()) for each in entrants}
    scorers = {each: ProcessPoolExecutor(1, processes_context()) for each in entrants}
    for future in [pool.submit(warm_up, each) for each, pool in trainers.items()]:
        future.result()
    steps = dict.fromkeys(entries, args.steps)
    if not args.equal_steps:
        steps = steps_in_equal_time(entries, trainers, args)

    runs = {}
    for seed, (name, (entrant, rates)) in product(range(args.seeds), entries.items()):
        output = args.out / "runs" / f"{name}-{seed}"
        keys = [*rates, f"seed={seed}", f"train.max_steps={steps[name]}", f"output_dir={output}"]
        export = output / "drafter"
        runs[trainers[entrant].submit(curve, entrant, keys, None, 0, export)] = (name, export)
    for pool in trainers.values():
        pool.shutdown(wait=False)
    scores: dict[str, list[Future[dict[str, float]]]] = {name: [] for name in entries}
    for run in as_completed(runs):
        run.result()
        name, export = runs[run]
        scores[name].append(scorers[entries[name].entrant].submit(score, scoring, export))
    print_table(steps, {name: [each.result() for each in scores[name]] for name in entries})
    for pool in scorers.values():
        pool.shutdown()


def print_table(
    steps: Mapping[str, int], scores: Mapping[str, Sequence[Mapping[str, float]]]
) -> None:
    """The accepted lengths: the mean over the seeds, and their range."""
    cases = list(next(iter(scores.values()))[0])
    print(f"\n{device_name()}\n| Entry | Steps | {' | '.join(cases)} |")
    for name, seeds in scores.items():
        cells = []
        for case in cases:
            lengths = [seed[case] for seed in seeds]
            cells.append(f"{fmean(lengths):.3f} ({min(lengths):.3f} to {max(lengths):.3f})")
        print(f"| {name} | {steps[name]} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("overrides", nargs="*", metavar="section.key=value", help="for every entry")
    add("--entry", nargs="+", action="append", required=True, help="a name, then its config keys")
    add("--mt-bench", type=Path, required=True, help="FastChat's question.jsonl")
    add("--gsm8k", type=Path, required=True, help="GSM8K's test.jsonl")
    add("--half", choices=HALVES, required=True, help="of the prompts to score on")
    add("--out", type=Path, required=True, help="may have responses-T.jsonl, *.answered.jsonl")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--prompts", type=int, default=9000, help="for the target to write")
    add("--steps", type=int, default=500, help="the baseline's")
    add("--equal-steps", action="store_true", help="no baseline; every entry takes --steps")
    add("--seeds", type=int, default=3)
    add("--repeats", type=int, default=3, help="sampled answers to each prompt")
    add("--timed-steps", type=int, default=24)
    args = parser.parse_args()
    args.out = args.out.absolute()
    if (args.out / "runs").exists():
        parser.error(f"{args.out}/runs has an earlier race's drafters; move it away")
    args.out.mkdir(parents=True, exist_ok=True)
    config = write_config(args)

    sizes = proposed_sizes(config, args.overrides)
    recipes = {name: (*sizes, *keys) for name, *keys in args.entry}
    if not args.equal_steps:
        recipes = {BASELINE: _BASELINE_KEYS, **recipes}
    entries = {}
    # In another process, which gives the GPU's memory back.
    with ProcessPoolExecutor(1, processes_context()) as pool:
        for name, keys in recipes.items():
            responses = pool.submit(write_responses, config, args.overrides, keys).result()
            data = ("data.synthetic_prompts=null", f"data.train={responses}")
            entries[name] = Entry.of(config, (*args.overrides, *data, *keys))
        sets = pool.submit(write_scoring_sets, config, args).result()
    scoring = Scoring(config, tuple(args.overrides), tuple(sets.items()), args.repeats)
    race(entries, scoring, args)


if __name__ == "__main__":
    main()
