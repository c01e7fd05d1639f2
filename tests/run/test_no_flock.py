"""A file system without flock, as some Lustre mounts are. filelock then leaves a soft lock in a killed job's folder."""

import errno
import fcntl
import socket

import pytest

from ds_dflash.errors import UserError
from ds_dflash.run_folder import RunFolder
from tests.faults import at, die, in_step, once_saved, together
from tests.jobs import Job, distance, final_weights

pytestmark = pytest.mark.filterwarnings("ignore:flock not supported")


def no_flock(*arguments):
    raise OSError(errno.ENOSYS, "Function not implemented")


def without_flock(rank):
    fcntl.flock = no_flock


def test_a_killed_job_resumes(train, run_config, tmp_path):
    folder = tmp_path / "out"
    overrides = ("checkpoint.every_steps=2",)
    hook = together(without_flock, at(0, in_step(3), once_saved, folder, 2, die))
    Job(run_config, folder, 1, overrides, hook).start().wait(succeeds=False)
    assert socket.gethostname() in (folder / "lock").read_text()
    resumed = Job(run_config, folder, 1, overrides, without_flock).start().wait()
    assert "Resuming after step 2" in resumed.output
    assert distance(final_weights(folder), final_weights(train(1).folder)) == 0


def test_a_lock_from_another_host_is_explained_and_the_advice_works(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", no_flock)
    folder = RunFolder(tmp_path)
    journal_lock = tmp_path / "responses.jsonl.progress/lock"
    journal_lock.parent.mkdir()
    for lock in (folder.lock_file, journal_lock):
        lock.write_text("4242\nnode-7\n")
    with pytest.raises(UserError, match=f"4242 on node-7 .* no flock.* delete {folder.lock_file}"), folder.lock():
        pass
    folder.lock_file.unlink()
    with folder.lock():
        assert not journal_lock.exists()
