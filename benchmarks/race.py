"""The race: each recipe's held-out accepted length after the same GPU time.

The target is real, and answers the prompts itself. The baseline's steps set the time budget. Each
recipe's step is timed with the device to itself, and the recipe gets the steps that fit its share
of the budget, both by the wall clock and in kernel time. The runs then share the device.
"""

import argparse
import json
import traceback
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

import ds_dflash
from benchmarks.race_results import PEER, Curve, Result, Seconds, plot, steps_within, table
from benchmarks.race_runs import Entrant, curve, step_seconds, warm_up
from benchmarks.side_by_side import device_name, processes_context

BASELINE = "baseline"
FP8 = "tuned-fp8"
_DFLASH2 = "drafter.variant=dflash2"
_LILICORR = (
    "drafter.variant=lilicorr",
    "drafter.lilicorr_hidden_size=256",
    "drafter.lilicorr_factor_dim=256",
    "drafter.lilicorr_candidate_topk=16",
)
RECIPES = {
    BASELINE: ("recipe=paper", _DFLASH2, "train.optimizer=muon", "loss.weights=dpace"),
    "paper": ("recipe=paper",),
    "tuned-dflash2": ("recipe=tuned", _DFLASH2),
    "tuned-dflash": ("recipe=tuned",),
    "tuned-lilicorr": ("recipe=tuned", *_LILICORR),
    FP8: ("recipe=tuned", _DFLASH2, "train.precision=fp8"),
    PEER: ("recipe=paper", _DFLASH2),
}
_DEFAULT_ENTRIES = [
    ("tuned-dflash2", 1.0),
    ("tuned-dflash2", 0.33),
    ("tuned-dflash2", 0.25),
    ("tuned-dflash", 1.0),
    (PEER, 1.0),
]
_EVALUATIONS = 4


