"""What a file's reader yields."""


class RecordError(ValueError):
    """Why one record cannot be used."""


MAX_RECORD_CHARS = 16_000_000
MAX_DEPTH = 64
MAX_ITEMS = 100_000
"""Messages, parts, tools or calls in one list."""
TOO_LARGE = f"it is longer than the limit of {MAX_RECORD_CHARS:,} characters"
MAX_BRACKETS = 500_000
TOO_MANY = f"it has more opening brackets than the limit of {MAX_BRACKETS:,}"
TOO_DEEP = f"it is nested deeper than the limit of {MAX_DEPTH} levels"
