"""However a job ends, it ends on all ranks, with one message and its checkpoints whole."""

import ctypes
import errno
import os
import resource
import signal
import socket
import subprocess
import time
from functools import partial

import psutil
import pytest
import torch

from ds_dflash.config.schema import FailureConfig
from ds_dflash.distributed import watchdog as watchdog_module
from ds_dflash.run_folder import RunFolder
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.checkpoints.storage import verify
from ds_dflash.training.target_role import TargetRole
from tests.faults import (
    LOADING_THE_TARGET,
    WARM_UP,
    ask_to_stop,
    at,
    await_heartbeats,
    copy_of_step,
    errors,
    hang,
    hold,
    in_step,
    in_write,
    mlflow_run,
    once_saved,
    reached,
    send,
    target_row,
    throw,
    until,
)
from tests.jobs import Job, distance, final_weights

HOST = socket.gethostname()
TWO_DRAFTERS = "topology.target_ranks=1", "checkpoint.every_steps=2"
ROW_20 = "running the target on row 20"
TOLD_AS = {in_step(3): "training step 3", WARM_UP: "taking its warm-up turn", target_row(20): ROW_20}


@pytest.fixture
def fail(run_config, tmp_path, tmp_path_factory, monkeypatch):
    """Runs a job that must fail on every rank, and gives its one message."""
    temporary = tmp_path_factory.mktemp("temporary")
    monkeypatch.setenv("TMPDIR", str(temporary))

    def run(ranks, hook, *overrides):
        job = Job(run_config, tmp_path / "out", ranks, overrides, hook).start().wait(succeeds=False)
        (message,) = errors(job.output)
        assert "Traceback" not in job.output
        assert not list(temporary.glob("ds_dflash*"))
        return message

    return run


def test_each_stop_signal_to_either_role_saves_and_loses_nothing(train, run_config, tmp_path):
    recipe, folder, done = ("train.max_steps=8", "train.rows_per_step=2", "topology.rows_ahead=1"), tmp_path / "out", 0
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        for rank in (0, 1):
            # With one row in flight, the target begins a step's second row only once the drafter has begun the step.
            moment = target_row(2 * done + 1) if rank else in_step(done + 1)
            job = Job(run_config, folder, 2, recipe, at(rank, moment, ask_to_stop, number)).start()
            job.terminated() if number == signal.SIGTERM else job.wait()
            done += 1
            assert f"Stopped after step {done} of 8" in job.output
            assert f"`kill -USR1 {job.processes[0].pid}`" in job.output
            assert verify(Checkpoints(RunFolder(folder)).path(done)).step == done
    assert not (folder / "drafter").exists()
    assert mlflow_run(folder).info.status == "KILLED"
    Job(run_config, folder, 1, recipe).start().wait()
    assert distance(final_weights(folder), final_weights(train(1, *recipe).folder)) == 0


def stop_and_wait(rank):
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(3600)


def test_a_stop_before_training_does_not_wait_for_start_up(run_config, tmp_path):
    job = Job(run_config, tmp_path / "out", 2, hook=at(1, LOADING_THE_TARGET, stop_and_wait)).start().terminated()
    assert job.output.count("Stopped before training began.") == 1


@pytest.mark.parametrize(
    ("rank", "role", "point"), [(0, "drafter", in_step(3)), (1, "drafter", WARM_UP), (2, "target", target_row(20))]
)
def test_a_dead_rank_is_named_and_the_run_marked(fail, tmp_path, rank, role, point):
    message = fail(3, at(rank, point, send, signal.SIGKILL), *TWO_DRAFTERS)
    assert message == f"Rank {rank} ({role}) on {HOST} died while {TOLD_AS[point]}."
    assert mlflow_run(tmp_path / "out").info.status == "FAILED"


