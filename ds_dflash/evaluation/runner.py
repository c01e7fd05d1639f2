"""Running ``ds-dflash eval``: every drafter, prompt set, draft length and batch size.

Whatever can be checked without the target's weights is checked before they load.
"""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ds_dflash.config.evaluation import BelowThreshold, EvalOptions
from ds_dflash.config.load import IGNORE_TRAIN, load_config
from ds_dflash.data.files.permissions import ReadAccess
from ds_dflash.decoding.scheduler import Request
from ds_dflash.device import check_has_precision, pick_device
from ds_dflash.disk import unused_path, write_whole
from ds_dflash.errors import UserError, explained, using_setting_names
from ds_dflash.evaluation.comparison import Comparison, accepted_length
from ds_dflash.evaluation.drafters import GivenDrafter, with_trained_image_args
from ds_dflash.evaluation.intervals import Samples
from ds_dflash.evaluation.report_upload import EvalTracker
from ds_dflash.evaluation.server.report import ServerReport
from ds_dflash.evaluation.server.runner import ServerEvaluation
from ds_dflash.evaluation.tuning import Tuner
from ds_dflash.evaluation.verdicts import EvalReport, Pairing, command_shortfalls, compare
from ds_dflash.evaluation.workload import SamplingSummary, Workload, target_of
from ds_dflash.exports.advice import Advice, evidence_caveats
from ds_dflash.images.table import readable
from ds_dflash.redaction import without_text
from ds_dflash.storage.stored_run import refresh
from ds_dflash.terminal import Terminal, plural

_OUT_OF_MEMORY = (
    "The device ran out of memory. It must hold the whole target, a drafter and one conversation; "
    "try a lower --precision, --batch-size or --max-new-tokens, shorter prompts, or another "
    "--device."
)


