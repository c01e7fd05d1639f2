"""Kill, wipe and cut off a run whose files are all in a real S3 server, with the default timings.

    python -m tests.stress.object_store [kills] [outage] [stops]

It needs SeaweedFS's `weed`. The job is four ranks on CPUs, as two hosts that have no folder in common.
"""

import argparse
import multiprocessing
import os
import signal
import tempfile
import time
from pathlib import Path

import yaml

from ds_dflash.generation.first_share import spread
from ds_dflash.generation.synthetic.store import TryStore
from ds_dflash.run import first_training
from ds_dflash.run.rank import Rank
from ds_dflash.storage import lease
from ds_dflash.training.checkpoints.folder import Checkpoints
from tests import faults, jobs, s3_server, tiny
from tests.faults import at, hold, in_step, reached, response, until
from tests.generation.writer import save_babbler
from tests.jobs import Job, distance, final_weights, join_ranks, logged
from tests.storage.machines import Machines, killed_before_upload

_NODES = (0, 0, 1, 1)
_PROMPTS = 96
_OUTAGE_S = 60
_GRACE_S = 25
_SETTINGS: dict[str, dict[str, object]] = {
    "target": {"model": "s3://bucket/target", "check_responses": False},
    "data": {"train": "s3://bucket/chats/*.jsonl", "synthetic_prompts": _PROMPTS, "eval_share": 0.1},
    "drafter": {"num_layers": 1, "target_layer_ids": [0]},
    "train": {"max_steps": 12, "rows_per_step": 3},
    # The third drafter is on the second host.
    "topology": {"drafter_ranks": 3},
    "generate": {"max_new_tokens": 6, "batch_size": 4, "first_prompts": 16},
    "checkpoint": {"every_steps": 2, "keep": 1},
    "proof": {"max_prompts": 2},
}


def upload_and_die(rank: Rank) -> None:
    """On the lead. It first gives the other host time to send its logs."""
    time.sleep(2)
    assert rank.files._uploads and rank.files._uploads._uploader.flush(lambda: False)
    faults.die(rank)


def dies_at_call(owner: object, name: str, number: int, rank: int) -> None:
    """A hook: the lead does ``upload_and_die`` before that call of a function, and the others wait at theirs."""
    own_rank = faults.remember(Rank)
    real = getattr(owner, name)
    calls: list[None] = []

    def call(*arguments: object) -> object:
        calls.append(None)
        if len(calls) == number:
            upload_and_die(own_rank()) if rank == 0 else time.sleep(3600)
        return real(*arguments)

    setattr(owner, name, call)


def dies_in_prompts(rank: int) -> None:
    dies_at_call(TryStore, "add", 12, rank)


def dies_before_first_export(rank: int) -> None:
    dies_at_call(first_training, "_export", 1, rank)


def dies_at_commit(rank: int) -> None:
    dies_at_call(Checkpoints, "commit", 3, rank)


def short_lease(rank: int) -> None:
    lease.RENEW_EVERY_S = 0.5
    lease.EXPIRES_AFTER_S = 3


