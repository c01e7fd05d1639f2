"""The input layouts, and reading a record by the one that fits it.

A layout is a way to arrange an example in a record's columns, whatever the file's format. They are
listed in ``LAYOUTS``. Each is read from the record's ``Fields``: its columns, looked up by what
they mean. A chat is read as an ``Exchange``: a request's messages and those of its reply, each as a
``ChatEntry``. To add a layout:

1. Write a function that reads it from ``Fields``. For a chat, build its messages in any API's form,
   read them with ``fields.entries``, and pass those to ``whole_chat`` or ``with_reply``, as
   ``_read_turns`` does. System prompts, tools and loss masks then work as in every other chat.
2. Put a ``ChatLayout``, or a ``Layout`` if it is not a chat, into ``LAYOUTS``.
3. If it has a column that no layout has yet, add a line for it to ``column_names.FIELD_NAMES``.
   Headers of tables are then recognised by that column too.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from ds_dflash.config.data import RESERVED_ARGS
from ds_dflash.data.conversations.additions import with_images, with_system_prompt
from ds_dflash.data.conversations.column_names import LABEL_KEYS, MAIN_KEYS, Columns
from ds_dflash.data.conversations.content import read_tools
from ds_dflash.data.conversations.conversation import Conversation, MediaError, Message, images_in
from ds_dflash.data.conversations.entries import ChatEntry
from ds_dflash.data.conversations.exchanges import (
    Exchange,
    require_no_server_state,
    whole_chat,
    with_reply,
)
from ds_dflash.data.conversations.fields import Fields
from ds_dflash.data.conversations.image_places import LoadImage
from ds_dflash.data.conversations.missing_content import require_whole_text
from ds_dflash.data.conversations.sampling import read_sampling
from ds_dflash.data.conversations.token_ids import Tokens, document_tokens, exact_tokens
from ds_dflash.data.conversations.turns import link_results, listed_turns, sent_turns, written_turns
from ds_dflash.data.conversations.values import (
    as_bool,
    as_json,
    as_list,
    as_text,
    parse_if_messages,
)
from ds_dflash.data.files.image_loader import load_inline
from ds_dflash.data.files.records import RecordError, column_key
from ds_dflash.errors import UserError, setting_name
from ds_dflash.terminal import printable

EarlierEntries = Callable[[str], list[ChatEntry]]
"""Gives the chat up to the end of a response, by its id in OpenAI's Responses API."""

_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")


@dataclass(frozen=True)
class Layout:
    """A layout whose records become plain text or token ids."""

    name: str
    """What reports call it. The cache of prepared rows and ``prepare --json`` hold this name."""
    fits: Callable[[Fields], bool]
    read: Callable[[Fields], Conversation]
    chosen_by: tuple[str, ...] = ()
    """The fields that select this layout, and rule others out, if ``data.columns`` names one."""


@dataclass(frozen=True)
class ChatLayout:
    """A layout whose records become messages. Its members mean the same as those of ``Layout``."""

    name: str
    fits: Callable[[Fields], bool]
    read: Callable[[Fields], Exchange]
    chosen_by: tuple[str, ...] = ()


def _has(*names: str) -> Callable[[Fields], bool]:
    """Make a test of whether a record has any of these fields."""
    return lambda fields: any(name in fields for name in names)


def _read_messages(fields: Fields) -> Exchange:
    """Read a list of messages in the form of any API. A log has the reply beside them."""
    # This counts the column as used, and checks it against any other that could hold the messages.
    fields.take("messages")
    return with_reply(fields.message_entries(), fields)


def _has_turns(fields: Fields) -> bool:
    # `turns` is also a common name for a count.
    turns = fields.peek("turns")
    is_count = isinstance(turns, int | float) or (isinstance(turns, str) and turns.isdecimal())
    return "turns" in fields and not is_count


def _read_turns(fields: Fields) -> Exchange:
    """Read a list of a user's turns, as the MT-Bench data set has them."""
    messages = _as_messages(as_list(fields.take("turns"), "'turns'"))
    return whole_chat(fields.entries("turns", messages), fields)