def run_eval(
    options: EvalOptions, show: Callable[[list[Any]], None] = lambda _: None
) -> list[EvalReport] | list[ServerReport]:
    """Return a report for each combination of the options.

    ``show`` gets the reports before they go to a file or to MLflow, either of which may fail. Only
    after all that does a missed threshold raise ``BelowThreshold``.
    """
    reports: list[EvalReport] | list[ServerReport]
    with using_setting_names(options.setting_names()):
        # Libraries print too, and standard output must hold only the reports.
        with redirect_stdout(sys.stderr), ExitStack() as cleanup:
            tracker = _open_tracker(options)
            if options.config is not None:
                refresh(load_config(options.config, [IGNORE_TRAIN]).folder)
            if options.endpoint:
                servers = ServerEvaluation(options, cleanup)
                reports = servers.measure(options.endpoint, options.baseline_endpoint)
                to_log: Sequence[Any] = list(map(servers.without_users_text, reports))
            else:
                try:
                    evaluation = _Evaluation(options, cleanup)
                    reports = list(evaluation.measure())
                except torch.OutOfMemoryError:
                    raise UserError(_OUT_OF_MEMORY) from None
                to_log = list(map(evaluation.without_users_text, reports))
        show(reports)
        if options.per_prompt is not None:
            _write_records(options.per_prompt, evaluation.per_prompt, evaluation.per_prompt_access)
        if tracker:
            with redirect_stdout(sys.stderr):
                for report in to_log:
                    print(f"Logged as MLflow run {tracker.log(report)}")
            tracker.require_artifacts()
    missed = dict.fromkeys(line for report in reports for line in report.shortfalls)
    if missed:
        raise BelowThreshold("\n".join(missed), reports)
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
        self._device = pick_device(options.device)
        self._precision = options.precision or ("bf16" if self._device.type == "cuda" else "fp32")
        check_has_precision(f"{options.name('precision')} ", self._precision, self._device)
        self._terminal = cleanup.enter_context(closing(Terminal(stderr=True)))
        target = target_of(options)
        target.require_decodable()
        self._drafters = [GivenDrafter(name, options, target, cleanup) for name in options.drafter]
        self._options, target = with_trained_image_args(options, target, self._drafters)
        self._workload = Workload(self._options, target)
        self._first_samples: dict[tuple[str, int], Samples] = {}
        """The first drafter's, by source and by the place of the draft length among its own."""

        self.per_prompt: list[dict[str, Any]] = []
        """The records for ``--per-prompt``, which ``measure`` adds."""
        self.per_prompt_access = self._workload.per_prompt_access()
        again = ", and again at each --depth" if options.depth else ""
        for prompt_set in self._workload.prompt_sets.values():
            conversations = {prompt.conversation for prompt in prompt_set.prompts}
            self._terminal.say(
                f"Read {prompt_set.description}. Measuring "
                f"{plural(len(prompt_set.prompts), 'request')} of "
                f"{plural(len(conversations), 'conversation')}{again}."
            )

    def measure(self) -> Iterator[EvalReport]:
        """Load the target once and each drafter in turn, and yield the reports.

        There is one for each drafter, prompt set, draft length and batch size.
        """
        workload = self._workload
        model = workload.target.load(self._device, self._precision)
        workload.write_history(model)
        comparisons = {
            source: workload.comparison(model, prompt_set.prompts)
            for source, prompt_set in workload.prompt_sets.items()
        }
        for comparison in comparisons.values():
            comparison.progress = self._terminal.progress
        for given in self._drafters:
            drafter = given.load(model)
            for source, comparison in comparisons.items():
                longest = max(given.draft_lengths)
                tuner = Tuner(comparison, drafter, self._options.draft_sampling, longest)
                yield from self._reports(given, source, comparison, tuner)

    def without_users_text(self, report: EvalReport) -> EvalReport:
        """Remove the text of template arguments, and the notes that may quote the prompts."""
        prompt_notes = self._workload.prompt_sets[report.settings["source"]].notes
        notes = [note for note in report.notes if note not in prompt_notes]
        arguments = without_text(report.settings["template_args"], "data.template_args")
        return replace(report, notes=notes, settings=report.settings | {"template_args": arguments})

    def _reports(
        self, given: GivenDrafter, source: str, comparison: Comparison, tuner: Tuner
    ) -> Iterator[EvalReport]:
        """Yield the reports of one drafter on one prompt set."""
        options = self._options
        prompt_set = self._workload.prompt_sets[source]
        sampling = self._workload.sampling_summary(prompt_set.prompts)
        self._terminal.say(f"Measuring {given.name} on {source}.")
        serving = tuner.serving(given.draft_lengths, options.batch_size)
        served = {figures["batch_size"]: figures for figures in serving}
        obstacle = given.why_not_servable()
        notes = [
            *given.other_weights_notes(),
            *prompt_set.notes,
            *sampling.notes,
            *self._workload.notes(),
            *([obstacle] if obstacle else []),
            *evidence_caveats(serving),
        ]
        command = given.serve_command(Advice.of(serving), options.image_args)

        for place, draft_tokens in enumerate(given.draft_lengths):
            drafted = tuner.responses(draft_tokens)
            case = {"drafter": given.name, "source": source, "draft_tokens": draft_tokens}
            self.per_prompt += [case | self._per_prompt_record(source, each) for each in drafted]
            pairing = self._pairing((source, place), comparison.samples(drafted))
            for batch_size in options.batch_size:
                report = tuner.report(draft_tokens, batch_size)
                figures = served[batch_size]
                missed = command_shortfalls(options, f"{given.name} on {source}", figures)
                yield replace(
                    EvalReport(**vars(report)),
                    notes=report.notes + notes,
                    recommended_draft_tokens=figures["recommended_draft_tokens"],
                    serving=serving,
                    settings=case | {"batch_size": batch_size} | self._settings(sampling),
                    versus_first=pairing,
                    serve_command=command,
                    shortfalls=missed,
                )

    def _pairing(self, key: tuple[str, int], samples: Samples) -> Pairing | None:
        if key in self._first_samples:
            return compare(samples, self._first_samples[key], self._drafters[0].name)
        self._first_samples[key] = samples
        return None

    def _settings(self, sampling: SamplingSummary) -> dict[str, Any]:
        options = self._options
        settings = options.model_dump(include={"target", "max_new_tokens", "template_args", "seed"})
        if options.revision is not None:
            settings["revision"] = options.revision
        if options.depth:
            settings["depth"] = options.depth
        settings |= sampling.settings()
        return settings | {"device": str(self._device), "precision": self._precision}

    def _per_prompt_record(self, source: str, request: Request) -> dict[str, Any]:
        tokenizer = self._workload.target.tokenizer
        prompt = self._workload.prompt_sets[source].prompts[request.key]
        return {
            "location": prompt.location,
            "conversation": prompt.conversation,
            "category": prompt.category,
            "sampling": self._workload.sampling_of(prompt).describe(),
            "accepted_length": accepted_length([request]) if request.rounds else None,
            "tokens": len(request.tokens),
            "rounds": len(request.rounds),
            "prompt": readable(tokenizer, prompt.ids),
            "response": tokenizer.decode(request.tokens),
        }
