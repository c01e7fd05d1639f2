"""Accepted length against device seconds, for several recipes, each at its best learning rate.

Each recipe has a process. Its step is timed with the device to itself, and it then gets as many steps as fit the time
that the paper's recipe takes for the config's steps. After that, the recipes share the device.
"""

import argparse
import json
import statistics
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from matplotlib.figure import Figure

from benchmarks.kept_states import fill_payload
from benchmarks.shapes import one_rank
from benchmarks.side_by_side import device_name, processes_context
from ds_dflash.pipeline.compiler import Compiler
from ds_dflash.pipeline.device import local_device
from ds_dflash.pipeline.schedule import Item
from ds_dflash.training.drafter_role import DrafterRole
from ds_dflash.training.optimizer import learning_rate
from ds_dflash.training.payload import Payload
from ds_dflash.training.target_role import TargetRole
from ds_dflash.training.timing import lone_engine, seconds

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
_POINTS, _MOST_RATES, _RATE_STEP = 4, 5, 2.5


@cache
def _target(config: Path, recipe: str) -> tuple[TargetRole, Compiler]:
    setup = one_rank(config, [override for part in recipe.split("+") for override in PARTS[part]])
    compiler = Compiler(setup.config.compile.backend, local_device())
    return TargetRole(setup, 0, False, local_device(), compiler), compiler


class Run:
    """The trainer's target, drafter and engine on one rank, with no checkpoints and no tracking."""

    def __init__(self, config: Path, recipe: str, steps: int, rate: float, seed: int, kept: Path | None = None) -> None:
        self._kept = kept
        self.target, compiler = _target(config, recipe)
        settings = self.target.setup.config.updated("train", lr=rate).model_copy(update={"seed": seed})
        self.setup = self.target.setup = replace(self.target.setup, config=settings, steps=steps)
        self.role = DrafterRole(self.setup, self.target.device, compiler)
        self.engine = lone_engine(self.role, settings)
        self.role.rehearse(self.target.payload)

    def step(self, step: int) -> None:
        """Train."""
        self.engine.set_rate(learning_rate(self.setup.config.train, step, self.setup.steps))
        rows = {item: self.role.draws(item) for item in self.setup.schedule(0).training_items(step, 0, 1)}
        weight = sum(draw.weight for draws in rows.values() for draw in draws)
        for item, draws in rows.items():
            payload = self._payload(item)
            for draw in draws:
                self.engine.accumulate(payload, self.role.batch(draw), 1 / max(weight, 1))
                self.engine.advance()

    def evaluate(self) -> float:
        """The held-out accepted length."""
        items = [Item(number, held_out=True) for number in range(len(self.setup.data.eval))]
        return self.role.evaluate(items, map(self._payload, items))["eval/accepted_length"]

    def _payload(self, item: Item) -> Payload:
        if self._kept is None:
            self.target.compute(item, None, self.target.payload)
        else:
            fill_payload(self.target, item, self._kept)
        return self.target.payload


def step_seconds(config: Path, recipe: str, repeats: int) -> float:
    """The median step."""
    run, steps = Run(config, recipe, repeats + 2, 1e-4, 0), count(1)
    return seconds(lambda: run.step(next(steps)), run.target.device, repeats)