def add_workload(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that ``write_workload`` reads."""
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", required=True, help="to train on")
    parser.add_argument("--held-out", required=True, help="other prompts, to measure on")
    parser.add_argument(
        "--out", type=Path, required=True, help="responses that are already there are used"
    )
    parser.add_argument("overrides", nargs="*", metavar="section.key=value", help="for every run")


def write_workload(args: argparse.Namespace) -> Path:
    """Have the target answer the prompts, and return a config for its responses."""
    out = args.out.absolute()
    train = out / "train.jsonl"
    held_out = out / "held_out.jsonl"
    settings = {
        "output_dir": str(out / "runs"),
        "target": {"model": args.model},
        "data": {"train": str(train), "eval": str(held_out), "row_tokens": 8192},
        "drafter": {"num_layers": 3, "block_size": 8},
        "generate": {"max_new_tokens": 256, "context_tokens": 1024},
    }
    out.mkdir(parents=True, exist_ok=True)
    path = out / "run.yaml"
    path.write_text(yaml.safe_dump(settings))
    # In another process, which gives the GPU's memory back.
    with ProcessPoolExecutor(1, processes_context()) as pool:
        for prompts, responses in ((args.prompts, train), (args.held_out, held_out)):
            if not responses.exists():
                config = ds_dflash.load_config(path, args.overrides)
                pool.submit(ds_dflash.generate, config, prompts, responses).result()
    return path


class Workers:
    """A recipe's processes: one for each seed, or for the peer, one for each learning rate."""

    def __init__(self, config: Path, recipe: str, args: argparse.Namespace) -> None:
        self._recipe = recipe
        self._is_tuned = recipe.startswith("tuned")
        overrides = (*args.overrides, *RECIPES[recipe])
        if not self._is_tuned:
            # The tuned recipe chooses these itself.
            sizes = ("train.rows_per_step=1", f"data.anchors_per_row={args.anchors}")
            overrides = (*sizes, *overrides)
        if recipe == PEER:
            self._entrant = Entrant(config, overrides, "benchmarks.race_speculators:Speculators")
            settings = [f"train.lr={rate}" for rate in args.peer_rates]
        else:
            self._entrant = Entrant(config, overrides)
            settings = [f"seed={seed}" for seed in range(args.seeds)]
        self._pools = {setting: ProcessPoolExecutor(1, processes_context()) for setting in settings}

    def start_warm_up(self) -> list[Future[None]]:
        return [pool.submit(warm_up, self._entrant) for pool in self._pools.values()]

    def time_step(self, repeats: int) -> Seconds:
        first = next(iter(self._pools.values()))
        return first.submit(step_seconds, self._entrant, repeats).result()

    def start_runs(self, share: float, steps: int, scratch: Path) -> list[Future[Curve]]:
        """Train in each process. A tuned recipe's first seed is exported if it has all the time."""
        output_dir = scratch / f"{self._recipe}-{share}"
        runs = []
        for setting, pool in self._pools.items():
            export_to = None
            if self._is_tuned and share == 1 and setting == "seed=0":
                export_to = self._entrant.config.parent / self._recipe
            overrides = [setting, f"train.max_steps={steps}", f"output_dir={output_dir}"]
            run = pool.submit(curve, self._entrant, overrides, scratch, _EVALUATIONS, export_to)
            runs.append(run)
        return runs

    def exit_when_done(self) -> None:
        """Have each process exit after its last run, which frees its memory for the others."""
        for pool in self._pools.values():
            pool.shutdown(wait=False)


def race(config: Path, args: argparse.Namespace, scratch: Path) -> list[Result]:
    entries = [(BASELINE, 1.0), *args.entries]
    workers = {recipe: Workers(config, recipe, args) for recipe in dict(entries)}
    warm_ups = [future for each in workers.values() for future in each.start_warm_up()]
    for future in warm_ups:
        future.result()
    times = {recipe: each.time_step(args.timed_steps) for recipe, each in workers.items()}
    print(f"Seconds a step: {times}", flush=True)

    runs = []
    for recipe, share in entries:
        # FP8 gets bf16's steps, to show what the precision alone costs.
        timed_recipe = "tuned-dflash2" if recipe == FP8 else recipe
        steps = steps_within(share, args.steps, times[BASELINE], times[timed_recipe])
        runs.append(workers[recipe].start_runs(share, steps, scratch))
    for each in workers.values():
        each.exit_when_done()

    results = []
    for (recipe, share), futures in zip(entries, runs, strict=True):
        curves = [_curve_of(future) for future in futures]
        results.append(Result(recipe, share, times[recipe], curves))
    return results


def _curve_of(run: Future[Curve]) -> Curve:
    """Wait for the run. A failed one has an empty curve, so that the others are still reported."""
    error = run.exception()
    if error is not None:
        traceback.print_exception(error)
        return {}
    return run.result()


def _entry(text: str) -> tuple[str, float]:
    recipe, _, share = text.partition(":")
    if recipe not in RECIPES.keys() - {BASELINE} or not float(share) > 0:
        raise ValueError(text)
    return recipe, float(share)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload(parser)
    usage = f"RECIPE:SHARE of the time, with a recipe from {', '.join(list(RECIPES)[1:])}"
    parser.add_argument("--entries", nargs="+", type=_entry, default=_DEFAULT_ENTRIES, help=usage)
    parser.add_argument("--steps", type=int, default=1200, help="the baseline's")
    parser.add_argument(
        "--anchors", type=int, default=1024, help="in a row, for all but the tuned recipe"
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peer-rates", nargs="+", type=float, default=[0.0015, 0.004])
    parser.add_argument("--timed-steps", type=int, default=24)
    args = parser.parse_args()
    if FP8 in dict(args.entries) and "tuned-dflash2" not in dict(args.entries):
        parser.error(f"{FP8} takes the steps of tuned-dflash2, so enter that too")
    config = write_workload(args)
    with TemporaryDirectory() as scratch:
        results = race(config, args, Path(scratch))
    results_file = args.out / "results.json"
    results_file.write_text(json.dumps(list(map(asdict, results)), indent=1))
    complete = [result for result in results if all(result.curves)]
    if complete:
        print(f"\n{device_name()}\n{table(complete)}", flush=True)
        plot(complete, list(RECIPES), device_name(), args.out / "race.png")
    if len(complete) < len(results):
        raise SystemExit(f"Some runs failed. {results_file} has the others of their entries.")


if __name__ == "__main__":
    main()
