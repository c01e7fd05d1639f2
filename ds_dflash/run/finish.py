"""What the lead does after training: export, measure the exports, and report the results."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ds_dflash.data.rows.held_out import EvalSplit, HeldOut
from ds_dflash.decoding.sampling import Sampling
from ds_dflash.distributed.verdict import Outcome
from ds_dflash.errors import UserError
from ds_dflash.evaluation.report import Report
from ds_dflash.evaluation.report_upload import acceptance_plot, report_metrics
from ds_dflash.exports.advice import Advice, ServingFigures, describe_drafts, with_interval
from ds_dflash.exports.by_depth import PLOT, DepthFigures, describe_range, describe_reach
from ds_dflash.exports.files import CARD
from ds_dflash.run.phase_timer import PhaseTimer
from ds_dflash.run.proof import Proof
from ds_dflash.run.rank import Rank
from ds_dflash.run.resolve import Run
from ds_dflash.run_folder import PLOT_SOFTWARE, RunFolder
from ds_dflash.terminal import Terminal, labelled, plural
from ds_dflash.tracking.tracker import Tracker
from ds_dflash.training.checkpoints.export import export, how_to_serve
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.checkpoints.storage import read_manifest, verify

_BEST_MARK = "/best"
"""Appended to the run's ID in the job's own export of the best step.

That tells it from an export that the user has put in the same folder.
"""


def finish(run: Run, step: int, rank: Rank, timer: PhaseTimer) -> Outcome:
    """The job's outcome after ``step``. If that is the last step, export and measure it first."""
    folder = run.config.folder
    checkpoint = Checkpoints(folder).path(step)
    steps = run.resolved.train.max_steps
    if step < steps:
        saved = f", saved in {folder.place_of(checkpoint)}" if step else ""
        message = f"Stopped after step {step} of {steps}{saved}. The same command resumes."
        return Outcome("stopped", message)

    manifest = read_manifest(checkpoint)
    proof = Proof(run, manifest.run_id, rank.device)
    exports = _Exports(folder, step, run.dataset.held_out, proof.reports, rank.terminal)

    def write_exports() -> None:
        timer.enter("export")
        rank.state.working("exporting the drafter")
        exports.write()

    # The drafter is on the disk before the proof starts, and gets its figures afterwards.
    write_exports()
    if run.config.proof_prompts and exports.unmeasured():
        timer.enter("proof")
        rank.state.working("measuring the drafter", "failure.startup_timeout_s")
        rank.release()
        try:
            proof.measure(exports.unmeasured(), rank.state, rank.terminal)
        except UserError as error:
            # The drafter has been exported, so the job has not failed.
            exports.proof_problem = str(error)
        write_exports()

    warm_start_length = manifest.better_warm_start()
    if warm_start_length:
        rank.terminal.warn(
            f"drafter.init_from was better, at {warm_start_length:.3f}. "
            "Keep using it, or train again with a lower train.lr or more steps."
        )
    exports.track(rank.tracking.open(), _time_metrics(timer))
    summary = labelled(exports.lines() + timer.lines())
    message = f"{summary}\nThe drafter {how_to_serve(manifest, *exports.to_serve())}"
    results = exports.results() | {"gpu_hours": timer.gpu_hours()}
    return Outcome("finished", message, results=results)


