"""The text and token ids that a server gives the target for some messages."""

import copy
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jinja2
import xxhash
from pydantic import TypeAdapter, ValidationError

from ds_dflash.config.data import DataConfig, TemplateArgs
from ds_dflash.data.conversations.content import REASONING_KEYS
from ds_dflash.data.conversations.conversation import MARKS, Message, with_text_arguments
from ds_dflash.data.files.records import RecordError
from ds_dflash.data.rows.argument_mistakes import find_mistakes
from ds_dflash.data.rows.marks import ANSWER, QUESTION, REASONING, TEXT
from ds_dflash.errors import UserError, explained
from ds_dflash.redaction import is_template_text
from ds_dflash.terminal import printable

Tools = list[dict[str, Any]] | None
_ARGS: TypeAdapter[dict[str, Any]] = TypeAdapter(TemplateArgs)
_TRIAL_CHAT: list[Message] = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hello", "reasoning_content": "A greeting."},
    {"role": "user", "content": "Go on"},
]


class TemplateRejection(RecordError):
    """The chat template does not take these messages. Other messages may do."""


def prompt_ids(
    tokenizer: Any,
    messages: Sequence[Message],
    tools: Tools,
    config: DataConfig,
    template_args: Mapping[str, Any] | None = None,
) -> list[int]:
    """The ids that a server would feed the model to get the next answer. ``template_args`` are the row's own.

    Raises ``TemplateRejection`` if the template refuses the messages or the row's arguments have a mistake, and
    ``UserError`` if the template is missing or broken.
    """
    template, _ = Template(tokenizer, config).for_row(template_args or {})
    return encode(tokenizer, [template.render(messages, tools, prompt=True)])[0]


def tokenizer_id(tokenizer: Any) -> str:
    """A short hash of the vocabulary: where two tokenizers agree on it, their ids mean the same."""
    return xxhash.xxh3_64_hexdigest(json.dumps(sorted(tokenizer.get_vocab().items())).encode())


def encode(tokenizer: Any, texts: list[str], special_tokens: bool = False) -> list[list[int]]:
    """Tokenise a batch, which a fast tokenizer spreads over the cores."""
    if not texts:
        return []
    return tokenizer(
        texts, add_special_tokens=special_tokens, return_attention_mask=False, verbose=False
    )["input_ids"]


class Template:
    """The chat template, with the variables that it will be served with."""

    def __init__(self, tokenizer: Any, config: DataConfig) -> None:
        given = _read_template(config.chat_template)
        self._apply = partial(tokenizer.apply_chat_template, chat_template=given, tokenize=False)
        self._args = config.template_args
        self.source = given or tokenizer.chat_template
        """The template's text; a dictionary of them if the tokenizer has several; None if it has none."""

    def for_row(self, args: Mapping[str, Any]) -> tuple["Template", list[str]]:
        """The template with a row's own arguments over the run's, and their harmless mistakes. Others reject it."""
        try:
            template = self._with(_ARGS.validate_python(args))
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise TemplateRejection(f"in its template arguments, {printable(problem)}") from None
        serious, harmless = find_mistakes(args, self.source, template.trial)
        if serious:
            raise TemplateRejection(f"in its template arguments, {serious[0]}")
        return template, harmless

    def trial(self, changes: dict[str, Any]) -> str:
        """The prompt for a short chat with these arguments changed, or why there is none."""
        try:
            return self._with(changes).render(_TRIAL_CHAT, None, prompt=True)
        except TemplateRejection as error:
            return str(error)

    def _with(self, args: dict[str, Any]) -> "Template":
        template = copy.copy(self)
        template._args = self._args | args
        vars(template).pop("_reasoning_part", None)
        return template

    def render(self, messages: Sequence[Message], tools: Tools, *, prompt: bool) -> str:
        """The messages as text. With ``prompt``, it goes on with the opening of the next answer."""
        return self._render(
            [self._for_template(message) for message in messages],
            tools,
            add_generation_prompt=prompt,
        )

    def render_begun(self, messages: Sequence[Message], tools: Tools) -> str:
        """The messages as text that ends inside the last one, for the target to go on from there."""
        return self._render(
            [self._for_template(message) for message in messages],
            tools,
            continue_final_message=True,
        )

    def _for_template(self, message: Message) -> Message:
        shown = {
            key: value for key, value in message.items() if key not in MARKS and value is not None
        }
        if "reasoning_content" not in shown:
            return shown
        if self._reasoning_part:
            return _with_reasoning_part(shown, self._reasoning_part)
        return _with_reasoning_fields(shown)

    @cached_property
    def _reasoning_part(self) -> str | None:
        """The type of content part that the template takes reasoning as, if it takes it in no field."""
        answer = {**ANSWER, "reasoning_content": REASONING}
        with suppress(TemplateRejection):
            if REASONING in self._render([QUESTION, _with_reasoning_fields(answer)], None):
                return None
        for kind in ("thinking", "reasoning"):
            with suppress(TemplateRejection):
                text = self._render([QUESTION, _with_reasoning_part(answer, kind)], None)
                closing, found, _ = text.partition(REASONING)[2].partition(TEXT)
                # Other templates print a part that they do not know, or its text with no mark after it.
                if found and closing.strip() and text.count(REASONING) == 1:
                    return kind
        return None

    def _render(self, chat: list[Message], tools: Tools, **ending: bool) -> str:
        if not self.source:
            raise UserError(
                "The target's tokenizer has no chat template; give the server's in data.chat_template."
            )
        options = {"tools": tools, **ending, **self._args}
        try:
            try:
                return self._apply(chat, **options)
            except TypeError:
                # Some templates join a call's arguments to other text, so they need them as JSON.
                return self._apply([with_text_arguments(message) for message in chat], **options)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"The chat template is not valid Jinja at line {error.lineno}: {error.message} "
                "Give a sound one in data.chat_template."
            ) from None
        except (
            Exception
        ) as error:  # A template is a program, and may fail in any way on unexpected messages.
            raise TemplateRejection(
                f"the chat template rejects it: {printable(str(error))}"
            ) from None


def _read_template(setting: str | None) -> str | None:
    if setting is None or is_template_text(setting):
        return setting
    with explained(
        f"data.chat_template: cannot read '{setting}' as a UTF-8 file", OSError, UnicodeError
    ):
        text = Path(setting).expanduser().read_text(encoding="utf-8-sig")
    if "messages" not in text:
        raise UserError(
            f"data.chat_template: {setting} never uses 'messages'; name a Jinja chat template."
        )
    return text


def _with_reasoning_fields(message: Message) -> Message:
    """Templates differ in the name that they read it under."""
    return message | dict.fromkeys(REASONING_KEYS, message["reasoning_content"])


def _with_reasoning_part(message: Message, kind: str) -> Message:
    reasoning = message["reasoning_content"]
    parts = [{"type": kind, kind: reasoning, "text": reasoning}] if reasoning else []
    parts.append({"type": "text", "text": message["content"]})
    return {key: value for key, value in message.items() if key not in REASONING_KEYS} | {
        "content": parts
    }
