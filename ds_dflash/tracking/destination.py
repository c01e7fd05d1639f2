"""Where in its store a new MLflow run goes, by the config and MLflow's own environment variables."""

import os
from dataclasses import dataclass
from typing import Self

from ds_dflash.config.schema import MlflowConfig
from ds_dflash.errors import UserError
from ds_dflash.tracking.mlflow_client import MlflowRun

_KIND = "ds_dflash.kind"
TRAINING_TAGS = {_KIND: "train"}


@dataclass(frozen=True)
class Destination:
    configured: str
    """``mlflow.experiment`` as config.yaml has it, where a default cannot be told from a choice."""
    chosen: bool = True
    experiment_name: str | None = None
    experiment_id: str | None = None
    run_id: str | None = None

    @classmethod
    def of_launch(cls, config: MlflowConfig) -> Self:
        names = "MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID", "MLFLOW_RUN_ID"
        name, experiment_id, run_id = (os.environ.get(each) or None for each in names)
        if "experiment" in config.model_fields_set:
            return cls(config.experiment, run_id=run_id)
        return cls(config.experiment, False, name, experiment_id, run_id)

    def check(self, run: MlflowRun, store: str) -> None:
        """Refuse the IDs that MLflow itself would."""
        remedy = "Correct or unset it, or name its store."
        if self.run_id:
            if not run.active(self.run_id):
                raise UserError(
                    f"MLFLOW_RUN_ID: {store} has no active run '{self.run_id:.100}'. {remedy}"
                )
        elif self.experiment_id:
            if not (name := run.experiment_name(self.experiment_id)):
                raise UserError(
                    f"MLFLOW_EXPERIMENT_ID: {store} has no active experiment '{self.experiment_id:.100}'. {remedy}"
                )
            if self.experiment_name not in (None, name):
                raise UserError(
                    f"MLFLOW_EXPERIMENT_ID is that of '{name}', not of MLFLOW_EXPERIMENT_NAME. Unset one."
                )

    def begin(self, run: MlflowRun, name: str) -> None:
        """Give ``run`` its ID."""
        given = run.active(self.run_id) if self.run_id else None
        if given and (
            not self.chosen or run.experiment_name(given.info.experiment_id) == self.configured
        ):
            if _KIND in given.data.tags:
                # It is another folder's, as when a script calls `fit` twice.
                run.create_in(
                    given.info.experiment_id,
                    name,
                    TRAINING_TAGS | {"mlflow.parentRunId": given.info.run_id},
                )
            else:
                run.id = self.run_id
        else:
            run.create(self.experiment(run), name, TRAINING_TAGS)

    def experiment(self, run: MlflowRun) -> str:
        by_id = self.experiment_id and run.experiment_name(self.experiment_id)
        return self.experiment_name or by_id or self.configured
