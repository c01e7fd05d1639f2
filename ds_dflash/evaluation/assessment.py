"""``ds-dflash eval`` from names to reports. Whatever can be checked without the target's weights is checked first."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, redirect_stdout
from dataclasses import asdict, replace
from itertools import count, product
from math import isclose
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from ds_dflash.config.data import DataConfig
from ds_dflash.config.evaluation import EvalOptions
from ds_dflash.config.models import TargetConfig
from ds_dflash.data.files.permissions import ReadAccess
from ds_dflash.data.files.sources import resolve
from ds_dflash.data.template.chat_template import check_template_args
from ds_dflash.decoding.drafting import check_draft_tokens, check_fit
from ds_dflash.decoding.sampling import Sampling
from ds_dflash.decoding.scheduler import Request
from ds_dflash.device import pick_device
from ds_dflash.disk import unused_path, write_whole
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.errors import UserError, explained
from ds_dflash.evaluation.measure import Comparison, Report, accepted_length
from ds_dflash.evaluation.prompts import read_prompt_set
from ds_dflash.evaluation.report_upload import EvalTracker
from ds_dflash.exports.files import check_embedding_and_head, load_drafter, read_shape
from ds_dflash.generation.replies import Replies
from ds_dflash.kernels.paged import NO_WINDOW
from ds_dflash.kernels.precision import DTYPES, check_has_precision
from ds_dflash.redaction import without_text
from ds_dflash.target.causal_lm import load_whole
from ds_dflash.target.outline import decodable_tokens, read_config, require_decodable, skeleton
from ds_dflash.target.stop_tokens import stop_token_ids
from ds_dflash.target.tokenizer import load_tokenizer
from ds_dflash.terminal import Terminal
from ds_dflash.training.checkpoints.export import export
from ds_dflash.training.checkpoints.storage import MANIFEST, verify


def assess(
    options: EvalOptions, show: Callable[[list[Report]], None] = lambda _: None
) -> list[Report]:
    """One report for each combination. ``show`` gets them before any file or MLflow does, which may fail."""
    # Libraries print too, and standard output must hold only the reports.
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        names = options.name("mlflow"), options.name("experiment")
        experiment = options.experiment if "experiment" in options.model_fields_set else None
        tracker = None if options.mlflow is None else EvalTracker(options.mlflow, experiment, names)
        try:
            assessment = _Assessment(options, stack)
            reports = _with_recommendations(list(assessment.reports()))
        except UserError as error:
            raise UserError(options.with_flags(str(error))) from None
        except torch.OutOfMemoryError:
            raise UserError(
                "The device ran out of memory. It must hold the whole target, a drafter and one conversation; try a"
                " lower --precision, --batch-size or --max-new-tokens, shorter prompts, or another --device."
            ) from None
    show(reports)
    if options.per_prompt is not None:
        _write_rows(options.per_prompt, assessment.rows, assessment.audience)
    if tracker:
        with redirect_stdout(sys.stderr):
            for report in reports:
                shown = assessment.for_others(report)
                print(f"Logged as MLflow run {tracker.log(shown, shown.settings)}")
        tracker.require_artifacts()
    return reports


def _write_rows(path: Path, rows: list[dict[str, Any]], audience: ReadAccess) -> None:
    if path.exists():
        taken, path = path, unused_path(path.with_suffix(""), path.suffix)
        Terminal(stderr=True).say(
            f"warning: {taken} has appeared meanwhile, so the rows go to {path}."
        )
    with explained(f"--per-prompt: cannot write {path}", OSError):
        write_whole(
            path, "".join(f"{json.dumps(row)}\n" for row in rows), audience.file_mode(path.parent)
        )


class _Assessment:
    def __init__(self, options: EvalOptions, stack: ExitStack) -> None:
        self._options, self._device = options, pick_device(options.device)
        self._precision = options.precision or ("bf16" if self._device.type == "cuda" else "fp32")
        check_has_precision(f"{options.name('precision')} ", self._precision, self._device)
        self._sampling = Sampling(options.temperature, options.top_p, options.top_k)
        self._terminal = stack.enter_context(closing(Terminal(stderr=True)))
        self._folders = {name: _as_export(name, stack) for name in options.drafter}
        self.rows: list[dict[str, Any]] = []

        target = TargetConfig(
            model=options.target,
            revision=options.revision,
            trust_remote_code=options.trust_remote_code,
        )
        require_decodable(skeleton(target, config := read_config(target)))
        for name, folder in self._folders.items():
            shape = read_shape(folder)
            with explained(f"{options.name('drafter')} {name}", UserError):
                check_fit(shape, config)
                for tokens in options.draft_tokens:
                    check_draft_tokens(shape, tokens)
        self._tokenizer, text = load_tokenizer(target), config.get_text_config()
        context = decodable_tokens(config) or NO_WINDOW
        if (longest := context - options.max_new_tokens) < 1:
            raise UserError(f"--max-new-tokens must be below the target's context of {context:,}.")
        reading = options.model_dump(include=DataConfig.model_fields.keys() - {"prompts"})
        data = DataConfig(train=options.prompts[0], **reading)
        self._notes, self._replies = (
            check_template_args(self._tokenizer, data),
            Replies(self._tokenizer, data),
        )
        limits = self._tokenizer, text.vocab_size, longest, options.limit
        self._sets = {source: read_prompt_set(source, data, *limits) for source in options.prompts}
        self.audience = ReadAccess()
        """Who may read the ``rows``."""
        if options.per_prompt is not None:
            parts = [part for source in options.prompts for part in resolve(source)]
            self.audience = ReadAccess.of(parts, data, options.per_prompt.parent)
        for found in self._sets.values():
            self._terminal.say(f"Read {found.reading}.")
        self._model = load_whole(
            target, self._device, DTYPES[self._precision], fp8=self._precision == "fp8"
        )

    def reports(self) -> Iterator[Report]:
        options, model = self._options, self._model
        lengths: Sequence[int | None] = options.draft_tokens or (None,)
        listed = stop_token_ids(model, self._tokenizer)
        on_template = [*self._notes, *self._replies.stop_notes(listed)]
        shared = (
            options.max_new_tokens,
            self._replies.stop_ids(listed),
            self._sampling,
            options.seed,
        )
        engine: dict[str, Any] = {"backend": "none"} if options.no_compile else {}
        comparisons = {
            source: Comparison(model, found.ids, *shared, found.categories, engine)
            for source, found in self._sets.items()
        }
        total = (
            len(self._folders) * len(lengths) * sum(len(found.ids) for found in self._sets.values())
        )
        done = count(1)
        for name, folder in self._folders.items():
            drafter = load_drafter(folder, self._device, model.dtype)
            check_embedding_and_head(
                folder, model.get_input_embeddings().weight, model.get_output_embeddings().weight
            )
            for (source, comparison), tokens in product(comparisons.items(), lengths):
                drafted = comparison.decode(
                    drafter, tokens, lambda: self._terminal.progress("prompt", next(done), total)
                )
                named = {
                    "drafter": name,
                    "source": source,
                    "draft_tokens": check_draft_tokens(drafter.shape, tokens),
                }
                self.rows += [named | self._row(source, request) for request in drafted]
                for batch_size in options.batch_size:
                    self._terminal.say(
                        f"Timing drafts of {named['draft_tokens']}, {batch_size} at a time."
                    )
                    report = comparison.report(drafter, drafted, batch_size)
                    notes = [
                        *report.notes,
                        *self._sets[source].notes,
                        *_scale_notes(drafter.shape, model),
                    ]
                    notes += on_template
                    yield replace(
                        report,
                        notes=notes,
                        settings=named | {"batch_size": batch_size} | self._settings(),
                    )

    def for_others(self, report: Report) -> Report:
        """Without the user's text, which notes on the prompts may quote."""
        on_prompts = self._sets[report.settings["source"]].notes
        arguments = without_text(report.settings["template_args"], "data.template_args")
        notes = [note for note in report.notes if note not in on_prompts]
        return replace(report, notes=notes, settings=report.settings | {"template_args": arguments})

    def _settings(self) -> dict[str, Any]:
        given = self._options.model_dump(
            include={"target", "max_new_tokens", "template_args", "seed"}
        )
        given |= self._options.model_dump(include={"revision"}, exclude_none=True)
        return (
            given
            | asdict(self._sampling)
            | {"device": str(self._device), "precision": self._precision}
        )

    def _row(self, source: str, request: Request) -> dict[str, Any]:
        found = self._sets[source]
        return {
            "location": found.locations[request.key],
            "category": found.categories[request.key],
            "accepted_length": accepted_length([request]) if request.rounds else None,
            "tokens": len(request.tokens),
            "rounds": len(request.rounds),
            "prompt": self._tokenizer.decode(found.ids[request.key]),
            "response": self._tokenizer.decode(request.tokens),
        }


def _as_export(name: str, stack: ExitStack) -> str:
    """A checkpoint is measured as it would be exported."""
    if not Path(name, MANIFEST).is_file():
        return name
    verify(Path(name))
    export(Path(name), Path(folder := stack.enter_context(TemporaryDirectory())))
    return folder


def _with_recommendations(reports: Sequence[Report]) -> list[Report]:
    def case(report: Report) -> tuple[Any, ...]:
        return report.settings["drafter"], report.settings["source"], report.batch_size

    best = {
        case(each): each.recommended_draft_tokens
        for each in sorted(reports, key=lambda each: each.speedup)
    }
    return [replace(report, recommended_draft_tokens=best[case(report)]) for report in reports]


def _scale_notes(shape: DrafterShape, model: Any) -> list[str]:
    scale = float(getattr(model.get_input_embeddings(), "scalar_embed_scale", 1.0))
    if isclose(shape.embedding_scale, scale, rel_tol=0.01):
        return []
    return [
        f"The drafter's input_embedding_scale of {shape.embedding_scale:.4g} was used, but the target scales its own"
        f" embeddings by {scale:.4g}, as SGLang and transformers will. If the drafter was trained with that, put it in"
        " the dflash_config of its config.json."
    ]
