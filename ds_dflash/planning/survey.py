"""How large a run's data will be. What has its answers is prepared, and of the prompts a sample is tokenised."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from ds_dflash.config.arguments import NO_SIZES, GivenSizes
from ds_dflash.config.data import Source
from ds_dflash.config.schema import RunConfig
from ds_dflash.data.conversations.conversation import Conversation
from ds_dflash.data.conversations.read import SourceReader
from ds_dflash.data.conversations.report import ReadReport
from ds_dflash.data.prepare import Prepared, prepare
from ds_dflash.data.rows.template_args import check_template_args
from ds_dflash.data.rows.tokenising import Progress
from ds_dflash.errors import UserError
from ds_dflash.generation.backend import Question, Refusal
from ds_dflash.generation.dialogues import Turns, outline
from ds_dflash.generation.prompt_file import PromptFile
from ds_dflash.planning.memory import decoding_context, unanswered
from ds_dflash.target.tokenizer import load_tokenizer
from ds_dflash.terminal import plural
from ds_dflash.training.checkpoints.history import has_checkpoints
from ds_dflash.training.setup import open_rows
from ds_dflash.training.stand_in import Corpus, StandIn, spread_lengths

_USUAL_CONVERSATIONS, _USUAL_PROMPT, _MEDIAN_RESPONSE = 100_000, 150, 600


def survey(
    config: RunConfig,
    tokenizer: Any,
    vocab_size: int,
    given: GivenSizes = NO_SIZES,
    progress: Progress | None = None,
) -> Prepared:
    """The run's own rows, if all answers exist and no size is given. Else a ``StandIn``."""
    if tokenizer and config.data.is_given and given == NO_SIZES and not unanswered(config):
        return open_rows(config, tokenizer, vocab_size, progress)
    surveyor = _Surveyor(config, tokenizer, vocab_size, given, progress)
    return surveyor.without_data() if _needs_no_data(config, given) else surveyor.of_the_data()


def best_guess(config: RunConfig, vocab_size: int, given: GivenSizes) -> Prepared:
    """For an estimate, which does without a tokenizer and data, and says so."""
    tokenizer = None
    lacks = []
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
    return replace(data, basis=[*lacks, *data.basis]) if isinstance(data, StandIn) else data


def prepare_part(
    config: RunConfig,
    sources: Sequence[Source],
    tokenizer: Any,
    vocab_size: int,
    progress: Progress | None = None,
) -> Prepared:
    """Some sources alone, with nothing held out, as that is decided for all of a run's data together."""
    part = config.updated("data", train=tuple(sources), prompts=None, eval=None, eval_share=0.0)
    return prepare(part, tokenizer, vocab_size, progress)


def _needs_no_data(config: RunConfig, given: GivenSizes) -> bool:
    return not config.data.is_given or None not in vars(given).values()


