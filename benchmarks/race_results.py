"""The race's arithmetic, table and plot. The tests run the examples in this file."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

PEER = "speculators"
"""The other library in the race."""
Seconds = Mapping[str, float]
"""The time of one step, by each clock: "wall", and on a GPU "kernels"."""
Curve = dict[int, float]
"""A run's held-out accepted length, by step."""


@dataclass(frozen=True)
class Result:
    """The runs of one recipe with one share of the time budget."""

    recipe: str
    share: float
    step_seconds: Seconds
    curves: Sequence[Curve]
    """One for each seed, or for the peer, one for each learning rate."""

    def counted(self) -> Sequence[Curve]:
        """The curves to average: all of our seeds, but only the peer's best learning rate."""
        if self.recipe != PEER:
            return self.curves
        return [max(self.curves, key=lambda curve: curve[max(curve)])]


def steps_within(share: float, steps: int, baseline: Seconds, own: Seconds) -> int:
    """How many steps fit in ``share`` of the time of the baseline's ``steps``, by every clock.

    >>> baseline = {"wall": 0.5, "kernels": 0.125}
    >>> steps_within(1, 1200, baseline, baseline)
    1200
    >>> steps_within(0.25, 1200, baseline, {"wall": 0.5, "kernels": 0.25})
    150
    >>> steps_within(1, 1200, baseline, {"wall": 2.0, "kernels": 0.125})
    300
    """
    speed = min(baseline[clock] / own[clock] for clock in baseline)
    return max(int(share * steps * speed), 1)


def table(results: Sequence[Result]) -> str:
    """The final accepted lengths, in Markdown.

    >>> curves = [{5: 2.9, 10: 3.0}, {5: 2.0, 10: 4.0}]
    >>> print(table([Result(recipe, 1, {"wall": 0.5}, curves) for recipe in ("paper", PEER)]))
    | Recipe | Share | Steps | Seconds, wall | Accepted length | Each run |
    | --- | --- | --- | --- | --- | --- |
    | paper | 1 | 10 | 5.0 | 3.500 | 3.000, 4.000 |
    | speculators | 1 | 10 | 5.0 | 4.000 | 3.000, 4.000 |
    """
    clocks = list(results[0].step_seconds)
    clock_titles = [f"Seconds, {clock}" for clock in clocks]
    titles = ["Recipe", "Share", "Steps", *clock_titles, "Accepted length", "Each run"]
    lines = [titles, ["---"] * len(titles)]
    for result in results:
        steps = max(result.curves[0])
        seconds = [f"{steps * result.step_seconds[clock]:.1f}" for clock in clocks]
        mean = statistics.fmean(curve[steps] for curve in result.counted())
        runs = ", ".join(f"{curve[steps]:.3f}" for curve in result.curves)
        cells = [result.recipe, f"{result.share:g}", str(steps), *seconds, f"{mean:.3f}", runs]
        lines.append(cells)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def plot(results: Sequence[Result], recipes: Sequence[str], device: str, path: Path) -> None:
    """Save a chart for each clock. A recipe's place in ``recipes`` gives its colour."""
    clocks = list(results[0].step_seconds)
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    (charts,) = figure.subplots(1, len(clocks), sharey=True, squeeze=False)
    for clock, axes in zip(clocks, charts, strict=True):
        for result in results:
            _draw(axes, result, clock, color=f"C{recipes.index(result.recipe)}")
        axes.set(xlabel=f"seconds on {device} ({clock})", xlim=(0, None))
        axes.grid(alpha=0.3)
    charts[0].set_ylabel("accepted length, held out")
    handles, labels = charts[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def _draw(axes: Axes, result: Result, clock: str, color: str) -> None:
    """Draw the mean of the runs, with a band from the lowest to the highest."""
    steps = list(result.curves[0])
    times = [step * result.step_seconds[clock] for step in steps]
    points = [[curve[step] for curve in result.counted()] for step in steps]
    if result.share == 1:
        label = result.recipe
        style = "o-"
    else:
        label = f"{result.recipe}, {result.share:g} of the time"
        style = "s--" if result.share > 0.25 else "^:"
    means = list(map(statistics.fmean, points))
    axes.plot(times, means, style, color=color, markersize=4, label=label)
    lowest = list(map(min, points))
    highest = list(map(max, points))
    axes.fill_between(times, lowest, highest, color=color, alpha=0.2, lw=0)