def _as_messages(turns: list[Any]) -> list[Message]:
    """Make a user's message of each turn that is not a message already."""
    return [
        turn if isinstance(turn, dict) else {"role": "user", "content": turn}
        for turn in as_list(turns, "a chat")
    ]


def _read_prompt(fields: Fields) -> Exchange:
    """Read a prompt and its response, with the Alpaca format's ``input`` and ``history``."""
    history = _history_messages(fields)
    prompt_fields = [field for field in ("prompt", "input") if field in fields]
    prompt = parse_if_messages(fields.take(prompt_fields[0]))
    if isinstance(prompt, RecordError):
        raise RecordError(f"the prompt {prompt}")
    if isinstance(prompt, list):
        entries = fields.entries(prompt_fields[0], history + _as_messages(prompt))
    else:
        text = "\n\n".join(as_text(fields.take(field), f"the {field}") for field in prompt_fields)
        messages = [*history, {"role": "user", "content": text}]
        entries = fields.entries("history" if history else prompt_fields[0], messages)
    exchange = with_reply(entries, fields, is_prompt=True)
    if "history" in fields and fields.peek("history") not in ([], "[]"):
        # Unlike a log's history, Alpaca's is trained on.
        return replace(exchange, sent=[], written=exchange.sent + exchange.written)
    return exchange


def _history_messages(fields: Fields) -> list[Any]:
    """Read ``history``, which holds messages or pairs of a question and its answer."""
    messages = []
    for item in as_list(fields.take("history") or [], "'history'"):
        if isinstance(item, list) and len(item) == 2:
            messages.append({"role": "user", "content": item[0]})
            messages.append({"role": "assistant", "content": item[1]})
        else:
            messages.append(item)
    return messages


def _read_token_ids(fields: Fields) -> Conversation:
    """Read ids that come without a mask as one document."""
    return _token_conversation(document_tokens(fields), fields)


def _read_plain_text(fields: Fields) -> Conversation:
    """Read a document, to which no chat template is applied."""
    column = fields.image_column(is_document=True)
    if column:
        raise MediaError(
            f"it is plain text with images in '{printable(column, 60)}', and only a chat or a "
            f"prompt can have images; to leave them out, set {setting_name('data.columns')} to "
            "{images: null}"
        )
    return Conversation(text=as_text(fields.take("text"), "the text"))


def _response_is_chosen(fields: Fields) -> bool:
    """Whether the response is in ``chosen``, the column of preference data's better answer."""
    return "response" in fields and column_key(fields.name("response")) == "chosen"


def _has_chosen_chat(fields: Fields) -> bool:
    if not _response_is_chosen(fields):
        return False
    chosen = fields.parsed("response")
    if isinstance(chosen, str):
        return bool(_SPEAKER.match(chosen))
    return isinstance(chosen, list | RecordError)


def _read_preference(fields: Fields) -> Exchange:
    """Read a whole chat in ``chosen``, as messages or as ``Human:`` and ``Assistant:`` text."""
    # This counts the column as used, and checks it against any other that could be the response.
    fields.take("response")
    chosen = fields.parsed("response")
    if isinstance(chosen, str):
        pieces = _SPEAKER.split(chosen)
        turns = zip(pieces[1::2], pieces[2::2], strict=True)
        chosen = [{"role": role, "content": text} for role, text in turns]
    return whole_chat(fields.entries("response", chosen), fields)


MESSAGES = ChatLayout("messages", _has("messages"), _read_messages, ("messages",))
TURNS = ChatLayout("turns", _has_turns, _read_turns)
PROMPT = ChatLayout(
    "prompt", _has("prompt", "input"), _read_prompt, ("prompt", "input", "response")
)
TOKEN_IDS = Layout("token ids", _has("input_ids"), _read_token_ids, ("input_ids", "loss_mask"))
PLAIN_TEXT = Layout("plain text", _has("text"), _read_plain_text, ("text",))
PREFERENCE = ChatLayout("preference", _has_chosen_chat, _read_preference)

LAYOUTS: list[Layout | ChatLayout] = [MESSAGES, TURNS, PROMPT, TOKEN_IDS, PLAIN_TEXT, PREFERENCE]
"""The layouts in the order in which they are tried. The first that fits a record reads it.

A record that shows exactly which token ids the target wrote is read as those ids instead.
"""


