"""What the lead does after training: export, prove, and say what the job has made and what it cost."""

from pathlib import Path
from typing import Any

from ds_dflash.data.rows.held_out import Use
from ds_dflash.distributed.rank import Rank
from ds_dflash.distributed.verdict import Outcome
from ds_dflash.errors import UserError
from ds_dflash.evaluation.measure import Report
from ds_dflash.evaluation.report_upload import acceptance_plot, report_metrics
from ds_dflash.exports.served_files import CARD
from ds_dflash.run.bill import Bill
from ds_dflash.run.output_folder import PLOT
from ds_dflash.run.proof import Proof
from ds_dflash.terminal import labelled, plural
from ds_dflash.training.checkpoints.history import BEST, Checkpoints
from ds_dflash.training.checkpoints.proof_record import PROOF, card_figures
from ds_dflash.training.checkpoints.storage import INHERITED_LENGTH, read_manifest, verify
from ds_dflash.training.checkpoints.to_drafter import export, how_to_serve
from ds_dflash.training.setup import Setup

_BEST_MARK = "/best"
"""Tells the job's export in that folder from one that the user has put there."""


def conclude(setup: Setup, step: int, rank: Rank, bill: Bill) -> Outcome:
    checkpoints = Checkpoints(setup.config.output_dir)
    if step < setup.steps:
        saved = f", saved in {checkpoints.path(step)}" if step else ""
        return Outcome(
            "stopped",
            f"Stopped after step {step} of {setup.steps}{saved}. The same command resumes.",
        )
    manifest, ending = read_manifest(checkpoints.path(step)), _Ending(setup, step, rank)
    bill.enter("export")
    ending.export()
    if setup.config.proof_prompts and ending.unmeasured():
        bill.enter("proof")
        ending.prove()
        bill.enter("export")
        ending.export()
    if manifest.metrics.get(BEST, 0) < (inherited := manifest.metrics.get(INHERITED_LENGTH, 0)):
        rank.terminal.say(
            f"warning: drafter.init_from was better, at {inherited:.3f}. "
            "Keep using it, or train again with a lower train.lr or more steps."
        )
    ending.track(bill)
    message = f"{labelled(ending.lines() + bill.lines())}\nThe drafter {how_to_serve(manifest, ending.last)}"
    return Outcome("finished", message, figures=ending.figures() | {"gpu_hours": bill.gpu_hours()})


class _Ending:
    def __init__(self, setup: Setup, step: int, rank: Rank) -> None:
        self._folder, self._step, self._rank = setup.config.output_dir, step, rank
        self.last, self._best = self._folder / "drafter", self._folder / "best"
        self._checkpoints = Checkpoints(self._folder)
        self._best_step = best = self._checkpoints.best()
        held_out = setup.held_out
        # An earlier launch may have evaluated it on other conversations than this one would.
        scored_alike = (
            best is not None
            and self._checkpoints.evaluated_share(best) == held_out.validation_share
        )
        self._proves_best = scored_alike and held_out.divided
        if held_out.has(Use.NONE) and not scored_alike:
            self._best_step = None
        self._proof = Proof(setup, rank, read_manifest(self._checkpoints.path(step)).run_id)
        self._unproven: str | None = None

    def unmeasured(self) -> dict[int, Path]:
        """The exports that the proof has no report on, by step."""
        exports = {self._step: self.last}
        if self._best_step is not None and self._proves_best:
            exports.setdefault(self._best_step, self._best)
        return {step: folder for step, folder in exports.items() if step not in self._proof.reports}

    def export(self) -> None:
        """The cards get what the proof has found so far."""
        self._rank.working("exporting the drafter")
        self._export(self._step, self.last, "")
        try:
            if self._best_step is not None:
                verify(self._checkpoints.path(self._best_step))
                self._export(self._best_step, self._best, _BEST_MARK)
        except UserError as error:
            self._rank.terminal.say(
                f"warning: the best step, {self._best_step}, is not exported. {error}"
            )
            self._best_step = None

    def prove(self) -> None:
        """The drafter is whole by now, so the job does not fail if it cannot be measured."""
        self._rank.can_save = False
        try:
            self._proof.measure(self.unmeasured())
        except UserError as error:
            self._unproven = str(error)

    def track(self, bill: Bill) -> None:
        tracker = self._rank.tracker
        assert tracker is not None
        metrics = {f"time/{phase}_s": seconds for phase, seconds in bill.seconds().items()}
        if hours := bill.gpu_hours():
            metrics |= {f"gpu_hours/{phase}": spent for phase, spent in hours.items()}
            metrics["gpu_hours/total"] = sum(hours.values())
        if self._best_step is not None:
            metrics["eval/best_step"] = self._best_step
        if report := self._proof.reports.get(self._step):
            metrics |= {f"proof/{key}": value for key, value in report_metrics(report).items()}
            acceptance_plot(report).savefig(self._folder / PLOT, metadata={"Software": "ds_dflash"})
            tracker.attach(self._folder / PLOT, "acceptance_by_slot.png")
            tracker.attach(self._folder / PROOF, PROOF)
        tracker.log(self._step, metrics, again=True)
        tracker.attach(self.last / CARD, "model_card.md")

    def lines(self) -> list[tuple[str, str]]:
        lines, reports = [], self._proof.reports
        if report := reports.get(self._step):
            lines += [*(("note", note) for note in report.notes), ("proof", _in_words(report))]
        if self._unproven:
            lines.append(("warning", f"The proof is not complete. {self._unproven}"))
        if (best := self._best_step) is not None:
            found = f"step {best}, accepted length {self._checkpoints.score(best):.2f} as logged, is in {self._best}"
            decoded = ""
            if best != self._step and best in reports:
                decoded = f"; {_in_words(reports[best])}"
            elif best != self._step and reports and not self._proves_best:
                decoded = (
                    "; it is not decoded, as all held-out conversations had a part in choosing it"
                )
            lines.append(("best", found + decoded))
        return lines

    def figures(self) -> dict[str, Any]:
        figures: dict[str, Any] = {} if self._best_step is None else {"best_step": self._best_step}
        if report := self._proof.reports.get(self._step):
            figures |= {
                "decoded_accepted_length": report.accepted_length,
                "speedup": report.speedup,
            }
        return figures

    def _export(self, step: int, folder: Path, mark: str) -> None:
        report = self._proof.reports.get(step)
        proven = card_figures(vars(report)) if report else {}
        export(self._checkpoints.path(step), folder, self._rank.terminal.say, proven, mark)


def _in_words(report: Report) -> str:
    rates = f"{report.tokens_per_s:,.1f} against {report.plain_tokens_per_s:,.1f} tokens/s for one sequence"
    prompts = plural(report.prompts, "held-out prompt")
    return f"accepted length {report.accepted_length:.2f}, speed-up {report.speedup:.2f}x ({rates}), on {prompts}"
