"""Logging an evaluation as an MLflow run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from ds_dflash.errors import UserError
from ds_dflash.evaluation.measure import Report
from ds_dflash.reporting.mlflow_client import connect, experiment_id, redact, tracking_uri

_METRICS = ("accepted_length", "speedup", "lossless", "tokens_per_s", "plain_tokens_per_s")


class EvalTracker:
    """Made before decoding, so that a wrong address costs no wait. An empty ``uri`` means the trainer's default."""

    def __init__(self, uri: str, experiment: str) -> None:
        with _reported():
            self._client = connect(tracking_uri(uri), retries=2)
            self._experiment = experiment_id(self._client, experiment)

    def log(self, report: Report, parameters: Mapping[str, Any]) -> str:
        """Returns the new run's id."""
        with _reported():
            run = self._client.create_run(self._experiment, run_name="eval").info.run_id
            for key, value in parameters.items():
                self._client.log_param(run, key, value)
            for key in _METRICS:
                if (value := getattr(report, key)) is not None:
                    self._client.log_metric(run, f"eval/{key}", float(value))
            for slot, share in enumerate(report.acceptance_by_slot, 1):
                self._client.log_metric(run, "eval/acceptance_by_slot", share, step=slot)
            self._client.log_dict(run, asdict(report), "report.json")
            self._client.log_figure(run, _plot(report), "acceptance_by_slot.png")
            self._client.set_terminated(run)
        return run


@contextmanager
def _reported() -> Iterator[None]:
    # Each kind of store raises its own library's errors.
    try:
        yield
    except Exception as error:
        reason = redact(str(error).strip().partition("\n")[0])
        raise UserError(
            f"--mlflow: logging failed; check the address and --experiment. MLflow says: {reason}"
        ) from None


def _plot(report: Report) -> Any:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    slots = range(1, len(report.acceptance_by_slot) + 1)
    axes.bar(slots, report.acceptance_by_slot)
    title = f"Accepted length {report.accepted_length:.2f}, speed-up {report.speedup:.2f}x"
    axes.set(title=title, xlabel="Draft token", ylabel="Share of rounds accepted", xticks=slots, ylim=(0, 1))
    return figure
