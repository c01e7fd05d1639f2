"""Comparing stored responses with a file of prompts record by record, where no hash can tell.

That is needed if the responses were copied without their journal, or if they were written by an
earlier release, which read some records differently. A *raw* record is the value as it stands in
the file, before any release has read it as a conversation.
"""

import json
from array import array
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import xxhash

from ds_dflash import migrations
from ds_dflash.data.conversations.column_names import IMAGE_KEYS, leaf_key
from ds_dflash.data.conversations.conversation import (
    BadRecord,
    Conversation,
    Message,
    images_in,
    with_parts_as_content,
)
from ds_dflash.generation.backend import Request
from ds_dflash.generation.conversations import LOOPED, RequestBuilder, Result
from ds_dflash.generation.prompt_file import PromptFile
from ds_dflash.redaction import texts_in

Output = dict[str, Any]
"""One line of the output file."""


class PromptComparison:
    """Tells whether stored results or a finished output answer these prompts.

    ``system`` is ``data.system``. ``served`` says that the responses came from a server. A missing
    one then proves nothing, since a server may have failed any request.
    """

    def __init__(
        self, prompts: PromptFile, requests: RequestBuilder, system: str | None, served: bool
    ) -> None:
        self._prompts = prompts
        self._requests = requests
        self._system = system
        self._served = served
        self.unanswered = 0
        """How many prompts could be answered, but had no response in the last output compared."""

    def is_exact(self, result: Result) -> bool:
        """Whether the result has all turns, tools and arguments of its record, as read today."""
        output = result.output
        if output is None or result.index >= self._prompts.total:
            return False
        stored_hash = _prompt_hash(
            output["messages"], output.get("tools"), output.get("chat_template_kwargs")
        )
        return stored_hash == self._prompt_hashes[result.index]

    def results_match(self, results: Iterable[Result]) -> bool:
        """Whether each result may answer its record. They must come in the records' order."""
        records = enumerate(self._records_with_raw())
        for result in results:
            record, raw = next(pair for index, pair in records if index == result.index)
            if result.output and not self._may_answer(result.output, record, raw):
                return False
        return True

    def is_generated_file(self, out: Path) -> bool:
        """Whether the file has the form that ``generate`` writes with this tokenizer."""
        return all(self._is_generated_line(line) for line in _lines(out))

    def find_mismatch(self, out: Path) -> str | None:
        """Describe the first sign that a generated file answers other prompts, if there is one.

        The file has its lines in the prompts' order, and none for a record that was skipped.
        """
        outputs = map(json.loads, _lines(out))
        # ``pending`` holds the lines that were read but are not matched to a record yet. A record
        # that is bad today may have been answered by an earlier release. So any of the first
        # ``slack`` pending lines may belong to an earlier record, and not to the next one.
        pending: list[Output] = []
        slack = 0
        answered_kinds: set[Hashable] = set()
        first_unanswered: dict[Hashable, str] = {}  # A location for each kind of record.
        self.unanswered = 0
        for record, raw in self._records_with_raw():
            pending += islice(outputs, max(0, slack + 1 - len(pending)))
            candidates = pending[: slack + 1]
            if isinstance(record, BadRecord):
                if any(self._may_answer(output, record, raw) for output in reversed(candidates)):
                    slack += 1
                continue
            matches = [
                position
                for position, output in enumerate(candidates)
                if self._may_answer(output, record, raw)
            ]
            if matches:
                del pending[: matches[0] + 1]
                slack = matches[-1] - matches[0]
                answered_kinds.add(self._kind(record, raw))
            elif self._can_continue([], record):
                self.unanswered += 1
                first_unanswered.setdefault(self._kind(record, raw), record.location)

        if len(pending) > slack or next(outputs, None) is not None:
            if not first_unanswered:
                return "it answers other prompts too"
            return f"it answers other prompts, and not {next(iter(first_unanswered.values()))}"
        if not self._served:
            # An earlier release may have refused a record of an unusual kind. But if it answered
            # others of the same kind, the record must have been added to the file since.
            for kind, location in first_unanswered.items():
                if kind in answered_kinds:
                    return f"it has no response to {location}"
        return None

    @cached_property
    def _prompt_hashes(self) -> Sequence[int]:
        hashes = array("Q")
        for _, record in self._prompts.records():
            if isinstance(record, BadRecord):
                hashes.append(0)
            else:
                hashes.append(_prompt_hash(record.messages, record.tools, record.template_args))
        return hashes

    def _is_generated_line(self, line: bytes) -> bool:
        try:
            output = _with_parts(json.loads(line))
            has_text = all(isinstance(message["content"], str) for message in output["messages"])
            has_prompt = bool(_user_texts(output["messages"]))
            return has_text and has_prompt and output["tokenizer"] == self._requests.tokenizer_id
        except (ValueError, KeyError, TypeError):
            return False

    def _records_with_raw(self) -> Iterator[tuple[Conversation | BadRecord, Any]]:
        """Each record as it is read today, and as it stands in the file."""
        raw_records = self._prompts.raw_records()
        for _, record in self._prompts.records():
            yield record, next(raw for location, raw in raw_records if location == record.location)

    def _may_answer(self, output: Output, record: Conversation | BadRecord, raw: Any) -> bool:
        """Whether the output answers the record as this release or any earlier one has read it."""
        output = _with_parts(output)
        answered_texts = _user_texts(output["messages"])
        if isinstance(record, BadRecord):
            return migrations.may_be_read_from(answered_texts[0], raw)
        same_tools = (output.get("tools") or None) == (record.tools or None)
        if not same_tools and not migrations.lost_its_tools(output, raw):
            return False
        if output.get("chat_template_kwargs", {}) != record.template_args:
            return False
        asked_texts = _user_texts(record.messages)
        if migrations.lost_its_history(answered_texts, asked_texts, raw):
            return True
        if len(answered_texts) > len(asked_texts):
            return False
        verbatim = self._verbatim_texts(raw)
        ignored_images = _has_image_column(raw) and not images_in(output["messages"])
        pairs = zip(_user_turns(output["messages"]), _user_turns(record.messages), strict=False)
        if not all(_same_turn(then, now, verbatim, ignored_images) for then, now in pairs):
            return False
        if not migrations.same_system_messages(output["messages"], record.messages, verbatim):
            return False
        if len(answered_texts) == len(asked_texts) or self._served:
            return True
        if output["messages"][-1].get("finish_reason") == LOOPED:
            return True
        return not self._can_continue(output["messages"], record)

    def _can_continue(self, history: list[Message], record: Conversation) -> bool:
        """Whether the target can answer the record's first user turn that ``history`` lacks."""
        prompt_messages = _prompt_messages(record.messages)
        turn_ends = [
            index + 1 for index, message in enumerate(prompt_messages) if message["role"] == "user"
        ]
        done = len(_user_texts(history))
        if done >= len(turn_ends):
            return False
        start = turn_ends[done - 1] if done else 0
        messages = history + prompt_messages[start : turn_ends[done]]
        request = self._requests.build(messages, record.tools, record.template_args)
        return isinstance(request, Request)

    def _verbatim_texts(self, raw: Any) -> set[str | None]:
        """The strings in the raw record, and ``data.system``.

        A message with any other text was joined from several pieces, which releases do differently.
        """
        return {*texts_in(raw), self._system}

    def _kind(self, record: Conversation, raw: Any) -> Hashable:
        """A record's *kind*: a value that is equal for records that every release treats alike."""
        verbatim = self._verbatim_texts(raw)
        are_verbatim = tuple(message["content"] in verbatim for message in record.messages)
        return migrations.record_structure(raw), are_verbatim


