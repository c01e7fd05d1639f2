"""The text and token ids that a server gives the target for some messages.

A chat template is a Jinja program, so we learn how it behaves by rendering probes: short chats with
placeholders, such as ``TEXT``, for their texts. This module also checks the template's arguments,
because a template ignores a mistaken one without a word.
"""

import copy
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import jinja2
import xxhash
from jinja2.meta import find_undeclared_variables
from pydantic import TypeAdapter, ValidationError

from ds_dflash.config.data import DataConfig, TemplateArgs
from ds_dflash.data.conversations.content import REASONING_KEYS
from ds_dflash.data.conversations.conversation import MARKS, Message, images_in, with_text_arguments
from ds_dflash.data.files.records import RecordError
from ds_dflash.errors import UserError, explained, setting_name
from ds_dflash.images.processor import TEXT_ONLY, ImageProcessor
from ds_dflash.images.urls import ImageError
from ds_dflash.redaction import is_template_text
from ds_dflash.terminal import printable

Tools = list[dict[str, Any]] | None
"""The JSON schemas of the tools that a request offers the model."""

TEXT = "ProbeAnswer7f3a"
"""The placeholder for an answer's text."""
REASONING = "ProbeReason7f3a"
"""The placeholder for an answer's reasoning."""
INPUT = "ProbeInput7f3a"
"""The placeholder for what a user or a tool says."""
QUESTION: Message = {"role": "user", "content": "Hello"}
ANSWER: Message = {"role": "assistant", "content": TEXT}
"""``QUESTION`` and ``ANSWER`` are the two messages of the simplest probe."""

_ARGS: TypeAdapter[dict[str, Any]] = TypeAdapter(TemplateArgs)
_PROBE_CHAT: list[Message] = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hello", "reasoning_content": "A greeting."},
    {"role": "user", "content": "Go on"},
]


class TemplateRejection(RecordError):
    """The chat template cannot render one record's messages, though it may render other ones."""


@contextmanager
def rejecting_images() -> Iterator[None]:
    """Make an image that cannot be used the fault of its record."""
    try:
        yield
    except ImageError as error:
        raise TemplateRejection(f"an image {error}") from None


def prompt_ids(
    tokenizer: Any,
    messages: Sequence[Message],
    tools: Tools,
    config: DataConfig,
    template_args: Mapping[str, Any] | None = None,
    processor: ImageProcessor = TEXT_ONLY,
) -> list[int]:
    """Return the ids that a server would feed the model to get the next answer.

    ``template_args`` are the record's own. Raises ``TemplateRejection`` if the template refuses the
    messages or those arguments have a mistake, and ``UserError`` if the template is missing or
    broken.
    """
    template, _ = Template(tokenizer, config, processor).for_record(template_args or {})
    return encode(tokenizer, [template.render(messages, tools, prompt=True)])[0]


def tokenizer_id(tokenizer: Any) -> str:
    """Hash the vocabulary. Where two tokenizers have the same hash, their ids mean the same."""
    return xxhash.xxh3_64_hexdigest(json.dumps(sorted(tokenizer.get_vocab().items())).encode())


def encode(tokenizer: Any, texts: list[str], special_tokens: bool = False) -> list[list[int]]:
    """Tokenise a batch, which a fast tokenizer spreads over the cores."""
    if not texts:
        return []
    return tokenizer(
        texts, add_special_tokens=special_tokens, return_attention_mask=False, verbose=False
    )["input_ids"]


