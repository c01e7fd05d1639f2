"""Text for the terminal. What comes from the user's data or another machine must hold nothing that it would obey."""

import sys
from collections.abc import Iterable
from typing import TextIO

from ds_dflash.redaction import redact


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str, limit: int = 200) -> str:
    """The start of a text, on one line."""
    shown = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text[:limit])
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
