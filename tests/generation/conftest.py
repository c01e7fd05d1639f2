import json

import pytest
import torch

from ds_dflash import cli
from ds_dflash.config.models import TargetConfig
from ds_dflash.target.model import Target
from tests import tiny


class Job:
    """Runs the command on files in one folder, with a config that names no training data."""

    def __init__(self, folder, target):
        self.config, self.prompts, self.out = folder / "run.yaml", folder / "prompts.jsonl", folder / "chats.jsonl"
        settings = {"target": {"model": str(target), "precision": "fp32"}, "generate": {"max_new_tokens": 10}}
        self.config.write_text(json.dumps(settings))
        self.write(*(chat(f"question {index}") for index in range(7)))

    def write(self, *rows):
        self.prompts.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))

    def arguments(self, *overrides):
        files = ["--config", self.config, "--prompts", self.prompts, "--out", self.out]
        return ["generate", *map(str, files), *overrides]

    def run(self, *overrides):
        return cli.main(self.arguments(*overrides))

    def rows(self):
        return [json.loads(line) for line in self.out.read_bytes().splitlines()]


def chat(*questions):
    return {"messages": [{"role": "user", "content": question} for question in questions]}


@pytest.fixture(scope="session")
def shallow_target(tmp_path_factory):
    """Jobs load and run their target hundreds of times, so it has the fewest layers that a drafter can tap."""
    return tiny.save_target(tmp_path_factory.mktemp("shallow"), num_hidden_layers=2)


@pytest.fixture(scope="session")
def shallow_model(shallow_target):
    return Target(TargetConfig(model=str(shallow_target))).load(torch.device("cpu"), "fp32")


@pytest.fixture
def job(tmp_path, shallow_target, monkeypatch):
    # The same tokens on every machine: these tests are about the files, and test_engine.py covers the GPU.
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_SIZE"):
        monkeypatch.delenv(name, raising=False)
    return Job(tmp_path, shallow_target)
