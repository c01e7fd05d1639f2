"""The signs in a log that a request failed, so that a server's complaint is not taken for an answer."""

import re
from collections.abc import Mapping
from typing import Any

from ds_dflash.data.conversations.cells import texts_in
from ds_dflash.data.conversations.column_names import column_key, keys_of
from ds_dflash.data.conversations.conversation import RowError
from ds_dflash.terminal import printable

_ERRORS, _STATUSES = keys_of("error"), keys_of("status_code")
# A table holds it as text, or as a fraction.
_BAD_CODE = re.compile(r"([345]\d\d)(\.0| [a-z ]+)?")
_BAD_STATUS = (
    "failed",
    "failure",
    "error",
    "errored",
    "timeout",
    "aborted",
    "canceled",
    "cancelled",
    "expired",
)
_BAD_VALUES = {
    "finishreason": (
        *("abort", "error", "content_filter"),
        *(
            "safety",
            "recitation",
            "blocklist",
            "prohibited_content",
            "spii",
            "malformed_function_call",
        ),
    ),
    "stopreason": ("guardrail_intervened", "content_filtered"),
    "type": ("expired", "canceled"),
    **dict.fromkeys(_STATUSES, _BAD_STATUS),
    **dict.fromkeys(keys_of("success"), ("false", "0")),
}
_NO_ERROR = ("", "none", "null", "nan", "false", "0", "{}")


def require_success(beside: Mapping[str, Any], surely_a_log: bool = True) -> None:
    """Raise ``RowError`` if the keys beside a reply say that its request failed.

    Outside a log, an error or a status in words may as well be the subject of the task.
    """
    inner = beside.get("metadata")
    signs = [
        (name, column_key(name.rpartition(".")[2]), value)
        for name, value in (*beside.items(), *(inner.items() if isinstance(inner, dict) else ()))
        if isinstance(name, str)
    ]
    for _, key, value in signs:
        if surely_a_log and key in _ERRORS and value and _word(value) not in _NO_ERROR:
            raise _failure(value.get("message") or value if isinstance(value, dict) else value)
    for name, key, value in signs:
        if key in _STATUSES and (code := _BAD_CODE.fullmatch(_word(value))):
            raise _failure(f"HTTP {code[1]}")
        if (
            key in _BAD_VALUES
            and (surely_a_log or key == "finishreason")
            and _word(value) in _BAD_VALUES[key]
        ):
            raise _failure(f"{name} is {value}")


def _word(value: Any) -> str:
    return str(value)[:80].lower() if isinstance(value, str | int | float) else "?"


def _failure(said: Any) -> RowError:
    return RowError(
        f"its request failed ({printable(' '.join(texts_in(said)) or 'no cause is given', 80)})"
    )
