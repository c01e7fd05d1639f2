"""What commit 878186c stored opens whole. Only the documented names are used, so that the inside may change."""

import json
import shutil
from pathlib import Path

import pytest
from mlflow import MlflowClient
from safetensors.torch import load_file

import ds_dflash
from tests.jobs import distance
from tests.released import documented
from tests.released.conftest import PROMISES, STORED, config_of, exported_today, written_today

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("folder_of_878186c")]
ROUNDING = 1e-4
"""Another CPU, or another number of ranks, adds in another order."""
EXPORT_FILES = ["README.md", "config.json", "model.safetensors"]


def config(path, output, *overrides):
    return ds_dflash.load_config(path, [f"output_dir={output}", *overrides])


def weights(export):
    return load_file(Path(export, "model.safetensors"))


def checkpoint(run, step):
    return json.loads(Path(run, f"checkpoints/step-{step}/manifest.json").read_text())["checkpoint"]


def write_times(pattern):
    times = {path: path.stat().st_mtime_ns for path in Path().glob(pattern)}
    assert times
    return times


def trained_steps(run):
    return [record["step"] for record in documented.metric_records(run) if "train/loss" in record["metrics"]]


@pytest.mark.parametrize("cached", [True, False])
def test_a_run_stopped_on_two_drafter_ranks_reaches_the_uninterrupted_weights(cached):
    began = checkpoint("stopped", 2)
    assert len(began["files"]) == 2
    assert began["settings"]["train.optimizer"] == "muon"
    entries = write_times("cache/data/*/meta.json")
    if not cached:
        shutil.rmtree("cache")

    result = ds_dflash.fit(config("run.yaml", "stopped", *PROMISES["variants"]["dflash2"]))

    assert distance(weights(result.drafter), weights("exports/dflash2")) < ROUNDING
    assert config_of(result.drafter) == exported_today("exports/dflash2")
    ended = checkpoint("stopped", 4)
    assert ended["run"] == began["run"]
    assert ended["settings"]["data_fingerprint"] == began["settings"]["data_fingerprint"]
    assert trained_steps("stopped") == [1, 2, 3, 4]
    assert Path("stopped/metrics.jsonl").read_text().startswith((STORED / "stopped/metrics.jsonl").read_text())
    if cached:
        assert write_times("cache/data/*/meta.json") == entries


def test_a_stopped_run_passes_check_and_refuses_other_settings():
    overrides = PROMISES["variants"]["dflash2"]
    assert "step 2" in ds_dflash.check(config("run.yaml", "stopped", *overrides), ranks=1)
    with pytest.raises(ds_dflash.UserError, match="seed was 0, now 1"):
        ds_dflash.check(config("run.yaml", "stopped", *overrides, "seed=1"), ranks=1)


def test_a_finished_run_answers_prepares_and_trains_nothing_again():
    patterns = ["finished/responses.jsonl", "finished/checkpoints/*/*", "cache/data/*/meta.json"]
    written = [write_times(pattern) for pattern in patterns]
    seconds = json.loads(Path("finished/phase_seconds.json").read_text())["seconds"]

    result = ds_dflash.fit(config("from_prompts.yaml", "finished"))

    assert [write_times(pattern) for pattern in patterns] == written
    assert trained_steps("finished") == [1, 2, 3, 4]
    for field in ("steps", "accepted_length", "best_step", "decoded_accepted_length"):
        assert getattr(result, field) == PROMISES["fit_result"][field], field
    assert json.loads(Path("finished/phase_seconds.json").read_text())["seconds"]["training"] == seconds["training"]
    for export in ("finished/drafter", "finished/best"):
        assert distance(weights(export), weights(STORED / export)) == 0
        assert documented.output_files(export) == EXPORT_FILES


def test_a_finished_runs_proof_is_measured_once_more_as_its_prompts_were_no_fair_sample():
    proof = Path("finished/proof.json")
    result = ds_dflash.fit(config("from_prompts.yaml", "finished"))
    measured = proof.read_text()
    assert measured != (STORED / proof).read_text()
    assert ds_dflash.fit(config("from_prompts.yaml", "finished")) == result
    assert proof.read_text() == measured


