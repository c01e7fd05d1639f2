"""The varied race: recipes at equal GPU time, for sampled traffic of many kinds.

The target writes its own prompts, and answers them with each entry's sampling. The baseline's steps
set the time budget, as in the race. Each drafter then decodes MT-Bench and GSM8K, greedily and
sampled. Half of each set is for choosing a recipe, and the other half for reporting it.
"""

import argparse
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean

import yaml

import ds_dflash
from benchmarks.race_results import steps_within
from benchmarks.race_runs import Entrant, curve, step_seconds, warm_up
from benchmarks.side_by_side import device_name, processes_context
from ds_dflash.decoding.sampling import Sampling
from ds_dflash.device import pick_device
from ds_dflash.evaluation.measure import Comparison, accepted_length
from ds_dflash.evaluation.prompts import PromptReader
from ds_dflash.exports.files import load_drafter
from ds_dflash.target.model import Target

BASELINE = "baseline"
TEMPERATURE = 0.7
HALVES = ("choose", "report")
_BASELINE_KEYS = ("generate.temperature=0", "drafter.sliding_window=null")
"""With these, the tuned recipe trains on greedy responses, and sees all of its context."""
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


def write_responses(config: Path, common: Sequence[str], own: Sequence[str]) -> Path:
    """Return the answers to the target's prompts, at the temperature of an entry's ``own`` keys."""
    run = ds_dflash.load_config(config, common)
    sampled = ds_dflash.generate(run)
    entry = ds_dflash.load_config(config, [*common, *own])
    temperature = entry.generate.temperature
    if temperature == run.generate.temperature:
        return sampled
    out = config.with_name(f"responses-{temperature:g}.jsonl")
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
        answered[name] = ds_dflash.generate(greedy, prompts, out)
    return answered


def train(
    entrants: Mapping[str, Entrant], args: argparse.Namespace
) -> dict[str, tuple[int, list[Path]]]:
    """Return each entry's steps and exports. An entry has one process, for all of its seeds."""
    pools = {name: ProcessPoolExecutor(1, processes_context()) for name in entrants}
    for future in [pools[name].submit(warm_up, entrant) for name, entrant in entrants.items()]:
        future.result()
    times = {
        name: pools[name].submit(step_seconds, entrant, args.timed_steps).result()
        for name, entrant in entrants.items()
    }
    print(f"Seconds a step: {times}", flush=True)

    trained = {}
    runs = []
    for name, entrant in entrants.items():
        steps = steps_within(1, args.steps, times[BASELINE], times[name])
        outputs = [args.out / "runs" / f"{name}-{seed}" for seed in range(args.seeds)]
        for seed, output in enumerate(outputs):
            overrides = [f"seed={seed}", f"train.max_steps={steps}", f"output_dir={output}"]
            export = output / "drafter"
            runs.append(pools[name].submit(curve, entrant, overrides, None, 0, export))
        trained[name] = (steps, [output / "drafter" for output in outputs])
    for run in runs:
        run.result()
    for pool in pools.values():
        pool.shutdown()
    return trained


def score(
    config: Path,
    sets: Mapping[str, Path],
    trained: Mapping[str, tuple[int, list[Path]]],
    args: argparse.Namespace,
) -> None:
    """Print the table of accepted lengths: the mean over the seeds, and their range."""
    run = ds_dflash.load_config(config, args.overrides)
    target = Target(run.target)
    new_tokens = run.generate.max_new_tokens
    limit = target.facts.max_positions - new_tokens
    reader = PromptReader(run.data, target.tokenizer, target.facts.vocab_size, limit)
    model = target.load(pick_device(), run.target_precision)
    cases = {}
    for temperature, repeats in ((0, 1), (TEMPERATURE, args.repeats)):
        for name, path in sets.items():
            prompts = reader.read(str(path)).ids * repeats
            cases[f"{name} at {temperature:g}"] = Comparison(
                model, prompts, new_tokens, target.eos_token_ids, Sampling(temperature), seed=0
            )
    print(f"\n{device_name()}\n| Entry | Steps | {' | '.join(cases)} |")
    for name, (steps, exports) in trained.items():
        drafters = [load_drafter(export, model.device, model.dtype) for export in exports]
        cells = []
        for case in cases.values():
            lengths = [accepted_length(case.decode(drafter, None)) for drafter in drafters]
            cells.append(f"{fmean(lengths):.3f} ({min(lengths):.3f} to {max(lengths):.3f})")
        print(f"| {name} | {steps} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("overrides", nargs="*", metavar="section.key=value", help="for every entry")
    add("--entry", nargs="+", action="append", required=True, help="a name, then its config keys")
    add("--mt-bench", type=Path, required=True, help="FastChat's question.jsonl")
    add("--gsm8k", type=Path, required=True, help="GSM8K's test.jsonl")
    add("--half", choices=HALVES, required=True, help="of the prompts to score on")
    add("--out", type=Path, required=True, help="responses that are already there are used")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--prompts", type=int, default=9000, help="for the target to write")
    add("--steps", type=int, default=500, help="the baseline's")
    add("--seeds", type=int, default=3)
    add("--repeats", type=int, default=3, help="sampled answers to each prompt")
    add("--timed-steps", type=int, default=24)
    args = parser.parse_args()
    args.out = args.out.absolute()
    if (args.out / "runs").exists():
        parser.error(f"{args.out}/runs has an earlier race's drafters; move it away")
    args.out.mkdir(parents=True, exist_ok=True)
    config = write_config(args)

    entries = {BASELINE: _BASELINE_KEYS} | {name: tuple(keys) for name, *keys in args.entry}
    entrants = {}
    # In another process, which gives the GPU's memory back.
    with ProcessPoolExecutor(1, processes_context()) as pool:
        for name, keys in entries.items():
            responses = pool.submit(write_responses, config, args.overrides, keys).result()
            data = ("data.synthetic_prompts=null", f"data.train={responses}")
            entrants[name] = Entrant(config, (*args.overrides, *data, *keys))
        sets = pool.submit(write_scoring_sets, config, args).result()
    score(config, sets, train(entrants, args), args)


if __name__ == "__main__":
    main()
