"""Printing a plan, from the dictionary that ``plan --json`` gives.

There, ``layout`` is the split of the ranks that the phases are worked out for. A split is
``weaker`` if it needs so large a batch that it trains a weaker drafter, and ``fits`` is None if the
GPU's memory is not known.
"""

import io
import math
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.table import Table

from ds_dflash.config.schema import RunConfig
from ds_dflash.planning.acceptance import MEASURED_DRAFT_TOKENS
from ds_dflash.terminal import plural, show

Json = dict[str, Any]
_SPLITS_SHOWN = 5
_NOTABLE_LOSS = 0.05
_COLUMNS = {
    "targets": ("targets", "d"),
    "drafters": ("drafters", "d"),
    "tokens_per_s": ("tokens/s", ",.0f"),
    "hours": ("training hours", ".3g"),
    "target_gib": ("target GiB", ".1f"),
    "drafter_gib": ("drafter GiB", ".1f"),
}
"""Each key of a split, with its column's title and format."""


def show_plan(plan: Json, config: RunConfig) -> None:
    _show_phases(plan)
    for note in (*plan["assumptions"], *_cautions(plan, config)):
        show(note)
    if plan["better_buy"]:
        show(_on_better_buy(plan["better_buy"]))
    _show_payoff(plan["payoff"], plan["device"])

    source = "Measured on" if plan["basis"] == "measured" else "Estimated for"
    times = ", ".join(
        f"{name.replace('_', ' ')} {seconds * 1000:,.1f} ms"
        for name, seconds in plan["seconds"].items()
    )
    print(f"\n{source} {plan['device']}: {times}.")
    if plan["target_stages"] > config.topology.target_stages:
        given = plural(config.topology.target_stages, "stage")
        print(f"The target does not fit in {given}; it needs {plan['target_stages']}.")

    # The splits that fit come first, and among them those that are not weaker.
    splits = sorted(plan["splits"], key=lambda split: (split["fits"] is False, split["weaker"]))
    _show_splits(splits[:_SPLITS_SHOWN], plan["colocated"])
    print(f"The run trains on {plural(plan['rows'], 'row')}. Memory is an estimate.")
    print(
        "The rates assume a device like this for every rank, "
        f"and links of {plan['link_gb_per_s']:g} GB/s (--link-gb-per-s)."
    )
    _recommend(splits[0], plan, config)


def _show_phases(plan: Json) -> None:
    data = plan["data"]
    ranks = plural(plan["layout"]["targets"] + plan["layout"]["drafters"], "rank")
    about = "" if data["counted"] else "about "
    print(
        f"The whole job on {ranks} ({plan['device']}), for "
        f"{plural(data['conversations'], 'conversation')} with {about}{data['tokens']:,} tokens, "
        f"{data['response_tokens']:,} in responses:"
    )

    width = max(len(phase["name"]) for phase in plan["phases"])

    def line(name: str, time: str, gpu_hours: str, gib: str, basis: str, note: str) -> None:
        gpu_column = f"{gpu_hours:>10} " if plan["gpu_hours"] else ""
        print(f" {name:<{width}} {time:>9} {gpu_column}{gib:>7}  {basis:<9}  {note}".rstrip())

    line("", "time", "GPU hours", "GiB", "", "")
    for phase in plan["phases"]:
        time = _duration(phase["hours"])
        gpu_hours = _figure(phase["gpu_hours"])
        line(phase["name"], time, gpu_hours, _figure(phase["gib"]), phase["basis"], phase["note"])
    unknown = [phase["name"] for phase in plan["phases"] if phase["basis"] == "unknown"]
    note = f"without {' and '.join(unknown)}" if unknown else ""
    line("in all", _duration(plan["hours"]), _figure(plan["gpu_hours"]), "-", "", note)


def _cautions(plan: Json, config: RunConfig) -> Iterator[str]:
    if plan["basis"] == "measured":
        yield "Measured phases are scaled up from a few seconds on one rank, with random weights."
    elif plan["calibrated"]:
        yield f"Nothing was measured. The estimate is calibrated by runs on one {plan['device']}."
    else:
        yield (
            "Nothing was measured, and no run has had this GPU: "
            "its peaks are taken at an H100's efficiency."
        )
    if plan["long"]:
        yield from _on_long_conversations(plan)
    generation = plan["generation"]
    if generation["drafter"]:
        yield _on_drafting(generation["drafter"], plan["device"])
    if generation["tokens"] and generation["needs_server"]:
        remedy = "" if config.generate.endpoint else ", whose URL goes in generate.endpoint"
        yield f"Generation needs a server{remedy}: {generation['needs_server']}."
    if generation["tokens"] and (generation["needs_server"] or config.generate.endpoint):
        yield (
            "No server has been timed. "
            "Run `ds-dflash generate` before the launch, whose GPUs would wait for it."
        )
    if not plan["layout"]["configured"]:
        yield (
            "The config's topology does not suit these ranks and this target, "
            "so training is for the best split."
        )
    if plan["layout"]["fits"] is False:
        remedy = "Lower data.anchors_per_row, or the drafter's layers or widths."
        long = plan["long"]
        if long and 0 < long["longest_fitting"] < long["longest"]:
            remedy = f"Set data.context_tokens={long['longest_fitting']}, or use another split."
        yield f"That training does not fit the GPU. {remedy}"