def curve(config: Path, recipe: str, steps: int, rate: float, seed: int, kept: Path | None) -> list[float]:
    """The accepted length after each quarter of a run."""
    run, points = Run(config, recipe, steps, rate, seed, kept), []
    for step in range(1, steps + 1):
        run.step(step)
        if step % (steps // _POINTS) == 0:
            points.append(run.evaluate())
    print(f"{recipe}: {steps} steps at {rate:g}, seed {seed}: {[round(point, 4) for point in points]}", flush=True)
    return points


def study(
    pool: ProcessPoolExecutor, recipe: str, steps: int, args: argparse.Namespace, papers: Future[float]
) -> dict[str, Any]:
    """Try each rate with the first seed, and further rates while the best is at an end; then the other seeds."""

    def train(rate: float, seed: int) -> list[float]:
        return pool.submit(curve, args.config, recipe, steps, rate, seed, args.kept).result()

    rates = [papers.result()] if recipe in args.same_steps else args.rates
    tried = {rate: train(rate, 0) for rate in rates}
    best = max(tried, key=lambda rate: tried[rate][-1])
    while 1 < len(tried) < _MOST_RATES and best in (min(tried), max(tried)):
        further = best * _RATE_STEP if best == max(tried) else best / _RATE_STEP
        tried[further] = train(further, 0)
        best = max(tried, key=lambda rate: tried[rate][-1])
    if recipe == "paper":
        papers.set_result(best)
    curves = [tried[best], *(train(best, seed) for seed in range(1, args.seeds))]
    mean = statistics.fmean(points[-1] for points in curves)
    return {"steps": steps, "rate": best, "mean": mean, "curves": curves, "by_rate": tried}


def plot(results: dict[str, dict[str, Any]], path: Path) -> None:
    """Each recipe's mean, with a band from its lowest seed to its highest."""
    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    ranked = sorted(results.items(), key=lambda item: -item[1]["mean"])
    for place, (recipe, result) in enumerate(ranked):
        points = list(zip(*result["curves"], strict=True))
        times = [result["seconds"] * (index + 1) / _POINTS for index in range(_POINTS)]
        style: Any = {"color": "black"} if recipe == "paper" else {"linestyle": "-" if place < 10 else "--"}
        (line,) = axes.plot(times, list(map(statistics.fmean, points)), marker=".", label=recipe, **style)
        axes.fill_between(
            times, list(map(min, points)), list(map(max, points)), color=line.get_color(), alpha=0.2, lw=0
        )
    axes.set(xlabel=f"seconds on {device_name()}", ylabel="accepted length, held out")
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=110)


def table(results: dict[str, dict[str, Any]]) -> str:
    """In Markdown."""
    lines = ["| Recipe | Rate | Steps | Seconds | Accepted length | Seeds | At half time | Gain |", "|---" * 8 + "|"]
    for recipe, result in results.items():
        final = [points[-1] for points in result["curves"]]
        half = statistics.fmean(points[_POINTS // 2 - 1] for points in result["curves"])
        gain = result["mean"] / results["paper"]["mean"] - 1
        lines.append(
            f"| {recipe} | {result['rate']:.2g} | {result['steps']} | {result['seconds']:.1f} | {result['mean']:.3f} "
            f"| {min(final):.3f} to {max(final):.3f} | {half:.3f} | {gain:+.1%} |"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, required=True, help="such as the one that learned_target writes")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the results and the plot")
    parser.add_argument("--recipes", nargs="*", default=[], help=f"parts joined by '+', from: {', '.join(PARTS)}")
    parser.add_argument("--same-steps", nargs="*", default=[], help="recipes that get the paper's steps and rate")
    parser.add_argument("--rates", nargs="+", type=float, default=[3e-3, 7.5e-3], help="one alone is not tuned")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--timed-steps", type=int, default=40)
    parser.add_argument("--keep-states", action="store_true", help="run the target once a row, except in timed steps")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    scratch = TemporaryDirectory(dir=args.out)
    args.kept = Path(scratch.name) if args.keep_states else None
    paper_steps, recipes = one_rank(args.config).steps, ["paper", *args.recipes, *args.same_steps]
    pools = {recipe: ProcessPoolExecutor(1, processes_context()) for recipe in recipes}
    for compiled in [pool.submit(step_seconds, args.config, recipe, 1) for recipe, pool in pools.items()]:
        compiled.result()
    times = {
        recipe: pools[recipe].submit(step_seconds, args.config, recipe, args.timed_steps).result() for recipe in pools
    }
    print(f"ms a step: { {recipe: round(1000 * time, 1) for recipe, time in times.items()} }", flush=True)

    papers_rate: Future[float] = Future()

    def result_of(recipe: str) -> dict[str, Any]:
        share = 1 if recipe in args.same_steps else times["paper"] / times[recipe]
        steps = int(paper_steps * share) // _POINTS * _POINTS
        return study(pools[recipe], recipe, steps, args, papers_rate) | {"seconds": steps * times[recipe]}

    with ThreadPoolExecutor(len(recipes)) as threads:
        results = dict(zip(recipes, threads.map(result_of, recipes), strict=True))
    scratch.cleanup()
    print(table(results), flush=True)
    (args.out / "results.json").write_text(json.dumps(results, indent=1))
    plot(results, args.out / "ablation.png")


if __name__ == "__main__":
    main()
