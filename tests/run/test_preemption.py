"""What a pre-emption costs: checkpoints by the clock, and work that SIGTERM leaves no time for."""

import os
import signal
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch.distributed as dist
import yaml

import ds_dflash
from ds_dflash.distributed import row_gate
from ds_dflash.run import finish
from ds_dflash.run.rank import Rank
from ds_dflash.run_folder import RunFolder
from ds_dflash.training import trainer
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.checkpoints.storage import ACCEPTED_LENGTH
from tests import tiny
from tests.faults import EXPORT, ask_to_stop, at, evaluation, in_step, together, until
from tests.jobs import Job, distance, final_weights, join_ranks, rewind

TWO_DRAFTERS = "topology.target_ranks=1", "checkpoint.every_steps=3"


def steps_saved(folder):
    return Checkpoints(RunFolder(folder)).steps()


def pass_minutes(rank, minutes):
    trainer.time = SimpleNamespace(monotonic=lambda: time.monotonic() + 60 * minutes)


def test_one_ranks_clock_has_all_save_once_and_changes_no_weight(train, run_config, tmp_path):
    settings = "topology.target_ranks=1", "checkpoint.keep=6"
    job = Job(run_config, tmp_path / "out", 3, settings, at(1, in_step(2), pass_minutes, 11)).start().wait()
    # The ranks compare clocks as a step begins.
    assert steps_saved(job.folder) == [3, 6]
    assert distance(final_weights(job.folder), final_weights(train(3, *TWO_DRAFTERS).folder)) == 0


@pytest.mark.parametrize(("hears_at", "closes_at"), [((1, 1), 2), ((1, 4), 4), ((3, 1), 4), ((1, 9), None)])
def test_ranks_give_up_before_the_same_row_whenever_each_hears_of_sigterm(hears_at, closes_at):
    """The second rank is ahead: it comes to each row first."""
    world = SimpleNamespace(store=dist.TCPStore("127.0.0.1", 0, is_master=True))
    states = [SimpleNamespace(world=world, terminated_at=None) for _ in hears_at]
    gates = [row_gate.RowGate(state, index, 2) for index, state in enumerate(states)]
    for row in range(1, (closes_at or 8) + 1):
        for index in (1, 0):
            if row == hears_at[index]:
                states[index].terminated_at = time.monotonic() - row_gate.FINISH_WITHIN_S
            assert gates[index].is_closed() == (row == closes_at)


def no_time(rank):
    row_gate.FINISH_WITHIN_S = 0


def test_sigterm_gives_up_a_long_step_and_then_a_long_evaluation_and_loses_no_more(train, run_config, tmp_path):
    folder = tmp_path / "out"
    held_out = tiny.save_chats(tmp_path / "held_out.jsonl", seed=1)
    settings = *TWO_DRAFTERS, f"data.eval={held_out}", "data.max_eval_rows=13", "train.rows_per_step=12"

    def terminate(point):
        hook = together(no_time, at(1, point, ask_to_stop, signal.SIGTERM))
        return Job(run_config, folder, 3, settings, hook).start().terminated().output

    assert "Stopped after step 1 of 6" in terminate(in_step(2))
    assert steps_saved(folder) == [1]
    assert "Stopped while evaluating step 6, which is saved" in terminate(evaluation(6))
    assert Checkpoints(RunFolder(folder)).score(6) is None
    assert not (folder / "drafter").exists()

    resumed = Job(run_config, folder, 3, settings).start().wait()
    whole = train(3, *settings)
    assert resumed.metric(ACCEPTED_LENGTH) == whole.metric(ACCEPTED_LENGTH)
    assert distance(final_weights(folder), final_weights(whole.folder)) == 0


def terminate_the_other_and_hang(rank):
    os.kill(rank.world.members[1].pid, signal.SIGTERM)
    time.sleep(3600)


def shut_down_last(gate, rank):
    """The lead takes its time, as over an upload."""
    real = Rank.shut_down

    def shut_down(self, *args):
        real(self, *args)
        gate.with_suffix(f".{rank}").touch()
        if rank == 0:
            until(gate.exists)

    Rank.shut_down = shut_down


def test_sigterm_to_an_idle_rank_ends_the_export_and_no_rank_exits_before_the_lead_has_shut_down(
    train, run_config, tmp_path
):
    gate = tmp_path / "gate"
    folder = rewind(train(3, *TWO_DRAFTERS).folder, tmp_path / "out", 3)
    hook = together(at(0, EXPORT, terminate_the_other_and_hang), partial(shut_down_last, gate))
    job = Job(run_config, folder, 2, hook=hook).start()
    until(gate.with_suffix(".1").exists)
    # Its launcher would begin to kill the lead.
    job.processes[1].join(1)
    was_waiting = job.processes[1].is_alive()
    gate.touch()
    assert join_ranks(job.processes) == [143, 143]
    assert was_waiting
    assert "Stopped after training." in job.output


def test_sigusr1_makes_fit_return_when_there_is_nothing_to_save(train, run_config, tmp_path, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.setattr(finish, "export", lambda *_: signal.raise_signal(signal.SIGUSR1))
    folder = rewind(train(3, *TWO_DRAFTERS).folder, tmp_path / "out", 6)
    result = ds_dflash.fit(yaml.safe_load(run_config.read_text()) | {"output_dir": folder})
    assert (result.drafter, result.steps) == (None, 6)