@pytest.mark.parametrize(
    ("rank", "role", "point", "key"),
    [(1, "target", target_row(20), "failure.timeout_s"), (0, "drafter", WARM_UP, "warmup.timeout_s")],
)
def test_a_stuck_rank_is_named_and_logs_its_stack(fail, tmp_path, rank, role, point, key):
    message = fail(2, at(rank, point, hang))
    assert message.startswith(f"Rank {rank} ({role}) on {HOST} is stuck: {TOLD_AS[point]} took over")
    assert key in message
    assert " in hang\n" in (tmp_path / f"out/logs/rank-{rank}.log").read_text()


@pytest.mark.parametrize(("rank", "role", "point"), [(0, "drafter", in_step(3)), (1, "target", target_row(20))])
def test_a_paused_rank_is_named_and_killed(fail, tmp_path, rank, role, point):
    message = fail(2, at(rank, point, send, signal.SIGSTOP), "failure.silence_timeout_s=8")
    assert message.startswith(f"Rank {rank} ({role}) on {HOST} has not been heard for 8 s")
    assert TOLD_AS[point] in message
    assert "faults.py" in (tmp_path / f"out/logs/rank-{rank}.log").read_text()


def keep_the_gil(rank):
    # Two seconds in all, and a few heartbeats for the watchdog to take that up.
    watchdog_module.LAST_RESORT_S = 2 - FailureConfig().silence_timeout_s
    await_heartbeats(rank)
    ctypes.PyDLL(None).sleep(3600)


def test_a_lone_rank_whose_watchdog_cannot_run_still_exits(run_config, tmp_path):
    Job(run_config, tmp_path / "out", hook=at(0, in_step(1), keep_the_gil)).start().wait(succeeds=False)
    assert " in keep_the_gil\n" in (tmp_path / "out/logs/rank-0.log").read_text()


def test_an_error_in_one_rank_is_told_once_with_its_traceback_in_the_log(fail, tmp_path):
    message = fail(2, at(1, target_row(20), throw, KeyError("surprise")))
    assert message == f"Rank 1 (target) on {HOST} failed while {ROW_20}: KeyError: 'surprise'"
    assert "Traceback" in (tmp_path / "out/logs/rank-1.log").read_text()


def test_an_error_in_a_colocated_target_names_its_row(fail):
    message = fail(2, at(1, target_row(21), throw, KeyError("surprise")), "topology.colocate=true")
    assert message == f"Rank 1 (both) on {HOST} failed while running the target on row 21: KeyError: 'surprise'"


def ask_too_much(rank):
    torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("hook", "key"),
    [
        (at(0, in_step(1), ask_too_much), "data.anchors_per_row"),
        (at(1, target_row(20), throw, torch.OutOfMemoryError("CUDA out of memory.")), "topology.target_stages"),
    ],
    ids=["drafter", "target"],
)
def test_out_of_memory_names_the_keys_of_the_role(fail, hook, key):
    message = fail(2, hook)
    assert "out of memory" in message
    assert key in message


def poison(rows, rank):
    real = TargetRole.compute

    def compute(self, task, incoming, payload, *more):
        stream = real(self, task, incoming, payload, *more)
        if not task.item.held_out and task.item.number in rows:
            payload.features[0].view(-1)[0] = torch.nan
        return stream

    TargetRole.compute = compute


@pytest.mark.parametrize(
    "recipe", [(), ("train.precision=bf16", "deepspeed={zero_optimization: {stage: 2}}")], ids=["fp32", "bf16-zero2"]
)
def test_a_nan_on_one_rank_skips_the_step_on_all_and_repeats_stop_the_run(fail, tmp_path, recipe):
    # One row of each of the steps 2, 4 and 5, all of them rank 1's.
    recipe += "topology.target_ranks=1", "checkpoint.every_steps=1", "checkpoint.keep=6", "failure.max_skipped_steps=2"
    message = fail(3, partial(poison, (7, 19, 25)), *recipe)
    assert "not finite in 2 steps in a row, up to step 5" in message
    checkpoints = Checkpoints(RunFolder(tmp_path / "out"))
    first, skipped, third = (verify(checkpoints.path(step)) for step in (1, 2, 3))
    assert (first.updates, skipped.updates, third.updates) == (1, 1, 2)
    assert skipped.files == first.files
    assert not set(third.files.values()) & set(first.files.values())
    assert all(value.isfinite().all() for value in final_weights(tmp_path / "out").values())


