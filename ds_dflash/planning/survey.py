"""How large a run's data will be. Every row is read and checked, but only a sample is tokenised."""

import random
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from ds_dflash.config.arguments import NO_SIZES, UNNAMED, GivenSizes
from ds_dflash.config.data import Source
from ds_dflash.config.schema import RunConfig
from ds_dflash.data.conversations.account import Account
from ds_dflash.data.conversations.conversation import BadRow, Conversation, Message
from ds_dflash.data.conversations.read import SourceReader
from ds_dflash.data.rows.segments import Segmenter, Tokenised
from ds_dflash.data.rows.source_report import SourceReport
from ds_dflash.data.rows.template_args import check_template_args
from ds_dflash.errors import UserError
from ds_dflash.generation.backend import Question, Refusal
from ds_dflash.generation.dialogues import Turns
from ds_dflash.generation.prompt_file import PromptFile
from ds_dflash.planning.memory import decoding_context
from ds_dflash.reporting.text import plural
from ds_dflash.target.tokenizer import load_tokenizer
from ds_dflash.training.stand_in import Corpus, StandIn, spread_lengths

_SAMPLE = 256
_USUAL_CONVERSATIONS, _USUAL_PROMPT, _MEDIAN_RESPONSE = 100_000, 150, 600
_ANSWER: Message = {"role": "assistant", "content": "."}


def survey(config: RunConfig, tokenizer: Any, vocab_size: int, given: GivenSizes = NO_SIZES) -> StandIn:
    """The data is not read if every size is given."""
    surveyor = _Surveyor(config, tokenizer, vocab_size, given)
    return surveyor.without_data() if _needs_no_data(config, given) else surveyor.of_the_data()


def best_guess(config: RunConfig, vocab_size: int, given: GivenSizes) -> StandIn:
    """For an estimate, which does without a tokenizer and data, and says so."""
    tokenizer, lacks = None, []
    if not _needs_no_data(config, given):
        try:
            tokenizer = load_tokenizer(config.target)
        except UserError:
            lacks.append("No tokenizer loads, so the lengths in the data are not known.")
    try:
        data = survey(config, tokenizer, vocab_size, given)
    except UserError as error:
        lacks = [f"The data gives no sizes. {' '.join(str(error).split())}"]
        data = _Surveyor(config, None, vocab_size, given).without_data()
    return replace(data, basis=[*lacks, *data.basis])


def _needs_no_data(config: RunConfig, given: GivenSizes) -> bool:
    return config.data.prompts == UNNAMED or None not in vars(given).values()