def read_record(
    record: Any,
    location: str,
    columns: Columns,
    prompts_only: bool = False,
    earlier: EarlierEntries | None = None,
    load_image: LoadImage = load_inline,
) -> tuple[Conversation, str, Fields]:
    """Read one record, or raise ``RecordError``.

    Returns the conversation, the name of its layout, and the fields, which know what was used.
    """
    if isinstance(record, list):
        record = {"messages": record}
    if not isinstance(record, dict):
        raise RecordError(
            f"a record must be an object with named columns, not {type(record).__name__}"
        )
    fields = Fields(record, location, columns, prompts_only)
    layout = find_layout(fields)
    tokens = _exact_tokens(layout, fields)
    if tokens is not None:
        conversation = _token_conversation(tokens, fields, layout, earlier)
        layout_name = TOKEN_IDS.name
    elif isinstance(layout, ChatLayout):
        conversation, layout_name = _read_chat(layout, fields, earlier, load_image)
    elif layout is not None:
        conversation = layout.read(fields)
        layout_name = layout.name
    else:
        raise _no_layout_error(record)
    sampling, _ = read_sampling(fields)
    has_tokenizer = conversation.text is None and isinstance(fields.peek("tokenizer"), str)
    conversation = replace(
        conversation,
        location=location,
        tokenizer=fields.take("tokenizer") if has_tokenizer else None,
        rejected=not prompts_only and _is_rejected(conversation, fields),
        category=_category(fields),
        sampling=sampling,
    )
    return conversation, layout_name, fields


def find_layout(fields: Fields) -> Layout | ChatLayout | None:
    """Find the first layout that fits, among those that ``data.columns`` allows."""
    require_no_server_state(fields)
    selected = _selected_layouts(fields)
    if selected in ([PROMPT], [PROMPT, TOKEN_IDS]):
        # A response that the user has named may also be the reply to a list of messages.
        selected.insert(1, MESSAGES)
    candidates = [*selected, PREFERENCE] if selected else LAYOUTS
    return next((layout for layout in candidates if layout.fits(fields)), None)


def _selected_layouts(fields: Fields) -> list[Layout | ChatLayout]:
    """List the layouts of which ``data.columns`` names a field."""
    if not fields.columns:
        return []
    selected = [layout for layout in LAYOUTS if any(map(fields.columns.get, layout.chosen_by))]
    # Whoever names ids means them to be used, but `generate` and `eval` need the chat.
    if TOKEN_IDS in selected and not (fields.prompts_only and isinstance(selected[0], ChatLayout)):
        return [TOKEN_IDS]
    return selected


def _no_layout_error(record: dict[Any, Any]) -> RecordError:
    for name in record:
        if column_key(str(name)) in MAIN_KEYS:
            return RecordError(f"its '{printable(name)}' is empty")
    names = printable(", ".join(map(str, record)))
    return RecordError(
        f"no messages, prompt or text is found in its columns ({names}); name them in "
        f"{setting_name('data.columns')}"
    )


def _exact_tokens(layout: Layout | ChatLayout | None, fields: Fields) -> Tokens | None:
    """Read the ids that are used in place of the record's text, if it has such."""
    has_chat = isinstance(layout, ChatLayout)
    user_chose_text = _selected_layouts(fields) not in ([], [TOKEN_IDS])
    if user_chose_text or (has_chat and fields.prompts_only):
        return None
    return exact_tokens(fields, has_chat)


def _token_conversation(
    tokens: Tokens,
    fields: Fields,
    layout: Layout | ChatLayout | None = None,
    earlier: EarlierEntries | None = None,
) -> Conversation:
    if fields.image_column():
        _refuse_image()
    # The chat is not trained on, so its columns must not count as used.
    chat = _readable_copy(layout, fields.copy(), earlier)
    return Conversation(input_ids=tokens.ids, loss_mask=tokens.mask, readable_copy=chat)


def _refuse_image(source: Any = None) -> NoReturn:
    raise MediaError(
        "it is token ids beside images, which only a chat or a prompt can have; if it has one, "
        f"set {setting_name('data.columns')} to {{input_ids: null}}"
    )


