"""Checking the data that ``init`` is given, and finding the row length that it needs.

The data is of two kinds: prompts for the target to answer (``--prompts``), and *answered* data,
which has its responses already (``--train``).
"""

import sys
from collections.abc import Iterator
from contextlib import closing
from functools import partial

from ds_dflash.config.data import DataConfig, Source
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
from ds_dflash.generation.conversations import RequestBuilder
from ds_dflash.generation.generator import context_tokens
from ds_dflash.generation.prompt_file import PromptFile
from ds_dflash.planning.data_stats import prepare_part
from ds_dflash.scaffold import row_size
from ds_dflash.scaffold.row_size import Lengths, RecordSample
from ds_dflash.target.model import Target
from ds_dflash.terminal import Terminal, plural

_OUTLIER_FACTOR = 4
"""A record is an outlier if it is so many times longer than the 95th percentile."""


class InputData:
    """The prompts and the answered data of a new config.

    The constructor reads both, and refuses a file that was given as the wrong kind. Unless
    ``train_must_exist``, a source of ``data.train`` may be missing, to be written later.
    """

    def __init__(self, data: DataConfig, target: Target, train_must_exist: bool) -> None:
        self._data = data
        self._target = target
        self.notes: list[str] = []
        self._prompts = _read_prompts(data.prompts, data) if data.prompts else None
        self._sources = [
            source
            for source in data.sources_with_columns
            if train_must_exist or self._exists(source)
        ]
        self._answered_samples = [
            RecordSample.draw(self._read_answered(source), row_size.answered_bytes)
            for source in self._sources
        ]
        if self._prompts:
            self.notes += self._prompts.report.warnings()

    def row_tokens_needed(self, response_tokens: int) -> int:
        """The tokens that hold the longest conversation, up to the target's context.

        Each response that is yet to be written is taken to have ``response_tokens``.
        """
        count_tokens = partial(
            row_size.answered_tokens, tokenizer=self._target.tokenizer, data=self._data
        )
        by_source = [sample.lengths(count_tokens) for sample in self._answered_samples]
        if self._prompts:
            by_source.append(self._prompt_lengths(self._prompts, response_tokens))
        p95 = max((lengths.p95 for lengths in by_source if lengths), default=0)
        longest = max((lengths.longest for lengths in by_source if lengths), default=0)
        context = self._target.facts.max_positions
        if longest > context:
            self.notes.append(
                f"The longest conversations may not fit the target's context of {context:,} tokens."
            )
            longest = context
        if longest > self._outlier_threshold(p95):
            self.notes.append(
                f"The longest conversation needs rows of {longest:,} tokens, where {p95:,} hold "
                "95% of them. If `plan` finds that too slow or too large, lower data.row_tokens."
            )
        return longest

    def check(self, config: RunConfig) -> str:
        """Refuse the data if ``ds-dflash check`` would refuse it under the finished config.

        Returns its amount in words, such as "200 prompts".
        """
        amounts = []
        if self._prompts:
            self._check_prompts(self._prompts, config)
            amounts.append(plural(self._prompts.report.usable, "prompt"))
        if self._sources:
            prepared = self._prepare(config)
            self.notes += prepared.notes
            amounts.append(plural(prepared.stats.conversations, "answered conversation"))
        return ", ".join(amounts)

    def _outlier_threshold(self, p95: int) -> int:
        return max(_OUTLIER_FACTOR * p95, self._data.row_tokens)

    def _exists(self, source: Source) -> bool:
        try:
            resolve(source.path)
        except UserError as error:
            self.notes.append(
                f"data.row_tokens does not allow for {source.path}, which cannot be read. {error}"
            )
            return False
        return True

    def _read_answered(self, source: Source) -> Iterator[Conversation | BadRecord]:
        """Yield a source's records, and at their end refuse it if they are unanswered prompts."""
        total = 0
        unanswered = 0
        for record in SourceReader(resolve(source.path), self._data, source.columns):
            total += 1
            if isinstance(record, Conversation) and _is_unanswered(record):
                unanswered += 1
            yield record
        if not unanswered:
            return
        if unanswered == total or too_many(unanswered, total, self._data.max_bad_share):
            raise UserError(
                f"{unanswered:,} of the {total:,} records of {source.path} are prompts without an "
                "answer. Give the file as --prompts to have the target answer them, or name the "
                "answers' column in data.columns."
            )

    def _prompt_lengths(self, prompts: PromptFile, response_tokens: int) -> Lengths | None:
        chats = (
            record
            for _, record in prompts.records()
            if isinstance(record, Conversation) and record.messages
        )
        size = partial(row_size.prompt_bytes, response_tokens=response_tokens)
        count_tokens = partial(
            row_size.prompt_tokens,
            tokenizer=self._target.tokenizer,
            data=self._data,
            response_tokens=response_tokens,
        )
        sample = RecordSample.draw(chats, size)
        lengths = sample.lengths(count_tokens)
        if lengths is None:
            return None
        # A server's log gets rows for its longest request, so that it keeps all its turns. Among
        # other prompts, outliers should not set every row's size.
        threshold = self._outlier_threshold(lengths.p95)
        is_log = any(is_request_with_history(record.messages) for record in sample.largest)
        if lengths.longest <= threshold or is_log:
            return lengths
        self.notes.append(
            f"A few prompts may need {lengths.longest:,} tokens with their responses, and would be "
            "cut or skipped. To keep them whole, raise data.row_tokens."
        )
        return Lengths(lengths.p95, threshold)

    def _check_prompts(self, prompts: PromptFile, config: RunConfig) -> None:
        target = self._target
        limits = {
            "the target's context": target.facts.max_positions,
            "data.row_tokens": config.data.row_tokens,
            "generate.context_tokens": context_tokens(config, target),
        }
        limit_name, limit = min(limits.items(), key=lambda item: item[1])
        requests = RequestBuilder(config, target.tokenizer, limit, target.facts.vocab_size)
        if any(requests.answerable_turns(record)[0] for record in prompts.sample):
            prompts.require_answerable(requests)
            return
        # Trying without a limit tells whether the length is the obstacle.
        first = prompts.sample[0]
        unlimited = RequestBuilder(config, target.tokenizer, sys.maxsize, target.facts.vocab_size)
        answerable_turns, problem = unlimited.answerable_turns(first)
        if answerable_turns:
            problem = f"it leaves no room for a response in {limit_name} ({limit:,} tokens)"
        raise UserError(
            f"None of the sampled prompts can be answered. {first.location}: {problem}."
        )

    def _prepare(self, config: RunConfig) -> Prepared:
        """Prepare the answered data as ``ds-dflash check`` would, which then finds it cached."""
        tokenizer = self._target.tokenizer
        vocab_size = self._target.facts.vocab_size
        with closing(Terminal(stderr=True)) as terminal:

            def progress(stage: str, done: int) -> None:
                terminal.progress(f"{stage}, record", done)

            if self._prompts:
                return prepare_part(config.data, self._sources, tokenizer, vocab_size, progress)
            return prepare(config.data, tokenizer, vocab_size, progress)


def _is_unanswered(record: Conversation) -> bool:
    roles = {message["role"] for message in record.messages}
    return bool(roles) and "assistant" not in roles


def _read_prompts(source: str, data: DataConfig) -> PromptFile:
    prompts = PromptFile(source, data)
    if prompts.first_tool_result:
        raise UserError(
            f"{prompts.first_tool_result} has a tool's result. The target answers only the user "
            "turns of --prompts, so all tool turns would be thrown away. Give the file as --train "
            "to train on it as it was answered, or take the records with tool results out of it."
        )
    return prompts
