"""Reading the prompts that ``eval`` measures, as token ids."""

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
from ds_dflash.errors import UserError, setting_name

_GIVE_REQUESTS = (
    "To measure them, give a record for each request, whose messages end before its answer."
)


@dataclass(frozen=True)
class PromptSet:
    """The prompts of one source. ``ids``, ``locations`` and ``categories`` run in parallel."""

    ids: list[list[int]]
    locations: list[str]
    """Where each prompt's record is in its file."""
    categories: list[str | None]
    notes: list[str]
    """Notes on records that were skipped or taken as plain text, and on text that was left out."""
    description: str
    """The source's layout and columns, in one line."""


def read_prompt_set(
    source: str,
    data: DataConfig,
    tokenizer: Any,
    vocab_size: int,
    max_tokens: int,
    limit: int | None,
) -> PromptSet:
    """Read the first ``limit`` usable prompts, each of at most ``max_tokens``."""
    reader = SourceReader.of(source, data, prompts_only=True)
    report = SourceReport.of(source, reader)
    own_tokenizer = tokenizer_id(tokenizer)
    prompts = []
    locations = []
    categories = []
    plain_texts = 0
    # Only a chat's first request is measured. This counts the others, by their last message's role.
    later_requests: Counter[str] = Counter()
    for record in map(TemplatedTextParser(tokenizer, data).as_chat, reader):
        try:
            if isinstance(record, BadRecord):
                raise RecordError(record.reason)
            if record.input_ids is not None and record.tokenizer not in (None, own_tokenizer):
                raise RecordError("its token ids are another tokenizer's")
            prompt = _prompt_of(record, tokenizer, data)
            _check_ids(prompt, vocab_size)
        except RecordError as error:
            report.count(BadRecord(record.location, str(error)))
            continue
        if len(prompt) > max_tokens:
            reason = "its tokens leave no room for --max-new-tokens in the target's context"
            report.skip(reason, record.location)
            continue
        prompts.append(prompt)
        locations.append(record.location)
        categories.append(record.category)
        report.usable += 1
        if record.text is not None:
            plain_texts += 1
        if record.messages:
            for end in request_ends(record.messages)[1:]:
                later_requests[record.messages[end]["role"]] += 1
        if len(prompts) == limit:
            break
    report.check()
    _check_tool_turns(report, later_requests["tool"])
    notes = report.warnings()
    if later_requests:
        notes.append(
            f"Later turns of whole chats that are not measured: {later_requests.total():,}. "
            f"{_GIVE_REQUESTS}"
        )
    if plain_texts:
        notes.append(
            f"Prompts continued as plain text, with no chat template: {plain_texts:,}. To have "
            'them answered as chats, give a .jsonl file with records such as {"prompt": "..."}.'
        )
    return PromptSet(prompts, locations, categories, notes, reader.report.describe(source))


def _check_tool_turns(report: SourceReport, tool_turns: int) -> None:
    """Refuse a source in which too many requests follow a tool's result, and go unmeasured.

    A chat's first answer is typical of its later ones, but not of what an agent does with tools.
    """
    lost = report.skipped + tool_turns
    total = report.usable + lost
    if most_is_lost(lost, total, report.config.max_bad_share):
        raise UserError(
            f"{lost:,} of the {total:,} requests of {report.source} would be left out: "
            f"{tool_turns:,} follow a tool's result inside a whole chat. {_GIVE_REQUESTS} To go on "
            f"without them, raise {setting_name('data.max_bad_share')} to 1."
        )


def _prompt_of(record: Conversation, tokenizer: Any, data: DataConfig) -> list[int]:
    """Return a record's prompt as token ids.

    Of token ids, that is those before the first supervised one. Of plain text it is the whole, and
    of a chat the first request.
    """
    if record.input_ids is not None:
        if record.loss_mask and any(record.loss_mask):
            return record.input_ids[: record.loss_mask.index(True)]
        return record.input_ids
    if record.text is not None:
        return encode(tokenizer, [record.text], special_tokens=True)[0]
    messages = record.messages[: request_ends(record.messages)[0] + 1]
    return prompt_ids(tokenizer, messages, record.tools, data, record.template_args)


def _check_ids(prompt: list[int], vocab_size: int) -> None:
    if not prompt:
        raise RecordError("its prompt has no tokens")
    if min(prompt) < 0 or max(prompt) >= vocab_size:
        raise RecordError(f"it has token ids outside the target's vocabulary of {vocab_size:,}")
