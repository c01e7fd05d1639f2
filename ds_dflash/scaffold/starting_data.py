"""The data that ``init`` is given: whether it is of the kind that its flag says, and what rows it needs."""

import sys
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any

from ds_dflash.config.data import Source
from ds_dflash.config.schema import RunConfig
from ds_dflash.data.conversations.conversation import (
    BadRecord,
    Conversation,
    is_request_with_history,
)
from ds_dflash.data.conversations.read import SourceReader
from ds_dflash.data.files.sources import resolve
from ds_dflash.data.prepare import Prepared, prepare
from ds_dflash.data.tokens.source_report import too_many
from ds_dflash.errors import UserError
from ds_dflash.generation.dialogues import Turns
from ds_dflash.generation.prompt_file import PromptFile
from ds_dflash.generation.responder import context_tokens
from ds_dflash.planning.data_stats import prepare_part
from ds_dflash.scaffold import row_size
from ds_dflash.target.facts import TargetFacts
from ds_dflash.target.model import Target
from ds_dflash.terminal import Terminal, plural

_OUTLIER = 4
"""Times what 95% of the records need."""


class StartingData:
    """A source of ``data.train`` that only an override names may be written later, unless ``train_must_exist``."""

    def __init__(self, asked: RunConfig, train_must_exist: bool) -> None:
        self._data = asked.data
        self.notes: list[str] = []
        self._prompts = _read_prompts(asked) if asked.data.prompts else None
        self._sources = [
            source
            for source in asked.data.sources_with_columns
            if train_must_exist or self._exists(source)
        ]
        self._answered = [
            row_size.choose_records(self._read(each), row_size.answered_bytes)
            for each in self._sources
        ]
        if self._prompts:
            self.notes += self._prompts.report.warnings()

    def tokens_needed(self, tokenizer: Any, response_tokens: int, context: int) -> int:
        """In a row, up to the target's ``context``. ``response_tokens`` is the limit of one that is to be written."""
        measure = partial(row_size.answered_tokens, tokenizer=tokenizer, data=self._data)
        needs = list(filter(None, (records.needs(measure) for records in self._answered)))
        if self._prompts:
            needs += self._prompts_need(self._prompts, tokenizer, response_tokens)
        usual = max((each.usual for each in needs), default=0)
        most = max((each.most for each in needs), default=0)
        if most > context:
            self.notes.append(
                f"The longest conversations may not fit the target's context of {context:,} tokens."
            )
        most = min(most, context)
        if most > max(_OUTLIER * usual, self._data.row_tokens):
            self.notes.append(
                f"The longest conversation needs rows of {most:,} tokens, where {usual:,} hold 95% of them. If "
                "`plan` finds that too slow or too large, lower data.row_tokens."
            )
        return most

    def check(self, config: RunConfig, tokenizer: Any, facts: TargetFacts) -> str:
        """Refuse what ``check`` would of the data under the finished ``config``. Returns its amount, in words."""
        amounts = []
        if self._prompts:
            self._check_prompts(self._prompts, config, tokenizer, facts)
            amounts.append(plural(self._prompts.report.usable, "prompt"))
        if self._sources:
            prepared = self._prepare(config, tokenizer, facts.vocab_size)
            self.notes += prepared.notes
            amounts.append(plural(prepared.stats.conversations, "answered conversation"))
        return ", ".join(amounts)

    def _exists(self, source: Source) -> bool:
        try:
            resolve(source.path)
        except UserError as error:
            self.notes.append(
                f"data.row_tokens does not allow for {source.path}, which cannot be read. {error}"
            )
            return False
        return True

    def _read(self, source: Source) -> Iterator[Conversation | BadRecord]:
        """At its end, it refuses a source of prompts without answers."""
        total = 0
        unanswered = 0
        for row in SourceReader.of(
            source.path, self._data.model_copy(update={"columns": source.columns})
        ):
            total += 1
            if isinstance(row, Conversation) and row.messages:
                unanswered += all(message["role"] != "assistant" for message in row.messages)
            yield row
        if unanswered and (
            unanswered == total or too_many(unanswered, total, self._data.max_bad_share)
        ):
            raise UserError(
                f"{unanswered:,} of the {total:,} records of {source.path} are prompts without an answer. Give the "
                "file as --prompts to have the target answer them, or name the answers' column in data.columns."
            )

    def _prompts_need(
        self, prompts: PromptFile, tokenizer: Any, response_tokens: int
    ) -> list[row_size.RowNeeds]:
        chats = (row for _, row in prompts.rows() if isinstance(row, Conversation) and row.messages)
        records = row_size.choose_records(
            chats, partial(row_size.prompt_bytes, response_tokens=response_tokens)
        )
        needs = records.needs(
            partial(
                row_size.prompt_tokens,
                tokenizer=tokenizer,
                data=self._data,
                response_tokens=response_tokens,
            )
        )
        if needs is None:
            return []
        # A log keeps all its turns. Among other prompts, a few very long ones should not set every row's size.
        enough = max(_OUTLIER * needs.usual, self._data.row_tokens)
        if needs.most > enough and not any(
            is_request_with_history(row.messages) for row in records.largest
        ):
            self.notes.append(
                f"A few prompts may need {needs.most:,} tokens with their responses, and would be cut or skipped. "
                "To keep them whole, raise data.row_tokens."
            )
            return [needs._replace(most=enough)]
        return [needs]

    def _check_prompts(
        self, prompts: PromptFile, config: RunConfig, tokenizer: Any, facts: TargetFacts
    ) -> None:
        limits = {
            "the target's context": facts.max_positions,
            "data.row_tokens": config.data.row_tokens,
            "generate.context_tokens": context_tokens(config, Target(config.target).hf_config),
        }
        limit = min(limits, key=limits.__getitem__)
        turns = Turns(config, tokenizer, limits[limit], facts.vocab_size)
        if not any(turns.answerable(row)[0] for row in prompts.sample):
            first = prompts.sample[0]
            unlimited = Turns(config, tokenizer, sys.maxsize, facts.vocab_size)
            answered, problem = unlimited.answerable(first)
            if answered:
                problem = f"it leaves no room for a response in {limit} ({limits[limit]:,} tokens)"
            raise UserError(
                f"None of the sampled prompts can be answered. {first.location}: {problem}."
            )
        prompts.require_answerable(turns)

    def _prepare(self, config: RunConfig, tokenizer: Any, vocab_size: int) -> Prepared:
        """What ``check`` will look for in the cache."""
        with closing(Terminal(stderr=True)) as terminal:

            def progress(stage: str, done: int) -> None:
                terminal.progress(f"{stage}, record", done)

            if self._prompts:
                return prepare_part(config.data, self._sources, tokenizer, vocab_size, progress)
            return prepare(config.data, tokenizer, vocab_size, progress)


def _read_prompts(asked: RunConfig) -> PromptFile:
    assert asked.data.prompts is not None
    prompts = PromptFile(asked.data.prompts, asked.data)
    if prompts.first_tool_result:
        raise UserError(
            f"{prompts.first_tool_result} has a tool's result. The target answers only the user turns of --prompts, "
            "so all tool turns would be thrown away. Give the file as --train to train on it as it was answered, or "
            "take the records with tool results out of it."
        )
    return prompts
