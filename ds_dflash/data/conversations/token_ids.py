"""Reading a record's token ids: a whole example with its mask, or a log's prompt and reply."""

from contextlib import suppress
from itertools import compress
from typing import Any, NamedTuple

from ds_dflash.data.conversations.column_names import (
    PROMPT_ID_KEYS,
    REPLY_FIELDS,
    REPLY_ID_KEYS,
    leaf_key,
)
from ds_dflash.data.conversations.fields import Fields
from ds_dflash.data.conversations.replies import Reply, is_api_reply, require_success
from ds_dflash.data.conversations.values import as_ids, as_list
from ds_dflash.data.files.records import RecordError

# In Hugging Face's `labels`, this marks a token that is not supervised.
_IGNORE_INDEX = -100


class Tokens(NamedTuple):
    """Token ids, and which of them are supervised. With no mask, all but the first are."""

    ids: list[int]
    mask: list[bool] | None


def exact_tokens(fields: Fields, has_chat: bool) -> Tokens | None:
    """Read the record's ids, if it shows which of them the target wrote."""
    if _ids_are_turned_off(fields):
        return None
    has_mask = "input_ids" in fields and ("loss_mask" in fields or "labels" in fields)
    if not has_mask:
        return _logged_tokens(fields)
    if _input_ids_are_the_reply(fields) and _ids_or_empty(fields.find_value(*PROMPT_ID_KEYS)):
        return _logged_tokens(fields)
    tokens = _example_tokens(fields)
    # A mask that hides no prompt is only a data collator's default, so the record's messages show
    # better what the target wrote.
    if has_chat and all((tokens.mask or [])[1:]):
        return None
    return tokens


def document_tokens(fields: Fields) -> Tokens:
    """Read a record that has nothing but ids as one document."""
    has_reply = any(field in fields for field in REPLY_FIELDS)
    if not fields.prompts_only and (has_reply or fields.find_column(*PROMPT_ID_KEYS)):
        raise RecordError("nothing shows which of its token ids the target wrote; add a loss_mask")
    return _example_tokens(fields)


def reply_ids(fields: Fields, reply: Reply) -> list[int]:
    """The ids that the target wrote, from the API's reply or from a column. There may be none."""
    if _ids_are_turned_off(fields):
        return []
    return _ids_or_empty(reply.ids) or _ids_or_empty(fields.find_value(*REPLY_ID_KEYS))


def _ids_are_turned_off(fields: Fields) -> bool:
    """Whether ``data.columns`` has ``input_ids: null``, which says to ignore all token ids."""
    return "input_ids" in fields.columns and fields.columns["input_ids"] is None


def _input_ids_are_the_reply(fields: Fields) -> bool:
    """Whether the field ``input_ids`` is the column ``token_ids``, where vLLM has a reply's ids."""
    return "input_ids" in fields and leaf_key(fields.name("input_ids")) == "tokenids"


def _ids_or_empty(value: Any) -> list[int]:
    """Read ids leniently, since ``response_ids`` and the like may as well hold names of records."""
    if value:
        with suppress(RecordError):
            return as_ids(value, "")
    return []


def _logged_tokens(fields: Fields) -> Tokens | None:
    """Join the ids of a log's prompt and reply, if it has both."""
    field = next((each for each in REPLY_FIELDS if is_api_reply(fields.parsed(each))), None)
    reply = fields.reply(field) if field else Reply()
    prompt = _ids_or_empty(reply.prompt_ids) or _ids_or_empty(fields.find_value(*PROMPT_ID_KEYS))
    written = reply_ids(fields, reply)
    # If the prompt's or the reply's ids are missing, `input_ids` may hold them, or hold both.
    input_ids = _ids_or_empty(fields.peek("input_ids"))
    if prompt and not written:
        if input_ids[: len(prompt)] == prompt:
            written = input_ids[len(prompt) :]
        elif _input_ids_are_the_reply(fields):
            written = input_ids
    elif written and not prompt and not _input_ids_are_the_reply(fields):
        ends_with_reply = input_ids[-len(written) :] == written
        prompt = input_ids[: -len(written)] if ends_with_reply else input_ids
    if not prompt or not written:
        return None

    require_success(fields.cells, is_logged=field is not None)
    if field:
        fields.mark_used(fields.name(field))
    for name in (fields.find_column(*PROMPT_ID_KEYS), fields.find_column(*REPLY_ID_KEYS)):
        if name:
            fields.mark_used(name)
    # This counts the column as used, if there is one.
    fields.take("input_ids")
    mask = [False] * len(prompt) + _reply_mask(fields, len(prompt), len(written))
    return Tokens(prompt + written, mask)


def _reply_mask(fields: Fields, prompt_length: int, reply_length: int) -> list[bool]:
    """Read the mask of a reply's ids. In an agent's rollout it hides the results of tools."""
    name = fields.name("loss_mask") if "loss_mask" in fields else fields.find_column("responsemask")
    if not name:
        return [True] * reply_length
    fields.mark_used(name)
    flags = as_list(fields.cells[name], "the mask", max_items=None)
    if len(flags) not in (reply_length, prompt_length + reply_length) or not _is_binary(flags):
        raise RecordError(
            f"its mask must hold a 0 or 1 for each of the reply's {reply_length} token ids"
        )
    return [bool(flag) for flag in flags[-reply_length:]]


def _example_tokens(fields: Fields) -> Tokens:
    """Read ``input_ids`` with its ``loss_mask`` or ``labels``, and remove any padding."""
    ids = as_ids(fields.take("input_ids"), "'input_ids'")
    mask = None
    if "loss_mask" in fields:
        mask = _take_flags(fields, "loss_mask", len(ids))
    elif "labels" in fields:
        labels = _take_per_token(fields, "labels", len(ids))
        pairs = zip(labels, ids, strict=True)
        if any(label not in (_IGNORE_INDEX, token) for label, token in pairs):
            raise RecordError(
                "each of 'labels' must be -100 or the token at the same place in 'input_ids'"
            )
        mask = [label != _IGNORE_INDEX for label in labels]
    if "attention_mask" in fields:
        is_real = _take_flags(fields, "attention_mask", len(ids))
        ids = list(compress(ids, is_real))
        if mask is not None:
            mask = list(compress(mask, is_real))
    return Tokens(ids, mask)


def _take_per_token(fields: Fields, field: str, length: int) -> list[Any]:
    values = as_list(fields.take(field), f"'{field}'", max_items=None)
    if len(values) != length:
        raise RecordError(f"'{field}' has {len(values)} entries, but 'input_ids' has {length}")
    return values


def _take_flags(fields: Fields, field: str, length: int) -> list[bool]:
    flags = _take_per_token(fields, field, length)
    if not _is_binary(flags):
        raise RecordError(f"'{field}' must hold only 0 and 1")
    return [bool(flag) for flag in flags]


def _is_binary(flags: list[Any]) -> bool:
    return all(flag in (0, 1) for flag in flags)
