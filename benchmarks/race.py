"""The race: held-out accepted length against a GPU's time, for a real target that answers the prompts itself.

The baseline's steps set the time. Every entrant's step is timed with the device to itself, and the entrant gets the
steps that fit its share of that time, both by the wall clock and by the time that kernels run. The runs then share
the device.
"""

import argparse
import json
import statistics
import traceback
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml
from matplotlib.figure import Figure

import ds_dflash
from benchmarks.race_runs import Entrant, curve, step_seconds, warm_up
from benchmarks.side_by_side import device_name, processes_context

BASELINE, PEER, FP8 = "baseline", "speculators", "tuned-fp8"
_DFLASH2 = "drafter.variant=dflash2"
RECIPES = {
    BASELINE: ("recipe=paper", _DFLASH2, "train.optimizer=muon", "loss.weights=dpace"),
    "paper": ("recipe=paper",),
    "tuned-dflash2": ("recipe=tuned", _DFLASH2),
    "tuned-dflash": ("recipe=tuned",),
    FP8: ("recipe=tuned", _DFLASH2, "train.precision=fp8"),
    PEER: ("recipe=paper", _DFLASH2),
}
_ENTRIES = [
    "tuned-dflash2:1",
    "tuned-dflash2:0.33",
    "tuned-dflash2:0.25",
    "tuned-dflash:1",
    f"{PEER}:1",
]
_POINTS = 4
Seconds = Mapping[str, float]
"""For one step, by each clock."""


@dataclass(frozen=True)
class Result:
    recipe: str
    share: float
    step_seconds: Seconds
    curves: Sequence[Mapping[int, float]]
    """One for each seed; for the peer, one for each rate."""

    def counted(self) -> Sequence[Mapping[int, float]]:
        """The peer is judged by its best rate."""
        return (
            [max(self.curves, key=lambda each: each[max(each)])]
            if self.recipe == PEER
            else self.curves
        )


def add_workload(parser: argparse.ArgumentParser) -> None:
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
    responses = {out / "train.jsonl": args.prompts, out / "held_out.jsonl": args.held_out}
    settings = {
        "output_dir": str(out / "runs"),
        "target": {"model": args.model},
        "data": dict(zip(("train", "eval"), map(str, responses), strict=True), row_tokens=8192),
        "drafter": {"num_layers": 3, "block_size": 8},
        "generate": {"max_new_tokens": 256, "context_tokens": 1024},
    }
    out.mkdir(parents=True, exist_ok=True)
    (config := out / "run.yaml").write_text(yaml.safe_dump(settings))
    # In another process, which gives the GPU's memory back.
    with ProcessPoolExecutor(1, processes_context()) as pool:
        for path, prompts in responses.items():
            if not path.exists():
                pool.submit(
                    ds_dflash.generate, ds_dflash.load_config(config, args.overrides), prompts, path
                ).result()
    return config


def steps_within(share: float, steps: int, baseline: Seconds, own: Seconds) -> int:
    """How many steps take at most ``share`` of the time of the baseline's ``steps``, by every clock."""
    return max(int(share * steps * min(baseline[clock] / own[clock] for clock in baseline)), 1)


def race(config: Path, args: argparse.Namespace, kept: Path) -> list[Result]:
    entries = [(BASELINE, 1.0), *args.entries]
    entrants = {recipe: _entrant(config, recipe, args) for recipe, _ in entries}
    seeds, rates = (
        [f"seed={seed}" for seed in range(args.seeds)],
        [f"train.lr={rate}" for rate in args.peer_rates],
    )
    lanes = {
        recipe: {
            lane: ProcessPoolExecutor(1, processes_context())
            for lane in (rates if recipe == PEER else seeds)
        }
        for recipe in entrants
    }

    def start(recipe: str, share: float, steps: int) -> list[Future[dict[int, float]]]:
        exports = (
            {seeds[0]: config.parent / recipe} if share == 1 and recipe.startswith("tuned") else {}
        )
        settings = f"train.max_steps={steps}", f"output_dir={kept / f'{recipe}-{share}'}"
        return [
            pool.submit(
                curve, entrants[recipe], [lane, *settings], kept, _POINTS, exports.get(lane)
            )
            for lane, pool in lanes[recipe].items()
        ]

    for compiled in [
        pool.submit(warm_up, entrants[recipe])
        for recipe in lanes
        for pool in lanes[recipe].values()
    ]:
        compiled.result()
    seconds = time_steps(
        {entrants[recipe]: next(iter(lanes[recipe].values())) for recipe in lanes}, args.timed_steps
    )
    times = dict(zip(lanes, seconds, strict=True))
    print(f"Seconds a step: {times}", flush=True)
    runs = {}
    for recipe, share in entries:
        # At equal steps, to show what the precision alone costs.
        own = times["tuned-dflash2" if recipe == FP8 else recipe]
        runs[recipe, share] = start(
            recipe, share, steps_within(share, args.steps, times[BASELINE], own)
        )
    for pool in (pool for pools in lanes.values() for pool in pools.values()):
        pool.shutdown(wait=False)  # its process frees its memory after its last run
    return [
        Result(name, share, times[name], list(map(_finished, runs[name, share])))
        for name, share in entries
    ]