def _on_drafting(drafter: Json, device: str) -> str:
    """What ``generate.drafter`` is expected to do for the responses."""
    saved = drafter["saved_hours"]
    name = "The first drafter" if drafter["first_prompts"] else "generate.drafter"
    if saved is None:
        return f"{name} is not counted in the responses' time, as there is no model of {device}."
    if drafter["accepted_length"] is None:
        return (
            f"The launch looks at the responses to the first {drafter['first_prompts']:,} prompts, "
            "and trains a first drafter if they are long enough for that to pay. At these lengths "
            "it would not."
        )
    effect = f"saves {_duration(saved)}" if saved > 0 else f"loses {_duration(-saved)}"
    own_cost = ", counting its own phase" if drafter["first_prompts"] else ""
    return (
        f"{name} {effect}{own_cost}, if its accepted length is {drafter['accepted_length']:.1f} "
        f"with drafts of {MEASURED_DRAFT_TOKENS}."
    )


def _on_better_buy(buy: Json) -> str:
    return (
        f"For a better drafter, more {buy['choice']} are the better buy. Twice the prompts would "
        f"add {_duration(buy['hours'])}. That time allows {_figure(buy['more_epochs'])} epochs in "
        f"place of {_figure(buy['epochs'])}, which are worth {buy['worth_of_epochs']:.1f} times "
        "the prompts."
    )


def _on_long_conversations(plan: Json) -> Iterator[str]:
    long = plan["long"]
    about = "" if plan["data"]["counted"] else "about "
    room = ""
    if long["longest_fitting"]:
        room = f" Within data.context_tokens, this split has room for {long['longest_fitting']:,}."
    yield (
        f"Longer than a row: {about}{plural(long['conversations'], 'conversation')}, of up to "
        f"{long['longest']:,} tokens.{room} The target makes {long['passes_per_row']:.2f} passes "
        "for a row; tokens/s counts the drafter's rows."
    )
    if plan["basis"] == "measured":
        yield "Only the first passes of a conversation were timed. Deeper ones are extrapolated."
    else:
        yield "The cost of attention at depth is fitted to one shape at 32,768 tokens, on an H200."


def _show_payoff(payoff: Json | None, device: str) -> None:
    if payoff is None:
        print("\nFor the speed-up that a drafter would give, name the GPU that serves: --gpu h100.")
        return
    print(
        f"\nEstimated speed-up of decoding in vLLM on {payoff['gpus']} x {device} "
        f"({payoff['precision']}, {payoff['sampling']}), by accepted length:"
    )

    def line(context: str, requests: str, columns: list[str]) -> None:
        print(f" {context:>7} {requests:>8}{''.join(f' {text:>11}' for text in columns)}")

    lengths = [f"length {length:g}" for length in payoff["accepted_lengths"]]
    line("context", "requests", ["plain tok/s", "break-even", *lengths])
    for cell in payoff["cells"]:
        if cell["fits"]:
            even = f"{cell['break_even']:.2f}" if cell["break_even"] else "never"
            columns = [f"{cell['plain_tokens_per_s']:,.0f}", even, *map(_gain, cell["likely"])]
        else:
            columns = [_overflow(cell, payoff["room_gib"])]
        line(f"{cell['context']:,}", str(cell["batch_size"]), columns)
    show(
        f"Accepted lengths are for drafts of {plural(payoff['draft_tokens'], 'token')}; in "
        "brackets is the number to draft for a server with that many requests. "
        f"{_cost_of_one_command(payoff)}"
        "A drafter below the break-even slows decoding down. "
        f"The data's mean context is {payoff['data_context']:,} tokens."
    )


def _overflow(cell: Json, room_gib: float) -> str:
    size = f"{_figure(cell['cache_gib'])} GiB"
    if cell["window_gib"]:
        size += f" ({_figure(cell['window_gib'])} for the drafter's window)"
    return f"the KV cache does not fit: {size}, with room for {_figure(room_gib)}"