class Template:
    """The chat template, with the variables that it will be served with.

    In what it renders, ``processor`` has put each image's own text.
    """

    def __init__(
        self, tokenizer: Any, config: DataConfig, processor: ImageProcessor = TEXT_ONLY
    ) -> None:
        self._processor = processor
        given = _read_template(config.chat_template)
        self._apply = partial(tokenizer.apply_chat_template, chat_template=given, tokenize=False)
        self._args = config.template_args
        self.source = given or tokenizer.chat_template
        """The Jinja text, a dictionary if the tokenizer has several, or None if it has none."""

    def for_record(self, args: Mapping[str, Any]) -> tuple["Template", list[str]]:
        """Return a copy of the template in which a record's arguments override the run's.

        Also returns the harmless mistakes in those arguments. Raises ``TemplateRejection`` for a
        mistake that changes the prompt.
        """
        try:
            template = self._with_args(_ARGS.validate_python(args))
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise TemplateRejection(f"in its template arguments, {printable(problem)}") from None
        serious, harmless = _find_mistakes(template, args)
        if serious:
            raise TemplateRejection(f"in its template arguments, {serious[0]}")
        return template, harmless

    def probe_prompt(self, changes: dict[str, Any]) -> str:
        """Render a short chat with these arguments changed. A rejection is returned as text."""
        try:
            return self._with_args(changes).render(_PROBE_CHAT, None, prompt=True)
        except TemplateRejection as error:
            return str(error)

    def _with_args(self, args: dict[str, Any]) -> "Template":
        template = copy.copy(self)
        template._args = self._args | args
        # The cached value may depend on the arguments.
        vars(template).pop("_reasoning_part", None)
        return template

    def render(self, messages: Sequence[Message], tools: Tools, *, prompt: bool) -> str:
        """Render the messages. With ``prompt``, the generation prompt follows them."""
        return self._render_with_images(messages, tools, add_generation_prompt=prompt)

    def render_prefilled(self, messages: Sequence[Message], tools: Tools) -> str:
        """Render the messages and leave the last one open, for the target to continue."""
        return self._render_with_images(messages, tools, continue_final_message=True)

    def _render_with_images(self, messages: Sequence[Message], tools: Tools, **ending: bool) -> str:
        chat = [self._for_template(message) for message in messages]
        urls = images_in(messages)
        if not urls:
            return self._render(chat, tools, **ending)
        with rejecting_images():
            # This comes first, as a template for text alone fails on an image in ways of its own.
            self._processor.layout(urls[0])
            return self._processor.expand(self._render(chat, tools, **ending), urls)

    def _for_template(self, message: Message) -> Message:
        """Make a message ready for the template, with its reasoning where the template reads it.

        The keys that ds_dflash adds to say how an answer was written, such as ``token_ids`` and
        ``weight``, are dropped.
        """
        fields = {
            key: value for key, value in message.items() if key not in MARKS and value is not None
        }
        if "parts" in fields:
            parts = fields.pop("parts")
            fields["content"] = [part if "text" in part else {"type": "image"} for part in parts]
        if "reasoning_content" not in fields:
            return fields
        if self._reasoning_part:
            return _with_reasoning_part(fields, self._reasoning_part)
        return _with_reasoning_fields(fields)

    @cached_property
    def _reasoning_part(self) -> str | None:
        """The ``type`` of the content part from which the template reads reasoning.

        In OpenAI's message format, ``content`` may be a list of typed parts. This is None if the
        template reads reasoning from a field of the message, or not at all.
        """
        answer = {**ANSWER, "reasoning_content": REASONING}
        with suppress(TemplateRejection):
            if REASONING in self._render([QUESTION, _with_reasoning_fields(answer)], None):
                return None
        for kind in ("thinking", "reasoning"):
            with suppress(TemplateRejection):
                text = self._render([QUESTION, _with_reasoning_part(answer, kind)], None)
                closing, found, _ = text.partition(REASONING)[2].partition(TEXT)
                # Other templates print an unknown part whole, or its text with no marker after it.
                if found and closing.strip() and text.count(REASONING) == 1:
                    return kind
        return None

    def _render(self, chat: list[Message], tools: Tools, **ending: bool) -> str:
        if not self.source:
            raise UserError(
                "The target's tokenizer has no chat template; give the server's in "
                f"{setting_name('data.chat_template')}."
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
                f"Give a working one in {setting_name('data.chat_template')}."
            ) from None
        except Exception as error:
            # A template is a program, and may fail in any way on unexpected messages.
            raise TemplateRejection(
                f"the chat template rejects it: {printable(str(error))}"
            ) from None