def limit_file_size(rank):
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


def test_a_checkpoint_that_cannot_be_written_leaves_the_last_one_whole(fail, tmp_path):
    hook = in_write(1, 4, limit_file_size)
    message = fail(3, hook, *TWO_DRAFTERS, "checkpoint.keep=1")
    assert message.startswith("The checkpoint of step 4 cannot be written")
    assert f"by rank 1 on {HOST}" in message
    assert not Checkpoints(RunFolder(tmp_path / "out")).partial(4).exists()
    assert Checkpoints(RunFolder(tmp_path / "out")).steps() == [2]
    verify(Checkpoints(RunFolder(tmp_path / "out")).path(2))


@pytest.fixture
def small_disk(tmp_path):
    (folder := tmp_path / "out").mkdir()
    mount = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", folder], capture_output=True, text=True)
    if mount.returncode:
        pytest.skip(f"cannot mount a tmpfs: {mount.stderr.strip()}")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill(rank, folder):
    # Even a line of text must need a new page.
    for path in (folder / "metrics.jsonl", folder / "logs/rank-0.log"):
        with path.open("ab") as file:
            file.write(b" " * (-path.stat().st_size % resource.getpagesize()))
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        (folder / "filler").write_bytes(bytes(2**23))


@pytest.mark.parametrize("moment", [in_step(3), copy_of_step(4)])
def test_a_full_disk_ends_the_run_and_it_resumes_once_there_is_room(fail, train, run_config, small_disk, moment):
    hook = at(0, moment, once_saved, small_disk, 2, fill, small_disk)
    message = fail(1, hook, "checkpoint.every_steps=2", "checkpoint.keep=1")
    assert "Make room, then run the same command to resume." in message
    assert mlflow_run(small_disk).info.status == "FAILED"
    (small_disk / "filler").unlink()
    assert "Resuming after step 2" in Job(run_config, small_disk).start().wait().output
    assert distance(final_weights(small_disk), final_weights(train(1).folder)) == 0


@pytest.mark.parametrize(
    ("mistake", "key"),
    [("train.lrr=1", "did you mean train.lr?"), ("train.rows_per_step=4", "train.rows_per_step (4) must be")],
    ids=["before-joining", "after-joining"],
)
def test_a_config_mistake_on_eight_ranks_is_one_short_message(run_config, tmp_path, mistake, key):
    job = Job(run_config, tmp_path / "out", 8, (mistake,)).start().wait(succeeds=False)
    (line,) = (line for line in job.output.splitlines() if not line.startswith(("start-up  ", "links     ")))
    assert line.startswith("error: ")
    assert key in line


def test_a_run_on_one_host_listens_on_loopback_only(run_config, tmp_path):
    gate = tmp_path / "gate"
    job = Job(run_config, tmp_path / "out", 3, TWO_DRAFTERS, at(0, in_step(2), hold, gate)).start()
    try:
        reached(gate)
        sockets = [each for process in job.processes for each in psutil.Process(process.pid).net_connections()]
    finally:
        gate.touch()
        job.wait()
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def start_helper_and_throw(rank, file):
    file.write_text(str(subprocess.Popen(["sleep", "600"]).pid))
    raise RuntimeError("on purpose")


def test_a_failed_rank_takes_its_children_with_it(fail, tmp_path):
    fail(1, at(0, in_step(1), start_helper_and_throw, tmp_path / "pid"))
    pid = int((tmp_path / "pid").read_text())
    until(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
