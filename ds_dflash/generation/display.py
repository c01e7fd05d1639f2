"""What `generate` shows: a bar on a terminal, plain lines in a pipe, and a summary."""

import contextlib
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from ds_dflash.generation.journal import Journal, Summary

_BAR_EVERY_S, _LINE_EVERY_S = 0.5, 15.0


@contextlib.contextmanager
def show_progress(journal: Journal) -> Iterator[Callable[[], None]]:
    """Gives a function to call often. It shows the progress of all ranks, which it reads from the journal."""
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    at_start, due = journal.count_done(), time.monotonic()
    # The first answers come only once a whole batch is under way, so a rate from the start would be far too low.
    first: tuple[int, float] | None = None
    bar = Progress(BarColumn(), TextColumn("{task.description}"), console=console, transient=True)
    task = bar.add_task("", total=journal.total, completed=at_start)

    def tick() -> None:
        nonlocal due, first
        now = time.monotonic()
        if now < due:
            return
        due = now + (_BAR_EVERY_S if console.is_terminal else _LINE_EVERY_S)
        done = journal.count_done()
        text = f"{done:,} of {journal.total:,} prompts"
        if first is None and done > at_start:
            first = done, now
        if first is not None and done > first[0]:
            rate = (done - first[0]) / (now - first[1])
            text += f", {rate:.2f} a second, {timedelta(seconds=round((journal.total - done) / rate))} left"
        if console.is_terminal:
            bar.update(task, completed=done, description=text)
        else:
            console.print(text)

    with bar if console.is_terminal else contextlib.nullcontext():
        yield tick


def describe(summary: Summary, journal: Journal) -> str:
    """What was written, and everything that the user might not expect in it."""
    counts = summary.counts
    tokens = "" if counts["without_ids"] else f", {counts['tokens']:,} tokens"
    lines = [
        f"Wrote {journal.out}: {counts['conversations']:,} conversations, {counts['responses']:,} responses{tokens}."
    ]
    remarks = {
        "cut": "Responses cut at generate.max_new_tokens or generate.context_tokens",
        "without_ids": "Responses without exact token ids, whose text will be tokenised again",
        "tool_results": "Tool results dropped with the calls that they answered",
        "ended_early": "Conversations ended before their last turn",
        "skipped": "Rows skipped",
    }
    lines += [f"{remark}: {counts[name]:,}" for name, remark in remarks.items() if counts[name]]
    lines += [f"  {example}" for example in summary.examples]
    if counts["ended_early"] + counts["skipped"] > len(summary.examples):
        lines.append(f"  All are listed in {journal.problems}")
    return "\n".join(lines)