def _prompt_hash(messages: list[Message], tools: Any, template_args: Any) -> int:
    """Hash the parts of a conversation that its answers depend on."""
    as_written = list(map(with_parts_as_content, _prompt_messages(messages)))
    content = [as_written, tools or None, template_args or None]
    return xxhash.xxh64_intdigest(json.dumps(content).encode())


def _prompt_messages(messages: Iterable[Message]) -> list[Message]:
    return [message for message in messages if message["role"] in ("system", "user")]


def _user_turns(messages: Iterable[Message]) -> list[Message]:
    return [message for message in messages if message["role"] == "user"]


def _user_texts(messages: Iterable[Message]) -> list[str]:
    return [message["content"] for message in _user_turns(messages)]


def _with_parts(output: Output) -> Output:
    """Undo ``with_parts_as_content`` in an output's messages."""
    messages = []
    for message in output["messages"]:
        parts = message["content"]
        if isinstance(parts, list):
            text = "\n".join(part["text"] for part in parts if part["type"] == "text")
            message = message | {"content": text, "parts": parts}
        messages.append(message)
    return output | {"messages": messages}


def _has_image_column(raw: Any) -> bool:
    return isinstance(raw, dict) and any(leaf_key(str(name)) in IMAGE_KEYS for name in raw)


def _same_turn(
    then: Message, now: Message, verbatim: set[str | None], ignored_images: bool
) -> bool:
    """Whether a release may have read the user's turn ``now`` as ``then``.

    ``ignored_images`` says that it may have answered the text beside a column of images.
    """
    if "parts" in now and ignored_images:
        return migrations.same_text_beside_images(then["content"], now["content"])
    if then.get("parts") != now.get("parts"):
        return False
    return migrations.same_user_text(then["content"], now["content"], verbatim)


def _lines(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from file
