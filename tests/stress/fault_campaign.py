"""Kill a rank of one run again and again, resume it each time, and compare its weights with an undisturbed run's.

    python -m tests.stress.fault_campaign [--kills 30] [--seed 0]

The job is one target and two drafter ranks on CPUs, under the real launcher. The cut link needs root.
"""

import argparse
import itertools
import random
import re
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from ds_dflash.run_folder import RunFolder
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.checkpoints.storage import Reader
from tests.hosts import NoNamespacesError, two_hosts
from tests.launches import Launched
from tests.random_runs import write_tiny_run

_VICTIMS = "rank 0 (drafter)", "rank 1 (drafter)", "rank 2 (target)"
_MOMENTS = "warm-up", "mid-step", "mid-checkpoint"
_STEPS_PER_FAULT = 20
_CHECKPOINT_EVERY = 4
_KILL_LIMIT_S = 60
_SILENCE_S = 15


@dataclass(frozen=True)
class Trial:
    """One fault and what followed."""

    fault: str
    victim: str
    seconds: float
    """From the fault until every host's launcher has exited."""
    problems: list[str]
    mid_write: bool
    """A checkpoint was being written both just before the fault and just after it."""


def writing(folder: Path) -> bool:
    """Whether a new checkpoint has been begun and is not yet whole."""
    checkpoints = Checkpoints(RunFolder(folder))
    return checkpoints.partial(max(checkpoints.steps(), default=0) + _CHECKPOINT_EVERY).exists()


def reach(job: Launched, moment: str, rng: random.Random) -> None:
    """Return at a random point of that part of the launch."""
    if moment == "warm-up":
        job.until_printed(f"warm-up   rank {rng.randrange(2)}", 0.002)
        return
    steps = rng.randint(1, 2 * _CHECKPOINT_EVERY)
    job.until(lambda: len(re.findall(r"^step \d+/", job.output(), re.MULTILINE)) >= steps)
    if moment == "mid-step":
        time.sleep(rng.uniform(0, 0.05))
    else:
        job.until(lambda: writing(job.folder), 0.0005)


def observe(job: Launched, fault: str, victim: str, cause: Callable[[], None], blamed: list[int]) -> Trial:
    """Cause the fault and see the job out. ``blamed`` is the rank that each host's message must name."""
    was_writing = writing(job.folder)
    cause()
    began = time.monotonic()
    mid_write = was_writing and writing(job.folder)
    codes = job.wait(10 * _KILL_LIMIT_S)
    seconds = time.monotonic() - began
    messages = [re.findall(r"^error: (.*)", job.output(node), re.MULTILINE) for node in range(len(codes))]
    checks = {
        "exit status 0": all(codes),
        "too slow": seconds < _KILL_LIMIT_S,
        "processes left": not job.processes(),
        "wrong message": all(
            len(found) == 1 and found[0].startswith(f"Rank {rank} (")
            for found, rank in zip(messages, blamed, strict=True)
        ),
    }
    trial = Trial(fault, victim, seconds, [problem for problem, passed in checks.items() if not passed], mid_write)
    print(f"{fault}, {victim}: {seconds:.1f} s {trial.problems or 'ok'} {messages}", flush=True)
    return trial


def kill(config: Path, folder: Path, moment: str, rank: int, rng: random.Random) -> Trial:
    """SIGKILL to one rank."""
    with Launched(config, folder, [3]) as job:
        job.until(lambda: len(job.ranks()) == 3, 0.5)
        victim = job.ranks()[rank]
        reach(job, moment, rng)
        return observe(job, f"kill, {moment}", _VICTIMS[rank], victim.kill, [rank])


def pause(config: Path, folder: Path, rank: int, rng: random.Random) -> Trial:
    """SIGSTOP to one rank."""
    with Launched(config, folder, [3], [f"failure.silence_timeout_s={_SILENCE_S}"]) as job:
        reach(job, "mid-step", rng)
        return observe(job, "pause", _VICTIMS[rank], job.ranks()[rank].suspend, [rank])


def cut(config: Path, folder: Path, rng: random.Random) -> Trial:
    """The target, on a second host, loses its link. Each host blames the other."""
    overrides = [f"failure.silence_timeout_s={_SILENCE_S}"]
    with two_hosts() as hosts, Launched(config, folder, [2, 1], overrides, hosts) as job:
        reach(job, "mid-step", rng)
        return observe(job, "cut link", "second host", hosts.cut, [2, 0])


def finish(config: Path, folder: Path) -> dict[str, torch.Tensor]:
    """Run to the end, and return the fp32 masters."""
    with Launched(config, folder, [3]) as job:
        if any(job.wait()):
            sys.exit(job.output())
    checkpoints = Checkpoints(RunFolder(folder))
    return Reader(checkpoints.path(checkpoints.steps()[-1])).weights()


def tabulate(trials: list[Trial]) -> Table:
    """One line for each kind of fault and victim."""
    table = Table("Fault", "Victim", "Times", "During a write", "Longest time to exit", "Problems", box=box.MARKDOWN)
    for kind in sorted({(trial.fault, trial.victim) for trial in trials}):
        group = [trial for trial in trials if (trial.fault, trial.victim) == kind]
        problems = ", ".join(problem for trial in group for problem in trial.problems) or "none"
        counts = str(len(group)), str(sum(trial.mid_write for trial in group))
        table.add_row(*kind, *counts, f"{max(trial.seconds for trial in group):.1f} s", problems)
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    kinds = list(itertools.product(_MOMENTS, range(len(_VICTIMS))))
    plan = list(itertools.islice(itertools.cycle(rng.sample(kinds, len(kinds))), args.kills))
    rng.shuffle(plan)
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        folder = root / "disturbed"
        config = write_tiny_run(root, _STEPS_PER_FAULT * (args.kills + 3), _CHECKPOINT_EVERY, log_every=1)
        trials = [kill(config, folder, moment, rank, rng) for moment, rank in plan]
        trials += [pause(config, folder, rank, rng) for rank in (0, 2)]
        try:
            trials.append(cut(config, folder, rng))
        except NoNamespacesError as error:
            print(f"The cut link was not tried: {error}.")
        reached = max(Checkpoints(RunFolder(folder)).steps(), default=0)
        weights = finish(config, folder)
        reference = finish(config, root / "undisturbed")
        same = all(torch.equal(weights[name], value) for name, value in reference.items())
    Console(width=120).print(tabulate(trials))
    print(f"The faults fell in the first {reached} steps. Final weights equal the undisturbed run's: {same}.")
    missed = "mid-checkpoint" in dict(plan) and not any(trial.mid_write for trial in trials)
    if missed:
        print("No kill fell during a write.")
    sys.exit(0 if same and not missed and not any(trial.problems for trial in trials) else 1)


if __name__ == "__main__":
    main()
