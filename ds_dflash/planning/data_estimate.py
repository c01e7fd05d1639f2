"""Estimating the sizes of a run's data before all of it exists, from samples of its prompts."""

import heapq
import json
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

from ds_dflash.config.arguments import NO_SIZES, GivenSizes
from ds_dflash.config.data import SYNTHETIC_PROMPTS, DataConfig, Source
from ds_dflash.config.schema import RunConfig
from ds_dflash.data.conversations.conversation import Conversation, images_in
from ds_dflash.data.conversations.read import SourceReader
from ds_dflash.data.prepare import Prepared, prepare
from ds_dflash.data.template.chat_template import check_template_args, encode
from ds_dflash.data.tokens.source_report import one_row_limit
from ds_dflash.data.tokens.tokenising import Progress
from ds_dflash.errors import UserError
from ds_dflash.generation.backend import Refusal, Request
from ds_dflash.generation.conversations import RequestBuilder, with_shortest_answers
from ds_dflash.generation.engine_settings import context_tokens
from ds_dflash.generation.prompt_file import PromptFile
from ds_dflash.planning.corpus import (
    Corpus,
    lengths_around,
)
from ds_dflash.planning.data_stats import (
    DataStats,
    LengthLimit,
    count_shown,
    counted_stats,
    describe_sources,
    expected_stats,
)
from ds_dflash.planning.image_stats import ImageStats
from ds_dflash.planning.prompt_tries import BROAD_TURNS, tries_for
from ds_dflash.planning.row_mix import RowMix
from ds_dflash.target.model import Target
from ds_dflash.terminal import plural
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.dataset import open_rows
from ds_dflash.training.resolved import ResolvedData

_ASSUMED_CONVERSATIONS = 100_000
_ASSUMED_PROMPT_TOKENS = 150
_ASSUMED_MEDIAN_RESPONSE_TOKENS = 600
_LARGEST_PROMPTS = 64
"""The longest prompt that can be answered is looked for among so many."""
_CHARACTERS_PER_TOKEN = 4


def estimate_stats(
    config: RunConfig,
    data: ResolvedData,
    target: Target,
    given: GivenSizes = NO_SIZES,
    progress: Progress | None = None,
) -> DataStats:
    """Count the rows if all responses exist and no size is ``given``. Else estimate them.

    ``given`` holds the sizes from ``plan``'s flags.
    """
    if _needs_no_data(data.section, given):
        return _Estimator(config, data, target, None, given).without_data()
    if given == NO_SIZES and not config.unanswered:
        prepared = open_rows(config, data, target, progress)
        return counted_stats(prepared, config.generate.max_new_tokens)
    return _Estimator(config, data, target, target.tokenizer, given, progress).from_data()


def best_effort_stats(
    config: RunConfig, data: ResolvedData, target: Target, given: GivenSizes
) -> DataStats:
    """Like ``estimate_stats``, but a tokenizer or data that does not load is no error.

    The sizes are then assumed, and the result's ``assumptions`` say so.
    """
    if _needs_no_data(data.section, given):
        return estimate_stats(config, data, target, given)
    try:
        if _has_tokenizer(target):
            return estimate_stats(config, data, target, given)
        stats = _Estimator(config, data, target, None, given).from_data()
        problem = "No tokenizer loads, so the lengths in the data are not known."
    except UserError as error:
        stats = _Estimator(config, data, target, None, given).without_data()
        problem = f"The data gives no sizes. {' '.join(str(error).split())}"
    return replace(stats, assumptions=[problem, *stats.assumptions])


def prepare_part(
    data: ResolvedData,
    sources: Sequence[Source],
    target: Target,
    progress: Progress | None = None,
) -> Prepared:
    """Prepare some sources alone. Nothing is held out, as all data together decides that."""
    only = {
        "train": tuple(sources),
        "prompts": None,
        "synthetic_prompts": None,
        "eval": None,
        "eval_share": 0.0,
    }
    return prepare(
        data.section.model_copy(update=only),
        target.tokenizer,
        target.facts.vocab_size,
        progress,
        window_rule=data.window_rule,
        processor=target.image_processor,
    )


