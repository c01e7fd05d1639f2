"""Messages and progress bars on the terminal.

Text from the user's data or from another machine is escaped, so the terminal obeys nothing in it.
"""

import logging
import math
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta
from pathlib import Path
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from ds_dflash.disk import narrow_mode
from ds_dflash.errors import reason
from ds_dflash.redaction import redact

_BAR_EVERY_S, _LINE_EVERY_S = 0.5, 15.0


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str, limit: int = 200) -> str:
    """The start of a text, on one line."""
    shown = "".join(
        letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text[:limit]
    )
    return shown + "..." * (len(text) > limit)


def printable_lines(text: str) -> str:
    """A whole text, with its newlines."""
    return "\n".join(printable(line, len(line)) for line in text.split("\n"))


def labelled(lines: Iterable[tuple[str, str]]) -> str:
    return printable_lines("\n".join(f"{label:<9} {text}" for label, text in lines))


def encodable(text: str, encoding: str | None) -> str:
    """A user's text may hold what a stream cannot encode."""
    return text.encode(encoding, "backslashreplace").decode(encoding) if encoding else text


def show(text: str) -> None:
    """Print a text that may hold the user's paths."""
    print(encodable(printable_lines(text), sys.stdout.encoding), flush=True)


def write_error(stream: TextIO, message: object) -> None:
    """It is one write, since the messages of several ranks or hosts may go to one file."""
    stream.write(f"error: {printable_lines(redact(str(message)))}\n")


class Terminal:
    """Writes to standard output, or to ``stderr``. Unless it ``leads``, it shows nothing but a failure."""

    def __init__(self, leads: bool = True, stderr: bool = False) -> None:
        self._errors, self._diverted, stream = (
            sys.stderr,
            False,
            sys.stderr if stderr else sys.stdout,
        )
        self._console = Console(
            file=stream, markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=not leads
        )
        self._bar: Progress | None = None
        self._label, self._shown = "", time.monotonic()

    def divert(self, log: Path) -> None:
        """Keep the real streams for ourselves, and send all other output, that of C++ libraries too, to a file."""
        log.parent.mkdir(exist_ok=True)
        # Messages on bad records, and tracebacks, may quote the user's text.
        log.touch(0o600)
        try:
            narrow_mode(log, 0o600)
        except OSError as error:
            self.say(f"warning: {log} cannot be made private: {reason(error)}.")
        self._console.file, self._errors = (
            os.fdopen(os.dup(each), "w", 1, errors="replace") for each in (1, 2)
        )
        with log.open("a") as file:
            for stream, descriptor in ((sys.stdout, 1), (sys.stderr, 2)):
                stream.flush()
                os.dup2(file.fileno(), descriptor)
        self._diverted = True

    def say(self, text: str) -> None:
        """The log gets it too."""
        text = encodable(printable_lines(text), self._console.encoding)
        self._console.print(text)
        if self._diverted and not self._console.quiet:
            print(text, flush=True)

    def error(self, text: str) -> None:
        write_error(self._errors, text)

    @property
    def progress_is_due(self) -> bool:
        pause = _BAR_EVERY_S if self._console.is_terminal else _LINE_EVERY_S
        return not self._console.quiet and time.monotonic() > self._shown + pause

    def progress(
        self, label: str, done: int, total: int | None = None, figures: Sequence[str] = ()
    ) -> None:
        """A live bar on a terminal, else a plain line. Points without ``figures`` are dropped if they come fast."""
        if not (figures or done == total or self.progress_is_due):
            return
        if self._bar is None or label != self._label:
            self._bar = self._new_bar(label, done, total)
        (task,) = self._bar.tasks
        self._bar.update(task.id, completed=done)
        left = [f"{timedelta(seconds=task.time_remaining)} left"] if task.time_remaining else []
        text = "  ".join([f"{label} {done}" + (f"/{total}" if total else ""), *figures, *left])
        self._bar.update(task.id, description=text, refresh=True)
        self._shown = time.monotonic()
        if not self._console.is_terminal:
            self.say(text)

    def close(self) -> None:
        """Leave the bar where it is."""
        if self._bar is not None and self._console.is_terminal:
            self._bar.stop()
        self._bar = None

    def _new_bar(self, label: str, done: int, total: int | None) -> Progress:
        self.close()
        bar = Progress(
            *(BarColumn(), TextColumn("{task.description}", markup=False)),
            console=self._console,
            auto_refresh=False,
            speed_estimate_period=math.inf,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not self._console.is_terminal,
        )
        bar.add_task(label, total=total, completed=done)
        bar.start()
        # A killed rank could not show it again.
        self._console.show_cursor(True)
        self._label = label
        return bar


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """DeepSpeed greets on import, and its logger stays bound to whichever stream is standard output then."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        logging.disable(disabled)
