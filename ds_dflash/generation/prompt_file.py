"""The prompts of one job. They are read again while they are answered, and must by then still be the same."""

import json
from array import array
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import zip_longest
from typing import Any

import xxhash

from ds_dflash.config.data import DataConfig
from ds_dflash.data.conversations.conversation import BadRecord, Conversation, Message, request_ends
from ds_dflash.data.conversations.read import Reservoir, SourceReader
from ds_dflash.data.tokens.source_report import SourceReport, most_is_lost
from ds_dflash.errors import UserError
from ds_dflash.generation.dialogues import Turns, count_lost
from ds_dflash.generation.journal_log import Entry

PROMPTS = "--prompts"
_PLAIN_TEXT = (
    'it is plain text; put the prompts in a .jsonl file, with rows such as {"prompt": "..."}.'
)
_TOKEN_IDS = "it is token ids, which have no user turn to answer; answered data belongs in data.train (init --train)"
_FEW_LOST = 0.3
"""Of a sample. With fewer, it is all but certain that the whole file keeps more than half."""
_EXAMPLES = 3


class PromptFile:
    """Making one counts and hashes the rows, and finds out before the target loads whether enough are of use."""

    def __init__(
        self, source: str, data: DataConfig, key: str = PROMPTS, answered: bool = False
    ) -> None:
        """Bad rows are no obstacle if the file has been ``answered``, as an earlier release may have read them."""
        self.name = source
        self._data = data.model_copy(update={"max_bad_share": 1}) if answered else data
        self._key = key
        self._hashes = array("Q")
        digest, reader = xxhash.xxh64(), self._reader()
        self.report = SourceReport.of(source, reader)
        self.user_turns = 0
        self.requests = 0
        """The answers that the usable rows ask for."""
        self.tool_requests = 0
        """Those among them that follow a tool's result, and so are never asked."""
        self.first_tool_result: str | None = None
        """The location of the first row that has one."""
        self._sample = Reservoir[Conversation]()
        for row in reader:
            digest.update(content := _content(row))
            self._hashes.append(xxhash.xxh64_intdigest(content))
            if isinstance(row, BadRecord):
                self.report.count(row)
            elif row.messages:
                self._count(row)
            else:
                self.report.count(
                    BadRecord(row.location, _PLAIN_TEXT if row.input_ids is None else _TOKEN_IDS)
                )
        if not answered:
            self.report.check()
        self.total, self.digest = len(self._hashes), digest.hexdigest()

    @property
    def sample(self) -> list[Conversation]:
        """Usable rows from all over the file."""
        return self._sample.items

    def warnings(self) -> list[str]:
        """On what is skipped or dropped."""
        if self.first_tool_result is None:
            return self.report.warnings()
        dropped = (
            f"Tool calls and their results are dropped, first in {self.first_tool_result}, and with them "
            f"{self.tool_requests:,} of the {self.requests:,} answers. data.train takes a log as it was answered."
        )
        return [*self.report.warnings(), dropped]

    def require_answerable(self, turns: Turns) -> None:
        """Stop if it is certain, before any response, that most answers will be lost."""
        self.check_lost(self.report.skipped + self.tool_requests)
        if not self.sample:
            return
        sampled = sum(len(request_ends(row.messages)) for row in self.sample)
        lost_share = sum(count_lost(row, turns.answerable(row)[0]) for row in self.sample) / sampled
        if self.report.skipped + lost_share * self.requests < _FEW_LOST * self._answers:
            return
        # A sample cannot tell on which side of the limit the file is.
        lost = self.report.skipped
        problems: list[str] = []
        for _, row in self.rows():
            if isinstance(row, Conversation) and row.messages:
                answered, problem = turns.answerable(row)
                lost += count_lost(row, answered)
                if problem and len(problems) < _EXAMPLES:
                    problems.append(f"{row.location}, turn {answered + 1}: {problem}")
                self.check_lost(lost, problems)

    def check_lost(self, lost: int, problems: Sequence[str] = (), kept: str = "") -> None:
        """Stop if so many are most of the answers. ``problems`` are examples, and ``kept`` says what is not lost."""
        share = self._data.max_bad_share
        if not most_is_lost(lost, self._answers, share):
            return
        lines = [
            f"At least {lost:,} of the {self._answers:,} answers that {self.name} asks for would be lost."
        ]
        if self.tool_requests:
            lines.append(
                f"{self.tool_requests:,} follow a tool's result, and generate drops those turns. To train on a log as "
                "it was answered, name it in data.train (init --train)."
            )
        lines += [*self.report.warnings(), *problems[:_EXAMPLES]]
        if problems:
            lines.append(
                "For turns that do not fit, raise data.row_tokens, and generate.context_tokens if it is set."
            )
        lines.append(
            f"To go on with the rest, raise data.max_bad_share (now {share:g}) to 1. {kept}".strip()
        )
        raise UserError("\n  ".join(lines))

    def rows(self) -> Iterator[tuple[int, Conversation | BadRecord]]:
        """Each with its number."""
        for index, (row, expected) in enumerate(zip_longest(self._reader(), self._hashes)):
            if row is None or xxhash.xxh64_intdigest(_content(row)) != expected:
                raise UserError(
                    f"{self._key}: {self.name} changed while it was being answered, at row {index + 1:,}. Finished "
                    "conversations are kept: put it back, and run the same command again."
                )
            yield index, row

    def records(self) -> Iterator[tuple[str, Any]]:
        """As they are in the files, each with its row's location."""
        return self._reader().all_records()

    def require_unchanged(self) -> None:
        for _ in self.rows():
            pass

    def is_answered_by(self, entry: Entry) -> bool:
        """Whether the entry has all the turns of its row, and the same tools and template arguments."""
        if entry.row is None or entry.index >= self.total:
            return False
        row = entry.row
        return self._asked[entry.index] == _asking(
            row["messages"], row.get("tools"), row.get("chat_template_kwargs")
        )

    @cached_property
    def _asked(self) -> Sequence[int]:
        rows = (row for _, row in self.rows())
        return array(
            "Q",
            (
                0
                if isinstance(row, BadRecord)
                else _asking(row.messages, row.tools, row.template_args)
                for row in rows
            ),
        )

    @property
    def _answers(self) -> int:
        """A row that cannot be used counts as one."""
        return self.requests + self.report.skipped

    def _count(self, row: Conversation) -> None:
        roles = [message["role"] for message in row.messages]
        self.report.usable += 1
        self.user_turns += roles.count("user")
        self.requests += len(request_ends(row.messages))
        self.tool_requests += count_lost(row)
        if "tool" in roles and self.first_tool_result is None:
            self.first_tool_result = row.location
        self._sample.offer(row)

    def _reader(self) -> SourceReader:
        return SourceReader.of(self.name, self._data, prompts_only=True)


def _asking(messages: list[Message], tools: Any, template_args: Any) -> int:
    """A hash of all in a conversation that its answers depend on."""
    asked = [message for message in messages if message["role"] in ("system", "user")]
    return xxhash.xxh64_intdigest(
        json.dumps([asked, tools or None, template_args or None]).encode()
    )


def _content(row: Conversation | BadRecord) -> bytes:
    """Stored journals hold a hash of it, so it must stay the same for the same row."""
    if isinstance(row, BadRecord):
        return b"bad"
    return json.dumps(
        [row.messages, row.tools, *filter(None, [row.template_args])], default=str
    ).encode()