class Campaign:
    def __init__(self, folder: Path, server: s3_server.S3Server) -> None:
        self.folder = folder
        self.server = server
        self.client = server.client()
        target = save_babbler(folder / "target")
        chats = tiny.save_chats(folder / "chats.jsonl")
        self.client.put(str(target), "bucket/target", recursive=True)
        self.client.put(str(chats), "bucket/chats/a.jsonl")
        self.config = jobs.write_config(folder / "run.yaml", target, chats, f"sqlite:///{folder}/mlflow.db")
        tree = yaml.safe_load(self.config.read_text())
        tree |= {section: tree.get(section, {}) | values for section, values in _SETTINGS.items()}
        self.config.write_text(yaml.safe_dump(tree))
        local = (f"target.model={target}", f"data.train={chats}")
        self.reference = Job(self.config, folder / "reference", len(_NODES), local).start().wait().folder

    def kills(self) -> None:
        """One run, whose hosts are killed and wiped in every phase."""
        machines = Machines(self.folder / "kills", _NODES)
        launches = [
            ("prompts", dies_in_prompts, "Writing 96 prompts"),
            ("the first drafter", dies_before_first_export, "of them are written"),
            ("responses", at(0, response(self._late_record()), upload_and_die), "Resuming the first drafter"),
            ("training", dies_at_commit, "prompts are done"),
            ("a checkpoint's upload", killed_before_upload("/checkpoints/*/drafter-2.*"), "Resuming after step 4"),
            ("the proof", at(0, faults.TIMING_THE_PROOF, upload_and_die), "Resuming after step 4"),
            ("the export's upload", killed_before_upload("/drafter/README.md"), "Resuming after step 12"),
        ]
        for phase, hook, expected in launches:
            job = machines.job(self.config, "s3://bucket/kills", hooks=(short_lease, hook))
            until(lambda job=job: not job.processes[0].is_alive())
            for process in job.processes:
                process.kill()
            assert job.processes[0].exitcode == -signal.SIGKILL and expected in job.output, job.output
            machines.wipe()
            print(f"killed in {phase}, in a launch that said '{expected}'", flush=True)
        job = machines.job(self.config, "s3://bucket/kills").wait()
        assert f"Waiting up to {lease.EXPIRES_AFTER_S:.0f} s" in job.output, job.output
        self._compare("kills")

    def outage(self) -> None:
        """A second job is refused. Then the server is down from step 7 on, for a minute."""
        gate = self.folder / "outage-gate"
        url = "s3://bucket/outage"
        job = Machines(self.folder / "outage", _NODES).job(self.config, url, hooks=(at(0, in_step(7), hold, gate),))
        reached(gate)
        second = Machines(self.folder / "second", (0,)).job(self.config, url).wait(succeeds=False)
        assert "another job, on" in second.output, second.output
        self.server.kill()
        gate.touch()
        time.sleep(_OUTAGE_S)
        until(lambda: "Uploading the rest" in job.output)
        assert "The job goes on" in job.output and "The drafter is in" not in job.output, job.output
        self.server.start()
        job.wait()
        print(*(line for line in job.output.splitlines() if "upload" in line.lower()), sep="\n")
        self._compare("outage")

    def stops(self) -> None:
        """SIGTERM while the store hangs, and while it answers. The hosts are wiped after each."""
        machines = Machines(self.folder / "stops", _NODES)
        gate = self.folder / "stops-gate"
        url = "s3://bucket/stops"
        job = machines.job(self.config, url, hooks=(at(0, response(self._late_record()), hold, gate),))
        self._terminate(job, gate)
        machines.wipe()
        job = machines.job(self.config, url, hooks=(at(0, in_step(5), hold, gate),))
        self._terminate(job, gate)
        assert "Waiting up to" not in job.output and "prompts are done" in job.output, job.output
        step = job.output.partition("Stopped after step ")[2].split()[0]
        machines.wipe()
        job = machines.job(self.config, url, hooks=(at(0, in_step(9), hold, gate),))
        reached(gate)
        with self.server.frozen():
            self._terminate(job, gate)
        assert f"Resuming after step {step} " in job.output and "Not all is uploaded" in job.output, job.output
        step = job.output.partition("Stopped after step ")[2].split()[0]
        job = machines.job(self.config, url).wait()
        assert f"Resuming after step {step} " in job.output, job.output
        self._compare("stops")

    def _terminate(self, job: Job, gate: Path) -> None:
        reached(gate)
        started = time.monotonic()
        for process in job.processes:
            process.terminate()
        time.sleep(1)
        gate.touch()
        codes = [join_ranks([process])[0] for process in job.processes]
        seconds = time.monotonic() - started
        assert codes == [143] * len(codes) and seconds < _GRACE_S, (codes, seconds, job.output)
        print(f"SIGTERM ended it in {seconds:.1f} s", flush=True)
        gate.unlink()
        gate.with_suffix(".reached").unlink()

    def _late_record(self) -> int:
        """One of the lead's, after the first share."""
        (share,) = spread([_PROMPTS], 16)
        return sorted(set(range(_PROMPTS)) - set(share))[:: len(_NODES)][-3]

    def _compare(self, name: str) -> None:
        stored = self.folder / f"{name}-stored"
        self.client.get(f"bucket/{name}", str(stored), recursive=True)
        for file in ("prompts.jsonl", "synthetic_responses.jsonl", "drafter/config.json"):
            assert (stored / file).read_bytes() == (self.reference / file).read_bytes(), file
        assert distance(final_weights(stored), final_weights(self.reference)) == 0
        assert logged(stored, "train/loss") == logged(self.reference, "train/loss")
        steps = [sorted(path.name for path in (run / "checkpoints").iterdir()) for run in (stored, self.reference)]
        assert steps[0] == steps[1] and (stored / "proof.json").exists(), steps
        assert faults.mlflow_run(stored).info.status == "FINISHED"
        assert not list(stored.glob("*/*.edited-*"))
        print(f"{name}: the same weights, responses and losses", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", default=["kills", "outage", "stops"])
    scenarios = parser.parse_args().scenarios
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "s3").mkdir()
        server = s3_server.S3Server(folder / "s3")
        os.environ.update(server.environment, DS_DFLASH_CACHE=str(folder / "cache"), MLFLOW_DISABLE_TELEMETRY="true")
        try:
            server.start()
            campaign = Campaign(folder, server)
            for scenario in scenarios:
                getattr(campaign, scenario)()
        finally:
            for process in multiprocessing.active_children():
                process.kill()
            server.kill()


if __name__ == "__main__":
    main()