def _read_template(setting: str | None) -> str | None:
    """Return the text of ``data.chat_template``, which may name a file."""
    if setting is None or is_template_text(setting):
        return setting
    with explained(
        f"{setting_name('data.chat_template')}: cannot read '{setting}' as a UTF-8 file",
        OSError,
        UnicodeError,
    ):
        text = Path(setting).expanduser().read_text(encoding="utf-8-sig")
    if "messages" not in text:
        raise UserError(
            f"{setting_name('data.chat_template')}: {setting} never uses 'messages'; name a Jinja "
            "chat template."
        )
    return text


def _with_reasoning_fields(message: Message) -> Message:
    """Copy the reasoning to every field that some template reads it from."""
    return message | dict.fromkeys(REASONING_KEYS, message["reasoning_content"])


def _with_reasoning_part(message: Message, kind: str) -> Message:
    """Move the reasoning into the content, as a part of this type."""
    reasoning = message["reasoning_content"]
    parts = [{"type": kind, kind: reasoning, "text": reasoning}] if reasoning else []
    parts.append({"type": "text", "text": message["content"]})
    others = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    return others | {"content": parts}


def check_template_args(tokenizer: Any, config: DataConfig) -> list[str]:
    """Refuse a mistake in ``data.template_args`` that changes the prompt, and return the others."""
    template = Template(tokenizer, config)
    serious, harmless = _find_mistakes(template, config.template_args)
    if serious:
        raise UserError(f"{setting_name('data.template_args')}: {serious[0]}")
    return [f"data.template_args: {mistake}" for mistake in harmless]


_BOOLEAN_WORDS = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}
# transformers' `{% generation %}` tag only marks the answers, and plain Jinja cannot parse it.
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")


def _find_mistakes(template: Template, args: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """Return the mistakes in ``args`` that are seen to change the prompt, and the harmless ones."""
    serious: list[str] = []
    harmless: list[str] = []
    source = template.source
    if not args or not source:
        return serious, harmless
    prompt = template.probe_prompt({})

    def changes_prompt(name: str, value: Any) -> bool:
        return template.probe_prompt({name: value}) != prompt

    sources = source.values() if isinstance(source, dict) else [source]
    variables = {name for text in sources for name in _variables(text)}
    for key, value in args.items():
        if key not in variables:
            problem = f"the chat template does not read '{printable(key, 60)}'"
            similar = _similar_names(key, variables - args.keys())
            meant = [name for name in similar if changes_prompt(name, value)]
            if meant:
                serious.append(f"{problem}; did you mean '{meant[0]}'?")
            else:
                harmless.append(f"{problem}, so it has no effect.")
            continue
        word = str(value).lower()
        if isinstance(value, bool) or word not in _BOOLEAN_WORDS:
            continue
        # If an arbitrary word gives another prompt, the template expects this word, not a boolean.
        if changes_prompt(key, "Unknown7f3a"):
            continue
        boolean = _BOOLEAN_WORDS[word]
        problem = f"'{key}' is {value!r}, not a boolean"
        remedy = f"write {str(boolean).lower()}, unquoted."
        if changes_prompt(key, boolean):
            serious.append(f"{problem}, and the template tells them apart; {remedy}")
        elif word in ("true", "false"):
            harmless.append(f"{problem}; {remedy}")
    return serious, harmless


@lru_cache
def _variables(source: str) -> set[str]:
    """Return the names that a template reads from its arguments."""
    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    return find_undeclared_variables(environment.parse(_GENERATION_TAG.sub("", source)))


def _similar_names(key: str, names: set[str]) -> list[str]:
    """Find the names that ``key`` may be a misspelling of, or another model family's word for.

    For example, ``thinking`` is another family's ``enable_thinking``.
    """
    related = [
        name
        for name in sorted(names)
        if f"enable_{name}" == key or name.startswith(f"enable_{key}")
    ]
    return [*get_close_matches(key, sorted(names), cutoff=0.8), *related]
