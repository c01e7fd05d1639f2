"""Accepted length against device seconds, for several recipes, each at its best learning rate.

Each recipe's step is first timed alone on the device, and it then gets as many steps as fit the time that the paper's
recipe takes for the config's `train.max_steps`. After that, runs may share the device.
"""

import argparse
import json
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from benchmarks.runs import logged, train_alone
from benchmarks.shapes import one_rank
from benchmarks.side_by_side import compare, device_name
from ds_dflash.pipeline.compiler import Compiler
from ds_dflash.pipeline.schedule import Item
from ds_dflash.training.drafter_role import DrafterRole
from ds_dflash.training.target_role import TargetRole
from ds_dflash.training.timing import Work, lone_engine

# A recipe is some of these, joined by "+".
PARTS = {
    "paper": (),
    "dpace": ("loss.weights=dpace",),
    "labels": ("loss.labels=target",),
    "kl": ("loss.kl=1",),
    "tv": ("loss.ce=0.1", "loss.tv=1.8"),
    "muon": ("train.optimizer=muon",),
    "reuse": ("train.draws_per_row=2",),
    "dflash2": ("drafter.variant=dflash2",),
    "dspark": ("drafter.variant=dspark",),
    "fp8": ("train.precision=fp8",),
    "fp8target": ("target.precision=fp8",),
    "allslots": ("loss.slot_sampling=false",),
}
_POINTS = 4


def overrides_of(recipe: str) -> list[str]:
    """The settings behind a recipe's name."""
    return [override for part in recipe.split("+") for override in PARTS[part]]


def whole_step(config: Path, overrides: Sequence[str], device: torch.device) -> Work:
    """The target, the drafter and the optimizer, as one rank runs them."""
    setup, numbers = one_rank(config, overrides), count()
    compiler = Compiler(setup.config.compile.backend, device, setup.config.compile_cache)
    target, role = TargetRole(setup, 0, False, device, compiler), DrafterRole(setup, device, compiler)
    engine = lone_engine(role, setup.config)
    role.rehearse(target.payload)

    def work() -> None:
        for item in [Item(next(numbers)) for _ in range(setup.rows_per_step)]:
            target.compute(item, None, target.payload)
            for draw in role.draws(item):
                engine.accumulate(target.payload, role.batch(draw), 1 / max(draw.weight, 1))
                engine.advance()

    return work


@dataclass(frozen=True)
class Study:
    """Runs are kept in ``out``; one that is there is not made again."""

    config: Path
    out: Path

    def settings(self, recipe: str) -> list[str]:
        """All runs share a compile cache."""
        return [f"compile.cache_dir={self.out / 'compile_cache'}", *overrides_of(recipe)]

    def step_seconds(self, recipes: Sequence[str]) -> dict[str, float]:
        """Measured in turns."""
        timed = compare({recipe: partial(whole_step, self.config, self.settings(recipe)) for recipe in recipes})
        if failed := {recipe: result["error"] for recipe, result in timed.items() if "error" in result}:
            raise RuntimeError(f"These recipes could not be timed: {failed}")
        return {recipe: result["ms"] / 1000 for recipe, result in timed.items()}

    def curve(self, recipe: str, steps: int, rate: float, seed: int) -> list[float]:
        """Accepted length on held-out data after each quarter of a run."""
        output = self.out / f"{recipe}-{steps}-{rate:g}-{seed}"
        schedule = [f"train.max_steps={steps}", f"train.eval_every_steps={steps // _POINTS}", f"checkpoint.every_steps={steps}"]
        if not (output / "drafter").exists():
            train_alone(self.config, output, [*self.settings(recipe), *schedule, f"train.lr={rate}", f"seed={seed}"])
        return list(logged(output, "eval/accepted_length").values())


def plot(results: dict[str, dict[str, Any]], path: Path) -> None:
    """Each recipe's mean, with a band from its lowest seed to its highest."""
    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    ranked = sorted(results.items(), key=lambda item: -item[1]["mean"])
    for place, (recipe, result) in enumerate(ranked):
        points = list(zip(*result["curves"], strict=True))
        times = [result["seconds"] * (index + 1) / _POINTS for index in range(_POINTS)]
        style = {"color": "black"} if recipe == "paper" else {"linestyle": "-" if place < 10 else "--"}
        (line,) = axes.plot(times, list(map(statistics.fmean, points)), marker=".", label=recipe, **style)
        axes.fill_between(times, list(map(min, points)), list(map(max, points)), color=line.get_color(), alpha=0.2, lw=0)
    axes.set(xlabel=f"seconds on {device_name()}", ylabel="accepted length, held out")
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, required=True, help="such as the one that learned_target writes")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--recipes", nargs="*", default=[], help=f"parts joined by '+', from: {', '.join(PARTS)}")
    parser.add_argument("--same-steps", nargs="*", default=[], help="recipes that get the paper's steps and rate")
    parser.add_argument("--rates", nargs="+", type=float, default=[1e-3, 3e-3, 9e-3])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    args = parser.parse_args()
    study, tuned = Study(args.config, args.out.absolute()), ["paper", *args.recipes]
    study.out.mkdir(parents=True, exist_ok=True)
    paper_steps = one_rank(args.config).steps
    seconds = study.step_seconds([*tuned, *args.same_steps])
    print(f"ms a step: { {recipe: round(1000 * value, 1) for recipe, value in seconds.items()} }", flush=True)
    shares = {recipe: seconds["paper"] / seconds[recipe] if recipe in tuned else 1 for recipe in seconds}
    steps = {recipe: int(paper_steps * share) // _POINTS * _POINTS for recipe, share in shares.items()}

    with ThreadPoolExecutor(args.jobs) as pool:
        trials = {r: {rate: pool.submit(study.curve, r, steps[r], rate, 0) for rate in args.rates} for r in tuned}
        sweeps, rates, runs = {}, {}, {}
        for recipe in seconds:
            if recipe in tuned:
                sweeps[recipe] = {rate: trial.result()[-1] for rate, trial in trials[recipe].items()}
                rates[recipe] = max(args.rates, key=sweeps[recipe].__getitem__)
                print(f"{recipe}, {steps[recipe]} steps, by rate: {sweeps[recipe]}", flush=True)
            rate = rates.setdefault(recipe, rates["paper"])
            runs[recipe] = [pool.submit(study.curve, recipe, steps[recipe], rate, seed) for seed in range(args.seeds)]

    results: dict[str, dict[str, Any]] = {}
    print("| Recipe | Rate | Steps | Seconds | Accepted length | Seeds | At half time | Gain |\n" + "|---" * 8 + "|")
    for recipe, futures in runs.items():
        curves = [future.result() for future in futures]
        final, total = [curve[-1] for curve in curves], steps[recipe] * seconds[recipe]
        mean, half = statistics.fmean(final), statistics.fmean(curve[_POINTS // 2 - 1] for curve in curves)
        results[recipe] = {"seconds": total, "mean": mean, "curves": curves, "by_rate": sweeps.get(recipe)}
        print(
            f"| {recipe} | {rates[recipe]:g} | {steps[recipe]} | {total:.1f} | {mean:.3f} | {min(final):.3f} to "
            f"{max(final):.3f} | {half:.3f} | {mean / results['paper']['mean'] - 1:+.1%} |"
        )
    (study.out / "results.json").write_text(json.dumps(results, indent=1))
    plot(results, study.out / "ablation.png")


if __name__ == "__main__":
    main()
