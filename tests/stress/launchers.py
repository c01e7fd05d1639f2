"""Run one job under each launcher on two hosts, through a stop and a restart, and compare it with `deepspeed` on one.

    python -m tests.stress.launchers

The hosts are network namespaces, which take root.
"""

import tempfile
from pathlib import Path

from tests.hosts import Hosts, two_hosts
from tests.jobs import distance, final_weights
from tests.launches import Launched
from tests.random_runs import write_tiny_run

_ONE_DRAFTER = "topology.target_ranks=null", "topology.drafter_ranks=1"


def restart_under_torchrun(config: Path, out: Path, hosts: Hosts) -> None:
    """SIGTERM to one agent saves. In the next launch a rank is killed, and the agents restart all."""
    with Launched(config, out, [2, 1], _ONE_DRAFTER, hosts, "torchrun") as job:
        job.until_printed("step 20/", 0.02)
        job.command(1).terminate()
        assert all(job.wait()) and "Stopped after step" in job.output(), job.output()
    with Launched(config, out, [2, 1], _ONE_DRAFTER, hosts, "torchrun", flags=["--max-restarts=1"]) as job:
        job.until_printed("step 200/", 0.02)
        job.ranks()[2].kill()
        assert job.wait() == [0, 0], job.output(0) + job.output(1)
        assert job.output().count("Resuming after step") == 2, job.output()


def stop_under_ds_dflash(config: Path, out: Path, hosts: Hosts) -> None:
    """SIGTERM to the second host's command gives both status 143."""
    with Launched(config, out, [1, 1], _ONE_DRAFTER, hosts, "ds-dflash") as job:
        job.until_printed("step 20/", 0.02)
        job.command(1).terminate()
        assert job.wait() == [143, 143] and "Stopped after step" in job.output(), job.output(0) + job.output(1)
    with Launched(config, out, [1, 1], _ONE_DRAFTER, hosts, "ds-dflash") as job:
        assert job.wait() == [0, 0], job.output(0) + job.output(1)


def main() -> None:
    with tempfile.TemporaryDirectory() as name, two_hosts() as hosts:
        folder = Path(name)
        config = write_tiny_run(folder, steps=400, checkpoint_every=50, log_every=10)
        with Launched(config, folder / "deepspeed", [3], _ONE_DRAFTER) as reference:
            assert reference.wait() == [0], reference.output()
        for scenario in (restart_under_torchrun, stop_under_ds_dflash):
            out = folder / scenario.__name__
            scenario(config, out, hosts)
            difference = distance(final_weights(out), final_weights(reference.folder))
            print(f"{scenario.__name__}: the weights differ by {difference}", flush=True)
            assert difference == 0


if __name__ == "__main__":
    main()