def _readable_copy(
    layout: Layout | ChatLayout | None, fields: Fields, earlier: EarlierEntries | None
) -> list[Message]:
    """Read the messages of a record that is trained on as token ids.

    If they cannot be read, there are none. Only media in them makes the record unusable.
    """
    try:
        # `fields` keeps the entries, so the layout does not read the messages again.
        entries = fields.message_entries() if "messages" in fields else []
        if any("parts" in entry.message for entry in entries):
            _refuse_image()
        if not isinstance(layout, ChatLayout):
            return []
        messages = _read_chat(layout, fields, earlier, _refuse_image)[0].messages
    except MediaError:
        raise
    except (RecordError, UserError):
        return []
    # These came with an earlier response.
    if images_in(messages):
        _refuse_image()
    return messages


def _read_chat(
    layout: ChatLayout, fields: Fields, earlier: EarlierEntries | None, load_image: LoadImage
) -> tuple[Conversation, str]:
    """Read a chat with its system prompt and tools. Also returns what reports call its layout."""
    exchange = with_images(layout.read(fields), fields, load_image)
    if exchange.previous_id:
        if earlier is None:
            raise RecordError("it continues a previous_response_id, so its prompt is not whole")
        exchange = replace(exchange, sent=earlier(exchange.previous_id) + exchange.sent)
    exchange = with_system_prompt(exchange, fields)
    if fields.prompts_only:
        sent = listed_turns(exchange.sent)
        written = listed_turns(exchange.written)
    else:
        sent = sent_turns(exchange.sent)
        written = written_turns(exchange.written)
    messages = link_results(sent + written)
    if not any(message["role"] == "user" for message in messages):
        raise RecordError("it has no user message")
    needed = messages
    if fields.prompts_only:
        # The answers, and the results of their calls, will be replaced.
        needed = [message for message in messages if message["role"] in ("system", "user")]
    require_whole_text(needed, is_logged=bool(sent))
    tools = read_tools(fields.take("tools"))
    chat = Conversation(messages, tools, template_args=_template_args(fields), history=len(sent))
    if exchange.has_reply and not fields.prompts_only:
        return chat, f"{layout.name} and response"
    return chat, layout.name


def _template_args(fields: Fields) -> dict[str, Any]:
    args: dict[str, Any] = {}
    if "enable_thinking" in fields:
        args["enable_thinking"] = as_bool(fields.take("enable_thinking"), "'enable_thinking'")
    if "reasoning_effort" in fields:
        args["reasoning_effort"] = as_text(fields.take("reasoning_effort"), "'reasoning_effort'")
    if "template_args" in fields:
        what = f"'{printable(fields.name('template_args'))}'"
        given = as_json(fields.take("template_args") or {}, what)
        args |= {str(key): item for key, item in given.items() if item is not None}
    reserved = RESERVED_ARGS & args.keys()
    if reserved:
        raise RecordError(
            f"its template arguments set '{min(reserved)}', which only the trainer may"
        )
    return args


def _is_rejected(conversation: Conversation, fields: Fields) -> bool:
    """Whether the label is false, which marks a bad answer in unpaired preference data.

    A label that is a number or any other word is the name of a class.
    """
    label = fields.find_value(*LABEL_KEYS)
    if not isinstance(label, bool | str) or str(label).strip().lower() != "false":
        return False
    if conversation.messages:
        last = conversation.messages[-1]
        # In a classification task, "No" is the right answer where the label is false.
        states_label = last["content"].strip(" \n.").lower() in ("false", "no")
        is_good = states_label or _response_is_chosen(fields)
        rejected = last["role"] == "assistant" and not is_good
    else:
        rejected = conversation.loss_mask is not None
    if rejected:
        fields.mark_used(fields.find_column(*LABEL_KEYS))
    return rejected


def _category(fields: Fields) -> str | None:
    if type(fields.peek("category")) not in (str, int):
        return None
    # It is only a label, so undecodable bytes are escaped and the record stays usable.
    return str(fields.take("category")).strip().encode(errors="backslashreplace").decode() or None
