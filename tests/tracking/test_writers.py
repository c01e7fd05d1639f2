"""TensorBoard's, the CSV and W&B's files hold what metrics.jsonl does."""

import csv
import json
import shutil
import signal
import struct
import sys
from collections import defaultdict

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

import ds_dflash
from ds_dflash.config.deepspeed import engine_settings
from ds_dflash.config.load import load_config
from ds_dflash.distributed.verdict import Outcome
from ds_dflash.errors import UserError
from ds_dflash.run.rank import single_rank
from ds_dflash.run_folder import RunFolder
from ds_dflash.tracking.tracker import read_records
from tests.faults import ask_to_stop, at, in_step
from tests.jobs import Job
from tests.tracking.test_secrets import SECRET, leaking_files

_BLOCK, _HEADER = 32768, struct.Struct("<IHB")


@pytest.fixture(autouse=True)
def nothing_leaves_the_machine(monkeypatch, tmp_path):
    """W&B's probes of the machine may ask a cloud's metadata service."""
    for name in ("_DISABLE_STATS", "_DISABLE_MACHINE_INFO"):
        monkeypatch.setenv(f"WANDB_{name}", "true")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")


def by_name(points):
    found = defaultdict(list)
    for step, metrics in points:
        for key, value in metrics.items():
            found[key].append((step, value))
    return found


def csv_points(path):
    _, *rows = csv.reader(path.read_text().splitlines())
    return [(int(step), float(value)) for step, value in rows]


def wandb_records(path):
    """After 7 bytes, the file is a LevelDB log: a record comes in pieces, none of which crosses a block's end."""
    content, place, pieces = path.read_bytes(), 7, b""
    while place < len(content):
        if (left := -place % _BLOCK) < _HEADER.size:
            place += left
        _, size, kind = _HEADER.unpack_from(content, place)
        place += _HEADER.size + size
        pieces += content[place - size : place]
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def log_again(rank):
    rank.tracking.open().log(0, {"data/target_agreement": 0.5}, again=True)


def test_a_resumed_job_gives_all_three_its_metrics_once(run_config, tmp_path):
    folder = tmp_path / "out"
    sections = {"tensorboard": {"enabled": True}, "wandb": {"enabled": True, "project": "p", "group": "g"}}
    recipe = [f"deepspeed={json.dumps(sections)}", "mlflow.run_name=named", f"generate.extra_body.user={SECRET}"]
    stopped = Job(run_config, folder, 1, recipe, at(0, in_step(3), ask_to_stop, signal.SIGUSR1)).start().wait()
    assert "Stopped after step" in stopped.output
    recipe.append(f"deepspeed.csv_monitor={{enabled: true, output_path: {tmp_path}}}")
    recipe.append("deepspeed.csv_monitor.job_name=tables")
    job = Job(run_config, folder, 2, (*recipe, "topology.colocate=true"), at(0, in_step(6), log_again)).start().wait()
    expected = by_name((each["step"], each["metrics"]) for each in read_records(RunFolder(folder)) if "metrics" in each)
    assert [step for step, _ in expected["train/loss"]] == [1, 2, 3, 4, 5, 6] and expected["eval/loss"]
    assert [value for step, value in expected["data/target_agreement"] if step == 0][1:] == [0.5]

    tables = {path.stem: csv_points(path) for path in (tmp_path / "tables").iterdir()}
    assert tables == {key.replace("/", "_"): points for key, points in expected.items()}

    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    scalars = {key: [(each.step, each.value) for each in events.Scalars(key)] for key in events.Tags()["scalars"]}
    assert scalars == {key: [(step, np.float32(value)) for step, value in each] for key, each in expected.items()}
    assert len(list(folder.glob("tensorboard/*"))) == 2

    files = sorted(folder.glob("wandb/offline-run-*/*.wandb"))
    records = [record for path in files for record in wandb_records(path)]
    rows = [
        {"".join(item.nested_key) or item.key: json.loads(item.value_json) for item in each.history.item}
        for each in records
    ]
    points = [(row.pop("step"), {key: row[key] for key in row if key[0] != "_"}) for row in rows if row]
    assert by_name(points) == expected
    (run,) = {(r.run.run_id, r.run.project, r.run.run_group, r.run.display_name) for r in records if r.HasField("run")}
    assert run[1:] == ("p", "g", "named") and len(files) == 2
    assert [each.exit.exit_code for each in records if each.HasField("exit")] == [0, 0]
    assert leaking_files(tmp_path) == [folder / "config.yaml"] and "metrics" not in job.output


def test_the_engine_opens_no_second_copies(run_config):
    config = load_config(run_config, [f"deepspeed.{name}.enabled=true" for name in ("tensorboard", "csv_monitor")])
    assert engine_settings(config.deepspeed, config.train, 1) == engine_settings({}, config.train, 1)


@pytest.mark.parametrize(
    ("given", "told"),
    [
        ("tensorboard.output_dir=x", "tensorboard has no key 'output_dir'; these can be set: enabled, output_path"),
        ("csv_monitor.enabled=maybe", "csv_monitor.enabled: .* boolean"),
        ("wandb=true", "wandb must be an object"),
        ("tensorbord.enabled=true", "did you mean tensorboard"),
        ("wandb.enabled=true", "pip install wandb"),
    ],
)
def test_check_and_the_launch_refuse_a_mistake(run_config, tmp_path, monkeypatch, given, told):
    monkeypatch.setitem(sys.modules, "wandb", None)
    config = load_config(run_config, [f"output_dir={tmp_path}", f"deepspeed.{given}"])
    with pytest.raises(UserError, match=told):
        ds_dflash.check(config, ranks=1)
    with single_rank(config) as rank, pytest.raises(UserError, match=told):
        rank.tracking.open()


def test_one_that_fails_warns_once_and_catches_up_in_the_next_launch(run_config, tmp_path, capsys):
    config = load_config(run_config, [f"output_dir={tmp_path}", "deepspeed.csv_monitor.enabled=true"])
    tables = tmp_path / "csv_monitor"
    with single_rank(config) as rank:
        rank.tracking.open().log(1, {"x": 1})
        away = shutil.move(tables, tmp_path / "away")
        tables.touch()
        for step in (2, 3):
            rank.tracking.log(step, {"x": step})
        rank.shut_down(Outcome("stopped"), prints=False)
    assert capsys.readouterr().out.count("warning: csv_monitor") == 1
    with single_rank(config) as rank:
        with pytest.raises(UserError, match="csv_monitor cannot be opened: File exists"):
            rank.tracking.open()
        rank.shut_down(Outcome("failed"), prints=False)
    tables.unlink()
    away.rename(tables)
    with single_rank(config) as rank:
        rank.tracking.open().log(4, {"x": 4})
        rank.shut_down(Outcome("finished"), prints=False)
    assert csv_points(tables / "x.csv") == [(step, step) for step in (1, 2, 3, 4)]
