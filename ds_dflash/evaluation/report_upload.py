"""Logging an evaluation as an MLflow run."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ds_dflash.config.schema import MlflowConfig
from ds_dflash.errors import UserError, setting_name
from ds_dflash.evaluation.report import Report
from ds_dflash.evaluation.server.report import ServerReport
from ds_dflash.exports.by_depth import PLOT, depth_plot
from ds_dflash.redaction import split_secrets
from ds_dflash.run_folder import RunFolder
from ds_dflash.tracking.mlflow import (
    Destination,
    MlflowRun,
    explain,
    overrules_environment,
    tracking_uri,
    upload_state,
)

_METRICS = (
    "accepted_length",
    "accepted_length_ratio",
    "decoder_accepted_length",
    "decoder_ratio",
    "speedup",
    "lossless",
    "tokens_per_s",
    "plain_tokens_per_s",
)


class EvalTracker:
    """Logs each report as an MLflow run, nested under the drafter's training run if it has one.

    Make it before decoding, so that a wrong address is reported at once. An empty ``uri`` or
    ``experiment`` comes from MLflow's environment variables or the defaults, as in training.
    """

    def __init__(self, uri: str, experiment: str | None) -> None:
        self._uri = tracking_uri(uri)
        self._artifact_error: UserError | None = None
        config = MlflowConfig(experiment=experiment) if experiment else MlflowConfig()
        # Each report is a run of its own, so none can be the one that MLFLOW_RUN_ID names.
        destination = replace(Destination.of_launch(config), run_id=None)
        if overrules_environment(uri):
            destination = replace(destination, experiment_id=None)
        destination.check_name(self._uri)
        with self._explaining_failures():
            self._run = MlflowRun(self._uri, retries=2)
            destination.check(self._run, split_secrets(self._uri)[0])
            self._experiment = destination.experiment(self._run)
            # This creates the experiment if need be, and so fails now if the store is unusable.
            self._run.experiment_id(self._experiment)

    def log(self, report: Report | ServerReport) -> str | None:
        """Log one report as a new run, and return the run's id."""
        run = self._run
        now_ms = time.time_ns() // 1_000_000
        metrics = [
            (f"eval/{key}", value, now_ms, 0) for key, value in report_metrics(report).items()
        ]
        by_slot = []
        if isinstance(report, Report):
            settings = report.settings | {"draft_sampling": report.draft_sampling}
            for slot, share in enumerate(report.acceptance_by_slot, 1):
                by_slot.append(("eval/acceptance_by_slot", share, now_ms, slot))
        else:
            causes = ", ".join(cause.code for cause in report.causes) or None
            settings = report.settings | {"draft_tokens": report.draft_tokens, "causes": causes}
        with self._explaining_failures():
            drafter = report.settings["drafter"]
            parent = upload_state(_run_folder(drafter)).get("run_id") if drafter else None
            tags = {"ds_dflash.kind": "eval"}
            run.create(self._experiment, _run_name(report), tags, parent=parent)
            run.log_settings(settings)
            run.log_metrics(metrics)
            run.log_metrics(by_slot)
            try:
                run.client.log_dict(run.id, asdict(report), "report.json")
                if isinstance(report, Report):
                    run.client.log_figure(run.id, acceptance_plot(report), "acceptance_by_slot.png")
                    plot = depth_plot(report.by_depth)
                    if plot:
                        run.client.log_text(run.id, plot.decode(), PLOT)
            except Exception as error:
                cause = explain(error, self._uri)
                self._artifact_error = UserError(
                    f"MLflow has the figures, but its artifact store took no report: {cause}."
                )
            run.client.set_terminated(run.id)
        return run.id

    def require_artifacts(self) -> None:
        """Raise if a report's files could not be stored.

        Call it after the last ``log``, so that every report's metrics are logged despite it.
        """
        if self._artifact_error:
            raise self._artifact_error

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        # Each kind of MLflow store raises its own library's errors.
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            raise UserError(
                f"{setting_name('mlflow.tracking_uri')}: logging failed; check the address and "
                f"{setting_name('mlflow.experiment')}. MLflow says: {explain(error, self._uri)}."
            ) from None


def report_metrics(report: Report | ServerReport) -> dict[str, float]:
    """The figures of a report that are logged as metrics."""
    figures = asdict(report)
    pairing = figures.get("versus_first") or {}
    metrics = {}
    for key, value in (figures | pairing).items():
        if value is None:
            continue
        if key in _METRICS:
            metrics[key] = float(value)
        elif key.endswith("_interval"):
            name = key.removesuffix("_interval")
            metrics[f"{name}_low"], metrics[f"{name}_high"] = value
        elif key == "by_depth":
            for each in value:
                name = f"accepted_length_from_depth_{each['first_depth']:06d}"
                metrics[name] = each["accepted_length"]
        elif key in ("latency", "plain_latency"):
            for name, seconds in value.items():
                stem = key.removesuffix("latency") + name
                metrics |= {f"{stem}_median": seconds["median"], f"{stem}_p95": seconds["p95"]}
    return metrics


def _run_name(report: Report | ServerReport) -> str:
    measured = report.settings.get("engine") or Path(report.settings["drafter"]).name[:80]
    source = Path(report.settings["source"]).name[:80]
    sizes = f"drafts of {report.draft_tokens}, {report.batch_size} at a time"
    if isinstance(report, ServerReport) and report.settings["depth"]:
        sizes += f", at depth {report.settings['depth']}"
    return f"eval {measured} on {source}, {sizes}"


def _run_folder(drafter: str) -> RunFolder:
    """The folder of the training run, if ``drafter`` is its export or one of its checkpoints."""
    parent = Path(drafter).absolute().parent
    if RunFolder(parent.parent).checkpoints == parent:
        return RunFolder(parent.parent)
    return RunFolder(parent)


def acceptance_plot(report: Report) -> Any:
    """Draw a matplotlib bar chart of how often each draft token was accepted."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    slots = range(1, len(report.acceptance_by_slot) + 1)
    axes.bar(slots, report.acceptance_by_slot)
    title = f"Accepted length {report.accepted_length:.2f}, speed-up {report.speedup:.2f}x"
    axes.set(
        title=title,
        xlabel="Draft token",
        ylabel="Share of rounds accepted",
        xticks=slots,
        ylim=(0, 1),
    )
    return figure
