"""Whole jobs whose files are all in a real S3 server. tests/stress/object_store.py has the long form."""

import json
from functools import partial

import pytest
import yaml

import ds_dflash
from ds_dflash import cli
from ds_dflash.config.load import load_config
from ds_dflash.storage.store import Store
from ds_dflash.training.checkpoints.folder import Checkpoints
from tests import s3_server
from tests.faults import mlflow_run, until
from tests.generation.writer import save_babbler
from tests.jobs import Job, distance, final_weights, logged
from tests.storage.machines import Machines, killed_before_upload, quick

URL = "s3://bucket/two-hosts"
SETTINGS = ("topology.colocate=true", "checkpoint.every_steps=1", "checkpoint.keep=1", "data.eval_share=0")


def upload_each_checkpoint_before_the_next(rank):
    commit = Checkpoints.commit

    def commit_and_wait(checkpoints, manifest, keep):
        commit(checkpoints, manifest, keep)
        if "first_drafter" not in checkpoints.root.parts:
            until(partial(Store(URL).version, f"checkpoints/step-{manifest.step}/manifest.json"))

    Checkpoints.commit = commit_and_wait


@pytest.fixture
def config(run_config, tmp_path):
    """A run with every phase but the proof."""
    tree = yaml.safe_load(run_config.read_text())
    tree["target"] = {"model": str(save_babbler(tmp_path / "target")), "check_responses": False}
    tree["data"] |= {"train": None, "synthetic_prompts": 24}
    tree["drafter"] |= {"num_layers": 1, "target_layer_ids": [0]}
    tree["train"] |= {"max_steps": 4, "rows_per_step": 2}
    tree["generate"] = {"max_new_tokens": 6, "batch_size": 4, "first_prompts": 8}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(tree))
    return tmp_path / "run.yaml"


def test_two_hosts_that_share_no_folder_are_killed_in_an_upload_and_wiped(s3, config, tmp_path, capsys):
    reference = Job(config, tmp_path / "local", 2, (*SETTINGS, "generate.drafter=null")).start().wait()
    client = s3.client()
    client.put(str(tmp_path / "target"), "bucket/babbler", recursive=True)
    overrides = (*SETTINGS, "target.model=s3://bucket/babbler")
    machines = Machines(tmp_path, (0, 1))

    kill = killed_before_upload("/checkpoints/step-2/drafter-1.safetensors")
    hooks = (quick, upload_each_checkpoint_before_the_next, kill)
    killed = machines.job(config, URL, *overrides, hooks=hooks).wait(succeeds=False)
    assert "With the drafter, rank 0 wrote" in killed.output
    shards = client.glob("bucket/two-hosts/checkpoints/*/drafter-0.safetensors")
    assert len(shards) == 2 and len(client.glob("bucket/two-hosts/checkpoints/*/manifest.json")) == 1
    run_id = json.loads(client.cat("bucket/two-hosts/mlflow.json"))["run_id"]
    machines.wipe()

    resumed = machines.job(config, URL, *overrides, hooks=(quick,)).wait()
    assert "Resuming after step 1 of 4" in resumed.output
    assert f"is uploaded to {URL}, the drafter to {URL}/drafter." in resumed.output
    stored = tmp_path / "stored"
    client.get("bucket/two-hosts", str(stored), recursive=True)
    assert distance(final_weights(stored), final_weights(reference.folder)) == 0
    assert [path.name for path in (stored / "checkpoints").iterdir()] == ["step-4"]
    assert not list(stored.glob("synthetic_responses.jsonl.progress/*.log"))
    assert (stored / "logs/rank-1.log").exists()
    assert logged(stored, "train/loss") == reference.metric("train/loss")
    assert (mlflow_run(stored).info.run_id, mlflow_run(stored).info.status) == (run_id, "FINISHED")
    files = [path for folder in (stored, *machines.disks) for path in folder.rglob("*") if path.is_file()]
    everything = b"".join(path.read_bytes() for path in files) + (killed.output + resumed.output).encode()
    assert not any(key.encode() in everything for key in s3_server.KEYS.values())

    # The commands, on a third machine
    in_store = load_config(config, [*overrides, f"output_dir={URL}"])
    assert "step 4" in ds_dflash.check(in_store, ranks=2)
    assert cli.main(["sync", URL]) == 0
    assert cli.main(["export", URL, "--out", "s3://bucket/again"]) == 2
    assert f"Name one of {URL}/checkpoints/step-4." in capsys.readouterr().err
    assert cli.main(["export", f"{URL}/checkpoints/step-4", "--out", "s3://bucket/again"]) == 0
    assert client.cat("bucket/again/config.json") == (stored / "drafter/config.json").read_bytes()
    weights = ds_dflash.load_drafter("s3://bucket/again").state_dict()
    assert distance(weights, ds_dflash.load_drafter(reference.folder / "drafter").state_dict()) == 0
    drafters = [f"{URL}/drafter", f"{URL}/checkpoints/step-4"]
    reports = ds_dflash.evaluate("s3://bucket/babbler", drafters, f"{URL}/prompts.jsonl", limit=2, max_new_tokens=4)
    assert [report.settings["drafter"] for report in reports] == drafters