def _cost_of_one_command(payoff: Json) -> str:
    """Say what is lost because a vLLM command has one block length for all its batch sizes."""
    shares = [
        likely["shared_speedup"] / likely["speedup"]
        for cell in payoff["cells"]
        for likely in cell["likely"]
        if likely["shared_speedup"]
    ]
    loss = 1 - min(shares, default=1)
    if loss < _NOTABLE_LOSS:
        return ""
    return (
        f"One command for all of them is up to {loss:.0%} slower, so keep in proof.batch_sizes "
        "only those that you serve. "
    )


def _gain(likely: Json) -> str:
    return f"{likely['speedup']:.2f}x {'(' + str(likely['draft_tokens']) + ')':>4}"


def _show_splits(splits: list[Json], colocated: Json | None) -> None:
    table = Table(*(title for title, _ in _COLUMNS.values()), box=None)
    for split in splits:
        cells = [format(split[key], spec) for key, (_, spec) in _COLUMNS.items()]
        if split["fits"] is False:
            cells.append("does not fit")
        elif split["weaker"]:
            cells.append("weaker drafter")
        table.add_row(*cells)
    # Left to write by itself, rich would exit with status 1 if the reader had closed the pipe.
    console = Console(file=io.StringIO(), markup=False, highlight=False)
    with console.capture() as captured:
        console.print(table)
    print(captured.get(), end="")
    if colocated:
        remark = ""
        if colocated["fits"] is None:
            remark = "; --gpu-gib tells whether that fits"
        elif not colocated["fits"]:
            remark = ", which does not fit"
        if colocated["weaker"]:
            remark += "; a weaker drafter"
        print(
            f"Both roles on each of the {colocated['drafters']} ranks: "
            f"{colocated['tokens_per_s']:,.0f} tokens/s, {colocated['hours']:.3g} hours, "
            f"{colocated['both_gib']:.1f} GiB{remark}."
        )
    if any(split and split["weaker"] for split in (*splits, colocated)):
        print(
            "The weaker ones need too large a step for so little data. "
            "A lower data.row_tokens avoids that."
        )


def _recommend(best: Json, plan: Json, config: RunConfig) -> None:
    """Print the overrides that give the best use of the ranks.

    ``best`` is the best split in which the two roles have ranks of their own.
    """
    colocated = plan["colocated"]
    if colocated:
        is_faster = colocated["rows_per_s"] > best["rows_per_s"] and not colocated["weaker"]
        is_better = is_faster or best["fits"] is False
        if is_better and colocated["fits"]:
            _show_overrides("Best", colocated, plan, config)
            return
        if is_better and colocated["fits"] is None:
            _show_overrides("Faster, if it fits", colocated, plan, config)
    if best["targets"]:
        label = "Fastest, but too large for this GPU" if best["fits"] is False else "Best"
        _show_overrides(label, best, plan, config)


def _show_overrides(label: str, split: Json, plan: Json, config: RunConfig) -> None:
    overrides = []
    if split["targets"]:
        if config.topology.colocate:
            overrides.append("topology.colocate=false")
        overrides.append(f"topology.target_ranks={split['targets']}")
        overrides.append(f"topology.drafter_ranks={split['drafters']}")
    else:
        overrides.append("topology.colocate=true")
        overrides.append("topology.target_ranks=null")
        overrides.append("topology.drafter_ranks=null")
    batch = split["rows_per_step"]
    overrides.append(f"topology.target_stages={plan['target_stages']}")
    overrides.append(f"train.rows_per_step={batch}")
    # With a larger batch, the same number of steps would be a longer run.
    steps = math.ceil(plan["rows"] / batch)
    if config.train.max_steps not in (None, steps):
        overrides.append(f"train.max_steps={steps}")
    if config.train.rows_per_step not in (None, batch):
        print(
            f"With {split['drafters']} drafters a step must have {batch} rows, "
            "so the next line is for a new run."
        )
    print(f"{label}: {' '.join(overrides)}")


def _duration(hours: float | None) -> str:
    if not hours:
        return "-"
    if hours >= 1.5:
        return f"{_figure(hours)} h"
    if hours * 60 >= 1.5:
        return f"{hours * 60:.1f} min"
    return f"{math.ceil(hours * 3600)} s"


def _figure(value: float | None) -> str:
    if not value:
        return "-"
    if value >= 100:
        return f"{value:,.0f}"
    return f"{value:.3g}" if value >= 1 else f"{value:.3f}"
