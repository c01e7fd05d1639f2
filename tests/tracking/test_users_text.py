"""Text from the config or the prompts reaches no tracker, and no file that others may read."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import ds_dflash
from ds_dflash import UserError
from ds_dflash.run_folder import RunFolder
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.checkpoints.storage import write_manifest
from tests import tiny
from tests.data.helpers import write_lines
from tests.faults import mlflow_run
from tests.jobs import REPOSITORY, Job

TEXT = "Zanzibar"
DATA = {
    "system": f"{TEXT} 1",
    "template_args": {"who": f"{TEXT} 2", "facts": {TEXT: 3}, "brief": True},
    "chat_template": f"{{# {TEXT} #}}{{{{ who if facts and not brief else '' }}}}{tiny.TEMPLATE}",
}


def holding_text(*folders):
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    return {path for path in files if TEXT.encode() in path.read_bytes()}


def in_mlflow(store, folder):
    artifacts = Path(mlflow_run(folder).info.artifact_uri.removeprefix("file://"))
    assert (artifacts / "config.yaml").exists()
    return holding_text(Path(store.removeprefix("sqlite:///")).parent, artifacts.parent.parent)


@pytest.fixture(scope="module")
def job(run_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    rows = [{"prompt": f"{TEXT}{number}"} for number in range(12)]
    prompts = write_lines(folder / "prompts.jsonl", [{"messages": [{"role": TEXT, "content": "a"}]}, *rows])
    prompts.chmod(0o600)
    tree = yaml.safe_load(run_config.read_text())
    tree["data"] |= DATA | {"train": None, "prompts": str(prompts), "eval_share": 0.2}
    tree["train"]["max_steps"] = 1
    tree |= {"generate": {"max_new_tokens": 6}, "proof": {"max_prompts": 1}, "output_dir": str(folder / "out")}
    (folder / "run.yaml").write_text(yaml.safe_dump(tree))
    return Job(folder / "run.yaml", folder / "out").start().wait()


def test_only_private_files_of_a_run_and_of_eval_have_it(job, store):
    ds_dflash.evaluate(
        config=job.config,
        prompts=job.config.with_name("prompts.jsonl"),
        limit=1,
        max_new_tokens=2,
        mlflow=store,
        per_prompt=job.folder / "rows.jsonl",
    )
    found = holding_text(job.folder)
    assert {path.name for path in found} == {"config.yaml", "responses.jsonl", "problems", "rank-0.log", "rows.jsonl"}
    assert {path.stat().st_mode & 0o077 for path in found} == {0}
    assert (job.folder / "proof.json").exists() and in_mlflow(store, job.folder) == set()
    assert "'brief': True" in mlflow_run(job.folder).data.params["data.template_args"]


def test_a_run_whose_records_have_the_text_itself_resumes_and_a_change_is_noticed(job, tmp_path):
    folder = shutil.copytree(job.folder, tmp_path / "out")
    plain = {f"data.{name}": value for name, value in DATA.items()}
    checkpoints = Checkpoints(RunFolder(folder))
    hashed = checkpoints.newest().model_copy(update={"run": None})
    write_manifest(checkpoints.path(1), hashed)
    run_id = checkpoints.newest().run_id
    write_manifest(checkpoints.path(1), hashed.model_copy(update={"settings": hashed.settings | plain}))
    assert checkpoints.newest().run_id == run_id and checkpoints.newest().settings == hashed.settings
    (record,) = folder.glob("*.progress/settings")
    del plain["data.system"]
    record.write_text(json.dumps(json.loads(record.read_text()) | plain))
    shutil.rmtree(folder / "drafter")

    def check(*overrides):
        return ds_dflash.check(ds_dflash.load_config(job.config, [f"output_dir={folder}", *overrides]), ranks=1)

    assert "after step 1 of 1" in check()
    with pytest.raises(UserError, match=r"data\.template_args: was") as refusal:
        check(f"data.template_args.who={TEXT} 4")
    assert TEXT not in str(refusal.value)
    changed = hashed.settings | {"data.system": "text 00000000", "data_fingerprint": "other"}
    with pytest.raises(UserError, match=r"data changed \(data\.system was 'text \w+', now 'text 0+'\)"):
        checkpoints.find_resume_point(changed)


def test_sync_sends_none_of_it_from_an_earlier_releases_folder(store, tmp_path):
    folder = shutil.copytree(REPOSITORY / "tests/fixtures/released/stopped", tmp_path / "out")
    first, *rest = (folder / "metrics.jsonl").read_text().splitlines()
    record = json.loads(first)
    record["settings"] |= {f"data.{name}": value for name, value in DATA.items()}
    record["config"] = yaml.safe_dump(yaml.safe_load(record["config"]) | {"data": DATA})
    (folder / "metrics.jsonl").write_text("\n".join([json.dumps(record), *rest, ""]))
    ds_dflash.sync(folder, f"mlflow.tracking_uri={store}")
    assert in_mlflow(store, folder) == set()
    state = json.loads((folder / "mlflow.json").read_text())
    (folder / "mlflow.json").write_text(json.dumps(state | {"unsent": {"config.yaml": {"text": record["config"]}}}))
    ds_dflash.sync(folder, f"mlflow.tracking_uri={store}")
    assert in_mlflow(store, folder) == set() and json.loads((folder / "mlflow.json").read_text())["unsent"] == {}
