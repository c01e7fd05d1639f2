"""The Python functions on a run at a file:// URL, each on a machine with an empty disk."""

import os
import time
from itertools import count

import pytest
import yaml

import ds_dflash
from ds_dflash import UserError
from ds_dflash.config.load import load_config
from ds_dflash.distributed.verdict import Stopped
from ds_dflash.run import last_uploads, phases
from ds_dflash.run.startup import Startup
from ds_dflash.storage.store import Store, StoreError
from ds_dflash.training.trainer import Trainer
from tests.jobs import logged

pytestmark = pytest.mark.slow


def test_each_goes_on_from_what_the_last_has_uploaded(run_config, chats, tmp_path):
    machines = count()

    def on_new_machine(*overrides):
        os.environ["DS_DFLASH_CACHE"] = str(tmp_path / f"disk-{next(machines)}")
        return load_config(config, overrides)

    bucket = tmp_path / "bucket"
    bucket.mkdir()
    (bucket / "prompts.jsonl").write_text("".join(f'{{"prompt": "q{number}"}}\n' for number in range(12)))
    tree = yaml.safe_load(run_config.read_text())
    tree["output_dir"] = f"file://{bucket}/run"
    tree["target"] = {"model": f"file://{tree['target']['model']}", "check_responses": False}
    tree["data"] |= {"train": None, "prompts": f"file://{bucket}/prompts.jsonl", "eval_share": 0.3}
    tree["generate"] = {"max_new_tokens": 4, "drafter": None}
    tree["train"] |= {"max_steps": 2, "rows_per_step": 1}
    config = tmp_path / "run.yaml"
    config.write_text(yaml.safe_dump(tree))

    responses = ds_dflash.generate(on_new_machine())
    assert (bucket / "run/responses.jsonl").read_text() == responses.read_text()
    with pytest.raises(UserError, match=f"(?s)other settings.* is a copy of file://{bucket}/run"):
        ds_dflash.check(on_new_machine("generate.max_new_tokens=5"), ranks=1)
    with ds_dflash.open_trainer(on_new_machine()) as trainer:
        trainer.step()
        trainer.save(wait=False)
    result = ds_dflash.fit(on_new_machine())
    assert list(logged(bucket / "run", "train/loss")) == [2]
    assert (bucket / "run/drafter/config.json").read_text() == (result.drafter / "config.json").read_text()
    on_new_machine()
    assert ds_dflash.evaluate(config=config, limit=1, max_new_tokens=2).prompts == 1
    warm = on_new_machine(f"output_dir=file://{bucket}/next", f"drafter.init_from=file://{bucket}/run/drafter")
    assert "starts from file://" in ds_dflash.check(warm, ranks=1)


def test_a_stop_from_within_a_phase_waits_for_an_upload_that_outlasts_the_shutdown(run_config, tmp_path, monkeypatch):
    config = load_config(run_config, [f"output_dir=file://{tmp_path}/bucket"])
    upload = Store.upload

    def upload_slowly(*arguments):
        time.sleep(0.3)
        upload(*arguments)

    def save_and_stop(startup):
        config.folder.responses.write_text("saved")
        raise Stopped

    monkeypatch.setattr(last_uploads, "_LONGEST_SHUTDOWN_S", 0)
    monkeypatch.setattr(Store, "upload", upload_slowly)
    monkeypatch.setattr(Startup, "resolve", save_and_stop)
    assert ds_dflash.fit(config).drafter is None
    assert (tmp_path / "bucket/responses.jsonl").read_text() == "saved"


def test_a_stop_says_so_if_its_checkpoint_is_only_on_this_machine(run_config, tmp_path, monkeypatch, capsys):
    url = f"file://{tmp_path}/bucket"
    config = load_config(run_config, [f"output_dir={url}", "checkpoint.every_steps=1", "checkpoint.keep=9"])
    upload, step, finish = Store.upload, Trainer.step, phases.finish

    def upload_only_the_first(store, path, name):
        if "step-2/manifest" in name:
            raise StoreError("the store is down")
        upload(store, path, name)

    def stop_and_finish(run, steps, rank, timer):
        rank.state.stop_requested = True
        return finish(run, steps, rank, timer)

    monkeypatch.setattr(Store, "upload", upload_only_the_first)
    monkeypatch.setattr(Trainer, "step", lambda trainer: trainer.steps_done < 2 and step(trainer))
    monkeypatch.setattr(phases, "finish", stop_and_finish)
    monkeypatch.setattr("ds_dflash.storage.uploader.upload_order", lambda name: name)
    for name in ("_PATIENCE_S", "_ANSWER_S", "_LONGEST_SHUTDOWN_S"):
        monkeypatch.setattr(last_uploads, name, 0)
    ds_dflash.fit(config)
    said = capsys.readouterr().out
    assert f"saved in {config.folder.root}/checkpoints/step-2" in said and f"saved in {url}" not in said
    assert "its newest checkpoint is of step 1" in said
