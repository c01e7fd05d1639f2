"""Reaching an MLflow store, for training and evaluation alike."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mlflow import MlflowClient


def named_uri(configured: str | None) -> str | None:
    """The configured store, else the environment's."""
    return configured or os.environ.get("MLFLOW_TRACKING_URI")


def tracking_uri(configured: str | None) -> str:
    """The store that the user has named, else a SQLite file in the working folder."""
    return named_uri(configured) or f"sqlite:///{Path('mlflow.db').absolute()}"


def connect(uri: str, retries: int) -> "MlflowClient":
    """A client that gives up on a dead server in seconds, where MLflow's default tries for minutes."""
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", str(retries))
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "10")
    # MLflow starts its telemetry on import.
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    return MlflowClient(uri)


def experiment_id(client: "MlflowClient", name: str) -> str:
    """Creates the experiment if the store has none of that name."""
    found = client.get_experiment_by_name(name)
    return found.experiment_id if found else client.create_experiment(name)


def redact(text: str) -> str:
    """Without the passwords of any URIs in it."""
    return re.sub(r"(://[^/:@\s]*):[^/\s]*@", r"\1:***@", text)
