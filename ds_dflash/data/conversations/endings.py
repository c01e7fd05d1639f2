"""Whether the target ended an answer by itself, from what each API says of that."""

import re
from collections.abc import Mapping
from typing import Any

from ds_dflash.data.conversations.column_names import column_key

_LIMITS = {
    *(
        "length",
        "modellength",
        "maxlength",
        "maxtokens",
        "maxnewtokens",
        "maxoutputtokens",
        "tokenlimit",
        "limit",
    ),
    *("modelcontextwindowexceeded", "stopsequence", "repetition", "pauseturn", "abort"),
}
_OWN_ENDS = (
    "",
    "stop",
    "endturn",
    "tooluse",
    "toolcalls",
    "eos",
    "eostoken",
    "none",
    "null",
    "nan",
)
# A table holds the id of a stop token as text.
_TOKEN_ID = re.compile(r"\d+(\.0)?")


def was_cut(beside: Mapping[str, Any]) -> bool:
    """Whether the keys of a reply, or those beside it, say that a limit or a stop string ended it."""
    said = {
        column_key(name.rpartition(".")[2]): value
        for name, value in beside.items()
        if isinstance(name, str)
    }
    if any(_word(said.get(key)) in _LIMITS for key in ("finishreason", "stopreason", "donereason")):
        return True
    # Beside a finish_reason, vLLM's stop_reason is what matched: a stop string, or a token's id.
    return _is_stop_string(said.get("matchedstop")) or (
        _word(said.get("finishreason")) == "stop" and _is_stop_string(said.get("stopreason"))
    )


def _word(value: Any) -> str:
    # SGLang's own API has an object for the reason.
    value = value.get("type") if isinstance(value, dict) else value
    return column_key(value[:80].rpartition(".")[2]) if isinstance(value, str) else ""


def _is_stop_string(value: Any) -> bool:
    if not isinstance(value, str) or _TOKEN_ID.fullmatch(value):
        return False
    return value.lower().replace("_", "") not in _OWN_ENDS
