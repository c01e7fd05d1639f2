"""A run's name and tags, checked against MLflow's rules.

If MLflow refused a name or a tag, none of the metrics that are queued after it would be sent.
"""

import json
import posixpath
import re
from datetime import date
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

# Every kind of MLflow store takes these lengths.
_LONGEST_NAME = 250
_LONGEST_VALUE = 5000


def _storable(text: str, longest: int, what: str) -> str:
    if len(text) > longest:
        raise ValueError(f"{what} must have at most {longest:,} characters")
    if re.search("[\0\ud800-\udfff]", text):
        raise ValueError(f"{what} must be valid Unicode, without a NUL")
    return text


def _checked_name(name: str) -> str:
    if not name.strip():
        raise ValueError("must not be empty")
    return _storable(name, _LONGEST_NAME, "the name")


def _checked_tags(given: Any) -> dict[str, str]:
    if not isinstance(given, dict):
        raise ValueError("must hold names with their values, such as {team: search}")
    tags = {}
    for name, value in given.items():
        key = str(name)
        what = f"the tag {name!r:.60}"
        if not re.fullmatch(r"[\w.\- :/]+", key):
            raise ValueError(
                f"{what} may have only letters, digits, spaces and _ - . : / in its name"
            )
        if posixpath.normpath(key) != key or key == "." or key.startswith(("..", "/")):
            raise ValueError(f"{what} must have a name that reads as a plain relative path")
        if key == "mlflow.runName":
            raise ValueError(f"{what} is the run's name; set mlflow.run_name")
        if not isinstance(value, str | int | float | date):
            raise ValueError(f"{what} must have text or a number as its value")
        text = json.dumps(value) if isinstance(value, bool) else str(value)
        value = _storable(text, _LONGEST_VALUE, what)
        tags[_storable(key, _LONGEST_NAME, f"the name of {what}")] = value
    return tags


RunName = Annotated[str, AfterValidator(_checked_name)]
Tags = Annotated[dict[str, str], BeforeValidator(_checked_tags)]
