"""``ds-dflash train``: DeepSpeed's launcher, under a process that can be a container's first.

That launcher gives each rank 30 s after a signal, one after another, and then exits with status 1.
So it runs in a session of its own, and signals go past it, straight to the ranks.
"""

import contextlib
import json
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from ds_dflash.config.arguments import MAX_RANKS
from ds_dflash.distributed.launch import OUTCOME_FILE, Launch
from ds_dflash.distributed.stop_requests import STOP_SIGNALS, TERMINATED_STATUS, is_alive
from ds_dflash.distributed.verdict import Outcome
from ds_dflash.errors import UserError
from ds_dflash.run.through_launcher import Nodes, free_port, launcher_command
from ds_dflash.terminal import show

_POLL_S = 0.1
_DEFAULT_PORT = 29500
_STATUS_AFTER = {
    signal.SIGTERM: TERMINATED_STATUS,
    signal.SIGINT: 128 + signal.SIGINT,
    signal.SIGUSR1: 0,
}


def find_nodes(
    count: int | None, index: int | None, address: str | None, port: int | None
) -> Nodes:
    """The job's hosts, from the command's flags. Under ``srun``, Slurm gives the defaults."""
    if "LOCAL_RANK" in os.environ:
        raise UserError(
            "ds-dflash train starts the ranks itself. Give torchrun or deepspeed the module "
            "ds_dflash.train instead."
        )
    task = Launch.from_environment()
    if task.launcher == "srun" and count is None:
        if task.local_ranks > 1:
            raise UserError(
                "ds-dflash train starts a host's ranks itself, so it needs --ntasks-per-node=1. "
                "With a task for each GPU, run: srun python -m ds_dflash.train --config RUN.yaml"
            )
        count = task.ranks
        index = task.rank if index is None else index
        address = address or task.address
        port = port or task.port
    if port is not None and not 0 < port < 2**16:
        raise UserError(f"--master-port must be from 1 to 65535, not {port}.")
    if count in (None, 1) and not index:
        return Nodes(port=port or free_port())
    if count is None or index is None or address is None:
        raise UserError("Several hosts need all of --nodes, --node-rank and --master-addr.")
    if not 0 <= index < count:
        raise UserError(f"--node-rank counts from 0 and must be below --nodes, which is {count}.")
    return Nodes(port or _DEFAULT_PORT, count, index, address)


def ranks_per_node(ranks: int | None, nodes: Nodes) -> int:
    """This host's share of the job's ``ranks``. The default is one for each GPU, or else one."""
    if ranks is None:
        import torch

        from ds_dflash.device import asks_for_cpu

        return 1 if asks_for_cpu() else max(torch.cuda.device_count(), 1)
    if not 0 < ranks <= MAX_RANKS or ranks % nodes.count:
        raise UserError(
            f"--ranks counts those of all hosts, so it must be a multiple of --nodes "
            f"({nodes.count}), from 1 to {MAX_RANKS:,}."
        )
    return ranks // nodes.count


def supervise(arguments: Sequence[str], ranks: int, nodes: Nodes) -> int:
    """Run this host's ``ranks`` with these ``arguments``, and return the job's exit status."""
    with TemporaryDirectory() as folder, _recorded_signals() as received:
        outcome_path = Path(folder, "outcome.json")
        launcher = subprocess.Popen(
            launcher_command(arguments, ranks, nodes),
            env=os.environ | {OUTCOME_FILE: str(outcome_path)},
            start_new_session=True,
        )
        _wait(launcher, received)
        outcome = Outcome(**json.loads(outcome_path.read_text())) if outcome_path.exists() else None
    if outcome is None and received:
        show("Stopped. The same command resumes.")
    return exit_status(outcome, received, launcher.returncode)


def exit_status(outcome: Outcome | None, received: Sequence[int], launcher_status: int) -> int:
    """The job's status. Ranks that end before all have joined, or are killed, leave no outcome."""
    if outcome is not None and outcome.state == "finished":
        return 0
    if outcome is not None and outcome.state == "failed":
        return 2 if launcher_status == 2 else 1
    if outcome is not None and outcome.terminated:
        return TERMINATED_STATUS
    if received:
        return _STATUS_AFTER[signal.Signals(received[0])]
    # Python gives a death by signal N as -N, and the launcher exits with a rank's -N, or 256 - N.
    number = -launcher_status % 256
    return 128 + number if 0 < number < signal.NSIG else launcher_status


@contextlib.contextmanager
def _recorded_signals() -> Iterator[list[int]]:
    """The stop signals that come, in order. The loss of the terminal counts as SIGTERM."""
    received: list[int] = []

    def record(number: int, _: object) -> None:
        received.append(signal.SIGTERM if number == signal.SIGHUP else number)

    numbers = list(STOP_SIGNALS)
    # nohup has asked for that one to be ignored.
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, record) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _wait(launcher: subprocess.Popen[bytes], received: Sequence[int]) -> None:
    """Pass signals on, until the launcher and its ranks have ended."""
    parent = psutil.Process(launcher.pid)
    passed_on: dict[psutil.Process, int] = {}
    """For each rank, how many of the signals it has been sent."""
    # If the launcher is killed, its ranks go on until they have saved.
    while launcher.poll() is None or any(map(is_alive, passed_on)):
        # The signals are read first, so that every rank that ran when they came is found.
        signals = list(received)
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in filter(_is_rank, parent.children()):
                passed_on.setdefault(child, 0)
        if (signals and not passed_on) or signals.count(signal.SIGINT) > 1:
            # Nothing has started that could save, or the user will not wait.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(launcher.pid, signal.SIGKILL)
        for rank, count in passed_on.items():
            with contextlib.suppress(psutil.NoSuchProcess):
                for number in signals[count:]:
                    rank.send_signal(number)
            passed_on[rank] = len(signals)
        _reap_orphans(launcher.pid)
        time.sleep(_POLL_S)


def _is_rank(process: psutil.Process) -> bool:
    """While it imports, the launcher also runs programs such as compilers."""
    return any(word.startswith("--local_rank=") for word in process.cmdline())


def _reap_orphans(launcher: int) -> None:
    """A container's first process inherits all orphans, which stay zombies until it waits."""
    if os.getpid() == 1:
        for child in psutil.Process().children():
            if child.pid != launcher:
                os.waitpid(child.pid, os.WNOHANG)
