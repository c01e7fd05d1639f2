"""A row's token ids: those of a whole example with its mask, or a log's ids of the prompt and of the reply."""

from contextlib import suppress
from itertools import compress
from typing import Any, NamedTuple

from ds_dflash.data.conversations.cells import as_ids, as_list
from ds_dflash.data.conversations.column_names import PROMPT_ID_KEYS, REPLY_ID_KEYS, column_key
from ds_dflash.data.conversations.fields import Fields
from ds_dflash.data.conversations.replies import Reply, is_logged_reply, require_success
from ds_dflash.data.files.records import RecordError

_REPLY_FIELDS = ("response", "reply", "result")


class Tokens(NamedTuple):
    ids: list[int]
    mask: list[bool] | None


def exact_tokens(fields: Fields, has_chat: bool) -> Tokens | None:
    """The ids, if the row shows which of them the target wrote."""
    if _ids_are_refused(fields):
        return None
    has_mask = "input_ids" in fields and ("loss_mask" in fields or "labels" in fields)
    if has_mask and not (_holds_reply_ids(fields) and _ids(fields.sign(*PROMPT_ID_KEYS))):
        tokens = _column_tokens(fields)
        # A mask that spares no prompt is a collator's default, and the chat says more.
        return None if has_chat and all((tokens.mask or ())[1:]) else tokens
    return _logged_tokens(fields)


def unmasked_tokens(fields: Fields) -> Tokens:
    """For a row with nothing but ids, which are a document."""
    if not fields.prompts_only and (
        fields.column(*PROMPT_ID_KEYS) or any(field in fields for field in _REPLY_FIELDS)
    ):
        raise RecordError("nothing shows which of its token ids the target wrote; add a loss_mask")
    return _column_tokens(fields)


def reply_ids(fields: Fields, reply: Reply) -> list[int]:
    """Those that the target wrote, or none."""
    return [] if _ids_are_refused(fields) else _ids(reply.ids) or _ids(fields.sign(*REPLY_ID_KEYS))


def _ids_are_refused(fields: Fields) -> bool:
    return fields.columns.get("input_ids", "") is None


def _holds_reply_ids(fields: Fields) -> bool:
    """Beside a prompt's ids, vLLM's ``token_ids`` are the reply's."""
    return (
        "input_ids" in fields
        and column_key(fields.name("input_ids").rpartition(".")[2]) == "tokenids"
    )


def _ids(value: Any) -> list[int]:
    """Empty for anything else, since `response_ids` and the like may as well be the names of records."""
    with suppress(RecordError):
        return as_ids(value, "") if value else []
    return []


def _logged_tokens(fields: Fields) -> Tokens | None:
    field = next((field for field in _REPLY_FIELDS if is_logged_reply(fields.parsed(field))), None)
    reply = fields.reply(field) if field else Reply([])
    prompt = _ids(reply.prompt_ids) or _ids(fields.sign(*PROMPT_ID_KEYS))
    written = reply_ids(fields, reply)
    column = _ids(fields.peek("input_ids"))
    if prompt and not written:
        repeats = column[: len(prompt)] == prompt
        written = column[len(prompt) :] if repeats else column if _holds_reply_ids(fields) else []
    elif written and not prompt and not _holds_reply_ids(fields):
        prompt = column[: -len(written)] if column[-len(written) :] == written else column
    if not prompt or not written:
        return None
    require_success(fields.cells, surely_a_log=field is not None)
    names = (
        field and fields.name(field),
        fields.column(*PROMPT_ID_KEYS),
        fields.column(*REPLY_ID_KEYS),
    )
    fields.used |= dict.fromkeys(filter(None, names))
    fields.take("input_ids")
    return Tokens(
        prompt + written, [False] * len(prompt) + _reply_mask(fields, len(prompt), len(written))
    )


def _reply_mask(fields: Fields, prompt_length: int, length: int) -> list[bool]:
    """In an agent's rollout, the reply's ids hold the results of its calls too."""
    name = fields.name("loss_mask") if "loss_mask" in fields else fields.column("responsemask")
    if not name:
        return [True] * length
    fields.used[name] = None
    flags = as_list(fields.cells[name], "the mask", None)
    if len(flags) not in (length, prompt_length + length) or not all(
        flag in (0, 1) for flag in flags
    ):
        raise RecordError(f"its mask must hold a 0 or 1 for each of the reply's {length} token ids")
    return [bool(flag) for flag in flags[-length:]]


def _column_tokens(fields: Fields) -> Tokens:
    ids = as_ids(fields.take("input_ids"), "'input_ids'")

    def beside_ids(field: str) -> list[Any]:
        values = as_list(fields.take(field), f"'{field}'", None)
        if len(values) != len(ids):
            raise RecordError(
                f"'{field}' has {len(values)} entries, but 'input_ids' has {len(ids)}"
            )
        if field != "labels" and not all(value in (0, 1) for value in values):
            raise RecordError(f"'{field}' must hold only 0 and 1")
        return values

    mask = None
    if "loss_mask" in fields:
        mask = [bool(flag) for flag in beside_ids("loss_mask")]
    elif "labels" in fields:
        labels = beside_ids("labels")
        if any(label not in (-100, token) for label, token in zip(labels, ids, strict=True)):
            raise RecordError(
                "each of 'labels' must be -100 or the token at the same place in 'input_ids'"
            )
        mask = [label != -100 for label in labels]
    if "attention_mask" in fields:
        real = beside_ids("attention_mask")
        ids = list(compress(ids, real))
        mask = None if mask is None else list(compress(mask, real))
    return Tokens(ids, mask)
