"""The processes that tokenise the data, inside a launch and inside ``fit``."""

import os
import signal
import time
from functools import partial

import psutil
import yaml

import ds_dflash
from ds_dflash.data.tokens import workers
from ds_dflash.data.tokens.segments import Segmenter
from tests.faults import until
from tests.jobs import Job, distance, final_weights


def with_workers(folder, stall_s, rank=0, change=setattr):
    """Two workers tokenise even a small file, and each leaves its process id in the folder."""
    parent, real = os.getpid(), Segmenter.tokenise

    def tokenise(self, row):
        if os.getpid() != parent:
            (folder / f"{os.getpid()}.worker").touch()
            time.sleep(stall_s)
        return real(self, row)

    change(Segmenter, "tokenise", tokenise)
    change(workers, "usable_cores", lambda: 2)
    change(workers, "_BATCH_CHARS", 500)


def worker_ids(folder):
    return [int(path.stem) for path in folder.glob("*.worker")]


def test_a_launch_stops_while_its_workers_are_busy_and_fit_then_prepares_the_same(
    train, run_config, tmp_path, monkeypatch
):
    cache, out = tmp_path / "cache", tmp_path / "out"
    job = Job(run_config, out, 2, (f"data.cache_dir={cache}",), partial(with_workers, tmp_path, 600)).start()
    until(lambda: len(worker_ids(tmp_path)) == 2)
    busy = [psutil.Process(pid) for pid in worker_ids(tmp_path)]
    assert {worker.ppid() for worker in busy} == {job.processes[0].pid}
    # The launcher signals the whole tree.
    for pid in (*worker_ids(tmp_path), *(process.pid for process in job.processes)):
        os.kill(pid, signal.SIGTERM)
    assert job.terminated().output.count("Stopped before training began.") == 1 and "Traceback" not in job.output
    until(lambda: all(not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE for worker in busy))

    with_workers(tmp_path, 0, change=monkeypatch.setattr)
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    config = yaml.safe_load(run_config.read_text()) | {"output_dir": out}
    config["data"]["cache_dir"] = cache
    ds_dflash.fit(config)
    own = set(worker_ids(tmp_path)) - {worker.pid for worker in busy}
    assert own and not any(map(psutil.pid_exists, own))
    assert distance(final_weights(out), final_weights(train(1).folder)) == 0
