"""What the names of columns say about their content."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

Columns = Mapping[Any, str | None]
"""The user's name for a field's column. None: no column is read as that field."""

# Each field, and the columns that may hold it, best first.
_NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "turns": ("turns",),
    "tools": ("tools", "functions"),
    "system": ("system", "system_prompt", "system_message", "system_instruction"),
    "instructions": ("instructions",),
    "history": ("history",),
    "prompt": (
        "instruction",
        "prompt",
        "question",
        "query",
        "problem",
        "user_prompt",
        "user_message",
    ),
    "input": ("input", "context"),
    "response": ("response", "completion", "output", "solution", "answer", "chosen"),
    # Names that are too common to be trusted, unless a chat waits for its answer or they hold an API's reply.
    "reply": (
        *(
            "reply",
            "response_body",
            "model_output",
            "model_response",
            "assistant_response",
            "assistant",
        ),
        *("preferred_output", "chosen_response"),
    ),
    "result": ("choices", "result", "completion_message", "candidates"),
    "error": ("error", "error_str", "error_message", "error_msg", "exception"),
    "status_code": (
        "status_code",
        "http_status",
        "http_status_code",
        "status",
        "response_status",
        "response_code",
    ),
    "success": ("success", "succeeded"),
    "finish_reason": ("finish_reason",),
    "calls": ("tool_calls",),
    "reasoning": ("reasoning_content", "reasoning", "thinking"),
    "text": ("text",),
    "input_ids": ("input_ids", "token_ids"),
    "loss_mask": ("loss_mask", "assistant_masks", "completion_mask"),
    "labels": ("labels",),
    "attention_mask": ("attention_mask",),
    "tokenizer": ("tokenizer",),
    "category": ("category",),
    "template_args": (
        "chat_template_kwargs",
        "chat_template_args",
        "template_kwargs",
        "template_args",
    ),
    "enable_thinking": ("enable_thinking",),
    "reasoning_effort": ("reasoning_effort",),
    "settings": ("extra_body", "model_parameters", "optional_params", "tool_config"),
}
_SEPARATORS = re.compile(r"[\s_-]+")
_REMARKS = re.compile(r"[()\[\]:*?]")
"""What a header may have beside its name, as in ``Prompt (English):``."""
_SPEECH = re.compile(
    r"(prompt|question|query|problem|instruction|input|context|request|system|persona|preamble|message|conversation"
    r"|dialog|dialogue|history|response|reply|replies|answer|completion|output|solution|chosen|choice|option|assistant"
    r"|human|generation|reasoning|thinking|thought|text|content|body|document|passage|^code|^target|^value|summary)"
    r"s?(json|str|[ab]|\d+)?$"
)


@lru_cache(4096)
def column_key(name: str) -> str:
    """The same for ``System Prompt``, ``system_prompt`` and ``systemPrompt``."""
    return _SEPARATORS.sub("", name).lower()


FIELDS = {
    column_key(name): (field, rank)
    for field, names in _NAMES.items()
    for rank, name in enumerate(names)
}
"""By column key, the field and the column's rank among that field's names."""


def keys_of(*fields: str) -> set[str]:
    return {key for key, (field, _) in FIELDS.items() if field in fields}


LABEL_KEYS = ("label", "ktotag")
MEDIA_KEYS = {
    *(
        kind + end
        for kind in ("image", "video", "audio")
        for end in ("", "s", "url", "urls", "path", "paths")
    ),
    *("pixelvalues", "multimodaldata", "multimodalinputs"),
}
PROMPT_ID_KEYS = ("prompttokenids", "promptids", "inputtokenids")
REPLY_ID_KEYS = tuple(
    kind + end for kind in ("output", "completion", "response") for end in ("tokenids", "ids")
)
SERVER_STATE_KEYS = ("cachedcontent", "previousinteractionid")
SIGN_KEYS = {
    *LABEL_KEYS,
    *MEDIA_KEYS,
    *PROMPT_ID_KEYS,
    *REPLY_ID_KEYS,
    *SERVER_STATE_KEYS,
    *("stopreason", "donereason", "matchedstop", "responsemask"),
    *("continuefinalmessage", "echo", "previousresponseid", "responseid", "id"),
}
"""Further columns that are read. They are looked up by key, and no header is known by them."""
MAIN_KEYS = keys_of("messages", "turns", "prompt", "text", "input_ids")
"""A row with one of these needs no search for a request inside its other columns."""
_NO_SIGN_OF_A_HEADER = keys_of(
    "category",
    "reply",
    "result",
    "error",
    "status_code",
    "success",
    "finish_reason",
    "calls",
    "instructions",
)


def named_keys(columns: Columns) -> set[str]:
    """The keys of the columns that the user's names are, or lead into."""
    names = [name for name in columns.values() if name]
    return {column_key(step) for name in names for step in (name, name.partition(".")[0])}


def known_columns(columns: Columns) -> set[str]:
    """The keys of the columns by which a table's header is known."""
    return (
        FIELDS.keys() - _NO_SIGN_OF_A_HEADER
        | {"request", "requestbody", "customid"}
        | named_keys(columns)
    )


@lru_cache(4096)
def names_speech(name: str) -> bool:
    """Whether a column of this name is likely to hold a prompt, a system message or a reply."""
    return any(map(_SPEECH.search, _REMARKS.split(column_key(name.rpartition(".")[2][-60:]))))
