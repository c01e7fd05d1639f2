"""The job's one voice on the terminal. Whatever else a rank prints goes to its log."""

import os
import sys
from collections.abc import Iterable, Mapping
from datetime import timedelta
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from ds_dflash.reporting.text import printable_lines, write_error

_SHOWN = {
    "train/loss": "loss {:.3f}",
    "train/accepted_length": "accepted {:.2f}",
    "perf/tokens_per_s": "{:,.0f} tokens/s",
}


class Terminal:
    """Keeps the real standard output and error. Unless it ``leads``, it shows nothing but a failure."""

    def __init__(self, leads: bool) -> None:
        output, errors = (os.fdopen(os.dup(descriptor), "w", buffering=1, errors="replace") for descriptor in (1, 2))
        self._console = Console(
            file=output, markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=not leads
        )
        self._errors = errors
        self._bar: Progress | None = None

    def divert(self, log: Path) -> None:
        """From now on, send all other output, that of C++ libraries too, to a file."""
        log.parent.mkdir(exist_ok=True)
        with log.open("a") as file:
            for stream, descriptor in ((sys.stdout, 1), (sys.stderr, 2)):
                stream.flush()
                os.dup2(file.fileno(), descriptor)

    def say(self, text: str) -> None:
        """One line, which the log gets too."""
        text = printable_lines(text)
        self._console.print(text)
        if not self._console.quiet and not os.path.sameopenfile(1, self._console.file.fileno()):
            print(text, flush=True)

    def table(self, lines: Iterable[tuple[str, str]]) -> None:
        """Labelled lines."""
        for label, text in lines:
            self.say(f"{label:<9} {text}")

    def progress(self, step: int, steps: int, metrics: Mapping[str, float], seconds_left: float) -> None:
        """A live bar on a terminal, else a plain line."""
        figures = [form.format(metrics[key]) for key, form in _SHOWN.items() if key in metrics]
        text = "  ".join([*figures, f"{timedelta(seconds=round(seconds_left))} left"])
        if not self._console.is_terminal:
            self.say(f"step {step}/{steps}  {text}")
            return
        if self._bar is None:
            columns = MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}", markup=False)
            self._bar = Progress(
                *columns, console=self._console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
            )
            self._bar.add_task(text, total=steps, completed=step)
            self._bar.start()
            # A killed rank could not show it again.
            self._console.show_cursor(True)
        self._bar.update(self._bar.task_ids[0], completed=step, description=text, refresh=True)

    def end_progress(self) -> None:
        """Leave the bar where it is."""
        if self._bar is not None:
            self._bar.stop()

    def error(self, text: str) -> None:
        """Why the job failed."""
        write_error(self._errors, text)
