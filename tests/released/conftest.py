import json
import shutil
from pathlib import Path

import pytest

FIXTURES = Path(__file__).parent.parent / "fixtures"
STORED = FIXTURES / "878186c"
PROMISES = json.loads((STORED / "promises.json").read_text())


@pytest.fixture
def folder_of_878186c(tmp_path, monkeypatch, store):
    """Works in the folder of a user of that release. Their MLflow store is too large to keep, so another is named."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "released/target", tmp_path / "target")
    shutil.copy(FIXTURES / "released/chats.jsonl", tmp_path)
    for state in tmp_path.glob("*/mlflow.json"):
        state.write_text(state.read_text().replace("WORKING_FOLDER", str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")


def config_of(export):
    return json.loads(Path(export, "config.json").read_text())


def exported_today(export):
    """The config of a release's export, with the embedding scale of 1 that is now stated."""
    config = config_of(export)
    config["dflash_config"].setdefault("input_embedding_scale", 1.0)
    return config


def written_today(stored):
    """The bytes of a release's greedy responses, with the sampling that `generate` now adds to each line."""
    return stored.read_bytes().replace(b"}\n", b',"sampling_params":{"temperature":0.0,"top_p":1.0}}\n')
