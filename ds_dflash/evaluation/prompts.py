"""Reading the requests that ``eval`` measures, as token ids and as a client would send them."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ds_dflash.config.data import DataConfig, Source
from ds_dflash.data.conversations.conversation import (
    MARKS,
    BadRecord,
    Conversation,
    Message,
    images_in,
)
from ds_dflash.data.conversations.read import SourceReader
from ds_dflash.data.conversations.sampling_counts import count_samplings
from ds_dflash.data.files.records import RecordError
from ds_dflash.data.hashes import shuffled
from ds_dflash.data.template.chat_template import Tools, encode, prompt_ids, tokenizer_id
from ds_dflash.data.template.templated_text import TemplatedTextParser
from ds_dflash.data.tokens.source_report import SourceReport, most_is_lost
from ds_dflash.errors import UserError, setting_name
from ds_dflash.evaluation.traffic import Repeats, find_requests, number_conversations
from ds_dflash.images.processor import TEXT_ONLY, ImageProcessor
from ds_dflash.images.table import Image, without_image_ids
from ds_dflash.terminal import plural

_PLACEHOLDER: Message = {"role": "assistant", "content": "."}
"""Stands in a history for an answer that the target has yet to write."""


class _TooLong(RecordError):
    """A prompt is valid, but the target's context cannot hold it and its response."""


@dataclass(frozen=True)
class Prompt:
    """One request. A client would send its ``messages``, else its ``text``, else its ``ids``."""

    ids: list[int]
    location: str
    """Where its record is in its file."""
    conversation: int = 0
    """A number that the requests of one conversation share."""
    category: str | None = None
    messages: list[Message] = field(default_factory=list)
    """In the form of ``Conversation.messages``, without the keys in ``MARKS``."""
    tools: Tools = None
    template_args: dict[str, Any] = field(default_factory=dict)
    """The variables for the chat template: those of the options, overridden by the record's."""
    text: str | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """What the request states of its sampling, as in ``Conversation.sampling``."""
    unwritten: int = 0
    """How many answers in its history are placeholders, until ``write_history`` replaces them."""
    answer: Message | None = None
    """The assistant's answer to it, if its record has one."""
    images: Sequence[Image] = ()
    """Those whose ids are among ``ids``."""


@dataclass(frozen=True)
class PromptSet:
    """The requests of one source."""

    prompts: list[Prompt]
    notes: list[str]
    """Notes on records that were skipped or taken as plain text, and on text that was left out."""
    description: str
    """The source's layout and columns, in one line."""

    @property
    def ids(self) -> list[list[int]]:
        return [prompt.ids for prompt in self.prompts]


