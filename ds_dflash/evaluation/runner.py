"""Running ``ds-dflash eval``: every drafter, prompt set, draft length and batch size.

Whatever can be checked without the target's weights is checked before they load.
"""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, redirect_stdout
from dataclasses import asdict, replace
from functools import partial
from itertools import count, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from ds_dflash.config.data import DataConfig
from ds_dflash.config.evaluation import EvalOptions
from ds_dflash.config.models import TargetConfig
from ds_dflash.data.conversations.conversation import Message
from ds_dflash.data.files.permissions import ReadAccess
from ds_dflash.data.files.sources import resolve
from ds_dflash.data.template.chat_template import check_template_args
from ds_dflash.decoding.drafting import check_draft_tokens, check_fit
from ds_dflash.decoding.sampling import Sampling
from ds_dflash.decoding.scheduler import Request
from ds_dflash.device import check_has_precision, pick_device
from ds_dflash.disk import unused_path, write_whole
from ds_dflash.errors import UserError, explained, using_setting_names
from ds_dflash.evaluation.measure import Comparison, Report, accepted_length
from ds_dflash.evaluation.prompts import Prompt, PromptReader, PromptSet
from ds_dflash.evaluation.report_upload import EvalTracker
from ds_dflash.exports.files import check_embedding_and_head, load_drafter, read_shape
from ds_dflash.generation.backend import ResponseParser
from ds_dflash.kernels.paged import NO_WINDOW
from ds_dflash.redaction import without_text
from ds_dflash.target.model import Target
from ds_dflash.terminal import Terminal
from ds_dflash.training.checkpoints.export import export
from ds_dflash.training.checkpoints.storage import MANIFEST, verify

_OUT_OF_MEMORY = (
    "The device ran out of memory. It must hold the whole target, a drafter and one conversation; "
    "try a lower --precision, --batch-size or --max-new-tokens, shorter prompts, or another "
    "--device."
)


def run_eval(
    options: EvalOptions, show: Callable[[list[Report]], None] = lambda _: None
) -> list[Report]:
    """Return a report for each combination of the options.

    ``show`` gets the reports before they go to a file or to MLflow, either of which may fail.
    """
    with using_setting_names(options.setting_names()):
        # Libraries print too, and standard output must hold only the reports.
        with redirect_stdout(sys.stderr), ExitStack() as cleanup:
            tracker = _open_tracker(options)
            try:
                evaluation = _Evaluation(options, cleanup)
                reports = _with_recommendations(list(evaluation.measure()))
            except torch.OutOfMemoryError:
                raise UserError(_OUT_OF_MEMORY) from None
        show(reports)
        if options.per_prompt is not None:
            _write_records(options.per_prompt, evaluation.per_prompt, evaluation.per_prompt_access)
        if tracker:
            with redirect_stdout(sys.stderr):
                for report in reports:
                    run_id = tracker.log(evaluation.without_users_text(report))
                    print(f"Logged as MLflow run {run_id}")
            tracker.require_artifacts()
    return reports


def _open_tracker(options: EvalOptions) -> EvalTracker | None:
    if options.mlflow is None:
        return None
    experiment = options.experiment if "experiment" in options.model_fields_set else None
    return EvalTracker(options.mlflow, experiment)


def _write_records(path: Path, records: list[dict[str, Any]], access: ReadAccess) -> None:
    if path.exists():
        free_path = unused_path(path.with_suffix(""), path.suffix)
        warning = f"warning: {path} has appeared meanwhile, so the records go to {free_path}."
        Terminal(stderr=True).say(warning)
        path = free_path
    text = "".join(f"{json.dumps(record)}\n" for record in records)
    with explained(f"--per-prompt: cannot write {path}", OSError):
        write_whole(path, text, access.file_mode(path.parent))