def _finished(run: Future[dict[int, float]]) -> dict[int, float]:
    """A failed run has an empty curve, and does not cost the others theirs."""
    if error := run.exception():
        traceback.print_exception(error)
    return {} if error else run.result()


def time_steps(pools: Mapping[Entrant, ProcessPoolExecutor], repeats: int) -> list[Seconds]:
    """One after another."""
    return [pool.submit(step_seconds, entrant, repeats).result() for entrant, pool in pools.items()]


def _entrant(config: Path, recipe: str, args: argparse.Namespace) -> Entrant:
    # The tuned recipe chooses these itself.
    sizes = (
        ()
        if recipe.startswith("tuned")
        else ("train.rows_per_step=1", f"data.anchors_per_row={args.anchors}")
    )
    entrant = Entrant(config, (*sizes, *args.overrides, *RECIPES[recipe]))
    return (
        entrant._replace(trainer="benchmarks.race_speculators:Speculators")
        if recipe == PEER
        else entrant
    )


def table(results: Sequence[Result]) -> str:
    """In Markdown."""
    clocks = list(results[0].step_seconds)
    head = [
        "Recipe",
        "Share",
        "Steps",
        *(f"Seconds, {clock}" for clock in clocks),
        "Accepted length",
        "Each run",
    ]
    lines = [head, ["---"] * len(head)]
    for result in results:
        steps = max(result.curves[0])
        seconds = [f"{steps * result.step_seconds[clock]:.1f}" for clock in clocks]
        mean = statistics.fmean(each[steps] for each in result.counted())
        runs = ", ".join(f"{each[steps]:.3f}" for each in result.curves)
        lines.append(
            [result.recipe, f"{result.share:g}", str(steps), *seconds, f"{mean:.3f}", runs]
        )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(results: Sequence[Result], device: str, path: Path) -> None:
    """For each clock, each run's mean, with a band from its lowest seed to its highest."""
    figure, clocks = Figure(figsize=(10, 4.2), layout="constrained"), list(results[0].step_seconds)
    for clock, axes in zip(
        clocks, figure.subplots(1, len(clocks), sharey=True, squeeze=False)[0], strict=True
    ):
        for result in results:
            points = [[each[step] for each in result.counted()] for step in result.curves[0]]
            times = [step * result.step_seconds[clock] for step in result.curves[0]]
            color, whole = f"C{list(RECIPES).index(result.recipe)}", result.share == 1
            label = result.recipe if whole else f"{result.recipe}, {result.share:g} of the time"
            style = "o-" if whole else "s--" if result.share > 0.25 else "^:"
            axes.plot(
                times,
                list(map(statistics.fmean, points)),
                style,
                color=color,
                markersize=4,
                label=label,
            )
            axes.fill_between(
                times, list(map(min, points)), list(map(max, points)), color=color, alpha=0.2, lw=0
            )
        axes.set(xlabel=f"seconds on {device} ({clock})", xlim=(0, None))
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("accepted length, held out")
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=3,
        frameon=False,
    )
    figure.savefig(path, dpi=100)


def _entry(text: str) -> tuple[str, float]:
    recipe, _, share = text.partition(":")
    if recipe not in RECIPES.keys() - {BASELINE} or not float(share) > 0:
        raise ValueError(text)
    return recipe, float(share)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload(parser)
    usage = f"RECIPE:SHARE of the time, with a recipe from {', '.join(list(RECIPES)[1:])}"
    parser.add_argument(
        "--entries", nargs="+", type=_entry, default=list(map(_entry, _ENTRIES)), help=usage
    )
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
    with TemporaryDirectory() as kept:
        results = race(config, args, Path(kept))
    (args.out / "results.json").write_text(json.dumps(list(map(asdict, results)), indent=1))
    if whole := [result for result in results if all(result.curves)]:
        print(f"\n{device_name()}\n{table(whole)}", flush=True)
        plot(whole, device_name(), args.out / "race.png")
    if len(whole) < len(results):
        raise SystemExit(
            f"Some runs failed. {args.out / 'results.json'} has the others of their entries."
        )


if __name__ == "__main__":
    main()