class PromptReader:
    """Reads sources as requests of at most ``max_tokens`` for one target."""

    def __init__(
        self,
        data: DataConfig,
        tokenizer: Any,
        vocab_size: int,
        max_tokens: int,
        processor: ImageProcessor = TEXT_ONLY,
    ) -> None:
        self._processor = processor
        self._data = data
        self._tokenizer = tokenizer
        self._tokenizer_id = tokenizer_id(tokenizer)
        self._vocab_size = vocab_size
        self.max_tokens = max_tokens

    def read(self, source: str, limit: int | None = None, seed: int | None = None) -> PromptSet:
        """Read the first ``limit`` requests, or with a ``seed`` a sample of the conversations.

        Pass the result through ``write_history`` before it is measured.
        """
        reader = SourceReader.of(source, self._data, prompts_only=True)
        report = SourceReport.of(source, reader)
        repeats = Repeats()
        lost: Counter[str] = Counter()
        prompts: list[Prompt] = []
        chains: list[list[int]] = []
        for record in map(TemplatedTextParser(self._tokenizer, self._data).as_chat, reader):
            if isinstance(record, BadRecord):
                report.count(record)
                continue
            requests = find_requests(record)
            found = self._prompts_of(record, repeats.new_lengths(requests), report, lost)
            prompts += [replace(prompt, conversation=len(chains)) for prompt in found]
            chains.append(requests.chain)
            if seed is None and limit is not None and len(prompts) >= limit:
                reader.report.require_images(source, self._data.columns)
                break
        report.check()
        notes = report.warnings() + self._loss_notes(source, lost, len(prompts))
        faults = count_samplings([Source(path=source)], self._data).faults
        if faults:
            notes.append(
                f"The sampling of {plural(len(faults), 'record')} is not valid, and counts as not "
                f"stated. The first is {faults[0]}."
            )

        numbers = number_conversations(chains)
        prompts = [replace(each, conversation=numbers[each.conversation]) for each in prompts]
        prompts = prompts[:limit] if seed is None else sample(prompts, limit, seed)
        plain_texts = sum(prompt.text is not None for prompt in prompts)
        if plain_texts:
            notes.append(
                f"Prompts continued as plain text, with no chat template: {plain_texts:,}. To have "
                'them answered as chats, give a .jsonl file with records such as {"prompt": "..."}.'
            )
        return PromptSet(prompts, notes, reader.report.describe(source))

    def write_history(
        self, prompt_set: PromptSet, answer: Callable[[list[Prompt]], Sequence[Message]]
    ) -> PromptSet:
        """Give the later turns of chats without answers the target's own answers as history.

        ``answer`` returns the assistant's message for each request, and is called once a turn.
        """
        prompts = dict(enumerate(prompt_set.prompts))
        lost: Counter[str] = Counter()
        while waiting := [number for number, prompt in prompts.items() if prompt.unwritten]:
            # The turns of one record share their history, so each answer is written once.
            earlier = {prompts[number].location: prompts[number] for number in waiting}
            questions = [self._before_placeholder(prompt) for prompt in earlier.values()]
            answers = dict(zip(earlier, answer(questions), strict=True))
            for number in waiting:
                prompt = prompts[number]
                messages = list(prompt.messages)
                messages[_first_placeholder(messages)] = _as_sent(answers[prompt.location])
                written = replace(prompt, messages=messages, unwritten=prompt.unwritten - 1)
                try:
                    prompts[number] = self._rendered(written)
                except RecordError as error:
                    lost[str(error)] += 1
                    del prompts[number]
        notes = prompt_set.notes + self._loss_notes(prompt_set.description, lost, len(prompts))
        return replace(prompt_set, prompts=list(prompts.values()), notes=notes)

    def with_messages(self, prompt: Prompt, messages: list[Message]) -> Prompt:
        """Return the request with these messages and their ids, however many those are."""
        processor = self._processor
        arguments = prompt.template_args
        ids = prompt_ids(self._tokenizer, messages, prompt.tools, self._data, arguments, processor)
        ids, images = processor.label(ids, images_in(messages))
        return replace(prompt, messages=messages, ids=ids, images=images)

    def _before_placeholder(self, prompt: Prompt) -> Prompt:
        messages = prompt.messages[: _first_placeholder(prompt.messages)]
        return self._rendered(replace(prompt, messages=messages, unwritten=0))

    def _prompts_of(
        self, record: Conversation, lengths: list[int], report: SourceReport, lost: Counter[str]
    ) -> list[Prompt]:
        """Make a record's requests up to the first that cannot be measured, and count the rest."""
        prompts: list[Prompt] = []
        try:
            for length in lengths:
                prompts.append(self._prompt(record, length))
        except RecordError as error:
            if prompts:
                lost[str(error)] += len(lengths) - len(prompts)
            elif isinstance(error, _TooLong):
                report.skip(str(error), record.location)
            else:
                report.count(BadRecord(record.location, str(error)))
        if prompts:
            report.usable += 1
        return prompts

    def _prompt(self, record: Conversation, length: int) -> Prompt:
        prompt = Prompt([], record.location, category=record.category, sampling=record.sampling)
        if record.input_ids is not None:
            if record.tokenizer not in (None, self._tokenizer_id):
                raise RecordError("its token ids are another tokenizer's")
            return self._checked(replace(prompt, ids=record.input_ids[:length]))
        if record.text is not None:
            (ids,) = encode(self._tokenizer, [record.text], special_tokens=True)
            return self._checked(replace(prompt, ids=ids, text=record.text))
        messages = [_as_sent(message) for message in record.messages[:length]]
        if not record.history and all(each["role"] != "assistant" for each in record.messages):
            messages = _with_placeholders(messages)
        chat = replace(
            prompt,
            messages=messages,
            tools=record.tools,
            template_args=self._data.template_args | record.template_args,
            unwritten=len(messages) - length,
            answer=_answer_at(record.messages, length),
        )
        return self._rendered(chat)

    def _rendered(self, prompt: Prompt) -> Prompt:
        return self._checked(self.with_messages(prompt, prompt.messages))

    def _checked(self, prompt: Prompt) -> Prompt:
        if not prompt.ids:
            raise RecordError("its prompt has no tokens")
        text_ids = without_image_ids(prompt.ids) if prompt.images else prompt.ids
        if min(text_ids) < 0 or max(text_ids) >= self._vocab_size:
            raise RecordError(
                f"it has token ids outside the target's vocabulary of {self._vocab_size:,}"
            )
        if len(prompt.ids) > self.max_tokens:
            raise _TooLong("its tokens leave no room for --max-new-tokens in the target's context")
        return prompt

    def _loss_notes(self, source: str, lost: Counter[str], kept: int) -> list[str]:
        """Say why later requests of chats are left out, and refuse to leave out most of them."""
        notes = [
            f"Left out {plural(count, 'later request')}, from a turn on where {reason.rstrip('.')}."
            for reason, count in lost.most_common(3)
        ]
        total = kept + lost.total()
        if most_is_lost(lost.total(), total, self._data.max_bad_share):
            summary = (
                f"{lost.total():,} of the {total:,} requests of {source} would be left out. To go "
                f"on without them, raise {setting_name('data.max_bad_share')} to 1."
            )
            raise UserError("\n  ".join([summary, *notes]))
        return notes


def sample(prompts: Sequence[Prompt], limit: int | None, seed: int) -> list[Prompt]:
    """Take ``limit`` requests, conversation by conversation, in an order that ``seed`` fixes."""
    order = shuffled(np.array([prompt.conversation for prompt in prompts]), seed, "eval")
    return [prompts[index] for index in sorted(order[:limit])]


def _as_sent(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in MARKS}


def _answer_at(messages: Sequence[Message], index: int) -> Message | None:
    has_answer = index < len(messages) and messages[index]["role"] == "assistant"
    return _as_sent(messages[index]) if has_answer else None


def _with_placeholders(messages: Sequence[Message]) -> list[Message]:
    """Put a placeholder after each user turn but the last."""
    chat = []
    for message in messages[:-1]:
        chat.append(message)
        if message["role"] == "user":
            chat.append(_PLACEHOLDER)
    return [*chat, messages[-1]]


def _first_placeholder(messages: Sequence[Message]) -> int:
    return next(index for index, message in enumerate(messages) if message is _PLACEHOLDER)
