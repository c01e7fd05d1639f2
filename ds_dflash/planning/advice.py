"""What ``plan`` has found, in words."""

import math
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.table import Table

from ds_dflash.config.schema import RunConfig
from ds_dflash.terminal import plural, show

_SHOWN = 5
_COLUMNS = {
    "targets": ("targets", "d"),
    "drafters": ("drafters", "d"),
    "tokens_per_s": ("tokens/s", ",.0f"),
    "hours": ("hours", ".3g"),
    "target_gib": ("target GiB", ".1f"),
    "drafter_gib": ("drafter GiB", ".1f"),
}


def show_plan(result: dict[str, Any], config: RunConfig) -> None:
    console, stages, measured = (
        Console(markup=False, highlight=False),
        result["target_stages"],
        result["basis"] == "measured",
    )
    # Those that fit come first, and of them those that train as good a drafter.
    splits = sorted(result["splits"], key=lambda split: (split["fits"] is False, split["weaker"]))
    best = splits[0]
    _show_job(result, config)
    times = ", ".join(
        f"{name.replace('_', ' ')} {value * 1000:,.1f} ms"
        for name, value in result["seconds"].items()
    )
    print(f"\n{'Measured on' if measured else 'Estimated for'} {result['device']}: {times}.")
    if stages > config.topology.target_stages:
        print(
            f"The target does not fit in {plural(config.topology.target_stages, 'stage')}; it needs {stages}."
        )
    table = Table(*(title for title, _ in _COLUMNS.values()), box=None)
    for split in splits[:_SHOWN]:
        cells = [format(split[key], form) for key, (_, form) in _COLUMNS.items()]
        if split["fits"] is False:
            cells.append("does not fit")
        elif split["weaker"]:
            cells.append("weaker drafter")
        table.add_row(*cells)
    console.print(table)
    if both := result["colocated"]:
        room = {
            True: "",
            False: ", which does not fit",
            None: "; --gpu-gib tells whether that fits",
        }[both["fits"]]
        if both["weaker"]:
            room += "; a weaker drafter"
        print(
            f"Both roles on each of the {both['drafters']} ranks: {both['tokens_per_s']:,.0f} tokens/s, "
            f"{both['hours']:.3g} hours, {both['both_gib']:.1f} GiB{room}."
        )
    if any(each and each["weaker"] for each in (*splits[:_SHOWN], both)):
        print(
            "The weaker ones need too large a step for so little data. A lower data.row_tokens avoids that."
        )
    print(
        f"These hours are for training on the run's {plural(result['rows'], 'row')}. Memory is an estimate."
    )
    print(
        f"The rates assume a device like this for every rank, and links of {result['link_gb_per_s']:g} GB/s "
        "(--link-gb-per-s)."
    )
    faster = both is not None and (
        best["fits"] is False or (both["rows_per_s"] > best["rows_per_s"] and not both["weaker"])
    )
    if faster and both["fits"] is None:
        _advise("Faster, if it fits", both, result, config)
    if faster and both["fits"]:
        _advise("Best", both, result, config)
    elif best["targets"]:
        _advise(
            "Fastest, but too large for this GPU" if best["fits"] is False else "Best",
            best,
            result,
            config,
        )


def _show_job(result: dict[str, Any], config: RunConfig) -> None:
    data, layout, on_gpus = result["data"], result["layout"], result["gpu_hours"] > 0
    ranks = plural(layout["targets"] + layout["drafters"], "rank")
    print(
        f"The whole job on {ranks} ({result['device']}), for {plural(data['conversations'], 'conversation')} with "
        f"{'' if data['counted'] else 'about '}{data['tokens']:,} tokens, {data['response_tokens']:,} in responses:"
    )
    unknown = [phase["name"] for phase in result["phases"] if phase["basis"] == "unknown"]
    total: dict[str, Any] = {
        "name": "in all",
        "gib": None,
        "basis": "",
        "note": f"without {' and '.join(unknown)}" * bool(unknown),
    }
    rows = [["", "time", "GPU hours", "GiB", "", ""]]
    for phase in (*result["phases"], result | total):
        figures = (_duration(phase["hours"]), _figure(phase["gpu_hours"]), _figure(phase["gib"]))
        rows.append([phase["name"], *figures, phase["basis"], phase["note"]])
    for name, time, gpu_hours, gib, basis, note in rows:
        print(
            f" {name:<9} {time:>9} {f'{gpu_hours:>10} ' * on_gpus}{gib:>7}  {basis:<9}  {note}".rstrip()
        )
    for note in (*result["assumptions"], *_cautions(result, config)):
        show(note)


def _cautions(result: dict[str, Any], config: RunConfig) -> Iterator[str]:
    layout, generation = result["layout"], result["generation"]
    if result["basis"] == "measured":
        yield "Measured phases are scaled up from a few seconds on one rank, with random weights."
    elif result["calibrated"]:
        yield f"Nothing was measured. The estimate is calibrated by runs on one {result['device']}."
    else:
        yield "Nothing was measured, and no run has had this GPU: its peaks are taken at an H100's efficiency."
    if generation["tokens"] and generation["needs_server"]:
        remedy = "" if config.generate.endpoint else ", whose URL goes in generate.endpoint"
        yield f"Generation needs a server{remedy}: {generation['needs_server']}."
    if generation["tokens"] and (generation["needs_server"] or config.generate.endpoint):
        yield "No server has been timed. Run `ds-dflash generate` before the launch, whose GPUs would wait for it."
    if not layout["configured"]:
        yield "The config's topology does not suit these ranks and this target, so training is for the best split."
    if layout["fits"] is False:
        yield "That training does not fit the GPU. Lower data.anchors_per_row, or the drafter's layers or widths."


def _duration(hours: float | None) -> str:
    if not hours:
        return "-"
    if hours >= 1.5:
        return f"{_figure(hours)} h"
    return f"{hours * 60:.1f} min" if hours * 60 >= 1.5 else f"{math.ceil(hours * 3600)} s"


def _figure(value: float | None) -> str:
    return (
        "-"
        if not value
        else f"{value:,.0f}"
        if value >= 100
        else f"{value:.3g}"
        if value >= 1
        else f"{value:.3f}"
    )


def _advise(label: str, split: dict[str, Any], result: dict[str, Any], config: RunConfig) -> None:
    settings = [
        "topology.colocate=true",
        "topology.target_ranks=null",
        "topology.drafter_ranks=null",
    ]
    if split["targets"]:
        settings = ["topology.colocate=false"] if config.topology.colocate else []
        settings += [
            f"topology.target_ranks={split['targets']}",
            f"topology.drafter_ranks={split['drafters']}",
        ]
    rows = split["rows_per_step"]
    settings += [f"topology.target_stages={result['target_stages']}", f"train.rows_per_step={rows}"]
    # More rows a step would otherwise make a run of so many steps longer.
    if config.train.max_steps not in (None, steps := math.ceil(result["rows"] / rows)):
        settings.append(f"train.max_steps={steps}")
    if config.train.rows_per_step not in (None, rows):
        print(
            f"With {split['drafters']} drafters a step must have {rows} rows, so the next line is for a new run."
        )
    print(f"{label}: {' '.join(settings)}")
