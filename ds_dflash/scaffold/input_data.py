"""Checking the data that ``init`` is given.

The data is of two kinds: prompts for the target to answer (``--prompts``), and *answered* data,
which has its responses already (``--train``).
"""

import sys
from contextlib import closing

from ds_dflash.config.data import DataConfig, Source
from ds_dflash.config.schema import RunConfig
from ds_dflash.data.conversations.conversation import Conversation, images_in
from ds_dflash.data.conversations.read import SourceReader
from ds_dflash.data.files.sources import resolve
from ds_dflash.data.prepare import Prepared
from ds_dflash.data.real_prompts import RealPrompts
from ds_dflash.data.tokens.source_report import too_many
from ds_dflash.errors import UserError
from ds_dflash.generation.conversations import RequestBuilder
from ds_dflash.generation.prompt_file import PromptFile
from ds_dflash.planning.data_estimate import estimate_stats, prepare_part
from ds_dflash.planning.data_stats import DataStats, LengthLimit
from ds_dflash.target.model import Target
from ds_dflash.terminal import Terminal, plural
from ds_dflash.training.dataset import open_rows
from ds_dflash.training.resolved import ResolvedData, resolve_data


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
        self.has_images = bool(self._prompts and self._prompts.has_images)
        self._sources = [
            source
            for source in data.sources_with_columns
            if train_must_exist or self._exists(source)
        ]
        self.records = sum(map(self._count_answered, self._sources))
        """How many prompts and answered records there are."""
        if self._prompts:
            self.records += self._prompts.report.usable
            self.notes += self._prompts.report.warnings()

    def check(self, config: RunConfig) -> tuple[str, list[str]]:
        """Refuse the data if ``ds-dflash check`` would refuse it under this config.

        Returns its amount in words, such as "200 prompts", and warnings on what is lost of it.
        """
        data = resolve_data(config, self._target)
        amounts = []
        notes = []
        if self._prompts:
            self._check_prompts(self._prompts, config, data.section)
            amounts.append(plural(self._prompts.report.usable, "prompt"))
        if self._sources:
            prepared = self._prepare(config, data)
            notes = prepared.notes
            amounts.append(plural(prepared.stats.conversations, "answered conversation"))
        if config.data.synthetic_prompts:
            amounts.append(f"{plural(config.data.synthetic_prompts, 'prompt')} by the target")
        return ", ".join(amounts), notes

    def require_examples(self, config: RunConfig) -> None:
        """Refuse ``data.synthetic_prompts`` if the target has nothing to write them like."""
        # A source that is still missing may bring some.
        if config.data.synthetic_prompts and len(self._sources) == len(config.data.sources):
            trained = config.data.model_copy(update={"eval": None, "eval_share": 0})
            RealPrompts(trained, self._target.tokenizer).examples()

    def stats(self, config: RunConfig) -> DataStats:
        """Check the data, and count or estimate the sizes of the part that exists."""
        self.check(config)
        if config.prompt_files:
            existing = {"train": tuple(self._sources) or None, "eval": None}
            config = config.model_copy(update={"data": config.data.model_copy(update=existing)})
        return estimate_stats(config, resolve_data(config, self._target), self._target)

    def _exists(self, source: Source) -> bool:
        try:
            resolve(source.path)
        except UserError as error:
            self.notes.append(f"{source.path} cannot be read, and was not checked. {error}")
            return False
        return True

    def _count_answered(self, source: Source) -> int:
        """Count a source's records, and refuse it if they are unanswered prompts."""
        total = 0
        unanswered = 0
        for record in SourceReader(resolve(source.path), self._data, source.columns):
            total += 1
            if isinstance(record, Conversation) and _is_unanswered(record):
                unanswered += 1
            if isinstance(record, Conversation) and images_in(record.messages):
                self.has_images = True
        if not unanswered:
            return total
        if unanswered == total or too_many(unanswered, total, self._data.max_bad_share):
            raise UserError(
                f"{unanswered:,} of the {total:,} records of {source.path} are prompts without an "
                "answer. Give the file as --prompts to have the target answer them, or name the "
                "answers' column in data.columns."
            )
        return total - unanswered

    def _check_prompts(self, prompts: PromptFile, config: RunConfig, data: DataConfig) -> None:
        target = self._target
        limit = LengthLimit.of(config, data, target)

        def builder(context_tokens: int) -> RequestBuilder:
            sizes = (context_tokens, target.facts.vocab_size)
            return RequestBuilder(config, target.tokenizer, *sizes, target.image_processor)

        requests = builder(limit.tokens)
        if any(requests.answerable_turns(record)[0] for record in prompts.sample):
            prompts.require_answerable(requests)
            return
        # Trying without a limit tells whether the length is the obstacle.
        first = prompts.sample[0]
        answerable_turns, problem = builder(sys.maxsize).answerable_turns(first)
        reason = f"it {limit.describe_overflow()}" if answerable_turns else f"{problem}."
        raise UserError(f"None of the sampled prompts can be answered. {first.location}: {reason}")

    def _prepare(self, config: RunConfig, data: ResolvedData) -> Prepared:
        """Prepare the answered data as ``ds-dflash check`` would, which then finds it cached."""
        with closing(Terminal(stderr=True)) as terminal:

            def progress(stage: str, done: int) -> None:
                terminal.progress(f"{stage}, record", done)

            if config.prompt_files:
                return prepare_part(data, self._sources, self._target, progress)
            return open_rows(config, data, self._target, progress)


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
