"""Showing an evaluation in the terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text

from ds_dflash.evaluation.measure import Report

_BAR_WIDTH = 30
_LINES_WHEN_PIPED = 10


@contextmanager
def progress(total: int) -> Iterator[Callable[[], None]]:
    """Gives the function to call after each prompt. A bar on standard error, or a few lines if that is piped."""
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Decoding", total=total)

        def advance() -> None:
            bar.advance(task)
            done = int(bar.tasks[0].completed)
            if bar.disable and done % -(-total // _LINES_WHEN_PIPED) == 0:
                console.print(f"Decoded {done} of {total} prompts", highlight=False)

        yield advance


def show(report: Report, setting: str) -> None:
    """Print the figures, the acceptance by slot and the notes."""
    console = Console(highlight=False)
    figures = Table(show_header=False)
    figures.add_row("Accepted length", f"{report.accepted_length:.3f} tokens per round")
    figures.add_row(
        "Speed-up",
        f"{report.speedup:.2f}x ({report.tokens_per_s:.1f} against {report.plain_tokens_per_s:.1f} tokens/s)",
    )
    figures.add_row("Output unchanged", {True: "yes", False: "no", None: "not compared"}[report.lossless])
    figures.add_row("Decoded", f"{report.prompts:,} prompts, {report.tokens:,} tokens, {report.rounds:,} rounds")
    figures.add_row("Setting", Text(setting))
    slots = Table("Slot", "Accepted", "")
    mark = "#" if console.options.ascii_only else "█"
    for slot, share in enumerate(report.acceptance_by_slot, 1):
        slots.add_row(f"{slot:4}", f"{share:8.1%}", (mark * round(share * _BAR_WIDTH)).ljust(_BAR_WIDTH))
    console.print(figures, slots)
    for note in report.notes:
        console.print(Text(note), soft_wrap=True)