class _Exports:
    """The job's two exports: the drafter of the last step, and that of the best step.

    The best step has the highest accepted length on held-out data. ``reports`` are the proof's, by
    step, and the proof adds to them as it goes.
    """

    def __init__(
        self,
        folder: RunFolder,
        last_step: int,
        held_out: HeldOut,
        reports: dict[int, Report],
        terminal: Terminal,
    ) -> None:
        self.proof_problem: str | None = None
        self._folder = folder
        self._last_step = last_step
        self._reports = reports
        self._terminal = terminal
        self._checkpoints = Checkpoints(folder)
        best = self._checkpoints.best()
        # An earlier launch may have evaluated it on other conversations than this one would.
        scored_alike = (
            best is not None
            and self._checkpoints.evaluated_share(best) == held_out.validation_share
        )
        # ``divided`` means that the proof has conversations of its own, which had no part in
        # choosing the best step.
        self._can_measure_best = scored_alike and held_out.divided
        # ``SEEN`` marks held-out segments whose prompt is trained on too.
        may_be_scored_on_training_data = held_out.has(EvalSplit.SEEN) and not scored_alike
        self._best_step = None if may_be_scored_on_training_data else best

    def unmeasured(self) -> dict[int, Path]:
        """The exports that the proof has no report on, by step."""
        exports = {self._last_step: self._folder.drafter}
        if self._best_step is not None and self._can_measure_best:
            exports.setdefault(self._best_step, self._folder.best)
        return {step: path for step, path in exports.items() if step not in self._reports}

    def write(self) -> None:
        """Export both. Their model cards get what the proof has measured so far."""
        self._export(self._last_step, self._folder.drafter, "")
        if self._best_step is None:
            return
        try:
            # Raises if the checkpoint is damaged.
            verify(self._checkpoints.path(self._best_step))
            self._export(self._best_step, self._folder.best, _BEST_MARK)
        except UserError as error:
            self._terminal.warn(f"the best step, {self._best_step}, is not exported. {error}")
            self._best_step = None

    def track(self, tracker: Tracker, time_metrics: dict[str, float]) -> None:
        """Send MLflow the final metrics, the proof's report and plot, and the model card."""
        folder = self._folder
        metrics = dict(time_metrics)
        if self._best_step is not None:
            metrics["eval/best_step"] = self._best_step
        report = self._reports.get(self._last_step)
        if report:
            metrics |= {f"proof/{key}": value for key, value in report_metrics(report).items()}
            for figures in report.serving:
                metrics[f"proof/speedup_at_{figures['batch_size']}"] = figures["speedup"]
            acceptance_plot(report).savefig(folder.proof_plot, metadata={"Software": PLOT_SOFTWARE})
            tracker.attach(folder.proof_plot, "acceptance_by_slot.png")
            tracker.attach(folder.proof, folder.proof.name)
            if len(report.by_depth) > 1:
                tracker.attach(folder.drafter / PLOT, PLOT)
        tracker.log(self._last_step, metrics, again=True)
        tracker.attach(folder.drafter / CARD, "model_card.md")

    def lines(self) -> list[tuple[str, str]]:
        """The results for the terminal, as pairs of a label and a text."""
        lines = []
        report = self._reports.get(self._last_step)
        if report:
            lines += [("note", note) for note in report.notes]
            lines.append(("proof", _describe(report)))
            lines += [("depth", text) for text in _describe_depths(report.by_depth)]
            lines += [("speed-up", _describe_serving(figures)) for figures in report.serving]
        if self.proof_problem:
            lines.append(("warning", f"The proof is not complete. {self.proof_problem}"))
        if self._best_step is not None:
            lines.append(("best", self._describe_best(self._best_step)))
        if self._best_step != self._last_step:
            lines += [("best", _describe_serving(each)) for each in self._serving(self._best_step)]
        return lines

    def to_serve(self) -> tuple[Path, dict[str, Any] | None]:
        """The last step's export and its report, or the best step's if only that one pays."""
        last = self._serving(self._last_step)
        best = self._serving(self._best_step)
        if last and best and Advice.of(best).pays and not Advice.of(last).pays:
            return self._folder.best, self._measured(self._best_step)
        return self._folder.drafter, self._measured(self._last_step)

    def results(self) -> dict[str, Any]:
        """Fields of ``fit``'s result."""
        results: dict[str, Any] = {}
        if self._best_step is not None:
            results["best_step"] = self._best_step
        report = self._reports.get(self._last_step)
        if report:
            results["decoded_accepted_length"] = report.accepted_length
            results["speedup"] = report.speedup
        return results

    def _measured(self, step: int | None) -> dict[str, Any] | None:
        return vars(self._reports[step]) if step in self._reports else None

    def _serving(self, step: int | None) -> list[ServingFigures]:
        return self._reports[step].serving if step in self._reports else []

    def _describe_best(self, step: int) -> str:
        score = self._checkpoints.score(step, self._checkpoints.best_metric())
        place = self._folder.place_of(self._folder.best)
        text = f"step {step}, accepted length {score:.2f} as logged, is in {place}"
        if step == self._last_step:
            return text
        if step in self._reports:
            return f"{text}; {_describe(self._reports[step])}"
        if self._reports and not self._can_measure_best:
            reason = "all held-out conversations had a part in choosing it"
            return f"{text}; it is not decoded, as {reason}"
        return text

    def _export(self, step: int, path: Path, mark: str) -> None:
        export(self._checkpoints.path(step), path, self._terminal.say, self._measured(step), mark)


def _time_metrics(timer: PhaseTimer) -> dict[str, float]:
    metrics = {f"time/{phase}_s": seconds for phase, seconds in timer.seconds().items()}
    gpu_hours = timer.gpu_hours()
    if gpu_hours:
        metrics |= {f"gpu_hours/{phase}": hours for phase, hours in gpu_hours.items()}
        metrics["gpu_hours/total"] = sum(gpu_hours.values())
    return metrics


def _describe(report: Report) -> str:
    settings = report.settings
    sampling = Sampling(settings["temperature"], settings["top_p"], settings["top_k"])
    length = with_interval(report.accepted_length, report.accepted_length_interval)
    text = (
        f"accepted length {length} with drafts of {report.draft_tokens}, {sampling.describe()}, "
        f"on {plural(report.prompts, 'held-out prompt')}"
    )
    if report.greedy_accepted_length:
        text += f"; {report.greedy_accepted_length:.2f} when greedy"
    return text


def _describe_depths(by_depth: Sequence[DepthFigures]) -> list[str]:
    if not by_depth:
        return []
    ranges = [
        f"{with_interval(figures['accepted_length'], figures['accepted_length_interval'])} at "
        f"{describe_range(figures)} tokens, in {plural(figures['requests'], 'request')}"
        for figures in by_depth
    ]
    return [*(ranges if len(ranges) > 1 else []), describe_reach(by_depth)]


def _describe_serving(figures: ServingFigures) -> str:
    speedup = with_interval(figures["speedup"], figures["speedup_interval"], "x")
    drafts = describe_drafts(figures["draft_tokens"], figures["proposed_tokens"])
    text = (
        f"{speedup} for {figures['batch_size']} at a time with {drafts}, "
        f"{figures['tokens_per_s']:,.1f} against {figures['plain_tokens_per_s']:,.1f} tokens/s"
    )
    return text if figures["recommended_draft_tokens"] else f"{text}: no drafter is advised"
