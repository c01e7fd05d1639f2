"""Showing text from the user's data or from another machine, with nothing that a terminal would obey."""


def printable(text: str, limit: int = 200) -> str:
    """The start of a text, on one line."""
    shown = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text[:limit])
    return shown + "..." * (len(text) > limit)


def printable_lines(text: str) -> str:
    """A whole text, with its newlines."""
    return "\n".join(printable(line, len(line)) for line in text.split("\n"))
