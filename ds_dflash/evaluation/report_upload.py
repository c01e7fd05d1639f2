"""Logging an evaluation as an MLflow run."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ds_dflash.config.schema import MlflowConfig
from ds_dflash.errors import UserError
from ds_dflash.evaluation.measure import Report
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

_METRICS = ("accepted_length", "speedup", "lossless", "tokens_per_s", "plain_tokens_per_s")


class EvalTracker:
    """Made before decoding, so that a wrong address costs no wait. What is empty is found as the trainer finds it."""

    def __init__(
        self,
        uri: str,
        experiment: str | None,
        names: tuple[str, str] = ("--mlflow", "--experiment"),
    ) -> None:
        self._uri, self._names = tracking_uri(uri), names
        self._lost: UserError | None = None
        config = MlflowConfig(experiment=experiment) if experiment else MlflowConfig()
        # Each report is a run of its own, so none can be the one that MLFLOW_RUN_ID names.
        destination = replace(Destination.of_launch(config), run_id=None)
        if overrules_environment(uri):
            destination = replace(destination, experiment_id=None)
        with self._reported():
            self._run = MlflowRun(self._uri, retries=2)
            destination.check(self._run, split_secrets(self._uri)[0])
            self._experiment = destination.experiment(self._run)
            self._run.experiment_id(self._experiment)

    def log(self, report: Report, parameters: Mapping[str, Any]) -> str | None:
        run, now, slots = (
            self._run,
            time.time_ns() // 1_000_000,
            enumerate(report.acceptance_by_slot, 1),
        )
        with self._reported():
            folder = RunFolder(_run_folder(parameters.get("drafter", "")))
            trained = upload_state(folder).get("run_id")
            run.create(self._experiment, _name(report), {"ds_dflash.kind": "eval"}, parent=trained)
            run.log_settings(parameters)
            run.log_metrics(
                (f"eval/{key}", value, now, 0) for key, value in report_metrics(report).items()
            )
            run.log_metrics(("eval/acceptance_by_slot", share, now, slot) for slot, share in slots)
            try:
                run.client.log_dict(run.id, asdict(report), "report.json")
                run.client.log_figure(run.id, acceptance_plot(report), "acceptance_by_slot.png")
            except Exception as error:
                cause = explain(error, self._uri)
                self._lost = UserError(
                    f"MLflow has the figures, but its artifact store took no report: {cause}."
                )
            run.client.set_terminated(run.id)
        return run.id

    def require_artifacts(self) -> None:
        """After all reports, so that a failure holds back none of their figures."""
        if self._lost:
            raise self._lost

    @contextmanager
    def _reported(self) -> Iterator[None]:
        # Each kind of store raises its own library's errors.
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            problem = "{}: logging failed; check the address and {}".format(*self._names)
            raise UserError(f"{problem}. MLflow says: {explain(error, self._uri)}.") from None


def report_metrics(report: Report) -> dict[str, float]:
    return {
        key: float(value)
        for key, value in asdict(report).items()
        if key in _METRICS and value is not None
    }


def _name(report: Report) -> str:
    case = " on ".join(
        Path(report.settings[key]).name[:80]
        for key in ("drafter", "source")
        if key in report.settings
    )
    return f"eval {case}, drafts of {report.draft_tokens}, {report.batch_size} at a time"


def _run_folder(drafter: str) -> Path:
    """Where the run is, if this is its export or one of its checkpoints."""
    above = Path(drafter).absolute().parent
    return above.parent if above.name == "checkpoints" else above


def acceptance_plot(report: Report) -> Any:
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
