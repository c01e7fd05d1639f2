"""Checkpoints are written beside training, and before their step is evaluated."""

import errno
import os
import signal
from functools import partial

import pytest
from safetensors.torch import load_file

from ds_dflash.run.rank import Rank
from ds_dflash.run_folder import RunFolder
from ds_dflash.training.checkpoints import saver
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.checkpoints.storage import ACCEPTED_LENGTH, read_manifest, verify
from tests.faults import (
    ask_to_stop,
    at,
    die,
    errors,
    evaluation,
    heard,
    hold,
    in_step,
    in_write,
    lose_an_hour,
    reached,
    remember,
    target_row,
    throw,
    together,
    until,
)
from tests.jobs import Job, distance, final_weights

TWO_DRAFTERS = "topology.target_ranks=1"
EVERY_THIRD = TWO_DRAFTERS, "checkpoint.every_steps=3"


def open_gate(rank, gate, folder):
    assert Checkpoints(RunFolder(folder)).steps() == []
    gate.touch()


def test_steps_go_on_while_the_disk_stands_still_and_the_checkpoint_is_of_its_own_step(train, run_config, tmp_path):
    gate, folder = tmp_path / "gate", tmp_path / "out"
    hook = together(in_write(1, 3, hold, gate), at(1, in_step(6), open_gate, gate, folder))
    Job(run_config, folder, 3, EVERY_THIRD, hook).start().wait()
    for step in (3, 6):
        found, expected = (
            verify(Checkpoints(RunFolder(run)).path(step)) for run in (folder, train(3, *EVERY_THIRD).folder)
        )
        assert (found.files, found.metrics) == (expected.files, expected.metrics)
        assert ACCEPTED_LENGTH in found.metrics


def fail_once_it_ends(rank, gate):
    """Lets the write go on only when the job has been told to end."""
    saver.wait = partial(lambda real, *args: (gate.touch(), real(*args)), saver.wait)
    raise RuntimeError("on purpose")


@pytest.mark.parametrize(
    ("step", "recipe"),
    [(3, EVERY_THIRD), (2, (*EVERY_THIRD, "train.eval_every_steps=2"))],
    ids=["being written", "not due for a checkpoint"],
)
def test_an_error_in_an_evaluation_does_not_cost_its_step(train, run_config, tmp_path, step, recipe):
    gate, folder, whole = tmp_path / "gate", tmp_path / "out", train(3, *EVERY_THIRD)
    hook = together(in_write(1, step, hold, gate), at(1, evaluation(step), fail_once_it_ends, gate))
    failed = Job(run_config, folder, 3, recipe, hook).start().wait(succeeds=False)
    assert "on purpose" in errors(failed.output)[0]
    assert f"The newest checkpoint is {Checkpoints(RunFolder(folder)).path(step)}." in failed.output
    assert ACCEPTED_LENGTH not in verify(Checkpoints(RunFolder(folder)).path(step)).metrics
    job = Job(run_config, folder, 3, (*recipe, "checkpoint.keep=6")).start().wait()
    assert f"Resuming after step {step} of 6" in job.output
    assert (
        verify(Checkpoints(RunFolder(folder)).path(step)).metrics[ACCEPTED_LENGTH] == job.metric(ACCEPTED_LENGTH)[step]
    )
    assert distance(final_weights(folder), final_weights(whole.folder)) == 0


@pytest.mark.parametrize(
    ("step", "fault"), [(4, (throw, RuntimeError("on purpose"))), (6, (die,))], ids=["error", "death"]
)
def test_a_target_that_fails_on_a_held_out_row_does_not_cost_the_step(run_config, tmp_path, step, fault):
    # With one row a step, a target could get to the held-out rows three steps early.
    recipe = "train.rows_per_step=1", f"train.eval_every_steps={step}"
    job = Job(run_config, tmp_path / "out", 2, recipe, together(heard(1), at(1, target_row(0, held_out=True), *fault)))
    assert errors(job.start().wait(succeeds=False).output)[0].startswith("Rank 1 (target)")
    assert verify(Checkpoints(RunFolder(job.folder)).path(step)).step == step


def long_after_a_hung_write(_):
    """Each wait for the hung write, or for word of it, has taken an hour. Rank 0's own write is not among them."""
    saver.RESCUE_TIMEOUT_S, real, own_rank = 1, saver.Saver.wait, remember(Rank)

    def wait(self):
        for job in self._tasks[own_rank().is_lead :][:1]:
            job.set_activity()
            lose_an_hour(own_rank())
            job.future.result()
        real(self)

    saver.Saver.wait = wait


def test_a_write_that_hangs_is_blamed_on_its_own_rank(run_config, tmp_path):
    hook = together(long_after_a_hung_write, in_write(1, 3, hold, tmp_path / "never"))
    job = Job(run_config, tmp_path / "out", 3, EVERY_THIRD, hook).start().wait(succeeds=False)
    (message,) = errors(job.output)
    assert message.startswith("Rank 1 (drafter)")
    assert "is stuck: saving the checkpoint of step 3" in message
    assert "A checkpoint was given up" in job.output


def test_a_death_in_the_last_evaluation_leaves_only_that_and_the_export_to_do(train, run_config, tmp_path):
    folder, whole = tmp_path / "out", train(3, *EVERY_THIRD)
    Job(run_config, folder, 3, EVERY_THIRD, at(1, evaluation(6), die)).start().wait(succeeds=False)
    assert Checkpoints(RunFolder(folder)).steps() == [3, 6]
    job = Job(run_config, folder, 3, EVERY_THIRD).start().wait()
    assert job.metric(ACCEPTED_LENGTH) == whole.metric(ACCEPTED_LENGTH)
    assert "step 6/6" not in job.output
    assert "Accepted length on held-out data" in (folder / "drafter/README.md").read_text()
    exported, expected = (load_file(run / "drafter/model.safetensors") for run in (folder, whole.folder))
    assert distance(exported, expected) == 0


def test_a_stop_after_an_evaluation_saves_its_result(run_config, tmp_path):
    hook = at(0, evaluation(2), ask_to_stop, signal.SIGUSR1)
    job = Job(run_config, tmp_path / "out", 1, ("train.eval_every_steps=2",), hook).start().wait()
    assert (
        read_manifest(Checkpoints(RunFolder(job.folder)).path(2)).metrics[ACCEPTED_LENGTH]
        == job.metric(ACCEPTED_LENGTH)[2]
    )


def throw_once_reached(rank, gate, error):
    reached(gate)
    throw(rank, error)


@pytest.mark.parametrize("error", [OSError(errno.EIO, os.strerror(errno.EIO)), KeyError("surprise")], ids=repr)
def test_a_write_that_fails_ends_the_job_without_waiting_for_the_next(run_config, tmp_path, error):
    gate = tmp_path / "gate"
    hook = together(at(0, in_step(5), hold, gate), in_write(0, 3, throw_once_reached, gate, error))
    job = Job(run_config, tmp_path / "out", 1, ("checkpoint.every_steps=3",), hook).start()
    until(lambda: not job.processes[0].is_alive())
    (message,) = errors(job.wait(succeeds=False).output)
    assert message.startswith("The checkpoint of step 3 cannot be written")
    assert "by rank 0 on" in message
    assert error.args[-1] in message
    assert Checkpoints(RunFolder(job.folder)).steps() == []
