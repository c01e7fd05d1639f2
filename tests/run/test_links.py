"""Links last until every rank is done, and a job ends at once when one fails."""

import socket
import threading
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from ds_dflash.distributed import links
from ds_dflash.distributed.watchdog import Watchdog
from tests.faults import EXPORT, at, die, errors, heard, in_step, on_hosts, target_row, throw, together, until
from tests.jobs import Job, join_ranks

HOST = socket.gethostname()
LONG_SILENCE = "failure.silence_timeout_s=3600"
"""Longer than a test may take, so a job that waits for it fails the test."""


def as_frail_as_nccl(folder, rank):
    """NCCL calls a send complete while it is on its way, and loses it if the sender's group goes."""
    real = dist.ProcessGroupGloo

    class Frail:
        def __init__(self, *args):
            self._group = real(*args)

        def __getattr__(self, name):
            return getattr(self._group, name)

        def __del__(self):
            (folder / f"destroyed-by-{rank}").touch()

    dist.ProcessGroupGloo = Frail


def note_the_end(folder, rank):
    real = Watchdog.end
    Watchdog.end = lambda *args: ((folder / f"done-{rank}").touch(), real(*args))


def outlast_the_targets(rank, folder):
    until(lambda: len(list(folder.glob("done-*"))) == 2)


def test_a_target_that_is_done_keeps_its_links(run_config, tmp_path):
    hook = together(
        partial(as_frail_as_nccl, tmp_path),
        partial(note_the_end, tmp_path),
        at(0, EXPORT, outlast_the_targets, tmp_path),
    )
    Job(run_config, tmp_path / "out", 3, hook=hook).start().wait()
    assert list(tmp_path.glob("destroyed-by-*")) == []


def test_a_link_that_fails_between_living_ranks_ends_the_job_with_its_reason(run_config, tmp_path):
    error = dist.DistBackendError("NCCL error: socketProgress: Connection closed by remote peer")
    job = Job(run_config, tmp_path / "out", 2, (LONG_SILENCE,), at(0, in_step(2), throw, error))
    (message,) = errors(job.start().wait(succeeds=False).output)
    assert message == f"Rank 0 (drafter) on {HOST} failed while training step 2: DistBackendError: {error}"


def fail_behind_the_main_thread(rank):
    FAILED.set()
    time.sleep(3600)


FAILED = threading.Event()


def report_errors_as_nccl_does(rank):
    links.Links.nccl_error = lambda _: "NCCL error: the reason" if FAILED.is_set() else None


def test_an_error_that_the_main_thread_never_learns_of_ends_the_job(run_config, tmp_path):
    hook = together(report_errors_as_nccl_does, at(0, in_step(2), fail_behind_the_main_thread))
    job = Job(run_config, tmp_path / "out", 2, (LONG_SILENCE,), hook).start().wait(succeeds=False)
    assert errors(job.output) == [f"Rank 0 (drafter) on {HOST} failed while training step 2: NCCL error: the reason"]


def test_a_link_that_breaks_because_another_host_died_names_that_host(run_config, tmp_path):
    hook = together(on_hosts((0, 1)), heard(1), at(1, target_row(20), die))
    job = Job(run_config, tmp_path / "out", 2, (LONG_SILENCE,), hook).start()
    assert all(join_ranks([process])[0] for process in job.processes)
    (message,) = errors(job.output)
    assert message.startswith(f"Rank 1 (target) on {HOST} (node 1) died or was cut off while")


@pytest.mark.parametrize("unread", [False, True], ids=["closed", "reset"])
def test_a_peer_that_leaves_is_named_whether_or_not_it_read_its_signal(unread):
    own, theirs = socket.socketpair()
    with own:
        ends = links.Links(torch.device("cpu"))
        ends.add(3, SimpleNamespace(socket=own))
        if unread:
            ends.signal(3)
        theirs.close()
        for call in (partial(ends.listen, wait=True), partial(ends.signal, 3)):
            with pytest.raises(links.PeerGone, match="rank 3 has closed"):
                call()


def note_groups(rank, file):
    from deepspeed.utils import groups

    backend = groups._get_data_parallel_group()._get_backend(torch.device("cpu"))
    file.write_text(f"{dist.get_pg_count()} {backend.options._timeout}")


@pytest.mark.parametrize("stage", [1, 2])
def test_zero_runs_on_the_drafters_own_group_which_never_times_out_by_itself(train, tmp_path, stage):
    zero = f"deepspeed={{zero_optimization: {{stage: {stage}}}}}"
    hook = at(0, EXPORT, note_groups, tmp_path / "groups")
    train(2, "topology.colocate=true", "train.max_steps=1", zero, hook=hook)
    assert (tmp_path / "groups").read_text() == f"1 {links.FOREVER}"
