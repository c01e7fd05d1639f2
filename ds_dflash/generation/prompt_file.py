"""A file of prompts: counting them, checking that enough can be answered, and reading them.

They are not held in memory but read again while they are answered, and must then be unchanged.
An answer is *lost* if the file asks for it and it will not be generated: its record is unusable,
it follows a tool's result, or its prompt cannot be rendered or does not fit the context.
"""

import copy
import json
from array import array
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

import xxhash

from ds_dflash.config.data import SYNTHETIC_PROMPTS, DataConfig
from ds_dflash.data.conversations.conversation import (
    BadRecord,
    Conversation,
    images_in,
    request_ends,
)
from ds_dflash.data.conversations.read import Reservoir, SourceReader
from ds_dflash.data.template.chat_template import TemplateRejection
from ds_dflash.data.tokens.source_report import SourceReport, most_is_lost
from ds_dflash.errors import UserError
from ds_dflash.generation.conversations import RequestBuilder, count_lost, with_shortest_answers

# Two reasons why a record cannot be used as a prompt.
_PLAIN_TEXT = (
    'it is plain text; put the prompts in a .jsonl file, with records such as {"prompt": "..."}.'
)
_TOKEN_IDS = (
    "it is token ids, which have no user turn to answer; "
    "answered data belongs in data.train (init --train)"
)
_SAFE_LOST_SHARE = 0.3
"""If a sample of the records suggests that a smaller share of the answers is lost, it is all but
certain that the whole file keeps more than half of them, and no exact count is made."""
_PROBLEMS_SHOWN = 3
_SAMPLE_WITH_IMAGES = 64
"""A processor can take a third of a second to tell the tokens of an image of a new size."""


