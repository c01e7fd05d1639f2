"""Starting a job with a real launcher, and watching it from outside."""

import contextlib
import os
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

import psutil

from ds_dflash.run.through_launcher import free_port
from tests.hosts import ADDRESSES, Hosts

_SCRIPT = Path(__file__).parent.parent / "launch" / "train.py"
_CPU_ONLY = {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "MLFLOW_DISABLE_TELEMETRY": "true"}
_MARK = "DS_DFLASH_LAUNCH"
CONTAINER = "unshare", "--pid", "--fork", "--mount-proc", "--kill-child"
"""Runs the command after it as the first process of a PID namespace, whose end kills all others. It takes root."""


def has_containers() -> bool:
    return subprocess.run([*CONTAINER, "true"], capture_output=True, check=False).returncode == 0


def _launcher() -> list[str]:
    return [sys.executable, "-m", "deepspeed.launcher.runner", f"--master_port={free_port()}"]


def _torchrun(address: str, port: int) -> list[str]:
    return [sys.executable, "-m", "torch.distributed.run", f"--master-addr={address}", f"--master-port={port}"]


def launch(
    config: Path,
    folder: Path,
    overrides: Sequence[str],
    ranks: int,
    module: str = "ds_dflash.train",
    launcher: str = "deepspeed",
) -> Path:
    """Run a job to its end on this machine's own devices. What it prints goes to a file beside ``folder``."""
    arguments = ["--config", str(config), f"output_dir={folder}", *overrides]
    if launcher == "torchrun":
        command = [*_torchrun("127.0.0.1", free_port()), "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    else:
        command = [*_launcher(), f"--num_gpus={ranks}"]
    command += ["--module", module, *arguments]
    log = folder.with_name(folder.name + ".txt")
    with log.open("w") as file:
        status = subprocess.run(command, stdout=file, stderr=file, check=False).returncode
    if status:
        raise RuntimeError(f"The run in {folder} failed:\n{log.read_text()[-4000:]}")
    return folder


class Launched:
    """A job on CPUs, with ``slots`` ranks on each host. Leaving the ``with`` block kills what is left of it.

    ``launcher`` is deepspeed, torchrun or ds-dflash. ``prefix`` goes before its command, and ``flags`` after.
    """

    def __init__(
        self,
        config: Path,
        folder: Path,
        slots: Sequence[int],
        overrides: Sequence[str] = (),
        hosts: Hosts | None = None,
        launcher: str = "deepspeed",
        prefix: Sequence[str] = (),
        flags: Sequence[str] = (),
    ) -> None:
        self.folder = folder
        self._mark = uuid.uuid4().hex
        script = [] if launcher == "ds-dflash" else [str(_SCRIPT)]
        arguments = [*flags, *script, "--config", str(config), f"output_dir={folder}", *overrides]
        environment = os.environ | _CPU_ONLY | {_MARK: self._mark}
        self._outputs = []
        self._launchers = []
        for node, command in enumerate(self._commands(launcher, slots, hosts)):
            path = folder.with_name(f"{self._mark}-{node}.txt")
            with path.open("w") as file:
                process = subprocess.Popen(
                    [*prefix, *command, *arguments], stdout=file, stderr=file, env=environment, cwd=folder.parent
                )
            self._outputs.append(path)
            self._launchers.append(process)

    def _commands(self, launcher: str, slots: Sequence[int], hosts: Hosts | None) -> list[list[str]]:
        """Each host's launcher, with its flags."""
        if launcher == "deepspeed":
            return self._deepspeed_commands(slots, hosts)
        addresses = ADDRESSES if hosts else ["127.0.0.1"] * len(slots)
        port = free_port()
        commands = []
        for node, count in enumerate(slots):
            if launcher == "torchrun":
                command = [*_torchrun(addresses[0], port), f"--local-addr={addresses[node]}"]
                command += [f"--nnodes={len(slots)}", f"--nproc-per-node={count}"]
            else:
                command = [sys.executable, "-m", "ds_dflash", "train", f"--nodes={len(slots)}", f"--ranks={sum(slots)}"]
                command += [f"--master-addr={addresses[0]}", f"--master-port={port}"]
            commands.append([*(hosts.prefix(node) if hosts else ()), *command, f"--node-rank={node}"])
        return commands

    def _deepspeed_commands(self, slots: Sequence[int], hosts: Hosts | None) -> list[list[str]]:
        if hosts is None:
            return [[*_launcher(), "--num_gpus", str(slots[0])]]
        hostfile = self.folder.with_name(f"{self._mark}.hostfile")
        hostfile.write_text("".join(f"{ADDRESSES[node]} slots={count}\n" for node, count in enumerate(slots)))
        command = [*_launcher(), "--hostfile", str(hostfile), "--no_ssh", "--master_addr", ADDRESSES[0]]
        return [[*hosts.prefix(node), *command, "--node_rank", str(node)] for node in range(len(slots))]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.wait()

    def output(self, node: int = 0) -> str:
        """What a host's terminal has shown so far."""
        return self._outputs[node].read_text()

    def processes(self) -> list[psutil.Process]:
        """All living descendants. They are known by a variable that they inherit, so orphans count too."""
        found = psutil.process_iter(["environ"])
        return [process for process in found if (process.info["environ"] or {}).get(_MARK) == self._mark]

    def ranks(self) -> dict[int, psutil.Process]:
        """The ranks' processes."""
        programs = {str(_SCRIPT), "ds_dflash.train"}
        found = [process for process in self.processes() if programs & set(process.cmdline()[:4])]
        return {int(process.info["environ"]["RANK"]): process for process in found}

    def command(self, node: int = 0) -> psutil.Process:
        """The process that was started for a host."""
        return psutil.Process(self._launchers[node].pid)

    def running(self) -> bool:
        """Whether any host's launcher is still running."""
        return any(launcher.poll() is None for launcher in self._launchers)

    def until(self, condition: Callable[[], object], period_s: float = 0.02) -> None:
        """Wait for something that must happen while the job runs."""
        while not condition():
            if not self.running():
                raise RuntimeError(f"The job ended too early:\n{self.output()}")
            time.sleep(period_s)

    def until_printed(self, text: str, period_s: float) -> None:
        """Wait for the first host's terminal to show the text."""
        self.until(lambda: text in self.output(), period_s)

    def wait(self, timeout_s: float | None = None) -> list[int]:
        """Wait for the job's end, and return each host's exit status."""
        return [launcher.wait(timeout_s) for launcher in self._launchers]