class _Surveyor:
    """Writes nothing. Without a ``tokenizer`` it counts the rows, and assumes their lengths."""

    def __init__(self, config: RunConfig, tokenizer: Any, vocab_size: int, given: GivenSizes) -> None:
        self._config, self._tokenizer, self._vocab_size, self._given = config, tokenizer, vocab_size, given
        self._context = decoding_context(config)
        self._notes: list[str] = []
        self._accounts: list[tuple[str, Account]] = []
        self._basis: list[str] = []
        self._used: set[int] = set()

    def of_the_data(self) -> StandIn:
        """With ``--conversations``, so many like those of the first source, and none answered yet."""
        data, files = self._config.data, self._config.prompt_files
        self._notes += check_template_args(self._tokenizer, data) if self._tokenizer else []
        asked = {key: self._asked(source, out) for key, (source, out) in files.items()}
        corpora = [asked["data.prompts"]] if files else []
        corpora += [self._answered(source) for source in data.sources]
        held = asked.get("data.eval") or (self._answered(Source(path=data.eval)) if data.eval else None)
        if self._given.conversations:
            corpora = [replace(corpora[0], conversations=self._given.conversations, answered=False)]
        return self._stand_in(corpora, held)

    def without_data(self) -> StandIn:
        if not self._given.conversations:
            self._basis.append(f"The data is assumed to have {_USUAL_CONVERSATIONS:,} conversations (--conversations).")
        return self._stand_in([self._corpus(self._given.conversations or _USUAL_CONVERSATIONS)], None)

    def _stand_in(self, corpora: list[Corpus], held: Corpus | None) -> StandIn:
        made = StandIn.of(self._config, self._vocab_size, corpora, held, self._used)
        return replace(made, notes=self._notes, accounts=self._accounts, basis=list(dict.fromkeys(self._basis)))

    def _corpus(self, count: int, prompt: float = 0, response: float = 0, turns: float = 1) -> Corpus:
        """What is given wins over what was found, and that over an assumption."""
        limit = self._config.generate.max_new_tokens
        if not (prompt := self._given.prompt_tokens or prompt):
            prompt = min(_USUAL_PROMPT, self._context // 2)
            self._basis.append(f"Prompts are assumed to have {prompt} tokens (--prompt-tokens).")
        if self._given.prompt_tokens and prompt > min(self._context, self._config.data.row_tokens) - 2:
            raise UserError("--prompt-tokens leaves no room for a response in data.row_tokens or the target's context.")
        most = max(min(turns * limit, self._context - prompt), 1)
        if not (response := self._given.response_tokens or response):
            response = min(turns * float(spread_lengths(_MEDIAN_RESPONSE, min(limit, most)).mean()), most)
            self._basis.append(
                f"Responses are assumed to have {response / turns:,.0f} tokens on average: a median of "
                f"{_MEDIAN_RESPONSE}, cut at {min(limit, most):,.0f}. If you know better, give plan --response-tokens."
            )
        elif self._given.response_tokens and response > most:
            self._basis.append(
                f"The config would cut responses at {most:,.0f} tokens; raise generate.max_new_tokens or "
                f"data.row_tokens to get the {response:,} that this assumes."
            )
        return Corpus(count, prompt, response, max(most, response), turns)

    def _asked(self, source: str, responses: Path) -> Corpus:
        if responses.exists():
            return self._answered(Source(path=str(responses), columns={}))
        file, sample, count, turns = PromptFile(source, self._config.data), _Reservoir(), 0, 0
        self._tell(file.report)
        for _, row in file.rows():
            if isinstance(row, Conversation) and (asked := sum(each["role"] == "user" for each in row.messages)):
                count, turns = count + 1, turns + asked
                sample.offer(row)
        if not count:
            raise UserError(f"No row of {source} has a user turn to answer.")
        if not self._tokenizer:
            return self._corpus(count, turns=turns / count)
        asker = Turns(self._config, self._tokenizer, self._context, self._vocab_size)
        results = [self._prompt(asker, row) for row in sample.rows]
        refused = [each.reason for each in results if isinstance(each, Refusal)]
        if not (sizes := [each for each in results if not isinstance(each, Refusal)]):
            raise UserError(f"None of {plural(len(results), 'prompt')} of {source} can be answered:\n  {refused[0]}")
        if refused:
            self._notes.append(f"{len(refused)} of {len(results)} sampled prompts will be skipped, as {refused[0]}.")
        prompt, repeats = map(fmean, zip(*sizes, strict=True))
        corpus = self._corpus(round(count * len(sizes) / len(results)), prompt, turns=turns / count)
        return replace(corpus, repeats=repeats)

    def _prompt(self, asker: Turns, row: Conversation) -> tuple[int, float] | Refusal:
        """The tokens of all its turns without their answers, and how often training will meet each."""
        chat: list[Message] = []
        for message in (message for message in row.messages if message["role"] in ("system", "user")):
            chat += [message, _ANSWER] if message["role"] == "user" else [message]
        ends = [index for index, message in enumerate(chat) if message is _ANSWER]
        asked = {end: asker.question(chat[:end], row.tools, "", row.template_args) for end in {ends[0], ends[-1]}}
        first, last = asked[ends[0]], asked[ends[-1]]
        if isinstance(first, Refusal):
            return first
        ids = (last if isinstance(last, Question) else first).prompt_ids
        self._used.update(ids)
        # A template that rewrites earlier turns makes each answer a segment with all that came before it.
        return len(ids), 1 if ids[: len(first.prompt_ids)] == first.prompt_ids else (len(ends) + 1) / 2

    def _answered(self, source: Source) -> Corpus:
        data = self._config.data.model_copy(update={"columns": self._config.data.columns_of(source)})
        reader, sample = SourceReader.of(source.path, data), _Reservoir()
        report = SourceReport.of(source.path, reader)
        for row in reader:
            if isinstance(row, BadRow):
                report.count(row)
            else:
                report.usable += 1
                sample.offer(row)
        report.check()
        self._tell(report)
        if not self._tokenizer:
            return replace(self._corpus(report.usable), repeats=source.weight, answered=True)
        segmenter = Segmenter(self._tokenizer, data, self._vocab_size)
        usable = [each for each in segmenter.tokenise(sample.rows) if isinstance(each, Tokenised) and each.segments]
        share = len(usable) / len(sample.rows)
        if not usable or 1 - share * report.usable / (report.usable + report.bad) > data.max_bad_share / 2:
            # A sample cannot tell on which side of the limit the source is.
            again = SourceReader.of(source.path, data)
            whole = SourceReport.of(source.path, again)
            usable, share = _tokenise_all(segmenter, again, whole), whole.usable / report.usable
        segments = [segment for each in usable for segment in each.segments]
        self._used.update(token for segment in segments for token in segment.tokens)
        response = sum(segment.supervised.count(1) for segment in segments) / len(usable)
        prompt = max(sum(len(segment.tokens) for segment in segments) / len(usable) - response, 1)
        corpus = self._corpus(max(round(report.usable * share), 1), prompt, response)
        return replace(corpus, repeats=source.weight, answered=True)

    def _tell(self, report: SourceReport) -> None:
        self._accounts.append((report.source, report.account))
        self._notes += report.warnings()


class _Reservoir:
    """An even sample of all that is offered."""

    def __init__(self) -> None:
        self.rows: list[Any] = []
        self._offered, self._rng = 0, random.Random(0)

    def offer(self, row: Any) -> None:
        self._offered += 1
        if self._offered <= _SAMPLE:
            self.rows.append(row)
        elif (place := self._rng.randrange(self._offered)) < _SAMPLE:
            self.rows[place] = row


def _tokenise_all(segmenter: Segmenter, rows: Iterable[Conversation | BadRow], report: SourceReport) -> list[Tokenised]:
    """Refuses the source if preparing it would. Returns a sample of the usable rows."""
    sample = _Reservoir()
    with closing((0, row) for row in segmenter.tokenise(rows)) as results:
        for _, row in results:
            report.count(row)
            if isinstance(row, Tokenised) and row.segments:
                sample.offer(row)
    report.check()
    return sample.rows
