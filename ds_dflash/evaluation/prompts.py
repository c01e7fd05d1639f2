"""From the user's file to the token ids of its prompts."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from ds_dflash.config.data import DataConfig
from ds_dflash.data.conversations.conversation import BadRecord, Conversation, request_ends
from ds_dflash.data.conversations.read import SourceReader
from ds_dflash.data.files.records import RecordError
from ds_dflash.data.template.chat_template import encode, prompt_ids, tokenizer_id
from ds_dflash.data.template.templated_text import TemplatedTextParser
from ds_dflash.data.tokens.source_report import SourceReport, most_is_lost
from ds_dflash.errors import UserError

_AS_REQUESTS = (
    "To measure them, give a record for each request, whose messages end before its answer."
)


@dataclass(frozen=True)
class PromptSet:
    ids: list[list[int]]
    locations: list[str]
    categories: list[str | None]
    notes: list[str]
    """On rows that were skipped, or taken as plain text, and on text that was left out."""
    reading: str = ""
    """The layout and the columns, in one line."""


def read_prompts(*arguments: Any, **named: Any) -> tuple[list[list[int]], list[str]]:
    """The ids and the notes of ``read_prompt_set``."""
    found = read_prompt_set(*arguments, **named)
    return found.ids, found.notes


def read_prompt_set(
    source: str, data: DataConfig, tokenizer: Any, vocab_size: int, longest: int, limit: int | None
) -> PromptSet:
    """The first ``limit`` usable prompts."""
    prompts, locations, categories = [], [], []
    reader, vocabulary, plain = (
        SourceReader.of(source, data, prompts_only=True),
        tokenizer_id(tokenizer),
        0,
    )
    report = SourceReport.of(source, reader)
    later_turns: Counter[str] = Counter()
    for row in map(TemplatedTextParser(tokenizer, data).as_chat, reader):
        try:
            if isinstance(row, BadRecord):
                raise RecordError(row.reason)
            if row.input_ids is not None and row.tokenizer not in (None, vocabulary):
                raise RecordError("its token ids are another tokenizer's")
            prompt = _checked(_prompt(row, tokenizer, data), vocab_size)
        except RecordError as error:
            report.count(BadRecord(row.location, str(error)))
            continue
        if len(prompt) > longest:
            report.skip(
                "its tokens leave no room for --max-new-tokens in the target's context",
                row.location,
            )
            continue
        prompts.append(prompt)
        locations.append(row.location)
        categories.append(row.category)
        plain += row.text is not None
        report.usable += 1
        if row.messages:
            later_turns.update(row.messages[end]["role"] for end in request_ends(row.messages)[1:])
        if len(prompts) == limit:
            break
    report.check()
    _check_tool_turns(report, later_turns["tool"])
    notes = report.warnings()
    if later_turns:
        notes.append(
            f"Later turns of whole chats that are not measured: {later_turns.total():,}. {_AS_REQUESTS}"
        )
    if plain:
        notes.append(
            f"Prompts continued as plain text, with no chat template: {plain:,}. To have them answered as chats,"
            ' give a .jsonl file with rows such as {"prompt": "..."}.'
        )
    return PromptSet(prompts, locations, categories, notes, reader.report.describe(source))


def _check_tool_turns(report: SourceReport, tool_turns: int) -> None:
    """A chat's first answer stands for its later ones, but not for what an agent does with its tools' results."""
    lost = report.skipped + tool_turns
    total = report.usable + lost
    if most_is_lost(lost, total, report.config.max_bad_share):
        raise UserError(
            f"{lost:,} of the {total:,} requests of {report.source} would be left out: {tool_turns:,} follow a tool's "
            f"result inside a whole chat. {_AS_REQUESTS} To go on without them, raise data.max_bad_share to 1."
        )


def _prompt(row: Conversation, tokenizer: Any, data: DataConfig) -> list[int]:
    """A request with its history, a chat's first request, ids up to the first supervised one, or a whole text."""
    if row.input_ids is not None:
        return (
            row.input_ids[: row.loss_mask.index(True)]
            if row.loss_mask and any(row.loss_mask)
            else row.input_ids
        )
    if row.text is not None:
        return encode(tokenizer, [row.text], special_tokens=True)[0]
    end = request_ends(row.messages)[0]
    return prompt_ids(tokenizer, row.messages[: end + 1], row.tools, data, row.template_args)


def _checked(prompt: list[int], vocab_size: int) -> list[int]:
    if not prompt:
        raise RecordError("its prompt has no tokens")
    if not 0 <= min(prompt) <= max(prompt) < vocab_size:
        raise RecordError(f"it has token ids outside the target's vocabulary of {vocab_size:,}")
    return prompt
