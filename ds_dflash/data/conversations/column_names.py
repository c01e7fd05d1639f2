"""The column names that are known, and what each is taken to hold.

A *field* is what a column means to us, such as ``prompt``. Data sets spell each in several ways.
A column's *key* is its name in lower case without spaces, ``_`` and ``-`` (``column_key``). Names
are compared by their keys, which is why some below read like ``prompttokenids``.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from ds_dflash.data.files.records import ColumnKeys, column_key

Columns = Mapping[Any, str | None]
"""``data.columns``: the user's column for a field, or None if no column is to be read as it."""

FIELD_NAMES = {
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
    # These names are common, so they are read only if the chat does not end with an answer, or if
    # they hold an API's reply.
    "reply": (
        "reply",
        "response_body",
        "model_output",
        "model_response",
        "assistant_response",
        "assistant",
        "preferred_output",
        "chosen_response",
    ),
    # These are read only if they hold an API's reply.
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
    # These hold an object whose keys are read as further columns.
    "settings": ("extra_body", "model_parameters", "optional_params", "tool_config"),
}
"""Each field with the names of the columns that may hold it, best first."""

FIELD_OF_KEY = {
    column_key(name): (field, rank)
    for field, names in FIELD_NAMES.items()
    for rank, name in enumerate(names)
}
"""For each column's key, its field and its rank among that field's names (0 is best)."""

REPLY_FIELDS = ("response", "reply", "result")
"""The fields that may hold the reply to a request, best first."""
REFERENCE_KEYS = ("solution", "answer")
"""Beside a model's response, these columns hold the reference that it is graded against."""


def keys_of(*fields: str) -> set[str]:
    """The keys of all columns that may hold one of these fields."""
    return {key for key, (field, _) in FIELD_OF_KEY.items() if field in fields}


@lru_cache(4096)
def leaf_key(name: str) -> str:
    """The key of the last step of a dotted name, such as ``request.messages``."""
    return column_key(name.rpartition(".")[2])


MAIN_KEYS = keys_of("messages", "turns", "prompt", "text", "input_ids")
"""The keys of the columns that hold an example itself, or its prompt.

A record without any of them is searched for a request that is nested in another column.
"""

# The columns below belong to no field. They are looked up by key, and never identify a header.
# Unpaired preference data (KTO) marks an answer as good or bad in one of these.
LABEL_KEYS = ("label", "ktotag")
_MEDIA_ENDINGS = ("s", "", "paths", "path", "urls", "url")
IMAGE_KEYS = tuple("image" + ending for ending in _MEDIA_ENDINGS)
"""Best first."""
MEDIA_KEYS = {"pixelvalues", "multimodaldata", "multimodalinputs"} | {
    kind + ending for kind in ("image", "video", "audio") for ending in _MEDIA_ENDINGS
}
PROMPT_ID_KEYS = ("prompttokenids", "promptids", "inputtokenids")
REPLY_ID_KEYS = tuple(
    kind + ending for kind in ("output", "completion", "response") for ending in ("tokenids", "ids")
)
# With one of these, a request to Gemini refers to content that only the server has.
SERVER_STATE_KEYS = ("cachedcontent", "previousinteractionid")
SAMPLING_NAMES = {
    column_key(name): name
    for name in (
        *("temperature", "top_p", "top_k", "min_p"),
        *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    )
} | {"repeatpenalty": "repetition_penalty"}
"""For the key of each sampling setting, its name in vLLM."""
SAMPLING_HOLDER_KEYS = (
    "generationconfig",  # Gemini
    "inferenceconfig",  # Bedrock
    "additionalmodelrequestfields",  # Bedrock
    "samplingparams",  # SGLang, and our `generate`
    "options",  # Ollama
    "parameters",  # Text Generation Inference
    "params",
)
"""The keys of the columns that may hold an object with sampling settings."""
_KEYS_WITHOUT_FIELD = {
    *SAMPLING_NAMES,
    *SAMPLING_HOLDER_KEYS,
    *LABEL_KEYS,
    *MEDIA_KEYS,
    *PROMPT_ID_KEYS,
    *REPLY_ID_KEYS,
    *SERVER_STATE_KEYS,
    "stopreason",
    "donereason",
    "matchedstop",
    "responsemask",
    "continuefinalmessage",
    "echo",
    "previousresponseid",
    "responseid",
    "id",
}

# These words are too common in titles and in cells to identify a header.
_NOT_HEADER_KEYS = keys_of(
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
_HEADER_KEYS = (FIELD_OF_KEY.keys() - _NOT_HEADER_KEYS) | {"request", "requestbody", "customid"}

# These set a remark apart from the name in a header, as in `Prompt (English):`.
_PUNCTUATION = re.compile(r"[()\[\]:*?]")
_CHAT_TEXT_NAME = re.compile(
    r"(prompt|question|query|problem|instruction|input|context|request|system|persona|preamble"
    r"|message|conversation|dialog|dialogue|history|response|reply|replies|answer|completion|output"
    r"|solution|chosen|choice|option|assistant|human|generation|reasoning|thinking|thought|text"
    r"|content|body|document|passage|^code|^target|^value|summary)s?(json|str|[ab]|\d+)?$"
)


def table_columns(columns: Columns) -> ColumnKeys:
    """Describe the columns that the reader of a table is to look for."""
    names = [name for name in columns.values() if name]
    # A dotted name is either a column's whole name or a path into the column of its first step.
    first_steps = [name.partition(".")[0] for name in names]
    named = set(map(column_key, names + first_steps))
    header = _HEADER_KEYS | named
    return ColumnKeys(
        named=named,
        main=MAIN_KEYS,
        header=header,
        unique=FIELD_OF_KEY.keys() | header,
        read=FIELD_OF_KEY.keys() | _KEYS_WITHOUT_FIELD | named,
    )


@lru_cache(4096)
def suggests_chat_text(name: str) -> bool:
    """Whether a column of this name is likely to hold a prompt, a system message or a reply."""
    key = column_key(name.rpartition(".")[2][-60:])
    return any(map(_CHAT_TEXT_NAME.search, _PUNCTUATION.split(key)))