class PromptFile:
    """A source of prompts, with its counts and a hash of each record.

    Making one reads the file once, and refuses it if too few of its records can be used. ``key`` is
    the flag or config key that named the file. ``has_output`` says that its responses are written
    already. Bad records are then no obstacle, since an earlier release may have read them.
    """

    def __init__(
        self, source: str, data: DataConfig, key: str = "--prompts", has_output: bool = False
    ) -> None:
        self.name = source
        # The user's names for columns do not hold in the file that the target has written.
        self._data = data.model_copy(update={"columns": {}}) if key == SYNTHETIC_PROMPTS else data
        self._key = key
        self._has_output = has_output
        self._record_hashes = array("Q")
        self._sample = Reservoir[Conversation]()
        self.images = 0
        self.first_image: str | None = None
        self.user_turns = 0
        self.requests = 0
        """How many answers the usable records ask for."""
        self.tool_requests = 0
        """How many of those follow a tool's result, and so are never generated."""
        self.first_tool_result: str | None = None
        """The location of the first record that has a tool's result."""

        reader = self._reader()
        self.report = SourceReport.of(source, reader)
        digest = xxhash.xxh64()
        for record in reader:
            content = _hashed_content(record)
            digest.update(content)
            self._record_hashes.append(xxhash.xxh64_intdigest(content))
            self._count(record)
        if not has_output:
            self.report.check()
        self.total = len(self._record_hashes)
        self.digest = digest.hexdigest()
        self.image_files = reader.images.typical_files()
        """For ``ReadAccess.of``, since the responses hold the images too."""

    @property
    def sample(self) -> list[Conversation]:
        """Usable records from all over the file."""
        items = self._sample.items
        return items[:: -(-len(items) // _SAMPLE_WITH_IMAGES)] if self.images and items else items

    @property
    def has_images(self) -> bool:
        return self.images > 0

    def warnings(self) -> list[str]:
        """Warnings on what will be skipped or dropped."""
        if self.first_tool_result is None:
            return self.report.warnings()
        dropped = (
            f"Tool calls and their results are dropped, first in {self.first_tool_result}, and "
            f"with them {self.tool_requests:,} of the {self.requests:,} answers. "
            "data.train takes a log as it was answered."
        )
        return [*self.report.warnings(), dropped]

    def require_answerable(self, requests: RequestBuilder) -> None:
        """Stop if it is certain, before any response is written, that most answers will be lost."""
        self.check_lost(self.report.skipped + self.tool_requests)
        if not self.sample:
            return
        if self.has_images and not self._has_output:
            self._require_usable_images(requests)
        asked_in_sample = 0
        lost_in_sample = 0
        for usable in self.sample:
            answered_turns, _ = requests.answerable_turns(usable)
            asked_in_sample += len(request_ends(usable.messages))
            lost_in_sample += count_lost(usable, answered_turns)
        likely_lost = self.report.skipped + lost_in_sample / asked_in_sample * self.requests
        if likely_lost < _SAFE_LOST_SHARE * self._asked_answers:
            return
        # The sample cannot tell whether most answers are lost, so count exactly.
        lost = self.report.skipped
        problems: list[str] = []
        for _, record in self.records():
            if isinstance(record, Conversation) and record.messages:
                answered_turns, problem = requests.answerable_turns(record)
                lost += count_lost(record, answered_turns)
                if problem and len(problems) < _PROBLEMS_SHOWN:
                    problems.append(f"{record.location}, turn {answered_turns + 1}: {problem}")
                self.check_lost(lost, problems)

    def _require_usable_images(self, requests: RequestBuilder) -> None:
        """Stop if too many records are bad once those count whose images the target cannot take."""
        unusable = sum(_image_problem(record, requests) is not None for record in self.sample)
        # Twice the sample's share allows for chance.
        most_bad = self.report.bad + 2 * unusable / len(self.sample) * self.report.usable
        if most_bad <= self._data.max_bad_share * self.total:
            return
        # A copy, since such a record is counted again when its turn comes.
        report = copy.deepcopy(self.report)
        for _, record in self.records():
            problem = isinstance(record, Conversation) and _image_problem(record, requests)
            if problem:
                report.usable -= 1
                report.count(BadRecord(record.location, problem))
        report.check()

    def check_lost(self, lost: int, problems: Sequence[str] = (), ending: str = "") -> None:
        """Stop if ``lost`` is most of the answers, unless the file is answered already.

        The error quotes ``problems`` as examples, and closes with the sentence ``ending``.
        """
        share = self._data.max_bad_share
        if self._has_output or not most_is_lost(lost, self._asked_answers, share):
            return
        lines = [
            f"At least {lost:,} of the {self._asked_answers:,} answers that {self.name} asks for "
            "would be lost."
        ]
        if self.tool_requests:
            lines.append(
                f"{self.tool_requests:,} follow a tool's result, and generate drops those turns. "
                "To train on a log as it was answered, name it in data.train (init --train)."
            )
        lines += self.report.warnings()
        if problems:
            lines += problems[:_PROBLEMS_SHOWN]
            lines.append(
                "For turns that do not fit, raise data.context_tokens, and generate.context_tokens "
                "if it is set. If long responses took their room, lower generate.max_new_tokens."
            )
        remedy = f"To go on with the rest, raise data.max_bad_share (now {share:g}) to 1."
        lines.append(f"{remedy} {ending}".strip())
        raise UserError("\n  ".join(lines))

    def records(self) -> Iterator[tuple[int, Conversation | BadRecord]]:
        """Read each record again, with its index. Stops at the first one that has changed."""
        pairs = zip_longest(self._reader(), self._record_hashes)
        for index, (record, expected) in enumerate(pairs):
            if record is None or xxhash.xxh64_intdigest(_hashed_content(record)) != expected:
                changed = f"{self.name} or one of its images" if self.image_files else self.name
                raise UserError(
                    f"{self._key}: {changed} changed while it was being answered, at record "
                    f"{index + 1:,}. Finished conversations are kept: put it back, and run the "
                    "same command again."
                )
            yield index, record

    def raw_records(self) -> Iterator[tuple[str, Any]]:
        """Each record's location, and its value as it stands in the file."""
        return self._reader().all_records()

    def require_unchanged(self) -> None:
        """Read the file again, only so that ``records`` raises if any record has changed."""
        for _ in self.records():
            pass

    @property
    def _asked_answers(self) -> int:
        """How many answers the file asks for. A record that cannot be used counts as one."""
        return self.requests + self.report.skipped

    def _count(self, record: Conversation | BadRecord) -> None:
        if isinstance(record, BadRecord):
            self._count_bad(record)
            return
        if not record.messages:
            reason = _PLAIN_TEXT if record.input_ids is None else _TOKEN_IDS
            self._count_bad(BadRecord(record.location, reason))
            return
        roles = [message["role"] for message in record.messages]
        self.report.usable += 1
        urls = images_in(record.messages)
        self.images += len(urls)
        self.first_image = self.first_image or next(iter(urls), None)
        self.user_turns += roles.count("user")
        self.requests += len(request_ends(record.messages))
        self.tool_requests += count_lost(record)
        if "tool" in roles and self.first_tool_result is None:
            self.first_tool_result = record.location
        self._sample.offer(record, sum(map(len, urls)))

    def _count_bad(self, record: BadRecord) -> None:
        if self._has_output:
            # Unlike ``report.count``, this does not raise if the file starts with many bad records.
            self.report.skip(record.reason, record.location)
        else:
            self.report.count(record)

    def _reader(self) -> SourceReader:
        return SourceReader.of(self.name, self._data, prompts_only=True)


def _image_problem(record: Conversation, requests: RequestBuilder) -> str | None:
    """Why the prompt of a record with images cannot be rendered, if it cannot."""
    chat, answer_indices = with_shortest_answers(record)
    if not (answer_indices and images_in(chat)):
        return None
    try:
        template, _ = requests.template.for_record(record.template_args)
        template.render(chat[: answer_indices[-1]], record.tools, prompt=True)
    except TemplateRejection as rejection:
        return str(rejection)
    return None


def _hashed_content(record: Conversation | BadRecord) -> bytes:
    """The bytes that identify a record. Journals store their hash, so they must never change."""
    if isinstance(record, BadRecord):
        return b"bad"
    parts: list[Any] = [record.messages, record.tools]
    if record.template_args:
        parts.append(record.template_args)
    return json.dumps(parts, default=str).encode()
