"""Accepted length against device seconds, for several recipes, each at its best learning rate.

Each recipe has its own processes. Its step is timed with the device to itself, and it then gets as many steps as fit
the time that the base recipe takes for the config's steps. After that, the recipes share the device.
"""

import argparse
import json
import statistics
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from matplotlib.figure import Figure

from benchmarks.recipes import PARTS, POINTS, curve, step_seconds
from benchmarks.shapes import one_rank
from benchmarks.side_by_side import device_name, processes_context

# Two neighbouring rates can differ by less than two seeds do, so a search from fewer would stop at a false best.
_RATES = [4.8e-4, 1.2e-3, 3e-3, 7.5e-3]
_MOST_RATES, _RATE_STEP = 6, 2.5


def study(
    pool: ProcessPoolExecutor, recipe: str, steps: int, args: argparse.Namespace, base_rate: Future[float]
) -> dict[str, Any]:
    """Try each rate with the first seed, and further rates while the best is at an end; then the other seeds."""

    def train(rate: float, seed: int) -> Future[list[float]]:
        return pool.submit(curve, args.config, recipe, steps, rate, seed, args.kept)

    rates = [base_rate.result()] if recipe in args.same_steps and len(args.rates) > 1 else args.rates
    tried = {rate: train(rate, 0).result() for rate in rates}
    best = max(tried, key=lambda rate: tried[rate][-1])
    while 1 < len(tried) < _MOST_RATES and best in (min(tried), max(tried)):
        further = best * _RATE_STEP if best == max(tried) else best / _RATE_STEP
        tried[further] = train(further, 0).result()
        best = max(tried, key=lambda rate: tried[rate][-1])
    if recipe == args.base:
        base_rate.set_result(best)
    others = [train(best, seed) for seed in range(1, args.seeds)]
    curves = [tried[best], *(points.result() for points in others)]
    mean = statistics.fmean(points[-1] for points in curves)
    return {"steps": steps, "rate": best, "mean": mean, "curves": curves, "by_rate": tried}


def plot(results: dict[str, dict[str, Any]], base: str, path: Path) -> None:
    """Each recipe's mean, with a band from its lowest seed to its highest."""
    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    ranked = sorted(results.items(), key=lambda item: -item[1]["mean"])
    for place, (recipe, result) in enumerate(ranked):
        points = list(zip(*result["curves"], strict=True))
        times = [result["seconds"] * (index + 1) / POINTS for index in range(POINTS)]
        style: Any = {"color": "black"} if recipe == base else {"linestyle": "-" if place < 10 else "--"}
        (line,) = axes.plot(times, list(map(statistics.fmean, points)), marker=".", label=recipe, **style)
        axes.fill_between(
            times, list(map(min, points)), list(map(max, points)), color=line.get_color(), alpha=0.2, lw=0
        )
    axes.set(xlabel=f"seconds on {device_name()}", ylabel="accepted length, held out")
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=110)


def gain(curves: list[list[float]], base: list[list[float]]) -> str:
    """The mean over seeds of the final gain on the base's run with that seed, and its standard error."""
    gains = [ours[-1] / theirs[-1] - 1 for ours, theirs in zip(curves, base, strict=True)]
    error = f" ± {statistics.stdev(gains) / len(gains) ** 0.5:.1%}" if len(gains) > 1 else ""
    return f"{statistics.fmean(gains):+.1%}{error}"


def table(results: dict[str, dict[str, Any]], base: str) -> str:
    """In Markdown."""
    lines = ["| Recipe | Rate | Steps | Seconds | Accepted length | Seeds | At half time | Gain |", "|---" * 8 + "|"]
    for recipe, result in results.items():
        final = [points[-1] for points in result["curves"]]
        half = statistics.fmean(points[POINTS // 2 - 1] for points in result["curves"])
        lines.append(
            f"| {recipe} | {result['rate']:.2g} | {result['steps']} | {result['seconds']:.1f} | {result['mean']:.3f} "
            f"| {min(final):.3f} to {max(final):.3f} | {half:.3f} "
            f"| {gain(result['curves'], results[base]['curves'])} |"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, required=True, help="such as the one that learned_target writes")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the results and the plot")
    parser.add_argument("--recipes", nargs="*", default=[], help=f"parts joined by '+', from: {', '.join(PARTS)}")
    parser.add_argument("--base", default="paper", help="the recipe with which the others are compared")
    parser.add_argument("--same-steps", nargs="*", default=[], help="recipes that get the base's steps and rate")
    parser.add_argument("--rates", nargs="+", type=float, default=_RATES, help="one alone is not tuned")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=1, help="processes for each recipe's seeds")
    parser.add_argument("--timed-steps", type=int, default=40)
    parser.add_argument("--keep-states", action="store_true", help="run the target once a row, except in timed steps")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    scratch = TemporaryDirectory(dir=args.out)
    args.kept = Path(scratch.name) if args.keep_states else None
    base_steps, recipes = one_rank(args.config).steps, [args.base, *args.recipes, *args.same_steps]
    pools = {recipe: ProcessPoolExecutor(args.workers, processes_context()) for recipe in recipes}
    for compiled in [pool.submit(step_seconds, args.config, recipe, 1) for recipe, pool in pools.items()]:
        compiled.result()
    times = {
        recipe: pools[recipe].submit(step_seconds, args.config, recipe, args.timed_steps).result() for recipe in pools
    }
    print(f"ms a step: { {recipe: round(1000 * time, 1) for recipe, time in times.items()} }", flush=True)

    base_rate: Future[float] = Future()

    def result_of(recipe: str) -> dict[str, Any]:
        share = 1 if recipe in args.same_steps else times[args.base] / times[recipe]
        steps = int(base_steps * share) // POINTS * POINTS
        return study(pools[recipe], recipe, steps, args, base_rate) | {"seconds": steps * times[recipe]}

    with ThreadPoolExecutor(len(recipes)) as threads:
        results = dict(zip(recipes, threads.map(result_of, recipes), strict=True))
    scratch.cleanup()
    print(table(results, args.base), flush=True)
    (args.out / "results.json").write_text(json.dumps(results, indent=1))
    plot(results, args.base, args.out / "ablation.png")


if __name__ == "__main__":
    main()
