"""What the first release, commit 53fb72a, stored still opens, and its commands and configs still work."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from ds_dflash import cli
from ds_dflash.run_folder import RunFolder
from ds_dflash.training.checkpoints.folder import Checkpoints
from tests import tiny
from tests.jobs import REPOSITORY, Job, distance
from tests.released import surface
from tests.released.conftest import config_of, exported_today, written_today

STORED = REPOSITORY / "tests/fixtures/released"
PROMISES = json.loads((STORED / "promises.json").read_text())
ROUNDING = 1e-4
"""Another CPU adds in another order."""


@pytest.fixture
def home(tmp_path, monkeypatch, store):
    """The working folder of a user of that release."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    return tmp_path


def weights(export):
    return load_file(export / "model.safetensors")


@pytest.mark.parametrize("command", [command for command, flags in PROMISES["flags"].items() if flags])
def test_a_command_keeps_its_flags(command):
    assert set(surface.flags(command)) >= set(PROMISES["flags"][command])


@pytest.mark.parametrize("command", PROMISES["json_keys"])
def test_a_command_keeps_its_json_keys(home, command):
    assert set(surface.json_keys(command)) >= set(PROMISES["json_keys"][command])


@pytest.mark.parametrize(
    ("entry", "shown"),
    [
        ([REPOSITORY / "launch/train.py", "--help"], "--config"),
        (["-m", "ds_dflash.train", "--help"], "--config"),
        (["-m", "ds_dflash.cli", "--help"], "generate"),
        (["-m", "ds_dflash.config.reference"], "`train.lr`"),
    ],
    ids=["script", "train", "cli", "reference"],
)
def test_an_entry_point_starts(entry, shown):
    assert shown in subprocess.check_output([sys.executable, *entry], cwd=REPOSITORY, text=True)


def test_every_config_key_keeps_its_default():
    as_served = {"generate.temperature": None, "generate.top_p": None}
    changed = {"drafter.sliding_window": "auto", "generate.max_new_tokens": 32768, "generate.timeout_s": 3600}
    assert (PROMISES["config_defaults"] | as_served | changed).items() <= surface.config_defaults().items()


@pytest.mark.parametrize("name", ["demo", "qwen3-8b", "qwen3.6-27b"])
def test_a_released_config_passes_check(home, name):
    target = tiny.save_target(home / "deep", num_hidden_layers=30)
    assert (
        cli.main(["check", "--config", f"ds_configs/{name}.yaml", f"target.model={target}", "data.train=chats.jsonl"])
        == 0
    )


@pytest.mark.parametrize("variant", PROMISES["variants"])
def test_a_seeded_run_writes_what_it_wrote_then(home, variant):
    settings = "recipe=paper", "proof.max_prompts=0", "drafter.sliding_window=null", *PROMISES["variants"][variant]
    folder = Job(Path("run.yaml"), home / "out", 1, settings).start().wait().folder
    then = home / "exports" / variant
    assert distance(weights(folder / "drafter"), weights(then)) < ROUNDING
    assert config_of(folder / "drafter") == exported_today(then)
    assert set(surface.output_files(folder)) >= set(PROMISES["output_files"])
    assert set(surface.metric_names(folder)) >= set(PROMISES["metric_names"])


def test_a_stopped_run_resumes_on_its_own_cache_and_keeps_its_metrics(home):
    (meta,) = home.glob("cache/data/*/meta.json")
    written = meta.stat().st_mtime_ns
    began = Checkpoints(RunFolder(home / "stopped")).newest()
    job = Job(Path("run.yaml"), home / "stopped").start().wait()
    ended = Checkpoints(RunFolder(job.folder)).newest()
    assert (ended.step, ended.run_id) == (4, began.run_id)
    assert ended.settings["target_fingerprint"].startswith(began.settings["target_fingerprint"] + "-")
    assert "Resuming after step 2 of 4" in job.output
    assert distance(weights(job.folder / "drafter"), weights(home / "exports/dflash")) < ROUNDING
    assert [path.stat().st_mtime_ns for path in home.glob("cache/data/*/meta.json")] == [written]
    assert (job.folder / "metrics.jsonl").read_text().startswith((STORED / "stopped/metrics.jsonl").read_text())
    assert sorted(job.metric("train/loss")) == [1, 2, 3, 4]


def test_a_stopped_run_syncs_and_exports_over_an_old_export(home):
    assert cli.main(["sync", "stopped"]) == 0
    assert cli.main(["export", "stopped/checkpoints/step-2", "--out", "exports/dspark"]) == 0
    assert weights(home / "exports/dspark").keys() == weights(home / "exports/dflash").keys()
    assert not list(home.glob("exports/dspark/*.edited-*"))


@pytest.mark.parametrize("variant", PROMISES["variants"])
def test_an_export_decodes_and_starts_a_run(home, variant):
    report = json.loads(surface.printed([*surface.EVAL, "--drafter", f"exports/{variant}"]))
    assert (report["lossless"], report["rounds"]) == (True, PROMISES["evaluations"][variant])
    settings = [f"drafter.init_from=exports/{variant}", f"drafter.variant={variant}"]
    assert cli.main(["check", "--config", "run.yaml", "--ranks", "1", *settings]) == 0


def test_generate_resumes_its_journal_and_knows_its_output(home, capsys):
    for out, told in (("unfinished.jsonl", "3 of 6 prompts are done"), ("finished.jsonl", "already complete")):
        assert cli.main(["generate", "--config", "run.yaml", "--prompts", "prompts.jsonl", "--out", out]) == 0
        assert told in capsys.readouterr().err
    assert (home / "finished.jsonl").read_bytes() == (STORED / "finished.jsonl").read_bytes()
    assert (home / "unfinished.jsonl").read_bytes() == written_today(STORED / "finished.jsonl")
    assert json.loads(surface.printed([*surface.JSON_COMMANDS["prepare"], "data.train=finished.jsonl"]))["skipped"] == 0