class _Evaluation:
    """The state of one ``ds-dflash eval``.

    Making one checks the options and reads the prompts. ``measure`` then loads the models.
    """

    def __init__(self, options: EvalOptions, cleanup: ExitStack) -> None:
        self._options = options
        self._device = pick_device(options.device)
        self._precision = options.precision or ("bf16" if self._device.type == "cuda" else "fp32")
        check_has_precision(f"{options.name('precision')} ", self._precision, self._device)
        self._sampling = Sampling(options.temperature, options.top_p, options.top_k)
        self._terminal = cleanup.enter_context(closing(Terminal(stderr=True)))
        self._drafter_folders = {name: _as_export(name, cleanup) for name in options.drafter}
        self._target = Target(
            TargetConfig(
                model=options.target,
                revision=options.revision,
                trust_remote_code=options.trust_remote_code,
            )
        )
        self._target.require_decodable()
        self._check_drafters()

        tokenizer = self._target.tokenizer
        max_prompt_tokens = self._max_prompt_tokens()
        data_options = options.model_dump(include=DataConfig.model_fields.keys() - {"prompts"})
        data = DataConfig(train=options.prompts[0], **data_options)
        self._template_notes = check_template_args(tokenizer, data)
        self._parser = ResponseParser(tokenizer, data)
        vocab_size = self._target.hf_config.get_text_config().vocab_size
        self._reader = PromptReader(data, tokenizer, vocab_size, max_prompt_tokens)
        self._prompt_sets = {
            source: self._reader.read(source, options.limit) for source in options.prompts
        }

        self.per_prompt: list[dict[str, Any]] = []
        """The records for ``--per-prompt``, which ``measure`` adds."""
        self.per_prompt_access = ReadAccess()
        """Who may read them: only those who may read the prompts."""
        if options.per_prompt is not None:
            parts = [part for source in options.prompts for part in resolve(source)]
            self.per_prompt_access = ReadAccess.of(parts, data, options.per_prompt.parent)
        for prompts in self._prompt_sets.values():
            self._terminal.say(f"Read {prompts.description}.")

    def measure(self) -> Iterator[Report]:
        """Load the target once and each drafter in turn, and yield the reports.

        There is one for each drafter, prompt set, draft length and batch size.
        """
        options = self._options
        model = self._target.load(self._device, self._precision)
        stop_notes = self._parser.stop_notes(self._target.eos_token_ids)
        for source, prompts in self._prompt_sets.items():
            answer = partial(self._answer, model)
            self._prompt_sets[source] = self._reader.write_history(prompts, answer)
        comparisons = {
            source: self._comparison(model, prompts.prompts)
            for source, prompts in self._prompt_sets.items()
        }
        # None stands for the length that a drafter was trained for.
        draft_lengths: Sequence[int | None] = options.draft_tokens or [None]
        prompt_count = sum(len(prompts.ids) for prompts in self._prompt_sets.values())
        total = len(self._drafter_folders) * len(draft_lengths) * prompt_count
        done = count(1)

        def show_progress() -> None:
            self._terminal.progress("prompt", next(done), total)

        for name, folder in self._drafter_folders.items():
            drafter = load_drafter(folder, self._device, model.dtype)
            embedding = model.get_input_embeddings().weight
            check_embedding_and_head(folder, embedding, model.get_output_embeddings().weight)
            for source, asked_tokens in product(comparisons, draft_lengths):
                prompts = self._prompt_sets[source]
                drafted = comparisons[source].decode(drafter, asked_tokens, show_progress)
                draft_tokens = check_draft_tokens(drafter.shape, asked_tokens)
                case = {"drafter": name, "source": source, "draft_tokens": draft_tokens}
                self.per_prompt += [
                    case | self._per_prompt_record(prompts, request) for request in drafted
                ]
                notes = [
                    *prompts.notes,
                    *self._template_notes,
                    *stop_notes,
                ]
                for batch_size in options.batch_size:
                    self._terminal.say(f"Timing drafts of {draft_tokens}, {batch_size} at a time.")
                    report = comparisons[source].report(drafter, drafted, batch_size)
                    settings = case | {"batch_size": batch_size} | self._shared_settings()
                    yield replace(report, notes=report.notes + notes, settings=settings)

    def without_users_text(self, report: Report) -> Report:
        """Remove the text of template arguments, and the notes that may quote the prompts."""
        prompt_notes = self._prompt_sets[report.settings["source"]].notes
        notes = [note for note in report.notes if note not in prompt_notes]
        arguments = without_text(report.settings["template_args"], "data.template_args")
        return replace(report, notes=notes, settings=report.settings | {"template_args": arguments})

    def _check_drafters(self) -> None:
        for name, folder in self._drafter_folders.items():
            shape = read_shape(folder)
            with explained(f"{self._options.name('drafter')} {name}", UserError):
                check_fit(shape, self._target.hf_config)
                for tokens in self._options.draft_tokens:
                    check_draft_tokens(shape, tokens)

    def _max_prompt_tokens(self) -> int:
        # NO_WINDOW is longer than any sequence, and stands in for a context without a limit.
        context = self._target.max_context_tokens() or NO_WINDOW
        if self._options.max_new_tokens >= context:
            raise UserError(f"--max-new-tokens must be below the target's context of {context:,}.")
        return context - self._options.max_new_tokens

    def _answer(self, model: Any, prompts: list[Prompt]) -> list[Message]:
        """Have the target answer without a drafter, so that all drafters get the same history."""
        comparison = self._comparison(model, prompts)
        messages = []
        for prompt, request in zip(prompts, comparison.plain, strict=True):
            response = self._parser.parse(request.tokens, prompt.ids, comparison.stop)
            messages.append(self._parser.trim(response, prompt.ids).message)
        return messages

    def _comparison(self, model: Any, prompts: list[Prompt]) -> Comparison:
        options = self._options
        return Comparison(
            model,
            [prompt.ids for prompt in prompts],
            options.max_new_tokens,
            self._parser.stop_ids(self._target.eos_token_ids),
            self._sampling,
            options.seed,
            categories=[prompt.category for prompt in prompts],
            engine_options={"backend": "none"} if options.no_compile else {},
        )

    def _shared_settings(self) -> dict[str, Any]:
        options = self._options
        settings = options.model_dump(include={"target", "max_new_tokens", "template_args", "seed"})
        if options.revision is not None:
            settings["revision"] = options.revision
        settings |= asdict(self._sampling)
        return settings | {"device": str(self._device), "precision": self._precision}

    def _per_prompt_record(self, prompts: PromptSet, request: Request) -> dict[str, Any]:
        tokenizer = self._target.tokenizer
        prompt = prompts.prompts[request.key]
        return {
            "location": prompt.location,
            "category": prompt.category,
            "accepted_length": accepted_length([request]) if request.rounds else None,
            "tokens": len(request.tokens),
            "rounds": len(request.rounds),
            "prompt": tokenizer.decode(prompt.ids),
            "response": tokenizer.decode(request.tokens),
        }


def _as_export(name: str, cleanup: ExitStack) -> str:
    """Return where to load a drafter from: ``name``, or for a checkpoint a temporary export."""
    if not Path(name, MANIFEST).is_file():
        return name
    verify(Path(name))
    folder = cleanup.enter_context(TemporaryDirectory())
    export(Path(name), Path(folder))
    return folder


def _with_recommendations(reports: Sequence[Report]) -> list[Report]:
    """Give reports that differ only in draft length the recommendation of the fastest of them."""

    def case(report: Report) -> tuple[Any, ...]:
        return report.settings["drafter"], report.settings["source"], report.batch_size

    best = {}
    # The fastest report of each case comes last, and so overwrites the others.
    for report in sorted(reports, key=lambda report: report.speedup):
        best[case(report)] = report.recommended_draft_tokens
    return [replace(report, recommended_draft_tokens=best[case(report)]) for report in reports]
