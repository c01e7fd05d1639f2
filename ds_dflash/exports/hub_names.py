"""Telling a model's name on the Hub, which may be published, from a local folder's, which may not."""

import os
import re

_PART = r"\w(?:[\w.-]*\w)?"
_NAME = re.compile(rf"{_PART}/{_PART}", re.ASCII)
_IN_CACHE = re.compile(
    rf".*/models--({_PART})--({_PART})/snapshots/([0-9a-f]{{40}})", re.ASCII | re.DOTALL
)


def hub_name(model: str, revision: str | None = None) -> tuple[str, str | None] | None:
    """The repository and its revision, also for a folder in the Hub's cache. None for any other folder."""
    if cached := _IN_CACHE.fullmatch(os.path.realpath(model)):
        return f"{cached[1]}/{cached[2]}", cached[3]
    return (model, revision) if _NAME.fullmatch(model) and not os.path.lexists(model) else None