def test_a_run_stopped_after_its_responses_trains_on_them():
    written = write_times("answered/responses.jsonl")
    result = ds_dflash.fit(config("from_prompts.yaml", "answered"))
    assert write_times("answered/responses.jsonl") == written
    assert (result.steps, trained_steps("answered")) == (4, [1, 2, 3, 4])
    assert result.decoded_accepted_length >= 1
    assert Path("answered/metrics.jsonl").read_text().startswith((STORED / "answered/metrics.jsonl").read_text())


def test_a_run_stopped_among_its_responses_writes_the_rest(capfd):
    responses = ds_dflash.generate(config("from_prompts.yaml", "answering"))
    assert "3 of 20 prompts are done" in capfd.readouterr().err
    assert responses.read_bytes() == written_today(STORED / "finished/responses.jsonl")


@pytest.mark.parametrize(
    ("out", "told"), [("unfinished.jsonl", "3 of 20 prompts are done"), ("finished.jsonl", "already complete")]
)
def test_generate_resumes_its_journal_and_knows_its_output(capfd, out, told):
    documented.printed(["generate", "--config", "run.yaml", "--prompts", "prompts.jsonl", "--out", out])
    assert told in capfd.readouterr().err
    stored = STORED / "finished.jsonl"
    assert Path(out).read_bytes() == (stored.read_bytes() if out == stored.name else written_today(stored))


@pytest.mark.parametrize(("run", "status"), [("stopped", "KILLED"), ("answered", "KILLED"), ("finished", "FINISHED")])
def test_sync_sends_a_runs_whole_history_to_another_store(store, run, status):
    assert ds_dflash.sync(run, f"mlflow.tracking_uri={store}") == store
    client = MlflowClient(store)
    run_id = json.loads(Path(run, "mlflow.json").read_text())["run_id"]
    assert client.get_run(run_id).info.status == status
    assert sorted(client.get_run(run_id).data.metrics) == documented.metric_names(STORED / run)
    assert sorted(point.step for point in client.get_metric_history(run_id, "train/loss")) == trained_steps(run)


def test_a_checkpoint_exports_what_it_exported_then():
    export = ds_dflash.export("finished/checkpoints/step-4", "again")
    assert distance(weights(export), weights("finished/drafter")) == 0
    assert config_of(export) == exported_today("finished/drafter")


@pytest.mark.parametrize("variant", PROMISES["variants"])
def test_an_export_decodes_and_starts_a_run(variant):
    report = json.loads(documented.printed([*documented.EVAL, "--drafter", f"exports/{variant}"]))
    assert PROMISES["evaluations"][variant].items() <= report.items()
    assert documented.decode_from_python(f"exports/{variant}") == PROMISES["decoded"][variant]
    warm_start = config("run.yaml", "new", f"drafter.init_from=exports/{variant}", f"drafter.variant={variant}")
    assert variant in ds_dflash.check(warm_start, ranks=1)


@pytest.mark.parametrize("edited", [False, True])
def test_an_export_is_replaced_and_only_an_edited_card_is_kept(edited):
    card = Path("finished/drafter/README.md")
    if edited:
        card.write_text(card.read_text() + "\nMy own note.\n")
    export = ds_dflash.export("finished/checkpoints/step-2", "finished/drafter")
    assert distance(weights(export), weights(STORED / "finished/drafter")) > 0
    kept = ["README.md.edited-1"] if edited else []
    assert documented.output_files(export) == sorted(EXPORT_FILES + kept)


@pytest.mark.parametrize("variant", PROMISES["variants"])
def test_an_export_is_known_to_be_another_runs(variant):
    with pytest.raises(ds_dflash.UserError, match="another run"):
        ds_dflash.export("finished/checkpoints/step-4", f"exports/{variant}")