class _Surveyor:
    """Without a ``tokenizer`` it counts the records, and assumes their lengths."""

    def __init__(
        self,
        config: RunConfig,
        tokenizer: Any,
        vocab_size: int,
        given: GivenSizes,
        progress: Progress | None = None,
    ) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._given = given
        self._progress = progress
        self._context = decoding_context(config)
        self._notes: list[str] = []
        self._accounts: list[tuple[str, ReadReport]] = []
        self._basis: list[str] = []
        self._used: set[int] = set()

    def of_the_data(self) -> StandIn:
        """With ``--conversations``, so many like the prompts, or else like ``data.train``, and none answered yet."""
        data, files = self._config.data, self._config.prompt_files
        self._notes += check_template_args(self._tokenizer, data) if self._tokenizer else []
        asked = {key: self._asked(source, out) for key, (source, out) in files.items()}
        corpora = [asked["data.prompts"]] if files else []
        if data.sources:
            corpora.append(self._answered(self._config.data.sources_with_columns))
        held = asked.get("data.eval")
        if data.eval and not held:
            held = self._answered([Source(path=data.eval, columns=data.columns)])
        if self._given.conversations:
            corpora = [replace(corpora[0], conversations=self._given.conversations, answered=False)]
        return self._stand_in(corpora, held)

    def without_data(self) -> StandIn:
        if not self._given.conversations:
            self._basis.append(
                f"The data is assumed to have {_USUAL_CONVERSATIONS:,} conversations (--conversations)."
            )
        return self._stand_in(
            [self._corpus(self._given.conversations or _USUAL_CONVERSATIONS)], None
        )

    def _stand_in(self, corpora: list[Corpus], held: Corpus | None) -> StandIn:
        made = StandIn.of(self._config, self._vocab_size, corpora, held, self._used)
        notes = list(dict.fromkeys(self._notes))
        return replace(
            made, notes=notes, accounts=self._accounts, basis=list(dict.fromkeys(self._basis))
        )

    def _corpus(
        self, count: int, prompt: float = 0, response: float = 0, turns: float = 1
    ) -> Corpus:
        """What is given wins over what was found, and that over an assumption."""
        limit = self._config.generate.max_new_tokens
        if not (prompt := self._given.prompt_tokens or prompt):
            prompt = min(_USUAL_PROMPT, self._context // 2)
            self._basis.append(f"Prompts are assumed to have {prompt} tokens (--prompt-tokens).")
        if (
            self._given.prompt_tokens
            and prompt > min(self._context, self._config.data.row_tokens) - 2
        ):
            raise UserError(
                "--prompt-tokens leaves no room for a response in data.row_tokens or the target's context."
            )
        most = max(min(turns * limit, self._context - prompt), 1)
        if not (response := self._given.response_tokens or response):
            response = min(
                turns * float(spread_lengths(_MEDIAN_RESPONSE, min(limit, most)).mean()), most
            )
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
            return self._answered([Source(path=str(responses), columns={})])
        file = PromptFile(source, self._config.data)
        self._accounts.append((source, file.report.account))
        self._notes += file.warnings()
        count = file.report.usable
        turns = file.user_turns / count
        if not self._tokenizer:
            return self._corpus(count, turns=turns)
        # A prompt that fills a row is lost to training, even where it can be answered.
        room = min(self._context, self._config.data.row_tokens)
        asker = Turns(self._config, self._tokenizer, room, self._vocab_size)
        if not has_checkpoints(self._config.output_dir):
            file.require_answerable(asker)
        results = [self._prompt(asker, row) for row in file.sample]
        refused = [each.reason for each in results if isinstance(each, Refusal)]
        if not (sizes := [each for each in results if not isinstance(each, Refusal)]):
            raise UserError(
                f"None of {plural(len(results), 'prompt')} of {source} can be answered:\n  {refused[0]}"
            )
        if refused:
            self._notes.append(
                f"{len(refused)} of {len(results)} sampled prompts will be skipped, as {refused[0]}."
            )
        prompt, repeats = map(fmean, zip(*sizes, strict=True))
        corpus = self._corpus(round(count * len(sizes) / len(results)), prompt, turns=turns)
        return replace(corpus, repeats=repeats)

    def _prompt(self, asker: Turns, row: Conversation) -> tuple[int, float] | Refusal:
        """The tokens of all its turns without their answers, and how often training will meet each."""
        chat, ends = outline(row)
        asked = {
            end: asker.question(chat[:end], row.tools, "", row.template_args)
            for end in {ends[0], ends[-1]}
        }
        first, last = asked[ends[0]], asked[ends[-1]]
        if isinstance(first, Refusal):
            return first
        ids = (last if isinstance(last, Question) else first).prompt_ids
        self._used.update(ids)
        # A template that rewrites earlier turns makes each answer a segment with all that came before it.
        return len(ids), 1 if ids[: len(first.prompt_ids)] == first.prompt_ids else (
            len(ends) + 1
        ) / 2

    def _answered(self, sources: Sequence[Source]) -> Corpus:
        if not self._tokenizer:
            return self._counted(sources)
        prepared = prepare_part(
            self._config, sources, self._tokenizer, self._vocab_size, self._progress
        )
        self._accounts += prepared.accounts
        self._notes += prepared.notes
        self._used.update(filter(prepared.uses_token, range(self._vocab_size)))
        stats = prepared.stats
        response = stats.supervised_tokens / stats.conversations
        prompt = max(stats.tokens / stats.conversations - response, 1)
        once = Corpus(stats.conversations, prompt, response, response).tokens(
            self._config.data.row_tokens
        )
        corpus = self._corpus(stats.conversations, prompt, response)
        return replace(corpus, repeats=stats.train_tokens / once, answered=True)

    def _counted(self, sources: Sequence[Source]) -> Corpus:
        """Each record is taken for a conversation."""
        counts = []
        for source in sources:
            data = self._config.data.model_copy(update={"columns": source.columns})
            counts.append(
                sum(isinstance(row, Conversation) for row in SourceReader.of(source.path, data))
            )
            if not counts[-1]:
                raise UserError(f"No row of {source.path} can be used.")
        repeats = fmean([source.weight for source in sources], counts)
        return replace(self._corpus(sum(counts)), repeats=repeats, answered=True)
