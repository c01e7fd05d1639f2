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

_BAR_EVERY_S = 0.5
_LINE_EVERY_S = 15.0


def plural(count: int, noun: str) -> str:
    """Return a count with its noun, as in "1 step" and "2,000 steps"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str, limit: int = 200) -> str:
    """Return the start of a text on one line, with control characters escaped."""
    shown = "".join(
        letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text[:limit]
    )
    return f"{shown}..." if len(text) > limit else shown


def printable_lines(text: str) -> str:
    """Return a whole text with all control characters but newlines escaped."""
    return "\n".join(printable(line, len(line)) for line in text.split("\n"))


def labelled(lines: Iterable[tuple[str, str]]) -> str:
    """Lay out pairs of a label and a text in two columns."""
    return printable_lines("\n".join(f"{label:<9} {text}" for label, text in lines))


def encodable(text: str, encoding: str | None) -> str:
    """Escape the characters that a stream with this encoding cannot write."""
    return text.encode(encoding, "backslashreplace").decode(encoding) if encoding else text


def show(text: str) -> None:
    """Print a text, escaping what the terminal would obey or cannot encode, as a path may hold."""
    print(encodable(printable_lines(text), sys.stdout.encoding), flush=True)


def write_error(stream: TextIO, message: object) -> None:
    """Write an error message in one call, since several ranks or hosts may share the file."""
    stream.write(f"error: {printable_lines(redact(str(message)))}\n")


class Terminal:
    """Shows messages and progress on standard output, or on standard error if ``stderr``.

    In a job, only the rank that ``leads`` shows them. The others show nothing but errors.
    """

    def __init__(self, leads: bool = True, stderr: bool = False) -> None:
        self._errors = sys.stderr
        self._diverted = False
        stream = sys.stderr if stderr else sys.stdout
        self._console = Console(
            file=stream, markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=not leads
        )
        self._bar: Progress | None = None
        self._label = ""
        self._shown_at = time.monotonic()

    def divert(self, log: Path) -> None:
        """Send all output but this object's to the file ``log``, even that of C++ libraries."""
        log.parent.mkdir(exist_ok=True)
        # Messages on bad records, and tracebacks, may quote the user's text.
        log.touch(0o600)
        try:
            narrow_mode(log, 0o600)
        except OSError as error:
            self.warn(f"{log} cannot be made private: {reason(error)}.")
        self._console.file = os.fdopen(os.dup(1), "w", buffering=1, errors="replace")
        self._errors = os.fdopen(os.dup(2), "w", buffering=1, errors="replace")
        with log.open("a") as file:
            for stream, descriptor in ((sys.stdout, 1), (sys.stderr, 2)):
                stream.flush()
                os.dup2(file.fileno(), descriptor)
        self._diverted = True

    def say(self, text: str) -> None:
        """Show a message, and copy it to the log if output has been diverted to one."""
        text = encodable(printable_lines(text), self._console.encoding)
        self._console.print(text)
        if self._diverted and not self._console.quiet:
            print(text, flush=True)

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}")

    def error(self, text: str) -> None:
        write_error(self._errors, text)

    @property
    def progress_is_due(self) -> bool:
        """Whether enough time has passed since progress was last shown to show it again."""
        pause = _BAR_EVERY_S if self._console.is_terminal else _LINE_EVERY_S
        return not self._console.quiet and time.monotonic() > self._shown_at + pause

    def progress(
        self, label: str, done: int, total: int | None = None, figures: Sequence[str] = ()
    ) -> None:
        """Show progress as a live bar on a terminal, else as a plain line.

        ``figures`` are texts to show after the count, such as the loss. Updates without them are
        dropped if they come fast.
        """
        if not (figures or done == total or self.progress_is_due):
            return
        if self._bar is None or label != self._label:
            self._bar = self._new_bar(label, done, total)
        (task,) = self._bar.tasks
        self._bar.update(task.id, completed=done)
        parts = [f"{label} {done}/{total}" if total else f"{label} {done}", *figures]
        if task.time_remaining:
            parts.append(f"{timedelta(seconds=task.time_remaining)} left")
        text = "  ".join(parts)
        self._bar.update(task.id, description=text, refresh=True)
        self._shown_at = time.monotonic()
        if not self._console.is_terminal:
            self.say(text)

    def close(self) -> None:
        """End the progress bar, and leave it on the screen."""
        if self._bar is not None and self._console.is_terminal:
            self._bar.stop()
        self._bar = None

    def _new_bar(self, label: str, done: int, total: int | None) -> Progress:
        self.close()
        bar = Progress(
            BarColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            auto_refresh=False,
            speed_estimate_period=math.inf,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not self._console.is_terminal,
        )
        bar.add_task(label, total=total, completed=done)
        bar.start()
        # The bar hides the cursor, and a rank that is killed could not show it again.
        self._console.show_cursor(True)
        self._label = label
        return bar


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Silence warnings, and send standard output to standard error, while a library is imported.

    DeepSpeed prints a greeting on import, and binds its logger for good to the standard output of
    that moment.
    """
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        logging.disable(disabled)