class _Estimator:
    """Prepares the sources that have responses, and tokenises a sample of the prompts.

    Without a ``tokenizer`` it only counts the records, and assumes their lengths.
    """

    def __init__(
        self,
        config: RunConfig,
        data: ResolvedData,
        target: Target,
        tokenizer: Any,
        given: GivenSizes,
        progress: Progress | None = None,
    ) -> None:
        self._config = config
        self._resolved_data = data
        self._data = data.section
        self._target = target
        self._tokenizer = tokenizer
        self._vocab_size = target.facts.vocab_size
        self._given = given
        self._progress = progress
        self._context = context_tokens(config, target)
        self._limit = LengthLimit.of(config, data.section, target)
        self._notes: list[str] = []
        self._sources: list[str] = []
        self._assumptions: list[str] = []
        self._used_tokens: set[int] = set()
        self._images: list[ImageStats] = []

    def from_data(self) -> DataStats:
        data = self._data
        if self._tokenizer:
            self._notes += check_template_args(self._tokenizer, data)
        prompts = {
            key: self._prompts(key) for key in self._config.prompt_files if key != SYNTHETIC_PROMPTS
        }
        train = [prompts["data.prompts"]] if data.prompts else []
        if data.sources:
            train.append(self._answered(data.sources_with_columns))
        if data.synthetic_prompts:
            train.append(self._synthetic(data.synthetic_prompts, train))
        held_out = prompts.get("data.eval")
        if data.eval and not held_out:
            held_out = self._answered([Source(path=data.eval, columns=data.columns)])
        if self._given.conversations:
            # The given number of conversations, like those of the first source, and all yet to be
            # answered.
            count = self._given.conversations
            first = train[0]
            mix = first.mix
            if mix:
                long = math.ceil(mix.long_conversations * count / first.conversations)
                mix = replace(mix, long_conversations=long)
            train = [replace(first, conversations=count, answered=False, mix=mix)]
        return self._stats(train, held_out)

    def without_data(self) -> DataStats:
        conversations = self._given.conversations or self._data.synthetic_prompts
        if not conversations:
            conversations = _ASSUMED_CONVERSATIONS
            self._assumptions.append(
                f"The data is assumed to have {conversations:,} conversations (--conversations)."
            )
        is_broad = self._data.synthetic_prompts and not self._data.has_real_data
        return self._stats(
            [self._corpus(conversations, turns=BROAD_TURNS if is_broad else 1)], None
        )

    def _stats(self, train: list[Corpus], held_out: Corpus | None) -> DataStats:
        unwritten = self._unwritten(train)
        return replace(
            expected_stats(self._data, train, held_out, self._resolved_data.window_rule),
            uses_token=self._used_tokens.__contains__,
            sources=self._sources,
            notes=list(dict.fromkeys(self._notes)),
            assumptions=list(dict.fromkeys(self._assumptions)),
            unwritten=unwritten.conversations if unwritten else 0,
            tries=tries_for(unwritten, self._data.has_real_data) if unwritten else None,
            images=ImageStats.joined(self._images),
        )

    def _unwritten(self, train: Sequence[Corpus]) -> Corpus | None:
        """The prompts among ``train`` that the target has yet to write."""
        data = self._data
        if not (data.synthetic_prompts and self._config.has_unwritten_prompts):
            return None
        corpus = train[-1]
        if not data.has_real_data:
            return corpus
        # If ``--conversations`` has set the total, the real ones make up the rest.
        return replace(corpus, conversations=min(data.synthetic_prompts, corpus.conversations))

    def _synthetic(self, count: int, real: Sequence[Corpus]) -> Corpus:
        """The corpus of the target's own prompts. Until they exist, they are like the ``real``."""
        _, responses = self._config.prompt_files[SYNTHETIC_PROMPTS]
        if responses.exists() or not self._config.has_unwritten_prompts:
            corpus = self._prompts(SYNTHETIC_PROMPTS)
        elif real:
            like = Corpus.joined(real)
            images = ImageStats.joined(self._images)
            prompt = like.prompt_tokens
            if images:
                # The target writes only text.
                prompt = max(prompt - like.images * images.mean_tokens, 1)
            # Answered data may have longer responses than the config lets the target write.
            longest = like.turns * self._config.generate.max_new_tokens
            response = min(like.response_tokens, longest)
            corpus = self._corpus(count, prompt, response, like.turns)
            corpus = replace(corpus, user_tokens=min(like.user_tokens, corpus.prompt_tokens))
        else:
            corpus = self._corpus(count, turns=BROAD_TURNS)
        return replace(corpus, synthetic=True)

    def _corpus(
        self, conversations: int, prompt: float = 0, response: float = 0, turns: float = 1
    ) -> Corpus:
        """Each length is as the user gave it, else as it was measured, else assumed."""
        given = self._given
        prompt = given.prompt_tokens or prompt
        if not prompt:
            prompt = min(_ASSUMED_PROMPT_TOKENS, self._context // 2)
            self._assumptions.append(
                f"Prompts are assumed to have {prompt} tokens (plan --prompt-tokens)."
            )
        if given.prompt_tokens and prompt > self._limit.tokens - 2:
            raise UserError(f"--prompt-tokens {prompt} {self._limit.describe_overflow()}")
        max_new_tokens = self._config.generate.max_new_tokens
        longest = max(min(turns * max_new_tokens, self._context - prompt), 1)
        response = given.response_tokens or response
        if not response:
            cut = min(max_new_tokens, longest)
            per_turn = float(lengths_around(_ASSUMED_MEDIAN_RESPONSE_TOKENS, cut).mean())
            response = min(turns * per_turn, longest)
            in_all = f", which is for all of a conversation's turns: {response:,.0f} here"
            self._assumptions.append(
                f"Responses are assumed to have {response / turns:,.0f} tokens each on average: a "
                f"median of {_ASSUMED_MEDIAN_RESPONSE_TOKENS}, cut at {cut:,.0f}. If you know "
                f"better, give plan --response-tokens{in_all if turns > 1 else ''}."
            )
        elif given.response_tokens and response > longest:
            self._assumptions.append(
                f"The config would cut responses at {longest:,.0f} tokens; raise "
                f"generate.max_new_tokens or data.context_tokens to get the {response:,} that this "
                "assumes."
            )
        return Corpus(conversations, prompt, response, max(longest, response), turns)

    def _prompts(self, key: str) -> Corpus:
        """The corpus of a config key's prompts: from its file of responses, else from a sample."""
        source, responses = self._config.prompt_files[key]
        if responses.exists():
            return self._answered([Source(path=str(responses), columns={})])
        file = PromptFile(source, self._data, key)
        self._sources.append(file.report.read_report.describe(source))
        self._notes += file.warnings()
        count = file.report.usable
        turns = file.user_turns / count
        if not self._tokenizer:
            return self._corpus(count, turns=turns)
        # A prompt that fills a segment is lost to training, even where it can be answered.
        room = min(self._context, self._data.segment_tokens)
        processor = self._target.image_processor
        requests = RequestBuilder(self._config, self._tokenizer, room, self._vocab_size, processor)
        is_new = not Checkpoints(self._config.folder).steps()
        if is_new:
            file.require_answerable(requests)
        results = [self._measure_prompt(requests, record) for record in file.sample]
        refusals = [
            f"{record.location}: {result.reason}"
            for record, result in zip(file.sample, results, strict=True)
            if isinstance(result, Refusal)
        ]
        sizes = [result for result in results if not isinstance(result, Refusal)]
        if not sizes:
            raise UserError(
                f"None of {plural(len(results), 'prompt')} of {source} can be answered:\n"
                f"  {refusals[0]}"
            )
        if is_new and self._no_room_in_row in results:
            lost = results.count(self._no_room_in_row) / len(results) * file.requests
            ending = f"By a sample, most have images, and {self._no_room_in_row.reason}."
            file.check_lost(round(lost), ending=ending)
        if refusals:
            self._notes.append(
                f"{len(refusals)} of {len(results)} sampled prompts will be skipped, "
                f"such as {refusals[0]}."
            )
        answerable = round(count * len(sizes) / len(results))
        corpus = self._corpus(answerable, fmean(tokens for tokens, _ in sizes), turns=turns)
        images = self._sampled_images(file)
        longest = 0
        if not self._given.prompt_tokens:
            longest = self._longest_prompt(file, requests, images.mean_tokens if images else 0)
        if images:
            self._images.append(images)
            corpus = replace(corpus, images=file.images / count)
        if images and longest:
            # That search takes all images for equally large.
            longest = max(longest, *(tokens for tokens, _ in sizes))
        repeats = fmean(repeats for _, repeats in sizes)
        user_tokens = min(fmean(map(self._user_tokens, file.sample)), corpus.prompt_tokens)
        return replace(corpus, repeats=repeats, user_tokens=user_tokens, longest_prompt=longest)

    def _sampled_images(self, file: PromptFile) -> ImageStats | None:
        if file.first_image is None:
            return None
        urls = [url for record in file.sample for url in images_in(record.messages)]
        processor = self._target.image_processor
        return ImageStats.sampled(file.images, urls or [file.first_image], processor)

    @property
    def _no_room_in_row(self) -> Refusal:
        return Refusal(f"a prompt leaves no room for a response in {one_row_limit(self._data)}")

    def _user_tokens(self, record: Conversation) -> int:
        turns = [message["content"] for message in record.messages if message["role"] == "user"]
        return sum(map(len, encode(self._tokenizer, turns)))

    def _longest_prompt(
        self, file: PromptFile, requests: RequestBuilder, image_tokens: float
    ) -> int:
        """One long prompt decides the target's memory, and a random sample would miss it."""
        records = (record for _, record in file.records())
        chats = (each for each in records if isinstance(each, Conversation) and each.messages)
        characters = partial(_prompt_characters, image_tokens=image_tokens)
        for record in heapq.nlargest(_LARGEST_PROMPTS, chats, key=characters):
            size = self._measure_prompt(requests, record)
            if not isinstance(size, Refusal):
                return size[0]
        return 0

    def _measure_prompt(
        self, requests: RequestBuilder, record: Conversation
    ) -> tuple[int, float] | Refusal:
        """The tokens of a record's turns without their answers, and how often training meets each.

        A ``Refusal`` says why the record's first turn cannot be answered.
        """
        chat, turn_ends = with_shortest_answers(record)
        first = requests.build(chat[: turn_ends[0]], record.tools, record.template_args)
        if isinstance(first, Refusal):
            return first
        ids = first.prompt_ids
        needs_one_row = first.images and requests.processor.facts.looks_ahead
        if needs_one_row and len(ids) >= self._data.row_tokens:
            return self._no_room_in_row
        if len(turn_ends) > 1:
            last = requests.build(chat[: turn_ends[-1]], record.tools, record.template_args)
            if isinstance(last, Request):
                ids = last.prompt_ids
        self._used_tokens.update(ids)
        if ids[: len(first.prompt_ids)] == first.prompt_ids:
            return len(ids), 1
        # The template rewrites earlier turns, so each answer is trained behind its own history.
        return len(ids), (len(turn_ends) + 1) / 2

    def _answered(self, sources: Sequence[Source]) -> Corpus:
        """The corpus of sources that have their responses."""
        if not self._tokenizer:
            return self._count_records(sources)
        prepared = prepare_part(self._resolved_data, sources, self._target, self._progress)
        self._sources += describe_sources(prepared)
        self._notes += prepared.notes
        self._used_tokens.update(filter(prepared.uses_token, range(self._vocab_size)))
        stats = prepared.stats
        response = stats.supervised_tokens / stats.conversations
        prompt = max(stats.tokens / stats.conversations - response, 1)
        # The tokens of an epoch in which each conversation occurred once.
        plain = Corpus(stats.conversations, prompt, response, response)
        once = plain.tokens(self._data.segment_tokens)
        turns = (stats.requests or stats.segments) / stats.conversations
        corpus = self._corpus(stats.conversations, prompt, response, turns)
        has_other_lengths = self._given.prompt_tokens or self._given.response_tokens
        if prepared.images:
            images = ImageStats.counted(prepared.images)
            self._images.append(images)
            corpus = replace(corpus, images=count_shown(prepared, images) / stats.conversations)
        mix = None if has_other_lengths else RowMix.counted(prepared)
        return replace(corpus, repeats=stats.train_tokens / once, answered=True, mix=mix)

    def _count_records(self, sources: Sequence[Source]) -> Corpus:
        """The corpus of sources, without a tokenizer. Each record is taken for a conversation."""
        counts = []
        for source in sources:
            data = self._data.model_copy(update={"columns": source.columns})
            records = SourceReader.of(source.path, data)
            count = sum(isinstance(record, Conversation) for record in records)
            if not count:
                raise UserError(f"No record of {source.path} can be used.")
            counts.append(count)
        repeats = fmean([source.weight for source in sources], counts)
        return replace(self._corpus(sum(counts)), repeats=repeats, answered=True)


def _needs_no_data(data: DataConfig, given: GivenSizes) -> bool:
    """Whether there is no data to read, or the user has given every size."""
    return not data.is_given or None not in vars(given).values()


def _prompt_characters(record: Conversation, image_tokens: float) -> float:
    """A quick measure of a record without its answers, by which to find the largest."""
    chat, _ = with_shortest_answers(record)
    texts = [{key: value for key, value in each.items() if key != "parts"} for each in chat]
    characters = len(json.dumps([texts, record.tools], ensure_ascii=False, default=str))
    return characters + len(images_in(chat)) * image_tokens * _CHARACTERS_PER_TOKEN


def _has_tokenizer(target: Target) -> bool:
    try:
        return target.tokenizer is not None
    except UserError:
        return False
